"""fetch_conda.py PREFIX PACKAGE...: install packages from conda-forge, on a machine that has no conda."""

import asyncio
import os
import sys

import rattler


async def install(prefix, *packages):
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


asyncio.run(install(*sys.argv[1:]))
os._exit(0)  # rattler's threads sometimes crash the interpreter's own shutdown
