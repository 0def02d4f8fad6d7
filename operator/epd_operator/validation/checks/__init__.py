"""This package holds the rules that span fields, each a small function that yields what is wrong and its fix.

A module lists the checks that read the spec in `CHECKS`, and those that also read the rendered pods in `POD_CHECKS`.
"""

from collections.abc import Callable, Iterator

from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError
from epd_operator.validation.checks import (
    connectors,
    flags,
    lifecycle,
    media,
    model,
    mooncake,
    parallelism,
    pod_overrides,
    pods,
    ports,
    resources,
    router,
    spelling,
    storage,
)
from epd_operator.validation.rendered import Pods

CHECKS: tuple[Callable[[Spec], Iterator[FieldError]], ...] = (
    *model.CHECKS,
    *connectors.CHECKS,
    *mooncake.CHECKS,
    *storage.CHECKS,
    *parallelism.CHECKS,
    *ports.CHECKS,
    *resources.CHECKS,
    *pod_overrides.CHECKS,
    *pods.CHECKS,
    *spelling.CHECKS,
    *flags.CHECKS,
    *media.CHECKS,
    *router.CHECKS,
    *lifecycle.CHECKS,
)
POD_CHECKS: tuple[Callable[[Spec, Pods], Iterator[FieldError]], ...] = (
    *model.POD_CHECKS,
    *mooncake.POD_CHECKS,
    *storage.POD_CHECKS,
    *resources.POD_CHECKS,
    *pods.POD_CHECKS,
)
