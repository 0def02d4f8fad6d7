"""The cluster's key, and the separate keys that each use derives from it."""

import os
from typing import Self

from blake3 import blake3

KEY_VARIABLE = "EPD_CACHE_KEY"
MIN_KEY_LENGTH = 16


class ClusterKey:
    def __init__(self, secret: str) -> None:
        # A Secret made from a file or by `echo` ends in a newline on one side only all too easily.
        self._secret = os.fsencode(secret.strip())
        if len(self._secret) < MIN_KEY_LENGTH:
            raise ValueError(
                f"{KEY_VARIABLE} must hold the cluster's key, of at least {MIN_KEY_LENGTH} characters; "
                "`openssl rand -hex 32` makes one"
            )

    @classmethod
    def from_environment(cls) -> Self:
        return cls(os.environ.get(KEY_VARIABLE, ""))

    def derive(self, purpose: str) -> bytes:
        """32 bytes that reveal nothing about the key or about those of another purpose."""
        return blake3(self._secret, derive_key_context=f"epd.dev {purpose}").digest()

    def engine_token(self) -> str:
        """The bearer token that engines demand of HTTP callers."""
        return self.derive("engine api").hex()

    def operator_token(self) -> str:
        """The bearer token that routers demand of the operator."""
        return self.derive("operator api").hex()

    def id(self) -> str:
        """A name for the key that may be public."""
        return self.derive("key id")[:8].hex()
