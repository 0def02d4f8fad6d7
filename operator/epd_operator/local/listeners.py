"""Nothing that `epd run` starts may be reached from another machine, as vLLM's inner sockets ask for no key."""

import fcntl
import os
import shutil
import socket
import struct
from collections.abc import Mapping
from pathlib import Path

from epd_operator.local import loopback_only
from epd_operator.local.objects import CannotRun

_MOONCAKES_OWN = ("MC_FORCE_TCP", "MC_FORCE_HCA")
_GET_FLAGS = 0x8913  # SIOCGIFFLAGS
_INTERFACE = struct.Struct("16sH22x")
_UP, _LOOPBACK = 0x1, 0x8


def kept_on_loopback(environment: Mapping[str, str], variables: Mapping[str, str], temporary: Path) -> dict[str, str]:
    """Returns a process's environment with what keeps an engine on loopback. `variables` are its container's own."""
    if "VLLM_HOST_IP" not in variables:
        return dict(environment)
    if any(name in variables for name in _MOONCAKES_OWN) and (interfaces := _outer_interfaces()):
        raise CannotRun(
            f"Mooncake listens on every address and asks for no key, and this machine is on a network "
            f"({', '.join(interfaces)}); use the bundled connector, or run this and its clients in a network of their "
            "own, with the model already downloaded: `unshare --map-root-user --net`, then `ip link set lo up`"
        )
    (folder := temporary / "startup").mkdir(exist_ok=True)
    shutil.copyfile(loopback_only.__file__, folder / "sitecustomize.py")
    path = os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))
    return {**environment, "PYTHONPATH": path, "UCX_NET_DEVICES": "lo"}  # NIXL listens on each of UCX's devices


def _outer_interfaces() -> list[str]:
    with socket.socket() as any_socket:
        asked = {name: _INTERFACE.pack(os.fsencode(name), 0) for _, name in socket.if_nameindex()}
        flags = {name: _INTERFACE.unpack(fcntl.ioctl(any_socket, _GET_FLAGS, one))[1] for name, one in asked.items()}
    return [name for name, bits in flags.items() if bits & (_UP | _LOOPBACK) == _UP]
