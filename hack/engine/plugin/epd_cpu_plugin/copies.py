"""Lets vLLM offload KV cache on a CPU: a plain memmove stands in for the GPU's batched copy."""

import ctypes
import functools


def _copy(sources, targets, sizes, any_order=False):
    for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(target, source, size)


def _worker_without_the_test_for_a_gpu(self, kv_caches):
    self._worker = self._worker or self.create_worker(kv_caches)
    return self._worker


@functools.cache
def copy_without_a_gpu():
    import torch
    from vllm.platforms import current_platform
    from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
    from vllm.v1.worker.cpu import shm

    torch.ops._C_cache_ops.swap_blocks_batch = _copy
    shm._EventPlaceholder.query = lambda self: True
    shm._EventPlaceholder.elapsed_time = lambda self, other: 0.001
    current_platform.Stream = current_platform.current_stream = current_platform.stream = shm._StreamPlaceholder
    CPUOffloadingSpec.get_worker = _worker_without_the_test_for_a_gpu


@functools.cache  # vLLM may load a plugin twice in one process
def install():
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    load_model = BaseModelLoader.load_model

    def load_and_patch(self, vllm_config, *args, **kwargs):
        model = load_model(self, vllm_config, *args, **kwargs)
        if "Offloading" in repr(vllm_config.kv_transfer_config):
            copy_without_a_gpu()
        return model

    BaseModelLoader.load_model = load_and_patch
