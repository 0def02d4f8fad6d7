"""What processes listen on, in whichever network namespace they are."""

import ipaddress
import struct
from contextlib import suppress
from pathlib import Path

_LISTENING = "0A"


def listening(process):
    """The address and port of each of its listening TCP sockets."""
    folder, own, found = Path(f"/proc/{process.pid}"), set(), set()
    for descriptor in (folder / "fd").iterdir():
        with suppress(FileNotFoundError):
            own.add(str(descriptor.readlink()))
    for table in (folder / "net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == _LISTENING and f"socket:[{row[9]}]" in own:
                address, port = row[1].split(":")
                found.add((_address(address), int(port, 16)))
    return found


def _address(text):
    words = [int(text[start : start + 8], 16) for start in range(0, len(text), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return getattr(address, "ipv4_mapped", None) or address
