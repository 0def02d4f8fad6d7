"""This module replaces pods that started before their revision's commit was recorded, and loaded another."""

from collections.abc import Collection, Mapping, Sequence

from epd_connector.contracts.labels import WHOLE_ENGINES
from epd_operator.controller.conditions import Fault
from epd_operator.controller.observe.workloads import Workload
from epd_operator.controller.recorder import EventRecorder
from epd_operator.kube.api import Api
from epd_operator.kube.objects import name_of, role_of
from epd_operator.kube.pods import is_ready, sleep_level_of
from epd_operator.render import Object
from epd_operator.render.commits import model_ref_of


class MixedWeights:
    """This finds the ready pods whose commit is not the recorded one."""

    def __init__(self, pods: Sequence[Object], commits: Mapping[str, str], loaded: Mapping[str, str]) -> None:
        """`commits` is by model and revision, and `loaded` by pod."""
        self._mismatched: list[tuple[Object, str]] = []
        self._has_a_stand_in = False
        for pod in sorted(filter(is_ready, pods), key=name_of):
            name, ref = name_of(pod), model_ref_of(pod) or ""
            if ref not in commits or name not in loaded:
                continue
            if loaded[name] != commits[ref]:
                self._mismatched.append(
                    (pod, f"pod {name} has loaded commit {loaded[name]} of {ref}, not {commits[ref]}")
                )
            elif role_of(pod) in WHOLE_ENGINES and not sleep_level_of(pod):
                self._has_a_stand_in = True

    def faults(self) -> list[Fault]:
        advice = "it is replaced once every pod is ready and another can serve, or when you delete it"
        return [Fault("MixedWeights", f"{finding}; {advice}") for _, finding in self._mismatched[:1]]

    async def replace_one(self, api: Api, workloads: Collection[Workload], events: EventRecorder) -> None:
        """Evict the first, if no other pod is coming or going and one with the right commit can serve meanwhile."""
        if self._mismatched and self._has_a_stand_in and all(map(_is_at_rest, workloads)):
            pod, finding = self._mismatched[0]
            if await api.evict(pod):
                events.add("Evicted", finding)


def _is_at_rest(workload: Workload) -> bool:
    """Return whether no pod is coming or going. The workload's status misses one that has only just gone."""
    ready = sum(is_ready(pod) and role_of(pod) == role_of(workload.live) for pod in workload.pods)
    return workload.is_rolled_out and not workload.has_earlier_pods and ready >= workload.replicas
