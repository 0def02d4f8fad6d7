"""This is what a router and the operator tell each other: of the work, of sleeping pods and of transfers."""

from typing import Literal

import msgspec

DEMAND_PATH = "/epd/demand"
VERIFY_PATH = "/epd/verify"

ASLEEP_ANNOTATION = "epd.dev/asleep"
"""On an engine's pod from before it is put to sleep until it is wholly awake. Its value is the level."""

DRAINING = "draining-"
"""In front of the level, for as long as requests that have already chosen the pod may still call it."""


VerificationState = Literal["verified", "failing", "pending", "unverifiable"]


class Demand(msgspec.Struct):
    """This is one router's work in flight, by which pools are scaled and pods are drained."""

    pools: dict[str, float]
    """By role: the mean work in flight over the last seconds, with what waits for the pool or is done in its place."""

    pods: dict[str, int]
    """By name: the calls that are on a pod or due to it. A pod with none is not listed."""


class Verification(msgspec.Struct):
    """This is what one router knows of whether bytes cross between the engines."""

    state: VerificationState
    message: str
    """Changes only when the cause does, as each change is a write to the resource's status."""
    pods: list[str]
    """The engine pods that the router lists as ready and not terminating, sorted by name."""
    commits: dict[str, str] = {}
    """By pod: the hub commit that its engine says it has loaded, or `unknown`. A pod with local weights has none."""
