"""When engines are put to sleep and woken, pass by pass. The calls themselves are in test_sleep_calls.py."""

import time
from types import SimpleNamespace

import pytest

from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.routes import ASLEEP_ANNOTATION, DRAINING
from epd_operator.controller.observe.routers import DemandReport
from epd_operator.controller.sleep import planner as sleeping
from epd_operator.validation.validate import validate
from rig.wait import eventually

ENGINE = {"sleep": {"enabled": True}}


class OnePod:
    """The children of a cluster whose only engine is ready, and marked as asleep."""

    def __init__(self, template):
        self.annotations = {ASLEEP_ANNOTATION: "1"}
        metadata = template["metadata"] | {"name": "p", "uid": "u", "annotations": self.annotations}
        status = {"phase": "Running", "podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
        self.pods = [{"kind": "Pod", "metadata": metadata, "spec": template["spec"], "status": status}]

    async def annotate(self, pod, name, value):
        self.annotations[name] = value
        if value is None:
            del self.annotations[name]


@pytest.fixture
def calls(monkeypatch):
    made = []
    for name in "put_to_sleep", "wake":

        async def call(*_, name=name, patience):
            made.append(name)

        monkeypatch.setattr(sleeping, name, call)
    return made


async def test_an_engine_that_has_just_woken_is_drained_again_before_it_sleeps(resource, children, calls):
    cluster = OnePod(children(engine=ENGINE)["Deployment/qwen-decode"]["spec"]["template"])
    sleep = sleeping.Sleep(None, lambda: None)

    async def reconcile(state):
        spec = validate(resource(engine=ENGINE, state=state)).cluster.spec
        await sleep.reconcile(
            spec, cluster, DemandReport(pods={"p": 1}), lambda pod: ClusterKey("a key of some length")
        )

    await reconcile("Running")
    await eventually(lambda: calls == ["wake"], "the engine to wake")
    await reconcile("Running")
    assert cluster.annotations == {}

    await reconcile("Sleeping")
    assert (cluster.annotations, sleep.is_draining) == ({ASLEEP_ANNOTATION: f"{DRAINING}1"}, True)


@pytest.mark.parametrize(("busy", "seconds", "is_draining"), [(1, 590, True), (1, 610, False), (0, 6, False)])
async def test_a_sleep_waits_for_requests_as_long_as_the_router_does(
    resource, children, monkeypatch, busy, seconds, is_draining
):
    cluster = OnePod(children(engine=ENGINE)["Deployment/qwen-decode"]["spec"]["template"])
    spec, sleep = validate(resource(engine=ENGINE, state="Sleeping")).cluster.spec, sleeping.Sleep(None, lambda: None)
    await sleep.reconcile(spec, cluster, DemandReport(), lambda pod: None)

    later = time.monotonic() + seconds
    monkeypatch.setattr(sleeping, "time", SimpleNamespace(monotonic=lambda: later))
    await sleep.reconcile(
        spec, cluster, DemandReport(pods={"p": busy}, is_complete=True, taken=later), lambda pod: None
    )
    assert sleep.is_draining == is_draining
