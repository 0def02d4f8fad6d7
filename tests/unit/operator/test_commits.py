"""Which resources get a record of their commit, and what that does to pools from before there was one."""

from datetime import UTC, datetime

import pytest

from epd_operator.controller.observe.revision import with_revision
from epd_operator.controller.observe.workloads import Workload
from epd_operator.controller.rollout.desired_state import DesiredState
from epd_operator.render import render
from epd_operator.validation.validate import validate, validate_stored

MODELSCOPE = {"env": [{"name": "VLLM_USE_MODELSCOPE", "value": "1"}]}


@pytest.mark.parametrize(
    ("spec", "is_recorded", "words"),
    [
        ({"model": {"name": "org/m"}}, True, None),
        ({"model": {"name": "org/m", "revision": "v1"}, "prefill": {}, "kvCache": {"connector": "nixl"}}, True, None),
        ({"model": {"name": "org/m"}, "engine": {"args": ["--hf-config-path=/models/config"]}}, True, None),
        ({"model": {"name": "org/m", "revision": "a" * 40}}, False, None),
        ({"model": {"name": "/models/m", "volume": {"claimName": "models"}}}, False, None),
        ({"model": {"name": "org/m"}, "engine": {"args": ["--hf-config-path=org/base"]}}, False, "--hf-config-path"),
        ({"model": {"name": "org/m"}, "engine": MODELSCOPE}, False, "ModelScope"),
        ({"model": {"name": "org/m:Q4_K_M"}}, False, "more than a repository"),
    ],
)
def test_a_moving_revision_is_a_warning_only_where_vllm_cannot_take_a_commit(resource, spec, is_recorded, words):
    checked = validate(resource(**spec))
    warnings = [each.message for each in checked.warnings if each.path == "spec.model.revision"]
    assert [words in each for each in warnings] == ([True] if words else [])
    assert ("ConfigMap" in [each["kind"] for each in render(checked.cluster, "runtime:1")]) == is_recorded


def test_the_variable_is_the_operators(errors):
    (message,) = errors(engine={"env": [{"name": "EPD_MODEL_REVISION", "value": "v1"}]}).values()
    assert "spec.model.revision" in message


def test_pools_that_read_no_record_stay_through_an_upgrade_and_follow_the_first_that_does(resource):
    def target(**spec):
        live = resource(model={"name": "org/m"}, prefill={}, **spec)
        live["metadata"] |= {"namespace": "default", "uid": "1"}
        return DesiredState(live, validate_stored(live).cluster, "key", "runtime:1", None)

    def as_the_first_release_left_it(role):
        record = target().record(role, 1, datetime.now(UTC))
        record.template["metadata"]["annotations"].pop("epd.dev/model", None)
        return Workload(with_revision(target().workloads[role], record))

    workloads = {role: as_the_first_release_left_it(role) for role in ("prefill", "decode", "router")}
    assert target().changes(workloads) == {}
    assert target(decode={"args": ["--max-num-seqs=8"]}).changes(workloads) == {"prefill": "update", "decode": "update"}
