"""Mooncake's transfer engine between buffers that are already registered, without vLLM's control messages."""

from multiprocessing.connection import Connection

from mooncake.engine import TransferEngine

from benchmarks.pairs.work import HOST, Arena, Work


class _Side:
    def __init__(self, work: Work, channel: Connection, push: bool) -> None:
        self._channel, self._push = channel, push
        self._arena = Arena(work, "producer" if isinstance(self, Producer) else "consumer")
        self._engine = TransferEngine()
        _succeed(self._engine.initialize(HOST, "P2PHANDSHAKE", "tcp", ""))
        _succeed(self._engine.register_memory(self._arena.words.ctypes.data, self._arena.words.nbytes))
        channel.send((f"{HOST}:{self._engine.get_rpc_port()}", self._arena.addresses()))
        session, theirs = channel.recv()
        self._batch = session, self._arena.addresses(), theirs, [work.piece] * work.count


class Producer(_Side):
    def prepare(self, number: int) -> None:
        self._arena.fill(number)

    def serve(self) -> None:
        if self._push:
            self._channel.recv_bytes()
            _succeed(self._engine.batch_transfer_sync_write(*self._batch))
            self._channel.send_bytes(b"!")


class Consumer(_Side):
    def fetch(self, _: int) -> None:
        if self._push:
            self._channel.send_bytes(b"?")
            self._channel.recv_bytes()
        else:
            _succeed(self._engine.batch_transfer_sync_read(*self._batch))

    def check(self, number: int) -> None:
        self._arena.check(number)


def _succeed(status: int) -> None:
    if status:
        raise RuntimeError(f"Mooncake failed with status {status}")
