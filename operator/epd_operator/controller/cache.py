"""Holds the operator's copy of every cluster's children and pods, so that a reconcile need not ask for each.

Watch events, the responses to our own writes and the sweep's lists all arrive out of order. For each object the
highest resourceVersion wins.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec

from epd_connector.contracts.labels import CLUSTER_LABEL
from epd_operator.api.cluster import KIND
from epd_operator.controller.queue import Key
from epd_operator.kube.objects import Address
from epd_operator.render import Object

Versions = Mapping[tuple[str, str], int]
"""The resourceVersion of objects of one kind, by namespace and name."""


class _Entry(NamedTuple):
    cluster: Key
    version: int


class Cache:
    """Stores objects by the cluster that their label names, and calls `notify` for each cluster that has changed."""

    def __init__(self, notify: Callable[[Key], None]) -> None:
        self._notify = notify
        self._entries: dict[str, dict[tuple[str, str], _Entry]] = defaultdict(dict)
        self._texts: dict[Key, dict[Address, bytes]] = defaultdict(dict)
        """The objects as JSON, since dictionaries would take ten times the memory."""
        self._deleted_up_to: dict[str, int] = defaultdict(int)
        """For each kind, the highest version at which an object is known to have been missing."""
        self.unknown_kinds: set[str] = set()
        """The kinds whose CRD is not installed."""

    def of(self, cluster: Key) -> list[Object]:
        """Return fresh copies of the cluster's children and pods."""
        return [msgspec.json.decode(text) for (kind, _), text in self._texts.get(cluster, {}).items() if kind != KIND]

    def version_of(self, kind: str, key: tuple[str, str]) -> int:
        entry = self._entries[kind].get(key)
        return entry.version if entry else 0

    def observe(self, live: Object, is_deleted: bool = False) -> None:
        """Take in a watch event, unless it is older than what the cache holds."""
        kind, key, version = _identify(live)
        if is_deleted:
            self._deleted_up_to[kind] = max(self._deleted_up_to[kind], version)
            if version >= self.version_of(kind, key):
                self._remove(kind, key)
        elif version > self.version_of(kind, key):
            self._announce(self._store(live))

    def written(self, live: Object) -> None:
        """Take in the response to a write, which the next reconcile must see even if its event is still on the way."""
        kind, key, version = _identify(live)
        if version > (self.version_of(kind, key) or self._deleted_up_to[kind]):
            self._store(live)

    def deleted(self, namespace: str, address: Address) -> None:
        self._remove(address[0], (namespace, address[1]))

    def retain(
        self, kind: str, namespace: str | None, listed: Versions, at: int | None = None
    ) -> list[tuple[str, str]]:
        """Drop and return the objects that a list lacks, except those that are newer than its version, `at`."""
        self._deleted_up_to[kind] = max(self._deleted_up_to[kind], at or 0)
        gone = [
            key
            for key, entry in self._entries[kind].items()
            if namespace in (None, key[0]) and key not in listed and (at is None or entry.version <= at)
        ]
        for key in gone:
            self._remove(kind, key)
        return gone

    def _store(self, live: Object) -> Key:
        kind, key, version = _identify(live)
        namespace, name = key
        cluster = Key(namespace, name if kind == KIND else live["metadata"].get("labels", {}).get(CLUSTER_LABEL, ""))
        if (earlier := self._entries[kind].get(key)) and earlier.cluster != cluster:
            self._remove(kind, key)
        self._entries[kind][key] = _Entry(cluster, version)
        self._texts[cluster][kind, name] = b"" if kind == KIND else msgspec.json.encode(live)
        return cluster

    def _remove(self, kind: str, key: tuple[str, str]) -> None:
        if entry := self._entries[kind].pop(key, None):
            del self._texts[entry.cluster][kind, key[1]]
            if not self._texts[entry.cluster]:
                del self._texts[entry.cluster]
            self._announce(entry.cluster)

    def _announce(self, cluster: Key) -> None:
        if cluster.name:  # the label may be empty
            self._notify(cluster)


def _identify(live: Object) -> tuple[str, tuple[str, str], int]:
    metadata = live["metadata"]
    return live["kind"], (metadata["namespace"], metadata["name"]), int(metadata["resourceVersion"])
