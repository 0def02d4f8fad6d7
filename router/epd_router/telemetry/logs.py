"""The log has one JSON object a line, and cannot carry prompts, media or keys."""

import logging
import sys
import traceback
from datetime import UTC, datetime

import msgspec

from epd_connector.contracts.work import Timings


def _line(level: str, message: str, **fields: object) -> str:
    return msgspec.json.encode({"time": datetime.now(UTC), "level": level, "message": message, **fields}).decode()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Write only an exception's place and type. Its text may quote the request, as aiohttp's parser does."""
        kind, _, frames = record.exc_info or (None, None, None)
        extra = {"exception": "".join(traceback.format_tb(frames)) + kind.__name__} if kind else {}
        return _line(record.levelname.lower(), record.getMessage().encode(errors="replace").decode(), **extra)


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])


def log_timings(timings: Timings) -> None:
    sys.stderr.write(_line("info", "timings", timings=timings) + "\n")


def log_request(**fields: object) -> None:
    """Write a request's line past the logging module, whose records cost more than the line itself."""
    sys.stderr.write(_line("info", "request", **fields) + "\n")
