"""Works out how many engines each pool needs for `spec.slo`, from rates of work and the speeds that routers learned.

Work times speed is the engines' time that a stage takes. Each pool needs spare time on top of its own:

- Items and prompts queue. The spare time keeps 19 in 20 of their waits within half of `slo.ttft`.
- An engine that responds reads the weights in each step, in the time that its other work leaves. The spare time keeps
  the steps within `slo.tpot`, and so few streams open that they fit the KV cache and the batch.

Each engine also has a link, and a pool needs enough of them for the embeddings and KV cache that it sends or receives.
Long prompts with short responses fill decode's links well before its accelerators.

Where the router gives what a pool cannot take or send to another, the same is done here.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from epd_connector.contracts.labels import Role
from epd_connector.contracts.work import Timings, Workload
from epd_operator.api.cluster import Spec
from epd_operator.api.engines import USUAL_IN_FLIGHT
from epd_operator.api.router import Slo

_OF_A_LIMIT = 0.8
"""The share of the target, the KV cache and the batch that the mean may take."""
_OF_A_LINK = 0.6
"""Lower, as one long prompt holds a link up, and overlap hides a part of each transfer from the learned speed."""
_LEAST_BUSY = 0.25
"""No target is bought with engines that work less than this. One that a step alone all but misses is given up."""
_BY_CHANCE = 0.3
"""Times the root of the streams' work, as their number varies from second to second."""
_RARELY = math.log(20)
_USUAL_WAIT = 1.0
"""In seconds, without a target for the first token."""


class Need(NamedTuple):
    """Says how many engines a pool needs, and why."""

    engines: float
    busy: float
    """The engines' time that its work takes."""
    spare_for: str


def needs(rates: Workload, timings: Timings, spec: Spec, most: Mapping[Role, float]) -> dict[Role, Need]:
    """Return each pool's need. `most` has the pools, with the engines that each can have."""
    speeds, slo, found = timings.speeds, spec.slo, dict[Role, Need]()
    reader = speeds["prefill" if "prefill" in most else "decode"]
    typical = reader.prefill * rates.prefill_squared / rates.prefill / 1000 if rates.prefill else 0.0
    for_waits = _RARELY * typical / (slo.ttft or 2 * _USUAL_WAIT)

    def queueing(busy: float) -> Need:
        return Need(busy + min(for_waits, 2 * math.sqrt(busy)), busy, "slo.ttft" if slo.ttft else "short waits")

    def sending(role: Role, busy: float, on_links: float, anew: float) -> tuple[float, float]:
        """Size a pool that sends its results on. Return the share of work that it leaves, and the links that it fills.

        The next pool would take `anew` engines to compute what is sent, so more links than that are not worth having.
        """
        need, links, share = queueing(busy), on_links / _OF_A_LINK, 1.0
        if _may_skip(spec, role) and (wanted := max(need.engines, links)):
            share = min(most[role], max(need.engines, min(links, anew))) / wanted
        found[role] = _with_links(need, share * links)
        return 1 - share, min(share * links, most[role] / _OF_A_LINK)

    encode, links = rates.encode * reader.encode / 1000, 0.0
    if "encoder" in most:
        busy, anew = rates.encode * speeds["encoder"].encode / 1000, rates.embeddings * reader.encode / 1000
        left, links = sending("encoder", busy, rates.embeddings * reader.embeddings / 1000, anew)
        encode = left * max(encode, anew)
    prompts = encode + rates.prefill * reader.prefill / 1000
    if "prefill" in most:
        received, anew = links, rates.kv * reader.prefill / 1000
        left, links = sending("prefill", prompts, rates.kv * speeds["decode"].kv / 1000, anew)
        found["prefill"] = _with_links(found["prefill"], (1 - left) * received)
        prompts = left * max(prompts, anew)
    responding = _responding(rates, timings, slo, queueing(prompts))
    found["decode"] = _with_links(responding, links)
    if "prefill" in most and _may_skip(spec, "decode") and found["decode"].engines > most["decode"]:
        own, left = found["prefill"], 1 - most["decode"] / found["decode"].engines
        found["prefill"] = Need(own.engines + left * responding.engines, own.busy + left * responding.busy, "decode")
    return found


def _may_skip(spec: Spec, role: Role) -> bool:
    """Say whether the router gives a busy pool's work to another."""
    fallback = spec.router.fallback
    allowed = {
        "encoder": fallback.encode and spec.encoder_cache.connector != "mooncake",
        "prefill": fallback.prefill and not spec.kv_cache.offload,
        "decode": fallback.decode,
    }
    return spec.router.split == "auto" and allowed[role]


def _with_links(need: Need, links: float) -> Need:
    is_short = links > need.engines and not math.isclose(links, need.engines)
    return Need(links, need.busy, "the network") if is_short else need


def _responding(rates: Workload, timings: Timings, slo: Slo, prompts: Need) -> Need:
    speeds = timings.speeds["decode"]
    step, reading = speeds.step / 1000, rates.context * speeds.context / 1000
    busy = prompts.busy + reading + rates.unsplit / USUAL_IN_FLIGHT
    spare = {
        "the KV cache": step * rates.context / (_OF_A_LIMIT * timings.kv_tokens),
        "--max-num-seqs": step * rates.output / (_OF_A_LIMIT * timings.max_requests),
    }
    if slo.tpot:
        in_reach = max(0.0, min(1.0, (1 - step / slo.tpot) / (1 - _OF_A_LIMIT)))
        spare["slo.tpot"] = in_reach * (busy / max(_LEAST_BUSY, 1 - step / (_OF_A_LIMIT * slo.tpot)) - busy)
    reason = max(spare, key=spare.__getitem__)
    for_prompts = prompts.engines - prompts.busy
    engines = busy + spare[reason] + for_prompts + _BY_CHANCE * math.sqrt(reading)
    return Need(engines, busy, prompts.spare_for if for_prompts > spare[reason] else reason)
