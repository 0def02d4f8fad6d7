import contextlib

import pytest

from epd_connector.disk import tier
from rig.disks import Stored


@pytest.fixture(autouse=True)
def quick_tidying(monkeypatch):
    monkeypatch.setattr(tier, "MAINTENANCE_PERIOD", 0.02)


@pytest.fixture
def opened():
    with contextlib.ExitStack() as stores:
        yield lambda *args, **options: stores.enter_context(contextlib.closing(Stored(*args, **options)))
