"""Scorers rank the choices that the filters have left. The lowest score wins."""

from blake3 import blake3

from epd_connector.contracts.router_config import Stage
from epd_router.engine_client.engine import Engine
from epd_router.scheduling.types import Load, SchedulingResult

FALLBACK_COSTS: dict[Stage, int] = {"encode": 4, "prefill": 4, "decode": 12}
"""How many requests fewer a group must have on its engines, to be chosen although it lacks the stage."""


def affinity(key: str, engine: Engine) -> bytes:
    """Score an engine as the owner of an item or a prompt, by rendezvous hashing.

    Every router gets the same order, and a pod that leaves moves only its own keys.
    """
    return blake3(f"{key} {engine.name}{f' {engine.rank}' if engine.rank else ''}".encode()).digest()


def cost(result: SchedulingResult, load: Load) -> tuple[bool, int, int]:
    """Score one group's result, so that the most complete wins unless it sits out or is much busier than another."""
    engines = result.prompt_engine, result.decode
    requests = max(load.in_flight.get(engine, 0) for engine in engines)
    requests += sum(FALLBACK_COSTS[stage] for stage in result.missing)
    return any(engine in load.backed_off for engine in engines), requests, len(result.missing)
