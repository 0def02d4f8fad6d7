"""This package is `epd run`: a small kubelet that starts the rendered workloads as processes on this machine."""

from epd_operator.local.session import run

__all__ = ["run"]
