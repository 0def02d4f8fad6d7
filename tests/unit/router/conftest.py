"""These fixtures start a real router in front of stand-in engines."""

from contextlib import AsyncExitStack

import pytest

from epd_connector.contracts.labels import ROLES
from rig.router_stack import Stack, pod
from rig.stand_in_engine import listen


@pytest.fixture(autouse=True)
def no_system_certificates(monkeypatch):
    """Loading them would take a third of most tests' time."""
    monkeypatch.setenv("SSL_CERT_FILE", "")


@pytest.fixture
async def exits():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start(exits):
    async def start(*names, fingerprints=None, variables=None, **config):
        stack = Stack(exits)
        await stack.start(names or ROLES, fingerprints or {}, config, variables or {})
        return stack

    return start


@pytest.fixture
async def stack(start):
    return await start()


@pytest.fixture
def serve(exits):
    """Serve a handler on loopback, and return its HOST:PORT."""

    async def serve(handler, tls=None):
        _, port = await listen(exits, handler, tls=tls)
        return f"127.0.0.1:{port}"

    return serve


@pytest.fixture(name="pod")
def pod_fixture():
    return pod
