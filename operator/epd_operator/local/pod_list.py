"""This module publishes the pods in the file that the router reads in place of the API server."""

import asyncio
import json
import os
from collections.abc import Sequence
from pathlib import Path

from epd_operator.local import console
from epd_operator.local.objects import Manifest
from epd_operator.local.plan import Container, Pod


class PodList:
    """The list tracks which pods are ready, and rewrites its file whenever that changes."""

    def __init__(self, pods: Sequence[Pod], file: Path) -> None:
        self._pods = pods
        self._file = file
        self._ready: set[tuple[str, str]] = set()
        self._changed = asyncio.Event()
        self._publish()

    def set_ready(self, pod: Pod, container: Container, ready: bool) -> None:
        was_ready = self._is_ready(pod)
        (self._ready.add if ready else self._ready.discard)((pod.name, container.name))
        if self._is_ready(pod) != was_ready:
            self._publish()
            self._changed.set()
            console.progress(f"{pod.name} is {'ready' if ready else 'not ready'}")

    async def until_ready(self, pods: Sequence[Pod]) -> None:
        while not all(map(self._is_ready, pods)):
            self._changed.clear()
            await self._changed.wait()

    def _is_ready(self, pod: Pod) -> bool:
        return all((pod.name, container.name) in self._ready for container in pod.containers)

    def _publish(self) -> None:
        draft = self._file.with_suffix(".new")
        pods = {"apiVersion": "v1", "kind": "PodList", "items": list(map(self._item, self._pods))}
        draft.write_bytes(os.fsencode(json.dumps(pods, ensure_ascii=False)))
        draft.replace(self._file)

    def _item(self, pod: Pod) -> Manifest:
        condition = {"type": "Ready", "status": str(self._is_ready(pod))}
        return {
            "metadata": pod.metadata,
            "spec": {"containers": [{"name": name, "ports": ports} for name, ports in pod.ports.items()]},
            "status": {"phase": "Running", "podIP": pod.address, "conditions": [condition]},
        }
