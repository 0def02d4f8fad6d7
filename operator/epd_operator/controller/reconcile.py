"""The one idempotent pass over a cluster: read, check, render, apply, report. No event carries any state into it."""

from collections import defaultdict
from datetime import UTC, datetime
from http import HTTPStatus

import aiohttp

from epd_operator.controller.api import Api, Refused
from epd_operator.controller.children import Address, Children, NameTaken
from epd_operator.controller.key import ensure_key
from epd_operator.controller.ownership import reference_to
from epd_operator.controller.queue import Key, Retry
from epd_operator.controller.status import Verdict, build_status, readiness, validity
from epd_operator.render import Names, Object, render
from epd_operator.spec import KIND, EPDCluster
from epd_operator.spec.engines import ROLES
from epd_operator.spec.review import review_stored

_INVALID = Verdict(False, "InvalidSpec", "The spec was not applied, and running pods are left as they are; see Valid.")

# Refusals that only a person can lift, such as a quota or an admission policy. The rest pass, and are just retried.
_LASTING = {HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY}


class Reconciler:
    def __init__(self, api: Api, runtime_image: str) -> None:
        self._api, self._runtime_image = api, runtime_image
        self._settled: dict[Key, dict[Address, str]] = defaultdict(dict)

    async def reconcile(self, key: Key) -> bool:
        """Returns whether the cluster still exists."""
        try:
            live = await self._api.get(KIND, *key)
            if live is None or "deletionTimestamp" in live["metadata"]:
                self._settled.pop(key, None)
                return False
            await self._tend(key, live)
        except (Refused, aiohttp.ClientError, TimeoutError) as error:
            raise Retry(f"a call to the API server failed: {str(error) or type(error).__name__}") from error
        return True

    async def _tend(self, key: Key, live: Object) -> None:
        names = Names(key.name, key.namespace)
        checked = review_stored(live)
        children = Children(self._api, live, self._settled[key])
        await children.observe(names)
        obstacle = await self._converge(checked.cluster, live, names, children) if checked.cluster else _INVALID

        addresses = {role: ("Deployment", names.child(role)) for role in (*ROLES, "router")}
        deployments = {role: children.owned[at] for role, at in addresses.items() if at in children.owned}
        verdicts = {"Valid": validity(checked), "Ready": obstacle or readiness(deployments)}
        status = build_status(live, verdicts, deployments, datetime.now(UTC))
        if status != live.get("status"):
            await self._api.apply({**reference_to(live), "status": status}, subresource="/status")
        if obstacle and checked.cluster:
            raise Retry(obstacle.message)  # no event will tell when it is lifted

    async def _converge(self, cluster: EPDCluster, live: Object, names: Names, children: Children) -> Verdict | None:
        """Returns what stands in the way, if anything does."""
        try:
            has_own_key = cluster.spec.security.cache_key_secret_ref is not None
            key_id = None if has_own_key else await ensure_key(self._api, live, names)
            wanted = render(cluster, self._runtime_image, key_id)
            children.require_names(wanted)
            await children.converge(wanted)
        except NameTaken as taken:
            return Verdict(False, "NameTaken", str(taken))
        except Refused as refusal:
            if refusal.status not in _LASTING:
                raise
            return Verdict(False, "ChildRefused", str(refusal))
        return None
