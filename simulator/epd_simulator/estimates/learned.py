"""This makes simulated machines from the speeds that a router has learned of real ones."""

from collections.abc import Collection
from dataclasses import replace

from epd_connector.contracts.work import Speeds, Timings
from epd_router.prediction.load import CONTEXT_OF_A_STREAM
from epd_router.prediction.prompt import Prompt, PromptItem
from epd_simulator.hardware import Curve, Hardware, Model

_ITEM_SIZES = (0, 256, 1024, 2048, 4096, 8192, 16_384)
_USUAL_STEP_TOKENS = 8192


def learned_hardware(
    timings: Timings, sizes: Model, roles: Collection[str], gigabits: float, step_tokens: int | None
) -> Hardware:
    """Return engines as the router's own model has them. `sizes` gives only the bytes of a token, and the ranks.

    Each speed is that of the pool, among `roles`, that does most of that work.
    """
    decode = timings.speeds["decode"]
    reader = timings.speeds["prefill" if "prefill" in roles else "decode"]
    encoder = timings.speeds["encoder"] if "encoder" in roles else reader
    model = replace(
        sizes,
        step=Curve((0, 1), (decode.step, decode.step + reader.prefill)),
        attention=reader.prefill * (Prompt(1).prefill_work(0) - 1),
        context=decode.context,
        stream=CONTEXT_OF_A_STREAM * decode.context - reader.prefill,  # as `step` takes its token for a prompt's
        encode=_tower(reader),
        on_encoder=_tower(encoder),
        kv_tokens=timings.kv_tokens,
    )
    limits = max(timings.max_requests, step_tokens or _USUAL_STEP_TOKENS), timings.max_requests
    return Hardware(
        model, gigabits, encoder.media, call_time=decode.call, step_tokens=limits[0], max_requests=limits[1]
    )


def _tower(speeds: Speeds) -> Curve:
    return Curve(_ITEM_SIZES, tuple(speeds.encode * PromptItem("", "", size, 0).encode_work for size in _ITEM_SIZES))
