"""How long an engine's requests may go on, when its pod stops."""

import pytest

from epd_operator.validation.validate import validate


def decode_pod(children, **spec):
    return children(**spec)["Deployment/qwen-decode"]["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("engine", "limits", "drain"),
    [({}, {}, 600), ({}, {"requestTimeout": "1h"}, 3600), ({"drainTimeout": "30s"}, {"requestTimeout": "1h"}, 30)],
)
def test_the_drain_follows_the_request_timeout_unless_it_is_set(children, engine, limits, drain):
    pod = decode_pod(children, engine=engine, router={"limits": limits})
    assert f"--shutdown-timeout={drain}" in pod["containers"][0]["args"]
    assert pod["terminationGracePeriodSeconds"] == 5 + drain + 15


def test_an_engine_that_fails_its_probes_is_restarted_without_a_drain(children):
    (engine,) = decode_pod(children)["containers"]
    assert [engine[probe]["terminationGracePeriodSeconds"] for probe in ("startupProbe", "livenessProbe")] == [20, 20]


@pytest.mark.parametrize(
    ("engine", "field"), [({}, "router.limits.requestTimeout"), ({"drainTimeout": "5m"}, "engine.drainTimeout")]
)
def test_a_short_grace_period_is_traced_to_the_field_that_sets_the_drain(resource, engine, field):
    template = {"podTemplate": {"spec": {"terminationGracePeriodSeconds": 200}}}
    (warning,) = validate(resource(engine=engine | template)).warnings
    assert warning.message.endswith(f"spec.{field}")
