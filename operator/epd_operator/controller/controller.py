"""Runs each pass, and keeps each cluster's memory for as long as the cluster exists."""

from collections.abc import Callable
from functools import partial

from epd_operator.api.cluster import KIND
from epd_operator.controller.cache import Cache
from epd_operator.controller.cluster_state import ClusterState
from epd_operator.controller.observe.routers import pod_session
from epd_operator.controller.queue import Key, Retry
from epd_operator.controller.reconcile import Installation, Reconciliation
from epd_operator.kube.api import FAILURES, Api, describe
from epd_operator.kube.objects import is_terminating


class Reconciler:
    def __init__(self, api: Api, cache: Cache, notify: Callable[[Key], None], installation: Installation) -> None:
        self._api, self._cache, self._notify, self._installation = api, cache, notify, installation
        self._session = pod_session()
        self._memories: dict[Key, ClusterState] = {}

    async def reconcile(self, key: Key) -> bool:
        """Returns whether the cluster still exists."""
        try:
            # Not from the mirror, where children can vanish before their cluster does.
            live = await self._api.get(KIND, *key)
            uid = live["metadata"]["uid"] if live and not is_terminating(live) else None
            if key in self._memories and self._memories[key].uid != uid:
                self._memories.pop(key).close()
            if not (live and uid):
                return False
            if key not in self._memories:
                self._memories[key] = ClusterState(live, self._api, self._session, partial(self._notify, key))
            await Reconciliation(self._api, self._cache, self._installation, live, self._memories[key]).run()
        except FAILURES as failure:
            raise Retry(f"a call to the API server failed: {describe(failure)}") from failure
        return True

    async def aclose(self) -> None:
        for memory in self._memories.values():
            memory.close()
        await self._session.close()
