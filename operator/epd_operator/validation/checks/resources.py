"""Rules about what containers ask the scheduler for."""

import re
from collections.abc import Iterator
from fractions import Fraction

from epd_operator.api.accelerators import PROFILES, maker_of
from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError, did_you_mean, warning
from epd_operator.api.units import parse_quantity
from epd_operator.plan.pod_layout import main_container, pod_roles
from epd_operator.plan.pod_resources import Side, amounts, own_resources
from epd_operator.plan.user_pods import Place, containers

_RESOURCE_NAME = re.compile(r"cpu|memory|ephemeral-storage|hugepages-\d+[KMG]i|[-a-z0-9.]+/[A-Za-z0-9]([-\w.]*\w)?")
_DEVICES = [profile.resource for profile in PROFILES.values() if profile.resource]


def _of_each_container(spec: Spec) -> Iterator[tuple[str, dict[tuple[Side, str], Place]]]:
    for role in pod_roles(spec):
        for name in dict.fromkeys([main_container(role), *(each["name"].value for each in containers(spec, role))]):
            yield name, {key: amount for key, amount in amounts(spec, role, name).items() if amount.value is not None}


def _size(amount: Place) -> Fraction:
    return parse_quantity(amount.value or 0)


def names_are_known(spec: Spec) -> Iterator[FieldError]:
    for _, given in _of_each_container(spec):
        for (_, name), amount in given.items():
            if not _RESOURCE_NAME.fullmatch(name):
                yield FieldError(
                    amount.path,
                    "unknown resource; use cpu, memory, ephemeral-storage, hugepages-SIZE or a name like vendor/device",
                )
            elif not maker_of(name) and (hint := did_you_mean(name, _DEVICES, 0.91)):
                yield warning(amount.path, f"a pod waits for ever for a resource that no node has; {hint}")


def requests_fit_limits(spec: Spec) -> Iterator[FieldError]:
    for _, given in _of_each_container(spec):
        for (side, name), request in given.items():
            limit = given.get(("limits", name))
            if side == "requests" and limit and _size(request) > _size(limit):
                yield FieldError(request.path, f"is above the limit of {limit.value}; lower it or raise the limit")


def memory_is_in_bytes(spec: Spec) -> Iterator[FieldError]:
    for _, given in _of_each_container(spec):
        for (_, name), amount in given.items():
            if name in {"memory", "ephemeral-storage"} and str(amount.value).endswith("m"):
                yield FieldError(amount.path, f"m means thousandths of a byte; did you mean {amount.value[:-1]}Mi?")


def devices_are_whole_and_not_overcommitted(spec: Spec) -> Iterator[FieldError]:
    for container, given in _of_each_container(spec):
        for (side, name), amount in given.items():
            if container == "vllm" and spec.engine.profile.counts(name):
                continue  # the parallelism gives their number and their limit
            limit = given.get(("limits", name))
            if "/" in name and _size(amount).denominator != 1:
                yield FieldError(amount.path, "must be a whole number, as Kubernetes does not divide devices")
            elif (
                side == "requests" and re.search("/|^hugepages-", name) and (not limit or _size(amount) < _size(limit))
            ):
                yield FieldError(
                    amount.path, "must equal its limit, as it cannot be overcommitted; give only the limit"
                )
            if name.startswith("hugepages-") and not {"cpu", "memory"} & {other for _, other in given}:
                yield FieldError(amount.path, "Kubernetes gives huge pages only with cpu or memory; add one of them")


def accelerators_are_the_profiles(spec: Spec) -> Iterator[FieldError]:
    for role in spec.pools:
        for (_, name), amount in amounts(spec, role, "vllm").items():
            if (maker := maker_of(name)) and maker != spec.engine.accelerator and _size(amount):
                yield FieldError(
                    amount.path,
                    f"is a device of {maker}, but spec.engine.accelerator is {spec.engine.accelerator}; "
                    f"set that to {maker}, or remove this",
                )


def accelerators_match_ranks(spec: Spec) -> Iterator[FieldError]:
    profile = spec.engine.profile
    for role, pool in spec.pools.items():
        given, ranks = amounts(spec, role, "vllm"), pool.parallelism.ranks_in_a_pod
        devices = [(name, amount) for (_, name), amount in given.items() if profile.counts(name)]
        chosen = next((name for name, amount in devices if _size(amount)), None)
        has_claim = any(each["resources"]["claims"].value for each in containers(spec, role, "vllm"))
        has_other = any("/" in name and not maker_of(name) and _size(amount) for (_, name), amount in given.items())
        for name, amount in devices:
            if name != chosen and _size(amount):
                yield FieldError(amount.path, f"the engine already asks for {chosen}; keep one kind of device")
            elif not chosen and has_other and not has_claim:
                yield warning(
                    amount.path, f"is 0, so make sure that the other resources give {role} {ranks} accelerators"
                )
            elif (name == chosen or not (chosen or has_claim)) and _size(amount) != ranks:
                fix = "remove it, and the count follows the parallelism" if name == profile.resource else f"use {ranks}"
                used = f"{ranks} in each pod" if pool.parallelism.nodes > 1 else ranks
                yield FieldError(amount.path, f"is {amount.value or 0}, but spec.{role}.parallelism uses {used}; {fix}")
            elif name == chosen and "/mig-" in name and ranks > 1:
                yield warning(
                    amount.path, "MIG slices cannot reach each other's memory; use one a pod, and more replicas"
                )


def templates_do_not_hide_resources(spec: Spec) -> Iterator[FieldError]:
    for role in pod_roles(spec):
        own = own_resources(spec, role)
        for (side, name), amount in amounts(spec, role, main_container(role)).items():
            hidden = own[side][name]
            if (role != "router" or spec.router.resources) and hidden.value and _size(hidden) != _size(amount):
                yield warning(hidden.path, f"has no effect, because {amount.path} overrides it; keep one")


CHECKS = (
    names_are_known,
    requests_fit_limits,
    memory_is_in_bytes,
    devices_are_whole_and_not_overcommitted,
    accelerators_are_the_profiles,
    accelerators_match_ranks,
    templates_do_not_hide_resources,
)
