"""The scheduler and the retry rules are pure, so these tests give them plain values."""

import pytest
from msgspec.structs import replace

from epd_connector.contracts.router_config import Fallback
from epd_router.engine_client.engine import Description, Engine
from epd_router.errors import ApiError, EngineFailure
from epd_router.pipeline.retry import PAGES_LOST, Failures, lost_transfer
from epd_router.scheduling.filters import by_fingerprint, serving
from epd_router.scheduling.scheduler import ENCODER_LOAD_MARGIN, PREFIX_LOAD_MARGIN, order_encoders, schedule
from epd_router.scheduling.scorers import FALLBACK_COSTS
from epd_router.scheduling.types import UNSPLIT, Load, SchedulingRequest

STAGES = frozenset({"encode", "prefill", "decode"})
REQUEST = SchedulingRequest(STAGES, Fallback(), "qwen")
IDLE = Load({})


def engine(name, fingerprint="old", model="qwen"):
    description = Description(frozenset({model}), max_model_len=100)
    role = name.rstrip("0123456789")
    return Engine(name, role, fingerprint, "::1", 1, None, STAGES, False, 0, None, description=description)


E, E2, P, P2, D, D2, D3 = map(engine, ["encoder", "encoder2", "prefill", "prefill2", "decode", "decode2", "decode3"])
NEW = engine("decode4", "new")


def scheduled(*engines, load=IDLE, **request):
    return schedule(replace(REQUEST, **request), by_fingerprint(engines), load)


@pytest.mark.parametrize(
    ("engines", "prefill", "decode", "missing"),
    [
        ((E, P, D), P, D, ()),
        ((P, D), P, D, ("encode",)),
        ((E, D), None, D, ("prefill",)),
        ((E, P), None, P, ("decode",)),
    ],
)
def test_a_missing_stage_falls_to_another_engine_unless_that_is_forbidden(engines, prefill, decode, missing):
    result = scheduled(*engines)
    assert (result.prefill, result.decode, result.missing, result.forbidden) == (prefill, decode, missing, None)
    assert scheduled(*engines, fallback=Fallback(False, False, False)).forbidden == next(iter(missing), None)


def test_encoders_alone_cannot_respond():
    assert scheduled(E, E2) is None


def test_only_the_seed_breaks_ties_and_the_inputs_stay_as_they_were():
    load = Load({D: 1})
    seeds = [low | high << 16 for low in range(2) for high in range(2)]
    pairs = [
        (one.prefill, one.decode) for seed in seeds * 2 if (one := scheduled(P, P2, D, D2, D3, load=load, seed=seed))
    ]
    assert pairs == [(P, D2), (P, D3), (P2, D2), (P2, D3)] * 2
    assert load == Load({D: 1})


def test_an_engine_that_sits_out_is_chosen_only_if_all_do():
    assert scheduled(D, D2, load=Load({D2: 50}, {D})).decode == D2
    assert scheduled(D, D2, load=Load({D2: 50}, {D, D2})).decode == D


@pytest.mark.parametrize(("busy", "chosen"), [(PREFIX_LOAD_MARGIN, P2), (PREFIX_LOAD_MARGIN + 1, P)])
def test_a_prompt_follows_its_start_up_to_a_margin(busy, chosen):
    assert scheduled(P, P2, D, load=Load({P2: busy}), prefix_hash=7, prefix_engines=[P2]).prefill == chosen


def test_an_incomplete_group_gets_a_request_only_if_it_may_and_is_much_less_busy():
    margin = FALLBACK_COSTS["encode"] + FALLBACK_COSTS["prefill"]
    assert scheduled(NEW, E, P, D, load=Load({D: margin})).decode == D
    assert scheduled(NEW, E, P, D, load=Load({D: margin + 1})).decode == NEW
    assert scheduled(NEW, E, P, D, load=Load({D: 1000}), fallback=Fallback(prefill=False)).decode == D


@pytest.mark.parametrize("fields", [{"model": "other"}, {"output_limit": 101}])
def test_a_request_that_will_be_refused_is_not_split(fields):
    result = scheduled(E, P, D, **fields)
    assert (result.encoders, result.prefill, result.stages) == ((), None, UNSPLIT)


def test_a_model_goes_to_its_own_engines_and_an_unknown_one_to_any():
    other = engine("decode5", model="other")
    assert serving("other", [E, D, other], [E, D, other]) == [E, other]
    assert serving("other", [E, D], [E, D, other]) == [E]
    assert serving("other", [E, D], [E, D]) == [E, D]


def test_an_item_keeps_its_encoder_in_any_order_unless_that_is_far_busier():
    owner, second = order_encoders("item", [E, E2], IDLE)
    assert order_encoders("item", [E2, E], Load({owner: ENCODER_LOAD_MARGIN})) == [owner, second]
    assert order_encoders("item", [E, E2], Load({owner: ENCODER_LOAD_MARGIN + 1})) == [second, owner]


def failed(reason, *engines):
    failures = Failures()
    for one in engines:
        failures = failures.add(one, EngineFailure(reason))
    return failures


@pytest.mark.parametrize(
    ("reason", "joined", "left"),
    [
        ("engine_error", {D, D2}, [P]),
        ("aborted", {D, D2}, [P]),
        ("aborted", {}, [P, D3]),
        ("unreachable", {D}, [P, D3]),
    ],
)
def test_a_pool_has_two_tries_which_a_pod_that_is_going_does_not_use(reason, joined, left):
    assert failed(reason, D, D2).remaining([P, D, D2, D3], joined) == left


def test_a_failure_takes_every_rank_of_its_pod_and_leaves_the_earlier_record_alone():
    before, rank = Failures(), replace(D, rank=1)
    assert before.add(D, EngineFailure("stalled")).remaining([D, rank, D2], {D}) == [D2]
    assert before == Failures()


def test_prefill_is_forgiven_its_lost_pages_when_decode_fails_without_them():
    failures = failed(PAGES_LOST, P)
    assert failures.remaining([P, D], {P, D}) == [D]
    assert failures.add(D, EngineFailure("engine_error")).remaining([P, D], {P, D}) == [P]


def test_a_suspect_is_spared_only_while_another_can_take_its_place():
    assert [Failures(suspect=D).remaining(each, each) for each in ([D, D2], [D, NEW])] == [[D2], [D, NEW]]


def test_the_last_error_is_an_engines_own_but_never_an_encoders():
    own = ApiError.of(500, "out of memory")
    assert Failures().add(D, EngineFailure("engine_error", own)).last_error() is own
    assert Failures().add(E, EngineFailure("engine_error", own)).last_error().status == 503


@pytest.mark.parametrize(
    ("reason", "pages", "items", "lost"),
    [
        ("engine_error", True, True, "pages_lost"),
        ("engine_error", False, True, "item_lost"),
        ("engine_error", False, False, None),
        ("overloaded", True, True, None),
    ],
)
def test_only_an_internal_error_can_stand_for_a_transfer_that_was_needed(reason, pages, items, lost):
    assert lost_transfer(EngineFailure(reason), needs_pages=pages, needs_items=items) == lost
