"""The pod reconciler turns the pods that a source reports into the endpoint registry's engines."""

import asyncio
import logging

import msgspec

from epd_connector.contracts.router_api import ASLEEP_ANNOTATION, DRAINING
from epd_connector.contracts.router_config import Config
from epd_router.discovery.pods import Pod, PodList, engines_of
from epd_router.engine_client.engine import Engine
from epd_router.engine_client.keyring import Keyring
from epd_router.state.endpoints import EndpointRegistry

KEYS_REREAD_AFTER = 1.0

log = logging.getLogger(__name__)


class PodReconciler:
    """This keeps the cluster's engine pods, and gives the registry those that are ready, awake and have a known key."""

    def __init__(self, config: Config, keyring: Keyring, endpoints: EndpointRegistry) -> None:
        self._config, self._keyring, self.endpoints = config, keyring, endpoints
        self._pods: dict[str, Pod] = {}
        self._engines: dict[str, list[Engine]] = {}
        """For each pod that is ready and awake. The list is empty while its key is missing."""

    def replace(self, pod_list: bytes) -> str:
        """Take a whole PodList, and return its resource version."""
        pods = msgspec.json.decode(pod_list, type=PodList)
        for name in self._pods.keys() - {pod.metadata.name for pod in pods.items or ()}:
            self._forget(name)
        for pod in pods.items or ():
            self._take(pod)
        self._publish()
        return pods.metadata.resource_version

    def update(self, pod: Pod) -> None:
        self._take(pod)
        self._publish()

    def remove(self, pod: Pod) -> None:
        self._forget(pod.metadata.name)
        self._publish()

    async def follow_keys(self) -> None:
        """Admit pods as their keys arrive. The kubelet can bring a key's file a minute or two after the first pod."""
        while True:
            await asyncio.sleep(KEYS_REREAD_AFTER)
            if self._keyring.refresh():
                for name in self.endpoints.keyless:
                    self.update(self._pods[name])

    def _take(self, pod: Pod) -> None:
        name, before = pod.metadata.name, self._forget(pod.metadata.name)
        if not pod.is_engine_of(self._config.cluster):
            return
        self._pods[name] = pod
        if not pod.can_serve or ASLEEP_ANNOTATION in pod.metadata.annotations:
            return
        key_id = pod.key_id or self._keyring.current.id
        # A pod that is in use keeps its key, even if the file goes first.
        key = self._keyring.get(key_id) or next((engine.key for engine in before if engine.key.id == key_id), None)
        self._engines[name] = engines_of(pod, key, self._config) if key else []
        if not key and name not in self.endpoints.keyless:
            log.warning("Pod %s is not used until the router can read its cache key", name)

    def _forget(self, name: str) -> list[Engine]:
        """Drop the pod, and return the engines that it had."""
        self._pods.pop(name, None)
        return self._engines.pop(name, [])

    def _publish(self) -> None:
        annotations = {name: pod.metadata.annotations for name, pod in self._pods.items()}
        marks = {name: each[ASLEEP_ANNOTATION] for name, each in annotations.items() if ASLEEP_ANNOTATION in each}
        self.endpoints.set_pods(
            {name: engines for name, engines in self._engines.items() if engines},
            keyless={name for name, engines in self._engines.items() if not engines},
            asleep={name for name, mark in marks.items() if not mark.startswith(DRAINING)},
            is_sleeping=any(self._pods[name].can_serve for name in marks),
        )
