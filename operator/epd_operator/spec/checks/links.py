"""Rules about the connectors: their settings, their ports and the parallelism that they can serve."""

from collections.abc import Iterator

from pydantic import ValidationError
from pydantic.alias_generators import to_camel

from epd_connector.kv.sharding import can_join
from epd_operator.spec.cluster import Spec
from epd_operator.spec.ports import PlannedPort, plan_ports
from epd_operator.spec.problems import Problem, Risk
from epd_operator.spec.wording import reword

_LAST_PORT = 65535
_FIRST_UNPRIVILEGED_PORT = 1024


def connectors_accept_their_settings(spec: Spec) -> Iterator[Problem]:
    for path, cache in ("spec.encoderCache", spec.encoder_cache), ("spec.kvCache", spec.kv_cache):
        try:
            if cache.connector == "bundled":
                cache.settings()
        except ValidationError as failure:
            for error in failure.errors():
                yield Problem(".".join([path, *(to_camel(str(step)) for step in error["loc"])]), reword(error))


def settings_have_a_pool(spec: Spec) -> Iterator[Problem]:
    if spec.encoder_cache.model_fields_set and not spec.encoder:
        yield Risk("spec.encoderCache", "has no effect without an encoder pool; add spec.encoder or remove this")
    if spec.kv_cache.model_fields_set and not spec.prefill:
        yield Risk("spec.kvCache", "has no effect without a prefill pool; add spec.prefill or remove this")


def ports_are_in_range(spec: Spec) -> Iterator[Problem]:
    for role in spec.pools:
        plan = plan_ports(spec, role)
        for field in dict.fromkeys(planned.field for planned in plan if planned.field):
            ports = [planned.port for planned in plan if planned.field == field]
            if max(ports) > _LAST_PORT:
                highest = _LAST_PORT - (max(ports) - min(ports))
                yield Problem(field, f"{role} pods need ports {min(ports)} to {max(ports)}; use {highest} or less")
            if min(ports) < _FIRST_UNPRIVILEGED_PORT:
                yield Risk(field, "engines are not root, so some nodes refuse them this port; use 1024 or more")


def ports_are_distinct(spec: Spec) -> Iterator[Problem]:
    for role in spec.pools:
        taken: dict[int, PlannedPort] = {}
        for planned in plan_ports(spec, role):
            first = taken.setdefault(planned.port, planned)
            if first is not planned:
                yield Problem(
                    planned.field or f"spec.{role}",
                    f"puts {planned.name} on port {planned.port}, which {role} pods use for {first.name}; "
                    "choose a port further away",
                )


def encoders_are_whole(spec: Spec) -> Iterator[Problem]:
    if spec.encoder and spec.encoder.parallelism.data > 1:
        yield Problem("spec.encoder.parallelism.data", "must be 1, as vLLM's encoders demand; add replicas instead")
    if spec.encoder and spec.encoder.parallelism.pipeline > 1:
        yield Problem(
            "spec.encoder.parallelism.pipeline", "must be 1, because only the first stage encodes; add replicas instead"
        )


def kv_transfer_has_one_stage(spec: Spec) -> Iterator[Problem]:
    for role, pool in spec.pools.items():
        if spec.prefill and role != "encoder" and pool.parallelism.pipeline > 1:
            yield Problem(
                f"spec.{role}.parallelism.pipeline",
                "must be 1, because the KV connector cannot join pipeline stages; use tensor parallelism instead",
            )


def tensor_sizes_can_be_joined(spec: Spec) -> Iterator[Problem]:
    if spec.prefill and not can_join(spec.prefill.parallelism.tensor, spec.decode.parallelism.tensor):
        yield Problem(
            "spec.decode.parallelism.tensor",
            f"the KV connector cannot join it to prefill's {spec.prefill.parallelism.tensor}; "
            "make one a multiple of the other",
        )


CHECKS = (
    connectors_accept_their_settings,
    settings_have_a_pool,
    ports_are_in_range,
    ports_are_distinct,
    encoders_are_whole,
    kv_transfer_has_one_stage,
    tensor_sizes_can_be_joined,
)
