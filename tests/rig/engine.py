"""Real vLLM on a CPU: its environment, the models, and the counters that say which engine did the work."""

import os
from typing import NamedTuple

from rig import paths

TINY_QWEN = str(paths.TINY_QWEN)
TINY_AUDIO = str(paths.TINY_AUDIO)
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

# The resource sets the rest: dtype float32 (bfloat16 is four times slower on AVX2) and a length of 2048.
ENGINE_FLAGS = [
    "--enforce-eager",
    "--max-num-seqs=4",
    "--kv-cache-memory-bytes=268435456",
    "--enable-prompt-tokens-details",
]
TINY_QWEN_FLAGS = ['--limit-mm-per-prompt={"image":2,"video":{"count":1,"num_frames":8,"width":112,"height":112}}']
# One tile an image. With the model's default, a request takes half a minute.
SMOLVLM_FLAGS = ['--mm-processor-kwargs={"do_image_splitting":false,"size":{"longest_edge":512}}']

# For every engine, in a pod or not. VLLM_TARGET_DEVICE=cpu does not belong here: it skips platform plugins.
ENGINE_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_CACHE": str(paths.HUB_CACHE),
    "TORCHDYNAMO_DISABLE": "1",  # or the first request compiles for half a minute, despite --enforce-eager
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a single worker lives inside the engine core, as with one GPU
}
# Added for engines that run the GPU's model runner: see the plugin's `gpu_runner`.
GPU_RUNNER_VARIABLES = {"EPD_RIG_GPU_RUNNER": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
# Added for engines that run vLLM's own connectors.
CONNECTOR_VARIABLES = {
    "PYTHONPATH": str(paths.CONNECTOR_PACKAGES),
    "LD_LIBRARY_PATH": str(paths.CONNECTOR_LIBRARIES),
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "lo",
}


def engine_environment():
    """This process's environment, plus what engines need when they run as local processes."""
    if not paths.ENGINE_COMMAND.exists():
        raise FileNotFoundError(f"vLLM is not installed under {paths.ENGINE}: run `make engine`")
    return {
        **os.environ,
        **ENGINE_VARIABLES,
        "PATH": os.pathsep.join([str(paths.ENGINE_COMMAND.parent), os.environ.get("PATH", os.defpath)]),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CACHE_ROOT": str(paths.RIG_HOME / "vllm-cache"),
    }


class Forwards(NamedTuple):
    """Runs of the vision or audio tower, and runs of the language model on more than one token."""

    vision: int
    prefill: int

    def __sub__(self, earlier):
        return Forwards(self.vision - earlier.vision, self.prefill - earlier.prefill)


def count_forwards(log_text):
    """Count what the CPU plugin logged from inside the model.

    Subtract a count taken before the request, because start-up runs forwards too. Send one request at a time,
    because a step that decodes several requests also has more than one token.
    """
    return Forwards(*(log_text.count(f"EPD_RIG_FORWARD {kind}") for kind in Forwards._fields))
