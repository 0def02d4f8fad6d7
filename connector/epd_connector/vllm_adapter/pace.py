"""What an engine does in steps that compute nothing.

While a lease is held or a transfer is on its way, vLLM takes an empty step every millisecond and sends each one's
figures to its API server. That costs a quarter of a core, and a transfer that has just ended waits for two more steps.
"""

import inspect
import queue
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput

LONGEST_REST = 0.05
"""An idle engine notices a lease's end after one rest, or two with asynchronous scheduling."""
PATIENCE = 0.004
"""How long an idle worker waits for the transfers that it has just begun, and so may hold up a new request."""


class Pace:
    """For the scheduler's side of a connector."""

    def __init__(self, config: VllmConfig) -> None:
        parallel = config.parallel_config
        # Data ranks that share experts step together, and a pipeline's empty step has real ones around it.
        steps_alone = parallel.data_parallel_size == parallel.pipeline_parallel_size == 1
        self._core = _engine_core() if steps_alone else None

    def patience(self) -> float:
        """An empty step is not enough: with asynchronous scheduling, the one before it may still be computing."""
        return PATIENCE if self._core and not self._core.scheduler.running else 0.0

    def rest(self, step: SchedulerOutput) -> None:
        """Holds an engine that has no request until anything is sent to it, or for `LONGEST_REST`."""
        if self._core is None or step.finished_req_ids or self._core.scheduler.has_unfinished_requests():
            return
        inputs = self._core.input_queue
        with inputs.not_empty:
            inputs.not_empty.wait_for(lambda: inputs.queue, LONGEST_REST)


def _engine_core() -> Any:
    """vLLM tells a connector nothing of the loop that builds it. Where that is not found, its pace stays as it is."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname == "EngineCoreProc.__init__":
            core = frame.f_locals.get("self")
            return core if isinstance(getattr(core, "input_queue", None), queue.Queue) else None
    return None
