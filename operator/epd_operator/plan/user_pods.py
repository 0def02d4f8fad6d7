"""This module reads what the user wrote about a role's pods, and keeps each value with the path of its field."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from epd_connector.contracts.labels import ENGINE_CONTAINER, Role
from epd_operator.api.cluster import Spec
from epd_operator.plan.pod_layout import PodRole


@dataclass(frozen=True)
class FieldValue:
    """A FieldValue is a value in a free-form field, together with the path by which an error names it."""

    path: str
    value: Any

    def __getitem__(self, key: str) -> "FieldValue":
        """Return the field below this one. What is absent has the value None, at any depth."""
        return FieldValue(f"{self.path}.{key}", (self.value or {}).get(key))

    def __contains__(self, key: str) -> bool:
        """Say whether the key is given, even as null."""
        return key in (self.value or {})

    def fields(self) -> Iterator[tuple[str, "FieldValue"]]:
        return ((key, self[key]) for key in self.value or {})

    def nulls(self) -> Iterator["FieldValue"]:
        """Yield the fields that are null, at any depth."""
        if self.value is None:
            yield self
        elif isinstance(self.value, dict | list):
            for inner in self.items() if isinstance(self.value, list) else dict(self.fields()).values():
                yield from inner.nulls()

    def items(self) -> Iterator["FieldValue"]:
        return (FieldValue(f"{self.path}[{index}]", item) for index, item in enumerate(self.value or []))


def templates(spec: Spec, role: PodRole) -> list[FieldValue]:
    return [FieldValue(path, template) for path, template in spec.pod_templates_of(role).items()]


def containers(spec: Spec, role: PodRole, name: str | None = None) -> Iterator[FieldValue]:
    """Yield each mention of a container or init container in the user's templates, in the order that they apply."""
    for template in templates(spec, role):
        for field in "initContainers", "containers":
            yield from (each for each in template["spec"][field].items() if name in (None, each["name"].value))


def variables(spec: Spec, role: Role) -> dict[str, FieldValue]:
    """Return the value that the user last gives each of the engine's variables. It is empty with `valueFrom`."""
    found = {
        variable.name: FieldValue(f"spec.{owner}.env[{index}].value", variable.value or "")
        for owner, env in (("engine", spec.engine.env), (role, spec.pools[role].env))
        for index, variable in enumerate(env)
    }
    for variable in (
        each for container in containers(spec, role, ENGINE_CONTAINER) for each in container["env"].items()
    ):
        found[variable["name"].value] = FieldValue(variable["value"].path, variable["value"].value or "")
    return found
