"""Rules about autoscaling."""

from collections.abc import Iterator

from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError, warning


def one_thing_scales_a_pool(spec: Spec) -> Iterator[FieldError]:
    for role, pool in spec.pools.items():
        if not (scaling := pool.autoscaling):
            continue
        if pool.replicas:
            yield FieldError(f"spec.{role}.replicas", "cannot stand beside autoscaling; keep one")
        if scaling.min_replicas > scaling.max_replicas:
            yield FieldError(f"spec.{role}.autoscaling.minReplicas", f"is above maxReplicas, {scaling.max_replicas}")
        if scaling.target_in_flight >= (most := spec.router.limits.max_in_flight) * (spec.router.replicas or 1):
            yield warning(
                f"spec.{role}.autoscaling.targetInFlight",
                f"may never be passed, as a router takes {most} requests; lower it, or raise router.limits.maxInFlight",
            )


CHECKS = (one_thing_scales_a_pool,)
