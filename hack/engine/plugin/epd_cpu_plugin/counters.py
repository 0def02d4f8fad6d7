"""Logs the model's forwards from inside it, so that tests need not trust the product's own metrics."""

import functools
import sys

TOWERS = ("vision_model", "visual", "audio_tower")
FIRST_LANGUAGE_LAYER = "layers.0.input_layernorm"


def _log_vision(module, args, kwargs):
    items = f" items={len(kwargs['grid_thw'])}" if "grid_thw" in kwargs else ""
    print(f"EPD_RIG_FORWARD vision{items}", file=sys.stderr, flush=True)


def _log_prefill(module, args):
    if (tokens := args[0].shape[0]) > 1:
        print(f"EPD_RIG_FORWARD prefill tokens={tokens}", file=sys.stderr, flush=True)


def _watch(model):
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in TOWERS:
            module.register_forward_pre_hook(_log_vision, with_kwargs=True)
        elif name.endswith(FIRST_LANGUAGE_LAYER):
            module.register_forward_pre_hook(_log_prefill)


@functools.cache  # vLLM may load a plugin twice in one process
def install():
    from vllm.distributed import get_tensor_model_parallel_rank
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    load_model = BaseModelLoader.load_model

    def load_and_watch(self, *args, **kwargs):
        model = load_model(self, *args, **kwargs)
        if get_tensor_model_parallel_rank() == 0:  # the others run the same forwards
            _watch(model)
        return model

    BaseModelLoader.load_model = load_and_watch
