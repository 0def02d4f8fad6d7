"""Which pods should exchange bytes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

from epd_connector.contracts.labels import Role
from epd_router.engine_client.engine import Engine
from epd_router.state.transfer_stats import Link

Pools = dict[Role, list[Engine]]


class Span(NamedTuple):
    """One link within one fingerprint, with one data rank of each pod, in order of name."""

    link: Link
    producers: list[Engine]
    consumers: list[Engine]


def by_fingerprint(engines: Iterable[Engine]) -> list[Pools]:
    groups: dict[str, Pools] = {}
    for engine in sorted(engines, key=lambda one: one.name):
        if not engine.rank:
            groups.setdefault(engine.fingerprint, {}).setdefault(engine.role, []).append(engine)
    return list(groups.values())


def spans(groups: Iterable[Pools], roles: frozenset[Role]) -> Iterator[Span]:
    for pools in groups:
        if pools.keys() == roles and "decode" in pools:
            if "encoder" in pools:
                yield Span("embeddings", pools["encoder"], pools.get("prefill") or pools["decode"])
            if "prefill" in pools:
                yield Span("kv", pools["prefill"], pools["decode"])


def gap(groups: list[Pools], roles: frozenset[Role]) -> str | None:
    """Why some link cannot be tried as the pods stand."""
    for role in get_args(Role):
        if role in roles and not any(role in pools for pools in groups):
            return f"The {role} pool has no ready pod"
    if any(pools.keys() != roles for pools in groups):
        return "Some pods have no peer with their fingerprint, key and weights, as during a rollout"
    return None
