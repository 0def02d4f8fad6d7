"""Timed engines, which `make bench ONLY=simulator` compares with the simulator."""

import pytest

from epd_router.prediction.prompt import Prompt, PromptItem
from epd_simulator.cluster import Layout
from epd_simulator.hardware import Hardware
from epd_simulator.workloads import Request, Session
from rig import requirements
from rig.qwen3_vl import QWEN3_VL_8B
from rig.timed import Timed, missing_for_timed_engines, running_timed
from rig.timed_model import SHRINK, bodies

pytestmark = pytest.mark.full


def test_timed_engines_serve_a_simulated_request_and_move_its_bytes(tmp_path):
    if missing := missing_for_timed_engines():
        (pytest.fail if requirements.in_ci() else pytest.skip)(f"Timed engines need {missing}")
    prompt = Prompt(10_240, [1], [10_240], [PromptItem("an image", "image", 2048, 2048)])  # longer than one step
    (body,) = bodies(Session(0, [Request(prompt, output=5)]))
    with running_timed(Timed(Hardware(QWEN3_VL_8B), Layout(1, 1, 1), stretch=1, split="always"), tmp_path) as stack:
        response = stack.ask(body)
        assert (response.usage["prompt_tokens"], response.usage["completion_tokens"]) == (10_240, 5)
        assert response.route == {"encode": "remote", "prefill": "remote"}
        for size in 2048 * QWEN3_VL_8B.embedding_bytes, 10_240 * QWEN3_VL_8B.kv_bytes:
            assert f'"{size // SHRINK} bytes"' in response.headers["Server-Timing"]
        assert stack.prefill.recomputed() == stack.decode.recomputed() == 0
        stack.assert_nothing_held()
