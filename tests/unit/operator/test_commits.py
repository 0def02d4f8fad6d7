"""These tests show which resources have their commit recorded."""

import pytest

from epd_operator.render import render
from epd_operator.validation.validate import validate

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
