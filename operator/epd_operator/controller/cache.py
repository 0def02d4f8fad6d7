"""The operator's copy of every cluster's children and pods, so that a pass need not ask for each."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from epd_connector.contracts.labels import CLUSTER_LABEL
from epd_operator.api.cluster import KIND
from epd_operator.controller.queue import Key
from epd_operator.kube.api import RESOURCES
from epd_operator.kube.objects import Address, address_of
from epd_operator.render import Object


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    namespace: str
    resource_version: str
    labels: dict[str, str] = {}


class _Head(msgspec.Struct):
    metadata: _Metadata


class _Entry(NamedTuple):
    version: int
    text: bytes
    """As dictionaries, the objects would take ten times the memory."""


class Cache:
    def __init__(self, notify: Callable[[Key], None]) -> None:
        """`notify` hears of each cluster for which something has changed."""
        self._notify = notify
        self._entries: dict[Key, dict[Address, _Entry]] = defaultdict(dict)
        self._clusters: dict[tuple[str, Address], Key] = {}
        self._reached: dict[tuple[str, str | None], int] = {}
        self.unknown_kinds: set[str] = set()
        """Those whose CRD is not installed."""

    def of(self, key: Key) -> list[Object]:
        """A list's items do not say what they are."""
        return [
            {**msgspec.json.decode(entry.text), "kind": kind, "apiVersion": RESOURCES[kind].api_version}
            for (kind, _), entry in self._entries.get(key, {}).items()
            if kind != KIND
        ]

    def listed(self, kind: str, scope: str | None, texts: Iterable[bytes], version: str) -> None:
        """What the list lacks was deleted while nobody watched."""
        for namespace, address in [at for at in self._clusters if at[1][0] == kind and scope in (None, at[0])]:
            self._forget(namespace, address)
        for text in texts:
            self.changed(kind, scope, text)
        self._reached[kind, scope] = int(version)

    def changed(self, kind: str, scope: str | None, text: bytes, *, is_gone: bool = False) -> None:
        metadata = msgspec.json.decode(text, type=_Head).metadata
        namespace, address = metadata.namespace, (kind, metadata.name)
        version = self._reached[kind, scope] = int(metadata.resource_version)
        if (known := self._entry(namespace, address)) and known.version >= version + is_gone:
            return
        self._forget(namespace, address)
        cluster = metadata.name if kind == KIND else metadata.labels.get(CLUSTER_LABEL)
        if cluster and not is_gone:
            self._notify(self._keep(Key(namespace, cluster), address, _Entry(version, b"" if kind == KIND else text)))

    def written(self, key: Key, live: Object) -> None:
        """The next pass must see this pass's writes, whether the watch has brought them or not."""
        address, version = address_of(live), int(live["metadata"]["resourceVersion"])
        reached = max(self._reached.get((live["kind"], scope), 0) for scope in (None, key.namespace))
        if version > reached:
            self._keep(key, address, _Entry(version, msgspec.json.encode(live)))

    def deleted(self, key: Key, address: Address) -> None:
        self._forget(key.namespace, address)

    def _entry(self, namespace: str, address: Address) -> _Entry | None:
        key = self._clusters.get((namespace, address))
        return self._entries[key][address] if key else None

    def _keep(self, key: Key, address: Address, entry: _Entry) -> Key:
        if self._clusters.get((key.namespace, address), key) != key:
            self._forget(key.namespace, address)
        self._clusters[key.namespace, address] = key
        self._entries[key][address] = entry
        return key

    def _forget(self, namespace: str, address: Address) -> None:
        if key := self._clusters.pop((namespace, address), None):
            del self._entries[key][address]
            if not self._entries[key]:
                del self._entries[key]
            self._notify(key)
