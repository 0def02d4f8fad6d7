"""Runs the model runners of vLLM's GPU worker on a CPU, with their kernels under Triton's interpreter.

`EPD_RIG_GPU_RUNNER=1` selects this platform. The engine also needs `TRITON_INTERPRET=1`, and an empty
`CUDA_VISIBLE_DEVICES`, with which vLLM accepts Triton without a driver.
"""

from vllm.platforms.cpu import CpuPlatform

from epd_cpu_plugin import quick_start


class Platform(CpuPlatform):
    """The CPU platform, without the choices that set it apart from a GPU's."""

    @classmethod
    def register_triton_kernel_overrides(cls):
        """Leave the kernels as a GPU gets them. The CPU platform tunes them for a build of Triton that is absent."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        asynchronous = vllm_config.scheduler_config.async_scheduling
        super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = asynchronous  # the CPU platform turns it off
        vllm_config.parallel_config.worker_cls = "epd_cpu_plugin.gpu_worker.Worker"
        quick_start.fork_workers()
