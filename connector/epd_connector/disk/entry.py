"""This module is format 1: how an entry is named, and what its file holds. Every later release must still read it."""

import json
import mmap
import os
import re
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from epd_connector.contracts.keys import ClusterKey, Identity
from epd_connector.disk.faults import DiskError, Fault

FORMAT = 1
PART = ".part"
FILE_NAME = re.compile(rf"[0-9a-f]{{8}}-[0-9a-f]{{32}}({re.escape(PART)})?")

_MAGIC = b"EPDENTRY"
_HEADER = struct.Struct("<8sIQ32s12s")  # magic, format, length, salt, nonce
_TAG_SIZE = 16
_PIECE = 1 << 20

Guard = Callable[[], AbstractContextManager[object]]
"""Entered around each use of the caller's memory, and never around I/O. It raises once the caller has given up."""


def file_size(length: int) -> int:
    return _HEADER.size + length + _TAG_SIZE


class _Scratch(threading.local):
    def __init__(self) -> None:
        # Anonymous pages, as the kernel copies fastest between aligned buffers. Older ciphers want a block to spare.
        self.memory = memoryview(mmap.mmap(-1, _PIECE + _TAG_SIZE, flags=mmap.MAP_PRIVATE))


_scratch = _Scratch()


class Namespace:
    """A namespace names and encrypts the entries of one identity under one key. Nobody else can name or read them."""

    def __init__(self, key: ClusterKey, identity: Identity) -> None:
        described = json.dumps([FORMAT, dict(identity)], sort_keys=True, separators=(",", ":")).encode()
        secret = blake3(described, key=key.derive("disk store")).digest(68)
        self._naming, self._sealing = secret[:32], secret[32:64]
        self.prefix = f"{secret[64:].hex()}-"

    def name(self, key: bytes) -> str:
        return self.prefix + blake3(key, key=self._naming).hexdigest(16)

    def seal(self, name: str, parts: Sequence[memoryview], file: BinaryIO, guard: Guard) -> None:
        salt, nonce = os.urandom(32), os.urandom(12)
        with guard():
            sizes = [len(part) for part in parts]
        header = _HEADER.pack(_MAGIC, FORMAT, sum(sizes), salt, nonce)
        cipher, scratch = self._cipher(name, salt, nonce).encryptor(), _scratch.memory
        cipher.authenticate_additional_data(header)
        file.write(header)
        for part, size in zip(parts, sizes, strict=True):
            for start in range(0, size, _PIECE):
                with guard():
                    count = cipher.update_into(part[start : start + _PIECE], scratch)
                file.write(scratch[:count])
        cipher.finalize()
        file.write(cipher.tag)

    def unseal(self, name: str, file: BinaryIO, allocate: Callable[[int], memoryview], guard: Guard) -> None:
        """If this raises, what `allocate` returned holds bytes that must not be used."""
        header = file.read(_HEADER.size)
        magic, version, length, salt, nonce = _HEADER.unpack(header.ljust(_HEADER.size))
        if (magic, version, file_size(length)) != (_MAGIC, FORMAT, os.fstat(file.fileno()).st_size):
            raise DiskError(Fault.CORRUPT, f"{name} has a damaged header, or is not of the length that it gives")
        with guard():
            target = allocate(length)
        cipher, scratch = self._cipher(name, salt, nonce).decryptor(), _scratch.memory
        cipher.authenticate_additional_data(header)
        for start in range(0, length, _PIECE):
            piece = scratch[: min(_PIECE, length - start)]
            file.readinto(piece)  # type: ignore[attr-defined]  # a file that shrinks meanwhile fails at the tag
            with guard():
                cipher.update_into(piece, target[start : start + _PIECE])
        try:
            cipher.finalize_with_tag(file.read(_TAG_SIZE))
        except (InvalidTag, ValueError):
            raise DiskError(Fault.CORRUPT, f"{name} was changed, or was written under another name") from None

    def _cipher(self, name: str, salt: bytes, nonce: bytes) -> Cipher[modes.GCM]:
        """A key for each file binds it to its name, and keeps any number of files within GCM's limits."""
        return Cipher(algorithms.AES(blake3(salt + name.encode(), key=self._sealing).digest()), modes.GCM(nonce))
