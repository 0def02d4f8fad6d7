import json
import os
import sys
from contextlib import ExitStack

import pytest

from rig.run import Run, free_port

MAIN = "import json, sys; from epd_operator.local import run; sys.exit(run(json.loads(sys.argv[1]), int(sys.argv[2])))"


@pytest.fixture
def start():
    """Runs objects in a process of its own, as the command does."""
    with ExitStack() as runs:

        def start(*objects, port=None, **environment):
            argv = [sys.executable, "-c", MAIN, json.dumps(objects), str(port or free_port())]
            return runs.enter_context(Run(argv, os.environ | environment))

        yield start
