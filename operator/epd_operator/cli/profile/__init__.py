"""`epd profile`: a trace of one engine, taken with nothing but a way to the API server."""

from epd_operator.cli.profile.command import take

__all__ = ["take"]
