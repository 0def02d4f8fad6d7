"""What the user wrote about a role's pods, each value with the path of its field."""

from collections.abc import Iterator

from epd_connector.contracts.labels import Role
from epd_operator.api.cluster import Spec
from epd_operator.plan.place import Place
from epd_operator.plan.pod_layout import PodRole


def templates(spec: Spec, role: PodRole) -> list[Place]:
    return [Place(path, template) for path, template in spec.pod_templates_of(role).items()]


def containers(spec: Spec, role: PodRole, name: str | None = None) -> Iterator[Place]:
    """Each mention of a container or init container in the user's templates, in the order that they apply."""
    for template in templates(spec, role):
        for field in "initContainers", "containers":
            yield from (each for each in template["spec"][field].items() if name in (None, each["name"].value))


def variables(spec: Spec, role: Role) -> dict[str, Place]:
    """The value that the user last gives each of the engine's variables. It is empty if it comes from elsewhere."""
    found = {
        variable.name: Place(f"spec.{owner}.env[{index}].value", variable.value or "")
        for owner, env in (("engine", spec.engine.env), (role, spec.pools[role].env))
        for index, variable in enumerate(env)
    }
    for variable in (each for container in containers(spec, role, "vllm") for each in container["env"].items()):
        found[variable["name"].value] = Place(variable["value"].path, variable["value"].value or "")
    return found
