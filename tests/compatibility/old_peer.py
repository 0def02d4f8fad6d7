"""A consumer of wire version 3, without any of the product's code."""

import hmac
import socket
import struct
from contextlib import contextmanager

import msgspec
import zmq
from zmq.utils import z85

from compatibility.pins import old_key


class OldConsumer:
    def __init__(self, connection):
        self._connection = connection

    def read(self, size):
        data = b""
        while len(data) < size:
            data += (more := self._connection.recv(size - len(data)))
            assert more, "the producer closed the link"
        return data

    def ask(self, *message):
        body = msgspec.msgpack.encode(message)
        self._connection.sendall(struct.pack("!I", len(body)) + body + bytes(-(4 + len(body)) % 128))
        (size,) = struct.unpack("!I", self.read(4))
        return msgspec.msgpack.decode(self.read(size + -(4 + size) % 128)[:size])

    def prove_the_key(self):
        assert self.read(7) == b"EPD\0\0\3\0", "the magic, version 3 and no encryption"
        key = bytes.fromhex(old_key("data link"))
        nonces = self.read(32) + (mine := bytes(range(32)))
        self._connection.sendall(mine + hmac.digest(key, b"consumer" + nonces, "sha256"))
        assert self.read(32) == hmac.digest(key, b"producer" + nonces, "sha256")


@contextmanager
def old_consumer(host, port):
    with socket.create_connection((host, port), timeout=30) as connection:
        consumer = OldConsumer(connection)
        consumer.prove_the_key()
        yield consumer


def curve_secret(side):
    return z85.encode(bytes.fromhex(old_key(f"control {side}")))


def release(peer, lease):
    with zmq.Context() as context, context.socket(zmq.PUSH) as control:
        control.curve_secretkey, control.linger = curve_secret("consumer"), 30_000
        control.curve_publickey = zmq.curve_public(curve_secret("consumer"))
        control.curve_serverkey = zmq.curve_public(curve_secret("producer"))
        control.connect(f"tcp://{peer['host']}:{peer['control']}")
        control.send(msgspec.msgpack.encode(["Release", lease]))
