"""Which pods a profile comes from."""

from collections.abc import Sequence

from epd_connector.router_api import ASLEEP_ANNOTATION
from epd_operator.render import Object
from epd_operator.render.names import ROLE_LABEL

_GROUP_LABEL = "leaderworkerset.sigs.k8s.io/group-index"


class NoPod(Exception):
    pass


def choose(cluster: Object, pods: Sequence[Object], pool: str, wanted: str | None) -> list[str]:
    """The pod that has the engine's HTTP server, and then its followers."""
    name, spec = cluster["metadata"]["name"], cluster["spec"]
    if pool not in spec:
        raise NoPod(f"{name} has no {pool} pool")
    if not spec.get("engine", {}).get("profiler", {}).get("enabled"):
        raise NoPod(f"{name} needs spec.engine.profiler.enabled, which restarts its pods")
    pods = sorted((pod for pod in pods if not pod["metadata"].get("deletionTimestamp")), key=_name)
    members = [pod for pod in pods if _label(pod, ROLE_LABEL) == pool and wanted in (None, _name(pod))]
    if wanted and not members:
        raise NoPod(f"the {pool} pool of {name} has no pod {wanted}")
    if not (ready := list(filter(_is_ready, members))):
        raise NoPod(f"{wanted} is not ready" if wanted else f"the {pool} pool of {name} has no ready pod")
    leader = next((pod for pod in ready if ASLEEP_ANNOTATION not in pod["metadata"].get("annotations", {})), None)
    if leader is None:
        raise NoPod(f"{wanted or f'the {pool} pool of {name}'} is asleep; set spec.state to Running")
    group = f"{pool}-follower", _label(leader, _GROUP_LABEL)
    followers = [pod for pod in pods if (_label(pod, ROLE_LABEL), _label(pod, _GROUP_LABEL)) == group]
    return [_name(pod) for pod in (leader, *followers)]


def _name(pod: Object) -> str:
    return str(pod["metadata"]["name"])


def _label(pod: Object, label: str) -> object:
    return pod["metadata"].get("labels", {}).get(label)


def _is_ready(pod: Object) -> bool:
    conditions = pod.get("status", {}).get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
