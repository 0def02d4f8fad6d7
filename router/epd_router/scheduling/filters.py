"""Filters narrow down the engines that may get a request."""

from collections.abc import Iterable, Sequence

from epd_router.engine_client.engine import Engine
from epd_router.scheduling.types import Group, Load


def serving(model: str | None, engines: Sequence[Engine], joined: Iterable[Engine]) -> Sequence[Engine]:
    """Keep the engines that serve the model, or all if no pod that has `joined` does, so that one can say so.

    Encoders are not told the model's name.
    """
    kept = [one for one in engines if one.role == "encoder" or one.description.serves(model)]
    if len(kept) == len(engines) or any(one.role != "encoder" and one.description.serves(model) for one in joined):
        return kept
    return engines


def by_fingerprint(engines: Iterable[Engine]) -> list[Group]:
    """Sort the engines into the groups within which caches can move."""
    groups: dict[str, Group] = {}
    for engine in engines:
        if engine.fingerprint not in groups:
            groups[engine.fingerprint] = {"encoder": [], "prefill": [], "decode": []}
        groups[engine.fingerprint][engine.role].append(engine)
    return list(groups.values())


def least_loaded(engines: Sequence[Engine], load: Load, margin: int = 0) -> list[Engine]:
    """Keep those with at most `margin` more in flight than the lightest. One that sits out is kept only if all do."""
    engines = [engine for engine in engines if engine not in load.backed_off] or engines
    counts = [load.in_flight.get(engine, 0) for engine in engines]
    most = min(counts) + margin
    return [engine for engine, count in zip(engines, counts, strict=True) if count <= most]
