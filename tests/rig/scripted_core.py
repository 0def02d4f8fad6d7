"""vLLM's real engine core loop around a scripted engine, which a test turns one pass at a time."""

import queue
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait

from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCoreProc, EngineShutdownState
from vllm.v1.executor.multiproc_executor import FutureWrapper


class _InlineExecutor:
    """The ranks run inside the core's call, as with vLLM's `uni` executor."""

    def __init__(self, engine):
        self._engine = engine

    def execute_model(self, step, non_block):
        self._last = self._start(*self._engine.prepare(step)[1:])
        return self._last

    def sample_tokens(self, grammar, non_block):
        return self._last  # a scripted rank samples as it runs

    def _start(self, *work):
        future = Future()
        future.set_result(self._engine.execute(*work))
        return future

    def close(self):
        pass


class _BackgroundExecutor(_InlineExecutor):
    """The ranks run beside the core, which polls them through the future of vLLM's `mp` executor."""

    def __init__(self, engine):
        super().__init__(engine)
        self.thread, self._futures = ThreadPoolExecutor(1), deque()
        self.polled = threading.Event()

    def _start(self, *work):
        def wait_briefly(*_):
            self.polled.set()
            wait([running], 0.001)

        running = self.thread.submit(self._engine.execute, *work)
        return FutureWrapper(self._futures, running.result, response_ready=running.done, wait_for_response=wait_briefly)

    def close(self):
        self.thread.shutdown()


class ScriptedCore(EngineCoreProc):
    """Only the constructor, which would load a model and call an API server, is not vLLM's."""

    def __init__(self, engine, *, background_workers):
        self.engine, self.scheduler, self.vllm_config = engine, engine.scheduler, engine.scheduler.vllm_config
        self.model_executor = (_BackgroundExecutor if background_workers else _InlineExecutor)(engine)
        self.input_queue, self.output_queue, self.aborts_queue = queue.Queue(), queue.Queue(), queue.Queue()
        self._deferred_inputs, self._idle_state_callbacks = deque(), []
        self.async_scheduling = self.vllm_config.scheduler_config.async_scheduling
        self.batch_queue_size = self.vllm_config.max_concurrent_batches
        self.batch_queue = deque(maxlen=self.batch_queue_size) if self.async_scheduling else None
        self.step_fn = self.step_with_batch_queue if self.async_scheduling else self.step
        self.shutdown_state, self.is_mm_encoder_only = EngineShutdownState.RUNNING, self.vllm_config.is_mm_encoder_only
        self.engines_running = self.reject_new_requests = self.process_input_queue_block = False
        self._pp_admission = self.is_pooling_model = self.check_for_draft_tokens = self.collect_stats = False
        self.deferred_step, self._weight_version = None, "default"
        self.num_executed_steps, self.prefill_schedule_interval = 0, 1

    def send(self, request):
        self.input_queue.put((EngineCoreRequestType.ADD, (request, 0)))
        return request

    def add_request(self, request, request_wave=0):
        self.scheduler.add_request(request)

    def turn(self):
        """Make one pass of `run_busy_loop`."""
        self._process_input_queue()
        self._process_engine_step()
        while not self.output_queue.empty():
            self.engine.record([self.output_queue.get()[1]])
