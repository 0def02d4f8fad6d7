"""This checks clients' API keys against a file that can change while the router runs."""

import hashlib
import hmac
import logging
import time
from pathlib import Path

from epd_router.errors import ApiError

REREAD_AFTER = 1.0

log = logging.getLogger(__name__)


class ApiKeys:
    """This holds the digests of the file's keys, one a line, and reads the file at most once a second."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._digests: list[bytes] | None = None
        self._read()

    def check(self, authorization: str) -> None:
        """Raise 401 unless the header has a key. All digests are compared, so the time shows nothing of a key."""
        if time.monotonic() > self._read_at + REREAD_AFTER:
            self._read()
        scheme, _, key = authorization.partition(" ")
        given = hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()
        if not sum(hmac.compare_digest(given, known) for known in self._digests or ()) or scheme.lower() != "bearer":
            raise ApiError.of(401, "This server needs an API key, in the header Authorization: Bearer KEY")

    def _read(self) -> None:
        """Read the file. A Secret's volume is in memory, so this does not block. Without keys nobody gets in."""
        self._read_at = time.monotonic()
        try:
            lines = self._file.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
        except OSError:
            lines = []
        digests = [hashlib.sha256(key).digest() for line in lines if (key := line.strip())]
        if digests != self._digests:
            self._digests = digests
            if digests:
                log.info("Accepting %d API keys", len(digests))
            else:
                log.error("Refusing every request, because %s holds no API key or cannot be read", self._file)
