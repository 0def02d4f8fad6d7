"""`python -m rig.disk_writer SETTINGS PREFIX COUNT`: writes entries, and prints each that is finished."""

import os
import sys

from epd_connector.settings import OffloadSettings
from rig.disks import Stored


def main(settings, prefix, count):
    store = Stored(OffloadSettings.model_validate_json(settings))
    for first in range(0, int(count), 3):
        writes = {key: store.start_put(key) for key in (f"{prefix}{first + offset}" for offset in range(3))}
        for key, write in writes.items():
            if write.result():
                os.write(1, f"{key}\n".encode())
    store.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
