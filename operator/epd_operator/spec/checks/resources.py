"""Rules about CPU, memory and accelerators."""

import re
from collections.abc import Iterator

from epd_operator.spec.cluster import Spec
from epd_operator.spec.containers import Resources
from epd_operator.spec.problems import Problem
from epd_operator.spec.units import parse_quantity

_RESOURCE_NAME = re.compile(r"cpu|memory|ephemeral-storage|hugepages-\w+|[-a-z0-9.]+/[-\w.]+")


def _all_resources(spec: Spec) -> dict[str, Resources]:
    pools = {f"spec.{role}.resources": pool.resources for role, pool in spec.pools.items()}
    return pools | {"spec.router.resources": spec.router.resources or Resources()}


def _amounts(resources: Resources) -> Iterator[tuple[str, str, str]]:
    for side, amounts in ("requests", resources.requests), ("limits", resources.limits):
        for name, amount in amounts.items():
            yield side, name, amount


def names_are_known(spec: Spec) -> Iterator[Problem]:
    for path, resources in _all_resources(spec).items():
        for side, name, _ in _amounts(resources):
            if not _RESOURCE_NAME.fullmatch(name):
                yield Problem(
                    f"{path}.{side}.{name}",
                    "unknown resource; use cpu, memory, ephemeral-storage, hugepages-SIZE or a name like vendor/device",
                )


def requests_fit_limits(spec: Spec) -> Iterator[Problem]:
    for path, resources in _all_resources(spec).items():
        for name, request in resources.requests.items():
            limit = resources.limits.get(name)
            if limit is not None and parse_quantity(request) > parse_quantity(limit):
                yield Problem(f"{path}.requests.{name}", f"is above the limit of {limit}; lower it or raise the limit")


def accelerators_match_ranks(spec: Spec) -> Iterator[Problem]:
    for role, pool in spec.pools.items():
        for side, name, amount in _amounts(pool.resources):
            if name == spec.engine.profile.resource and parse_quantity(amount) != pool.parallelism.ranks:
                yield Problem(
                    f"spec.{role}.resources.{side}.{name}",
                    f"is {amount}, but spec.{role}.parallelism uses {pool.parallelism.ranks}; "
                    "remove it, and the count follows the parallelism",
                )


CHECKS = (
    names_are_known,
    requests_fit_limits,
    accelerators_match_ranks,
)
