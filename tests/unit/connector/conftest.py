import socket
import time
from contextlib import closing, contextmanager

import pytest

from epd_connector.transport.link import Link


@pytest.fixture(scope="session")
def linked():
    """Makes the two ends of a link, without the handshake."""

    @contextmanager
    def ends():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            sockets = socket.create_connection(listener.getsockname()), listener.accept()[0]
        near, far = (Link(each, time.monotonic() + 30) for each in sockets)
        with closing(near), closing(far):
            yield near, far

    return ends
