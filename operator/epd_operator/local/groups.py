"""The pods of one replica, as a Deployment or a LeaderWorkerSet would make them."""

import copy

from epd_operator.local.objects import Manifest


def replica_templates(workload: Manifest, name: str, address: str) -> dict[str, Manifest]:
    """By the pods' names. `name` and `address` are those of the first, which is a group's leader."""
    if workload["kind"] == "Deployment":
        return {name: workload["spec"]["template"]}
    group = workload["spec"]["leaderWorkerTemplate"]
    templates = {name: group["leaderTemplate"]}
    templates |= {f"{name}-{index}": group["workerTemplate"] for index in range(1, group["size"])}
    return {
        pod: _as_a_member(template, LWS_LEADER_ADDRESS=address, LWS_GROUP_SIZE=len(templates), LWS_WORKER_INDEX=i)
        for i, (pod, template) in enumerate(templates.items())
    }


def _as_a_member(template: Manifest, **variables: object) -> Manifest:
    template = copy.deepcopy(template)
    first = [{"name": name, "value": str(value)} for name, value in variables.items()]
    for container in *template["spec"]["containers"], *template["spec"].get("initContainers", []):
        container["env"] = first + [each for each in container.get("env", []) if each["name"] not in variables]
    return template
