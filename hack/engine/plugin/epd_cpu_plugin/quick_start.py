"""Has an engine import vLLM once, where it would import it up to four times, at ten seconds each."""

import gc
import os

_THRESHOLDS = gc.get_threshold()


def is_wanted():
    return os.environ.get("EPD_RIG_STOCK_START") != "1"


def put_off_collections():
    """Collect no garbage until vLLM is imported. Searching its modules takes a quarter of that time, and finds none."""
    if is_wanted():
        gc.set_threshold(2_000_000)


def resume_collections():
    gc.set_threshold(*_THRESHOLDS)


def inspect_models_in_process():
    """Inspect the model's class in this process. vLLM uses another so as not to start CUDA, which is absent here."""
    from vllm.model_executor.models import registry

    if is_wanted():
        registry._run_in_subprocess = lambda inspect: inspect()


def fork_workers():
    """Fork the engine core and the workers, which `vllm serve` spawns on every platform."""
    if is_wanted():
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
