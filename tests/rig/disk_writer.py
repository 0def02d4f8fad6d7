"""`python -m rig.disk_writer SETTINGS PREFIX COUNT [STEPS]`: writes entries, and prints each that is finished."""

import itertools
import os
import signal
import sys

from epd_connector.contracts.settings import OffloadSettings
from rig.disks import Stored


def die_at(last):
    """A kill from outside would follow a line of output, and so always come between two writes."""
    steps = itertools.count()

    def step(event, _):
        if event.startswith(("open", "os.", "fcntl.")) and event != "os.kill" and next(steps) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(step)


def main(settings, prefix, count, steps=None):
    store = Stored(OffloadSettings.model_validate_json(settings))
    if steps:
        die_at(int(steps))
    for first in range(0, int(count), 3):
        writes = {key: store.start_put(key) for key in (f"{prefix}{first + offset}" for offset in range(3))}
        for key, write in writes.items():
            if write.result():
                os.write(1, f"{key}\n".encode())
    store.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
