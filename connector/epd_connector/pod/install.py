"""`python3 -m epd_connector.pod.install FOLDER` copies this package onto an engine's path, in an init container."""

import shutil
import sys
from pathlib import Path

# vLLM finds its plugins among the entry points of the distributions on its path.
_DISTRIBUTION = {
    "METADATA": "Metadata-Version: 2.1\nName: epd-connector\nVersion: 0\n",
    "entry_points.txt": "[vllm.general_plugins]\nepd_connector = epd_connector.vllm_adapter.plugin:register\n",
}


def install(folder: Path) -> None:
    package = Path(__file__).parents[1]
    for source in package.rglob("*.py"):
        target = folder / package.name / source.relative_to(package)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    (info := folder / "epd_connector-0.dist-info").mkdir(exist_ok=True)
    for name, text in _DISTRIBUTION.items():
        (info / name).write_text(text)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    install(Path(sys.argv[1]))
