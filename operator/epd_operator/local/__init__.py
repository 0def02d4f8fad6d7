"""`epd run`: a small kubelet that starts the rendered Deployments as processes on this machine."""

from epd_operator.local.session import run

__all__ = ["run"]
