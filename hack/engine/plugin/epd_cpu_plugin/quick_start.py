"""Has an engine import vLLM once, where it would import it up to four times, at ten seconds each."""

import os


def is_wanted():
    return os.environ.get("EPD_RIG_STOCK_START") != "1"


def inspect_models_in_process():
    """vLLM uses a subprocess so as not to start CUDA, which is absent here."""
    from vllm.model_executor.models import registry

    if is_wanted():
        registry._run_in_subprocess = lambda inspect: inspect()


def fork_workers():
    """Forking is vLLM's default on GPUs. Its CPU platform spawns, so that thread settings reach a new OpenMP."""
    if is_wanted():
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
