"""This module holds the cluster's key, from which each use derives a key of its own."""

import os
from collections.abc import Mapping
from typing import Self

from blake3 import blake3

KEY_VARIABLE = "EPD_CACHE_KEY"
MIN_KEY_LENGTH = 16

Identity = Mapping[str, str]
"""Two engines must agree on all of this before one may use the other's cache."""


class ClusterKey:
    """The cluster key is the one secret that a cluster's routers and engines share."""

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
        """Return 32 bytes that reveal nothing about the key or about those of another purpose."""
        return blake3(self._secret, derive_key_context=f"epd.dev {purpose}").digest()

    def engine_token(self) -> str:
        """Return the bearer token that engines demand of HTTP callers."""
        return self.derive("engine api").hex()

    def operator_token(self) -> str:
        """Return the bearer token that routers demand of the operator."""
        return self.derive("operator api").hex()

    def id(self) -> str:
        """Return a name for the key that may be public."""
        return self.derive("key id")[:8].hex()
