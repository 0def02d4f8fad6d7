"""The worker of the `gpu_runner` platform, which also sends all of the connectors' bytes through staging buffers."""

from unittest import mock

from vllm.v1.worker import cpu_worker

from epd_cpu_plugin.counters import log


class Worker(cpu_worker.CPUWorker):
    """The CPU's worker with the model runner that the GPU's worker would choose. It logs each step that has tokens."""

    def init_device(self):
        with mock.patch.object(cpu_worker, "CPUModelRunner", lambda *_: self._make_model_runner()):
            super().init_device()
        _stage_all_bytes()

    def execute_model(self, scheduler_output):
        if scheduler_output.total_num_scheduled_tokens:
            runner = type(self.model_runner)
            log(f"EPD_RIG_STEP runner={runner.__module__}.{runner.__name__}")
        return super().execute_model(scheduler_output)


class _AsAccelerator(str):
    """A device that torch reads as its text, and that the connector takes for an accelerator."""

    type = "accelerator"


def _stage_all_bytes():
    """Take away the connector's shortcuts for host memory, and log the size of what enters each staging buffer."""
    from epd_connector.encoder import receiver
    from epd_connector.memory import staging
    from epd_connector.memory.region import Region

    upload, places = receiver.upload, staging._Half.places

    def logged_places(half, chunk):
        log(f"EPD_RIG_STAGED bytes={sum(piece.size for piece in chunk)}")
        return places(half, chunk)

    Region.runs = lambda region: None
    receiver.upload = lambda source, device, *rest: upload(source, _AsAccelerator(device), *rest)
    staging._Half.places = logged_places
