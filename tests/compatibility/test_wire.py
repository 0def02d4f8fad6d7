"""Pools keep their runtime image, so an engine's peer may be of any release."""

import hashlib
import socket
import ssl
import time
import typing
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import msgspec

from compatibility.old_peer import old_consumer
from compatibility.pins import KEY, assert_pinned, pinned
from epd_connector.contracts import handoff
from epd_connector.contracts.failures import Reason
from epd_connector.contracts.keys import ClusterKey
from epd_connector.transport import messages
from epd_connector.transport.certificates import tls_context
from epd_connector.transport.handshake import Credentials, greet_consumer
from epd_connector.transport.link import Link

VALUES = {
    "Hello": {"identity": {"vllm": "0.35.0"}},
    "Welcome": {"heads": (4, 2)},
    "Refusal": {"reason": Reason.EVICTED, "detail": "gone"},
    "ReadItem": {"identifier": "uuid:a", "unoffered": True},
    "Item": {"rows": 300, "width": 3584, "dtype": "bfloat16"},
    "ReadPages": {"reader": "r", "lease": "l", "prompt": "p", "positions": ((0, 2),), "heads": ((1, 3),)},
    "Pages": {"size": 1 << 33},
    "Renew": {"lease": "l"},
    "Release": {"lease": "l"},
}
PURPOSES = ("engine api", "operator api", "key id", "media identity", "disk store", "data link")
PEER = {"host": "127.0.0.1", "control": 5600, "data": 5601}


def certificates(key):
    """What each side shows the other."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    consumer = tls_context(key, producer=False).wrap_bio(back, there)
    producer = tls_context(key, producer=True).wrap_bio(there, back, server_side=True)
    for end in (consumer, producer) * 2:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return {"producer": consumer.getpeercert(True), "consumer": producer.getpeercert(True)}


def test_the_same_key_gives_the_same_keys():
    key = ClusterKey(f" {KEY}\n")
    purposes = [*PURPOSES, *(f"{use} {side}" for use in ("control", "tls") for side in ("producer", "consumer"))]
    facts = [f"{purpose}: {key.derive(purpose).hex()}" for purpose in purposes]
    facts += [f"id: {key.id()}", f"engine token: {key.engine_token()}", f"operator token: {key.operator_token()}"]
    facts += [f"{side} certificate: {hashlib.sha256(der).hexdigest()}" for side, der in certificates(key).items()]
    assert_pinned("keys", facts)


def test_each_message_has_its_bytes():
    sent = {kind.__name__: kind(**VALUES.get(kind.__name__, {})) for kind in typing.get_args(messages.Message)}
    facts = [f"message {name} {messages.encode(message).hex()}" for name, message in sent.items()]
    assert_pinned("wire", [f"version {messages.WIRE_VERSION}", *facts])
    recorded = [line.split()[1:] for line in pinned("wire") if line.startswith("message")]
    assert {name: messages.decode(bytes.fromhex(data)) for name, data in recorded} == sent


def test_an_old_consumer_is_welcomed():
    def produce():
        with closing(Link(listener.accept()[0], time.monotonic() + 30)) as link:
            greet_consumer(link, Credentials(ClusterKey(KEY), {"vllm": "0.35.0"}), messages.Welcome((4,)))

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(30)
        producing = pool.submit(produce)
        with old_consumer(*listener.getsockname()) as consumer:
            assert consumer.ask("Hello", {"vllm": "0.35.0"}) == ["Welcome", [4]]
        producing.result()


def test_what_an_old_engine_hands_on_is_read_and_so_is_a_later_ones():
    offer = {"lease": "l", "peer": PEER, "size": 64}
    ticket = {"lease": "l", "peers": [PEER], "tokens": 9, "prompt": "p", "lease_timeout": 60.0}
    report = {"bytes": 64, "seconds": 0.5, "failure": "evicted", "complete": True}
    for read, key, value in (
        (handoff.read_offer, "epd", offer),
        (handoff.read_ticket, "epd", ticket),
        (handoff.read_report, "epd_report", report),
        (lambda params: handoff.read_peers({"epd_peers": [params["one"]]})[0], "one", PEER),
    ):
        assert msgspec.json.decode(msgspec.json.encode(read({key: value}))) == value
        assert read({key: value | {"of a later release": 1}}) == read({key: value})
