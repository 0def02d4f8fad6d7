"""Loopback addresses for pods, and the port that stands for the Service."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from epd_operator.local.objects import CannotRun

SERVICE_HOST = "127.0.0.1"
_MAX_PODS = 250


def pod_address(service_port: int, index: int) -> str:
    """The Service's port is spelt into the address, so runs that can coexist never share one."""
    if index >= _MAX_PODS:
        raise CannotRun(f"more than {_MAX_PODS} pods do not fit on one machine; lower the replicas")
    return f"127.{service_port >> 8}.{service_port & 0xFF}.{index + 2}"


def is_taken(host: str, port: int) -> bool:
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # connections of an earlier run may linger
        try:
            trial.bind((host, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise CannotRun(f"cannot listen on {host}:{port}: {error.strerror}") from None
            return True
    return False


@contextmanager
def reserve(service_port: int) -> Iterator[None]:
    """Keep other runs off the port, and so off the pods' addresses, though the router binds it only later."""
    taken = CannotRun(f"port {service_port} of {SERVICE_HOST} is in use; choose another with --port")
    if is_taken(SERVICE_HOST, service_port):
        raise taken
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as lock:
        try:
            lock.bind(f"\0epd-run-{service_port}")  # an abstract name ends with its process, however that ends
        except OSError:
            raise taken from None
        yield
