"""Brings one cluster's children to what was rendered, writing only those that differ."""

import asyncio
import hashlib
import json
import logging

from epd_operator.controller.api import Api
from epd_operator.controller.ownership import is_owned, owned_by, reference_to, with_metadata
from epd_operator.render import Names, Object
from epd_operator.render.names import MANAGER

log = logging.getLogger(__name__)

Address = tuple[str, str]
"""A kind and a name."""

# Apply ignores a version when it creates an object, and no object that exists has this one.
_ONLY_IF_ABSENT = "1"


class NameTaken(Exception):
    def __init__(self, addresses: list[Address]) -> None:
        super().__init__(
            f"{', '.join(f'{kind} {name}' for kind, name in addresses)}: already there, and not this EPDCluster's; "
            "delete what is in the way, or give the EPDCluster another name"
        )


class Children:
    def __init__(self, api: Api, cluster: Object, settled: dict[Address, str]) -> None:
        """`settled` outlives this object. It remembers each apply's input and outcome, so as not to repeat it."""
        self._api, self._cluster, self._settled = api, cluster, settled
        self._namespace: str = cluster["metadata"]["namespace"]
        self._foreign: set[Address] = set()
        self.owned: dict[Address, Object] = {}

    async def observe(self, names: Names) -> None:
        addresses = names.possible_children()
        found = await asyncio.gather(*(self._api.get(kind, self._namespace, name) for kind, name in addresses))
        for address, live in zip(addresses, found, strict=True):
            if live and is_owned(live, self._cluster):
                self.owned[address] = live
            elif live:
                self._foreign.add(address)

    def require_names(self, wanted: list[Object]) -> None:
        if taken := [_address(child) for child in wanted if _address(child) in self._foreign]:
            raise NameTaken(taken)

    async def converge(self, wanted: list[Object]) -> None:
        for child in wanted:
            await self._apply(owned_by(child, self._cluster))
        for address in sorted(self.owned.keys() - set(map(_address, wanted))):
            await self._api.delete(self.owned[address])
            del self.owned[address]
            self._settled.pop(address, None)
            log.info("%s: deleted %s %s", self._namespace, *address)

    async def _apply(self, child: Object) -> None:
        address = _address(child)
        live = self.owned.get(address)
        if live and self._settled.get(address) == _digest(child, live):
            return
        if live and _gives_up_replicas(child, live):
            keep = {**reference_to(live), "spec": {"replicas": live["spec"]["replicas"]}}
            await self._api.apply(keep, manager=f"{MANAGER}-handover")
        # Either guard fails if someone else's object has taken the name since it was read.
        guard = {"uid": live["metadata"]["uid"]} if live else {"resourceVersion": _ONLY_IF_ABSENT}
        applied = self.owned[address] = await self._api.apply(with_metadata(child, **guard))
        self._settled[address] = _digest(child, applied)
        if not live or _content(live) != _content(applied):
            log.info("%s: %s %s %s", self._namespace, "updated" if live else "created", *address)


def _address(child: Object) -> Address:
    return child["kind"], child["metadata"]["name"]


def _content(live: Object) -> Object:
    """What an apply can change."""
    metadata = {field: live["metadata"].get(field) for field in ("uid", "labels", "ownerReferences")}
    return {**live, "metadata": metadata, "status": None}


def _digest(child: Object, live: Object) -> str:
    return hashlib.sha256(json.dumps([child, _content(live)], sort_keys=True).encode()).hexdigest()


def _gives_up_replicas(child: Object, live: Object) -> bool:
    """Apply resets a field that its only manager leaves out, which would shrink a busy pool to one pod."""
    return "replicas" not in child.get("spec", {}) and any(
        entry["manager"] == MANAGER and "f:replicas" in entry.get("fieldsV1", {}).get("f:spec", {})
        for entry in live["metadata"].get("managedFields", [])
    )
