"""Part of the test rig. It patches vLLM 0.35.0's internals and must never reach a production image."""

import os

from epd_cpu_plugin import quick_start

BEYOND_AVX2 = ("avx512", "avx512_bf16", "amx_tile", "amx_fp16")


def platform():
    import torch

    quick_start.put_off_collections()
    # The rig compiles the AVX2 kernels alone, and on a newer CPU vLLM would look only for others.
    for feature in BEYOND_AVX2:
        setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)
    if os.environ.get("EPD_RIG_GPU_RUNNER") == "1":
        return "epd_cpu_plugin.gpu_runner.Platform"
    return "epd_cpu_plugin.cpu.Platform"
