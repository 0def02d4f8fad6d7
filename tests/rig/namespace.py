"""A network namespace that has only loopback, for servers that insist on listening on every interface."""

import fcntl
import socket
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager

from rig.paths import CHECKOUT
from rig.requirements import in_network_of, unshare

_SET_INTERFACE_FLAGS = 0x8914
_UP = 0x1


class Namespace:
    def __init__(self, pid, channel):
        self._pid = pid
        self._channel = channel
        self._asking = threading.Lock()

    def inside(self, argv):
        return in_network_of(self._pid, argv)

    def new_socket(self):
        """A socket stays in the namespace that it was made in, whoever holds it."""
        with self._asking:
            self._channel.send(b"?")
            _, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        assert descriptors, "the network namespace is gone"
        return socket.socket(fileno=descriptors[0])


class Machine:
    """No namespace."""

    def inside(self, argv):
        return argv

    def new_socket(self):
        return socket.socket()


@contextmanager
def private_network():
    ours, theirs = socket.socketpair()
    argv = unshare("--net", sys.executable, "-m", __name__)
    with theirs:
        holder = subprocess.Popen(argv, stdin=theirs, cwd=CHECKOUT / "tests")
    with holder, ours:
        ours.settimeout(60)
        namespace = Namespace(holder.pid, ours)
        # Until the holder answers, it may still be in the machine's network.
        namespace.new_socket().close()
        yield namespace


def _hold():
    """Runs in the namespace, and hands out sockets until the test's end of the channel closes."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    with socket.socket(fileno=sys.stdin.fileno()) as channel:
        while channel.recv(1):
            with socket.socket() as made:
                socket.send_fds(channel, [b"!"], [made.fileno()])


if __name__ == "__main__":
    _hold()
