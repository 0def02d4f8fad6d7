"""`python3 -m epd_connector.pod.download MODEL` fetches what `vllm serve MODEL` would, into vLLM's caches.

The exit status is 0 when the model is there, 1 when another try may pass, and 3 when a person must act first.
"""

import argparse
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from epd_connector.pod.download import Model
from epd_connector.pod.download.causes import explain
from epd_connector.pod.download.fetch import download


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python3 -m epd_connector.pod.download", allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--revision")
    parser.add_argument("--load-format", default="auto", type=str.lower)
    parser.add_argument("--download-dir", type=Path)
    parser.add_argument("--report", type=Path, metavar="FILE", help="gets the commit, or the reason for a failure")
    arguments = parser.parse_args(argv)
    if os.path.exists(arguments.model):  # noqa: PTH110 (Path's raises for a name that is too long)
        print(f"{arguments.model} is not on the hub, so there is nothing to fetch.")
        return 0
    repository, _, quantization = arguments.model.partition(":")
    if "/" in quantization:  # a URL, which the client refuses whole
        repository, quantization = arguments.model, ""
    model = Model(repository, arguments.revision or "main", arguments.load_format, quantization)
    try:
        report, status = download(model, arguments.download_dir) or "", 0
    except Exception as error:  # noqa: BLE001 (a traceback would quote it)
        failure = explain(error, model)
        print(failure, file=sys.stderr)
        report, status = str(failure), failure.status
    if arguments.report and report:
        with contextlib.suppress(OSError):
            arguments.report.write_text(report, encoding="utf-8")
    return status


if __name__ == "__main__":
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda number, _: os._exit(128 + number))  # sys.exit would wait for the client's threads
    # The logs of the client and of its Xet library quote signed URLs.
    logging.disable()
    os.environ["RUST_LOG"] = "off"
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.exit(main())
