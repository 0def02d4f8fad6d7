"""Which engines can take requests now."""

import asyncio
import logging
from collections.abc import Callable, Iterator

import msgspec

from epd_connector.contracts.router_api import ASLEEP_ANNOTATION, DRAINING
from epd_connector.contracts.router_config import Config
from epd_router.discovery.pods import Pod, PodList, engines_of
from epd_router.engine_client.engine import Description, Engine
from epd_router.engine_client.keyring import HeldKey, Keyring

KEYS_REREAD_AFTER = 1.0

log = logging.getLogger(__name__)


class EndpointRegistry:
    """The engines that are ready, not terminating, awake and not left out, whose key and description are known."""

    def __init__(self, config: Config, keyring: Keyring) -> None:
        self._config, self.keyring = config, keyring
        self._found: dict[str, list[Engine]] = {}
        """By pod, as Kubernetes lists them."""
        self._descriptions: dict[Engine, Description] = {}
        """By each pod's first engine."""
        self._first_weights: dict[str, str] = {}
        self._pods: dict[str, list[Engine]] = {}
        """Those found that have a description, with it filled in."""
        self.silent: set[str] = set()
        """The pods that were asked for their description in vain."""
        self._engines: set[Engine] = set()
        self._usable: list[Engine] = []
        self.keyless: dict[str, Pod] = {}
        self.left_out: set[str] = set()
        self.asleep: set[str] = set()
        """The pods that no call may reach."""
        self._marked: dict[str, bool] = {}
        """Those too that drain before a sleep, and whether each would otherwise serve."""
        self.changed = asyncio.Event()
        self.is_listed = False
        self.encoder_changes = 0
        self.on_leave: list[Callable[[str], None]] = []

    @property
    def is_sleeping(self) -> bool:
        return any(self._marked.values())

    def engines(self) -> list[Engine]:
        return self._usable

    def every_engine(self) -> Iterator[Engine]:
        """Also those that are left out."""
        return iter(self._engines)

    def names(self) -> list[str]:
        """Of every pod that is ready, awake and not terminating."""
        return sorted([*self._found, *self.keyless])

    @property
    def is_joining(self) -> bool:
        """Whether a pod is ready and about to be described."""
        return len(self._found) > len(self._pods) + len(self.silent)

    def undescribed(self) -> list[Engine]:
        return [engines[0] for name, engines in self._found.items() if name not in self._pods]

    def describe(self, engine: Engine, description: Description) -> None:
        self._descriptions[engine] = description
        self._set(self._found)

    def mark_silent(self, engine: Engine) -> None:
        self.silent.add(engine.name)
        self._set(self._found)

    def has(self, engine: Engine) -> bool:
        return engine in self._engines

    def has_pod(self, name: str) -> bool:
        return name in self._pods

    def leave_out(self, name: str) -> None:
        self.left_out.add(name)
        self._set(self._found)

    def take_back(self, name: str) -> None:
        self.left_out.discard(name)
        self._set(self._found)

    def replace(self, pod_list: bytes) -> str:
        """Take a whole PodList, and return its resource version."""
        pods = msgspec.json.decode(pod_list, type=PodList)
        items = pods.items or ()
        names = {pod.metadata.name for pod in items}
        self.keyless = {name: pod for name, pod in self.keyless.items() if name in names}
        for gone in self._marked.keys() - names:
            self._forget_mark(gone)
        self._set({pod.metadata.name: engines for pod in items if (engines := self._admit(pod))})
        self.is_listed = True
        return pods.metadata.resource_version

    def update(self, pod: Pod) -> None:
        if engines := self._admit(pod):
            self._set({**self._found, pod.metadata.name: engines})
        else:
            self._drop(pod.metadata.name)

    def remove(self, pod: Pod) -> None:
        self.keyless.pop(pod.metadata.name, None)
        self._forget_mark(pod.metadata.name)
        self._drop(pod.metadata.name)

    async def follow_keys(self) -> None:
        """The kubelet can bring a key's file a minute or two after the first pod that uses it."""
        while True:
            await asyncio.sleep(KEYS_REREAD_AFTER)
            if self.keyring.refresh():
                for pod in list(self.keyless.values()):
                    self.update(pod)

    def _forget_mark(self, name: str) -> None:
        self.asleep.discard(name)
        self._marked.pop(name, None)

    def _drop(self, gone: str) -> None:
        self._set({name: engines for name, engines in self._found.items() if name != gone})

    def _set(self, found: dict[str, list[Engine]]) -> None:
        firsts = {engines[0] for engines in found.values()}
        fingerprints = {engine.fingerprint for engine in firsts}
        self._descriptions = {engine: told for engine, told in self._descriptions.items() if engine in firsts}
        self._first_weights = {name: weights for name, weights in self._first_weights.items() if name in fingerprints}
        pods = {name: self._described(engines) for name, engines in found.items() if engines[0] in self._descriptions}
        self._found, self.silent = found, self.silent & (found.keys() - pods.keys())
        for name, (engine, *_) in self._pods.items():
            if pods.get(name) != self._pods[name]:
                log.info("%s pod %s left", engine.role, name)
                for tell in self.on_leave:
                    tell(name)
        for name, (engine, *_) in pods.items():
            if self._pods.get(name) != pods[name]:
                log.info("%s pod %s joined at %s", engine.role, name, engine.authority)
        usable = [engine for name, engines in pods.items() if name not in self.left_out for engine in engines]
        self.encoder_changes += any(engine.role == "encoder" for engine in set(usable) ^ set(self._usable))
        self._pods, self._usable = pods, usable
        self._engines = {engine for engines in pods.values() for engine in engines}
        self.changed.set()
        self.changed.clear()

    def _described(self, engines: list[Engine]) -> list[Engine]:
        """Set apart a pod whose weights are not those of the first of its fingerprint.

        A branch or a folder can change under one name, and Mooncake and NIXL would move caches between the two. An
        engine that does not say what it has loaded may have any commit of a branch, so it gets no peer that does.
        """
        description, fingerprint = self._descriptions[engines[0]], engines[0].fingerprint
        weights, can_move = description.loaded.weights, engines[0].moving_revision is not None
        if weights and (can_move or weights != self._first_weights.setdefault(fingerprint, weights)):
            fingerprint += f"/{weights}"
        return [msgspec.structs.replace(one, fingerprint=fingerprint, description=description) for one in engines]

    def _admit(self, pod: Pod) -> list[Engine]:
        name = pod.metadata.name
        was_keyless = self.keyless.pop(name, None)
        if not pod.is_engine_of(self._config.cluster):
            return []
        self._forget_mark(name)
        if (mark := pod.metadata.annotations.get(ASLEEP_ANNOTATION)) is not None:
            if not mark.startswith(DRAINING):
                self.asleep.add(name)
            self._marked[name] = pod.can_serve
            return []
        if not pod.can_serve:
            return []
        if key := self._key_of(pod):
            return engines_of(pod, key, self._config)
        if not was_keyless:
            log.warning("Pod %s is not used until the router can read its cache key", name)
        self.keyless[name] = pod
        return []

    def _key_of(self, pod: Pod) -> HeldKey | None:
        """A pod that is in use keeps its key, even if the file goes first."""
        key_id = pod.key_id or self.keyring.current.id
        in_use = (engine.key for engine in self._found.get(pod.metadata.name, ()) if engine.key.id == key_id)
        return self.keyring.get(key_id) or next(in_use, None)
