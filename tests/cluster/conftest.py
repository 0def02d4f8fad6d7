import subprocess
import sys

import pytest

from rig.installed import node_with_operator
from rig.paths import CHECKOUT


@pytest.fixture(scope="package")
def cluster():
    # Rebuilds the image if the source has changed, so that a bare `pytest` never tests an old one.
    subprocess.run(["make", "-s", "node", f"PYTHON={sys.executable}"], cwd=CHECKOUT, check=True)
    with node_with_operator() as cluster:
        yield cluster
