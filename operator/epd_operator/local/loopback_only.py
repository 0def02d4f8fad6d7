"""This module keeps an engine's listeners on loopback. `epd run` gives it to each engine as its `sitecustomize`.

PyTorch's store listens on every address, whichever host it is given, and vLLM's event publishers bind only to `*`.
Neither has a setting for that, and neither asks for a key. This runs in the engine's Python, in each of its processes,
so it needs only the standard library and changes a module only when something else imports it.
"""

import errno
import importlib.util
import os
import socket
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_STORE_PARAMETERS = "host_name port world_size is_master timeout wait_for_workers multi_tenant master_listen_fd"


def _bind_stores_to_their_host(distributed: ModuleType) -> None:
    original = distributed.TCPStore.__init__

    def start(store: object, *args: Any, **named: Any) -> None:
        given = dict(zip([*_STORE_PARAMETERS.split(), "use_libuv"], args, strict=False), **named)
        if given.get("is_master") and given.get("master_listen_fd") is None:
            host = given["host_name"]
            try:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                listener = socket.create_server((host, given["port"]), family=family, backlog=socket.SOMAXCONN)
            except OSError as error:
                # PyTorch cannot have a taken port either. It shares its own server there, or raises its own error.
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                given.update(port=listener.getsockname()[1], master_listen_fd=listener.detach())
        original(store, **given)

    distributed.TCPStore.__init__ = start


def _bind_wildcards_to_the_pod(zmq: ModuleType) -> None:
    original = zmq.Socket.bind

    def bind(self: object, addr: str) -> object:
        host, _, port = addr.rpartition(":")
        if host in ("tcp://*", "tcp://0.0.0.0", "tcp://[::]"):
            addr = f"tcp://{os.environ['VLLM_HOST_IP']}:{port}"
        return original(self, addr)

    zmq.Socket.bind = bind


class _AfterImport:
    """This finder has a module found as usual, and changes it once it has run."""

    def __init__(self, changes: dict[str, Callable[[ModuleType], None]]) -> None:
        self._changes = changes

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._changes:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                self._changes[name](module)

            spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


def _run_the_one_that_this_hides() -> None:
    spec = PathFinder.find_spec(__name__, [entry for entry in sys.path if Path(entry) != Path(__file__).parent])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(
        0, _AfterImport({"torch.distributed": _bind_stores_to_their_host, "zmq": _bind_wildcards_to_the_pod})
    )
    _run_the_one_that_this_hides()
