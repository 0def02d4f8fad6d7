"""The rules that span fields. Each is a small function that yields what is wrong and how to put it right."""

from collections.abc import Callable, Iterator

from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError
from epd_operator.validation.checks import (
    arguments,
    ascend,
    disks,
    engine_flags,
    images,
    links,
    media,
    memory,
    model,
    mooncake,
    nixl,
    nodes,
    paths,
    pod_overrides,
    pods,
    ports,
    resources,
    rollouts,
    router,
    scaling,
    sharing,
    sleep,
    spelling,
    void_flags,
)

CHECKS: tuple[Callable[[Spec], Iterator[FieldError]], ...] = (
    *model.CHECKS,
    *links.CHECKS,
    *mooncake.CHECKS,
    *sharing.CHECKS,
    *disks.CHECKS,
    *nixl.CHECKS,
    *nodes.CHECKS,
    *ports.CHECKS,
    *images.CHECKS,
    *resources.CHECKS,
    *memory.CHECKS,
    *pod_overrides.CHECKS,
    *pods.CHECKS,
    *spelling.CHECKS,
    *arguments.CHECKS,
    *void_flags.CHECKS,
    *engine_flags.CHECKS,
    *media.CHECKS,
    *paths.CHECKS,
    *router.CHECKS,
    *rollouts.CHECKS,
    *scaling.CHECKS,
    *sleep.CHECKS,
    *ascend.CHECKS,
)


def run_checks(spec: Spec) -> list[FieldError]:
    return list(dict.fromkeys(problem for check in CHECKS for problem in check(spec)))
