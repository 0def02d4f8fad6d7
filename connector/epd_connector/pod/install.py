"""`python3 -m epd_connector.pod.install FOLDER` copies this package onto an engine's path, in an init container."""

import shutil
import sys
from pathlib import Path


def install(folder: Path) -> None:
    package = Path(__file__).parents[1]
    for source in package.rglob("*.py"):
        target = folder / package.name / source.relative_to(package)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    install(Path(sys.argv[1]))
