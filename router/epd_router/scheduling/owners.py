"""Which engine an item or a prompt belongs to, by a hash on which all routers agree."""

from collections.abc import Iterable, Sequence

from blake3 import blake3

from epd_router.engine_client.engine import Engine
from epd_router.scheduling.load import Load

ENCODER_LOAD_MARGIN = 16


def by_affinity(key: str, engines: Iterable[Engine]) -> list[Engine]:
    """Rendezvous order: every router gets the same one, and a pod that leaves moves only its own keys."""
    return sorted(
        engines, key=lambda one: blake3(f"{key} {one.name}{f' {one.rank}' if one.rank else ''}".encode()).digest()
    )


def encoders_for(item_id: str, encoders: Sequence[Engine], load: Load) -> list[Engine]:
    """The item's owner first, unless it is far busier than another."""
    if len(encoders) < 2:
        return list(encoders)
    free = load.within(ENCODER_LOAD_MARGIN, encoders)
    return sorted(by_affinity(item_id, encoders), key=lambda engine: engine not in free)
