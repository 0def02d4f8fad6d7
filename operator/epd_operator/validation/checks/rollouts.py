"""Rules about replacing and stopping pods."""

from collections.abc import Iterator

from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError, warning
from epd_operator.plan.pod_layout import pod_roles
from epd_operator.plan.stopping import engine_stopping, router_stopping
from epd_operator.plan.user_pods import templates


def a_rollout_can_begin(spec: Spec) -> Iterator[FieldError]:
    for role, pool in spec.pools.items():
        if not pool.rollout.max_surge and not pool.rollout.most_down:
            yield FieldError(
                f"spec.{role}.rollout.maxUnavailable", "is 0, so no pod can be replaced; raise it or maxSurge"
            )


def a_rollout_leaves_an_engine(spec: Spec) -> Iterator[FieldError]:
    pool = spec.decode
    if not spec.prefill and pool.replicas and 1 < pool.replicas <= pool.rollout.most_down:
        yield warning(
            "spec.decode.rollout.maxUnavailable",
            f"would stop every engine at once, so a rollout uses {pool.replicas - 1}; write that",
        )


def a_drain_has_time_to_end(spec: Spec) -> Iterator[FieldError]:
    for role in pod_roles(spec):
        stopping = router_stopping(spec) if role == "router" else engine_stopping(spec)
        has_own_drain = role != "router" and spec.engine.drain_timeout
        source = "spec.engine.drainTimeout" if has_own_drain else "spec.router.limits.requestTimeout"
        given = [each["spec"] for each in templates(spec, role) if "terminationGracePeriodSeconds" in each["spec"]]
        grace = given[-1]["terminationGracePeriodSeconds"] if given else None
        if grace is not None and (grace.value or 0) < stopping.grace_period:
            yield warning(
                grace.path,
                f"Kubernetes may kill the pod in the middle of a drain, which can take {stopping.grace_period}s; "
                f"remove it, as it follows from {source}",
            )


CHECKS = (a_rollout_can_begin, a_rollout_leaves_an_engine, a_drain_has_time_to_end)
