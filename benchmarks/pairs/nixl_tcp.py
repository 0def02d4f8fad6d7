"""NIXL over UCX, with memory registered and descriptors prepared beforehand, as vLLM has them.

Both sides poll on their main threads. With `threads`, they also have a progress thread and that many workers.
"""

from multiprocessing.connection import Connection

import numpy
from nixl import nixl_agent, nixl_agent_config

from benchmarks.pairs.work import Arena, Work


class _Side:
    def __init__(self, work: Work, channel: Connection, push: bool, threads: int = 0) -> None:
        side = "producer" if isinstance(self, Producer) else "consumer"
        self._channel, self._push, self._arena = channel, push, Arena(work, side)
        self._agent = agent = nixl_agent(side, nixl_agent_config(enable_prog_thread=bool(threads), num_threads=threads))
        agent.register_memory([(self._arena.words.ctypes.data, self._arena.words.nbytes, 0, "")], "DRAM")
        pages = [(address, work.piece, 0) for address in self._arena.addresses()]
        channel.send((agent.get_agent_metadata(), pages))
        metadata, theirs = channel.recv()
        self._local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", pages, "DRAM")
        self._remote = agent.prep_xfer_dlist(agent.add_remote_agent(metadata), theirs, "DRAM")
        self._all = numpy.arange(work.count, dtype=numpy.int32)

    def _move(self, operation: str) -> None:
        handle = self._agent.make_prepped_xfer(operation, self._local, self._all, self._remote, self._all, b"done")
        state = self._agent.transfer(handle)
        while state == "PROC":
            state = self._agent.check_xfer_state(handle)
        if state != "DONE":
            raise RuntimeError(f"NIXL's transfer ended as {state}")
        self._agent.release_xfer_handle(handle)

    def _until_told(self) -> None:
        while not self._agent.get_new_notifs():
            pass


class Producer(_Side):
    def prepare(self, number: int) -> None:
        self._arena.fill(number)

    def serve(self) -> None:
        if self._push:
            self._channel.recv_bytes()
            self._move("WRITE")
        else:
            self._until_told()


class Consumer(_Side):
    def fetch(self, _: int) -> None:
        if self._push:
            self._channel.send_bytes(b"?")
            self._until_told()
        else:
            self._move("READ")

    def check(self, number: int) -> None:
        for _ in range(100):  # the producer may still wait for an acknowledgement
            self._agent.get_new_notifs()
        self._arena.check(number)
