"""Both ends of a new link prove the cluster's key, and only then compare identities.

    producer -> consumer   magic, wire version, whether it encrypts, nonce
    consumer -> producer   nonce, HMAC over both nonces
    producer -> consumer   its own HMAC, or zeros for a wrong key
    both, if they encrypt  the handshake of TLS 1.3, inside which the rest travels
    consumer -> producer   Hello
    producer -> consumer   Welcome or Refusal

Until the key is proved, each side reads a fixed number of bytes and decodes nothing. Neither follows the
other's choice to encrypt, so nobody between them can turn it off.
"""

import hmac
import secrets
import ssl
import struct
from dataclasses import dataclass

from epd_connector.contracts.failures import Reason, TransferError
from epd_connector.contracts.keys import KEY_VARIABLE, ClusterKey
from epd_connector.transport.identity import Identity, differences
from epd_connector.transport.link import Link
from epd_connector.transport.messages import WIRE_VERSION, Hello, Refusal, Welcome

_MAGIC = b"EPD\0"
_SIZE = 32
_PREAMBLE = struct.Struct("!4sH")
"""The same in every wire version."""
_CHALLENGE = struct.Struct(f"!?{_SIZE}s")


@dataclass(frozen=True)
class Credentials:
    key: ClusterKey
    identity: Identity
    tls: ssl.SSLContext | None = None


def greet_consumer(link: Link, credentials: Credentials, welcome: Welcome) -> None:
    mine = secrets.token_bytes(_SIZE)
    greeting = _PREAMBLE.pack(_MAGIC, WIRE_VERSION) + _CHALLENGE.pack(credentials.tls is not None, mine)
    link.send_bytes([memoryview(greeting)])
    answer = link.receive_exactly(2 * _SIZE)
    nonces = mine + answer[:_SIZE]
    if not hmac.compare_digest(answer[_SIZE:], _proof(credentials.key, b"consumer", nonces)):
        link.send_bytes([memoryview(bytes(_SIZE))])
        raise TransferError(Reason.WRONG_KEY, f"the caller does not have this engine's {KEY_VARIABLE}")
    link.send_bytes([memoryview(_proof(credentials.key, b"producer", nonces))])
    if credentials.tls:
        link.encrypt(credentials.tls)

    if difference := differences(credentials.identity, link.receive(Hello).identity):
        error = TransferError(Reason.WRONG_IDENTITY, difference)
        link.send(Refusal(error.reason, error.detail))
        raise error
    link.send(welcome)


def greet_producer(link: Link, credentials: Credentials) -> Welcome:
    magic, version = _PREAMBLE.unpack(link.receive_exactly(_PREAMBLE.size))
    if magic != _MAGIC:
        raise TransferError(Reason.BAD_MESSAGE, "something other than a bundled connector listens on that port")
    if version != WIRE_VERSION:
        raise TransferError(Reason.WRONG_VERSION, f"the producer speaks wire version {version}, not {WIRE_VERSION}")
    encrypts, theirs = _CHALLENGE.unpack(link.receive_exactly(_CHALLENGE.size))
    if difference := differences({"encrypt": str(encrypts)}, {"encrypt": str(credentials.tls is not None)}):
        raise TransferError(Reason.WRONG_IDENTITY, difference)
    mine = secrets.token_bytes(_SIZE)
    link.send_bytes([memoryview(mine + _proof(credentials.key, b"consumer", theirs + mine))])
    if not hmac.compare_digest(link.receive_exactly(_SIZE), _proof(credentials.key, b"producer", theirs + mine)):
        raise TransferError(Reason.WRONG_KEY, f"the producer has another {KEY_VARIABLE}")
    if credentials.tls:
        link.encrypt(credentials.tls)

    link.send(Hello(dict(credentials.identity)))
    return link.receive(Welcome)


def _proof(key: ClusterKey, side: bytes, nonces: bytes) -> bytes:
    return hmac.digest(key.derive("data link"), side + nonces, "sha256")
