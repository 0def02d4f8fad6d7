"""python -m hack.demo.serve ARGUMENTS: `epd run`, with the rig's vLLM on the path."""

import os
import sys

from rig.engine import engine_environment
from rig.paths import VENV

if __name__ == "__main__":
    os.execve(VENV / "bin" / "epd", ["epd", "run", *sys.argv[1:]], engine_environment())
