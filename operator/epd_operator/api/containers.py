"""This module defines the parts of Kubernetes' container schema that the resource uses. All of it takes a megabyte."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from epd_operator.api.base import ObjectName, OneOf, Section, Text, matching
from epd_operator.api.pod_values import POD_FIELD
from epd_operator.api.units import Quantity

Key = Annotated[str, matching(r"[-._a-zA-Z0-9]{1,253}", "a key of letters, digits, dashes, underscores and dots")]


class NameRef(Section):
    """A NameRef names a Secret."""

    name: ObjectName
    """The name of a Secret in the resource's namespace."""


class KeyRef(Section):
    """A KeyRef names one key of a Secret or a ConfigMap."""

    name: ObjectName
    """The object's name, in the resource's namespace."""

    key: Key
    """The key within it."""


class OptionalKeyRef(KeyRef):
    """An OptionalKeyRef names a key that may be absent."""

    optional: bool | None = None
    """Whether the pod may start without the object or the key."""


class FieldRef(Section):
    """A FieldRef names a field of the pod."""

    field_path: Annotated[str, matching(*POD_FIELD)]
    """A field of the pod, such as metadata.name."""

    api_version: str | None = None
    """The version of the schema that the path is written for."""


class EnvSource(OneOf):
    """An EnvSource says where a variable's value comes from."""

    alternatives = "secret_key_ref", "config_map_key_ref", "field_ref"

    secret_key_ref: OptionalKeyRef | None = None
    """A key of a Secret."""

    config_map_key_ref: OptionalKeyRef | None = None
    """A key of a ConfigMap."""

    field_ref: FieldRef | None = None
    """A field of the pod."""


class EnvVar(Section):
    """An EnvVar is one environment variable."""

    name: Annotated[str, matching(r"[-._a-zA-Z][-._a-zA-Z0-9]*", "a variable's name, such as HTTPS_PROXY")]
    """The variable's name."""

    value: Text | None = None
    """Its value, exactly as written: $(NAME) is not expanded."""

    value_from: EnvSource | None = None
    """Where its value comes from, instead of value."""

    @model_validator(mode="after")
    def _has_one_value(self) -> Self:
        if self.value is not None and self.value_from:
            raise ValueError("has both value and valueFrom; keep one")
        return self


class Resources(Section):
    """This section holds a container's requests and limits."""

    requests: dict[str, Quantity] = Field(default={})
    """What the scheduler reserves for the container."""

    limits: dict[str, Quantity] = Field(default={})
    """The most that the container may use."""
