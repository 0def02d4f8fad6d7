"""These plain values go into the scheduler and come out of it."""

from collections.abc import Container, Mapping, Sequence

from msgspec import Struct

from epd_connector.contracts.labels import Role
from epd_connector.contracts.router_config import Fallback, Stage
from epd_router.engine_client.engine import Engine

Group = dict[Role, list[Engine]]
"""The engines of one fingerprint, by pool. Caches move only within a group."""

UNSPLIT: frozenset[Stage] = frozenset({"decode"})
"""The stages of a request that one engine serves alone."""


class SchedulingRequest(Struct, frozen=True):
    """This is what the scheduler knows of a request."""

    stages: frozenset[Stage]
    """Those that it can be split into."""
    fallback: Fallback
    model: str | None = None
    output_limit: int | None = None
    prefix_hash: int | None = None
    """Of the prompt's shortest start, if it is long enough to have one."""
    prefix_engines: Sequence[Engine] = ()
    """Those that were sent a start of the prompt, the one with the longest first."""
    seed: int = 0
    """32 random bits, which break ties. Without them idle routers would all pick the same pod."""


class Load(Struct, frozen=True):
    """This says how busy the engines are."""

    in_flight: Mapping[Engine, int]
    backed_off: Container[Engine] = ()
    """Those that sit out this turn, because they have just failed."""


class SchedulingResult(Struct, frozen=True):
    """These engines of one group serve an attempt. All are chosen first, so a producer can be told its consumer."""

    encoders: Sequence[Engine]
    prefill: Engine | None
    decode: Engine
    """It writes the response. It is of the prefill pool if that stands in for the decode pool."""
    stages: frozenset[Stage]
    """Those that should each have an engine of their own."""
    missing: tuple[Stage, ...]
    """Those of them that have no engine here, and so fall back to another."""
    forbidden: Stage | None
    """A missing stage that may not fall back. If there is one, the result cannot be run."""

    @property
    def prompt_engine(self) -> Engine:
        """The engine that computes the prompt, and so is the first to read the embeddings."""
        return self.prefill or self.decode
