"""Which pods a profile comes from."""

from collections.abc import Sequence

from epd_connector.contracts.labels import ROLE_LABEL
from epd_operator.kube.objects import is_terminating, name_of
from epd_operator.kube.pods import is_ready, sleep_level_of
from epd_operator.render import Object
from epd_operator.render.names import follower_role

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
    pods = sorted((pod for pod in pods if not is_terminating(pod)), key=name_of)
    members = [pod for pod in pods if _label(pod, ROLE_LABEL) == pool and wanted in (None, name_of(pod))]
    if wanted and not members:
        raise NoPod(f"the {pool} pool of {name} has no pod {wanted}")
    if not (ready := list(filter(is_ready, members))):
        raise NoPod(f"{wanted} is not ready" if wanted else f"the {pool} pool of {name} has no ready pod")
    leader = next((pod for pod in ready if not sleep_level_of(pod)), None)
    if leader is None:
        raise NoPod(f"{wanted or f'the {pool} pool of {name}'} is asleep; set spec.state to Running")
    group = follower_role(pool), _label(leader, _GROUP_LABEL)
    followers = [pod for pod in pods if (_label(pod, ROLE_LABEL), _label(pod, _GROUP_LABEL)) == group]
    return [name_of(pod) for pod in (leader, *followers)]


def _label(pod: Object, label: str) -> object:
    return pod["metadata"].get("labels", {}).get(label)
