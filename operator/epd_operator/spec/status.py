"""What the operator reports about a resource."""

from typing import Literal

from pydantic import ConfigDict, Field

from epd_operator.spec.base import Section


class _Reported(Section):
    model_config = ConfigDict(validate_by_name=True)


class Condition(_Reported):
    type: str
    """Valid: the spec passed every check. Ready: every pool and the router are rolled out and ready."""

    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""

    reason: str
    """The cause, in one word."""

    message: str
    """The cause, for people."""

    observed_generation: int
    """The generation of the spec that this describes."""

    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When the status last changed."""


class Pods(_Reported):
    replicas: int
    """How many pods are wanted."""

    ready_replicas: int
    """How many are ready."""

    updated_replicas: int
    """How many run the latest template."""


class Status(_Reported):
    observed_generation: int | None = None
    """The generation of the spec that the operator last acted on."""

    conditions: list[Condition] = Field(
        default=[], json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    """Valid and Ready."""

    topology: str | None = None
    """E/P/D, E/PD, P/D or PD: slashes part the stages that run in different pools."""

    pools: dict[str, Pods] | None = None
    """The pods of each pool."""

    router: Pods | None = None
    """The router's pods."""

    pods: str | None = None
    """Ready and wanted pods of every pool and the router, on one line."""

    endpoint: str | None = None
    """The base URL for OpenAI clients inside the Kubernetes cluster."""
