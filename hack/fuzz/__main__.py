"""python -m hack.fuzz [TARGET] [--seconds N] runs one target under atheris, or each in turn."""

import argparse
import hashlib
import importlib
import pkgutil
import subprocess
import sys

from hack import fuzz

from rig.paths import CHECKOUT, FUZZER_PACKAGES

TARGETS = [module.name for module in pkgutil.iter_modules(fuzz.__path__) if not module.name.startswith("_")]
# One input that takes longer, or a process that grows larger, is a finding.
BOUNDS = ["-timeout=20", "-rss_limit_mb=1024", "-max_len=16384"]


def fuzz_one(name, seconds):
    """libFuzzer ends the process. It keeps the corpus for the next run, and writes a failing input beside it."""
    sys.path.append(str(FUZZER_PACKAGES))
    import atheris

    with atheris.instrument_imports(include=["epd_connector", "epd_router", "hack.fuzz"]):
        target = importlib.import_module(f"hack.fuzz.{name}")
    folder = CHECKOUT / "build" / "fuzz" / name
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    for seed in getattr(target, "SEEDS", []):
        (corpus / hashlib.sha256(seed).hexdigest()).write_bytes(seed)
    atheris.Setup([name, str(corpus), f"-max_total_time={seconds}", f"-artifact_prefix={folder}/", *BOUNDS], target.run)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    asked = parser.parse_args()
    if asked.seconds < 1:
        parser.error("--seconds must be at least 1")
    if asked.target:
        fuzz_one(asked.target, asked.seconds)
    command = [sys.executable, "-m", "hack.fuzz", f"--seconds={asked.seconds}"]
    if failed := [name for name in TARGETS if subprocess.run([*command, name]).returncode]:
        sys.exit(f"Failed: {', '.join(failed)}. The inputs are in build/fuzz.")


if __name__ == "__main__":
    main()
