"""This module tells a follower whether its leader is still there."""

import contextlib
import ipaddress
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from epd_connector.pod.entrypoint import say

_LEADER_POLL_PERIOD = 0.25
_ESTABLISHED = "01"

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class Leader:
    """A leader counts as alive while this pod has a connection to it. Its name leaves DNS when it is told to stop."""

    def __init__(self, host: str, wait: float) -> None:
        self._host, self._wait = host, wait
        self._addresses: set[_Address] = set()
        self.is_found = False

    def look_up(self) -> None:
        """DNS may at first have no answer, or that for the pod that this leader replaces."""
        with contextlib.suppress(OSError):
            self._addresses |= {ipaddress.ip_address(each[4][0]) for each in socket.getaddrinfo(self._host, None)}
        self.is_found = self._is_connected()

    def outlast(self) -> None:
        deadline = time.monotonic() + self._wait
        if self._is_connected():
            say(f"waiting up to {self._wait:g} s for the leader to stop")
        while self._is_connected() and time.monotonic() < deadline:
            time.sleep(_LEADER_POLL_PERIOD)

    def _is_connected(self) -> bool:
        return not self._addresses.isdisjoint(_connected_addresses())


def _connected_addresses() -> Iterator[_Address]:
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, _, remote, state, *_ = line.split()
            if state == _ESTABLISHED:
                # The kernel prints an address as 32-bit numbers in the machine's byte order.
                words = struct.iter_unpack(">I", bytes.fromhex(remote.partition(":")[0]))
                address = ipaddress.ip_address(b"".join(struct.pack("=I", *word) for word in words))
                yield getattr(address, "ipv4_mapped", None) or address
