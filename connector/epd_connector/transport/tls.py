"""This module runs TLS 1.3 over a stream, with certificates derived from the cluster's key and never renewed.

OpenSSL works on memory and never sees the socket, so deadlines and interruptions stay the stream's, and one system call
carries many records.
"""

import contextlib
import datetime
import secrets
import ssl
import tempfile
from collections.abc import Callable, Iterator, Sequence

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, PrivateFormat

from epd_connector.contracts.failures import Reason, TransferError
from epd_connector.contracts.keys import ClusterKey

_FROM = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_NO_END = datetime.datetime(9999, 12, 31, 23, 59, 59, tzinfo=datetime.UTC)  # RFC 5280, 4.1.2.5
BATCH = 512 << 10


def tls_context(key: ClusterKey, *, producer: bool) -> ssl.SSLContext:
    """Return a context that trusts the other side's certificate and no other."""
    mine, theirs = ("producer", "consumer") if producer else ("consumer", "producer")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if producer else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    if producer:
        context.num_tickets = 0
    context.load_verify_locations(cadata=_certificate(key, theirs).decode())

    # Python reads a private key only from a file. This one has no name, and its password never leaves memory.
    password = secrets.token_hex().encode()
    private = _private_key(key, mine).private_bytes(
        Encoding.PEM, PrivateFormat.PKCS8, BestAvailableEncryption(password)
    )
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(private + _certificate(key, mine))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=password)
    return context


def _private_key(key: ClusterKey, side: str) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(key.derive(f"tls {side}"))


def _certificate(key: ClusterKey, side: str) -> bytes:
    private = _private_key(key, side)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"epd {side}")])
    unsigned = x509.CertificateBuilder(name, name, private.public_key(), 1, _FROM, _NO_END)
    return unsigned.sign(private, algorithm=None).public_bytes(Encoding.PEM)


class TlsStream:
    """This encrypts a stream. Its constructor runs the TLS handshake."""

    def __init__(
        self, send: Callable[[list[memoryview]], None], receive: Callable[[memoryview], int], context: ssl.SSLContext
    ) -> None:
        self._send, self._receive = send, receive
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._arrived = memoryview(bytearray(BATCH))
        self._tls = context.wrap_bio(self._incoming, self._outgoing, context.protocol == ssl.PROTOCOL_TLS_SERVER)
        with _errors_as(Reason.WRONG_KEY):
            while not self._has_shaken_hands():
                self._flush()
                self._fill()
        self._flush()

    def send_bytes(self, buffers: Sequence[memoryview]) -> None:
        with _errors_as(Reason.BAD_MESSAGE):
            for rest in buffers:
                while rest:
                    rest = rest[self._tls.write(rest[:BATCH]) :]
                    if self._outgoing.pending >= BATCH:
                        self._flush()
        self._flush()

    def receive_into(self, buffers: Sequence[memoryview]) -> None:
        """A record reaches the buffers only once it has proved whole."""
        with _errors_as(Reason.BAD_MESSAGE):
            for rest in buffers:
                while rest:
                    try:
                        size = self._tls.read(min(len(rest), BATCH), rest)
                    except ssl.SSLWantReadError:
                        self._fill()
                        continue
                    if not size:
                        raise TransferError(Reason.PEER_LOST, "the peer closed the connection")
                    rest = rest[size:]  # type: ignore[index]

    def _has_shaken_hands(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def _flush(self) -> None:
        self._send([memoryview(self._outgoing.read())])

    def _fill(self) -> None:
        self._incoming.write(self._arrived[: self._receive(self._arrived)])


@contextlib.contextmanager
def _errors_as(reason: Reason) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        raise TransferError(reason, f"TLS failed: {error}") from error
