"""Part of the test rig. NIXL's Python API gives its progress thread no pause, so each idle engine takes a core."""

import functools
import os
import sys

PAUSE_MICROSECONDS = 1000


@functools.cache  # vLLM may load a plugin twice in one process
def install():
    if "VLLM_NIXL_SIDE_CHANNEL_HOST" not in os.environ:
        return
    from vllm.distributed.nixl_utils import NixlWrapper

    bindings = sys.modules[NixlWrapper.__module__].nixlBind
    make_agent = bindings.nixlAgent

    def make_calm_agent(name, config):
        config.pthrDelay = PAUSE_MICROSECONDS
        return make_agent(name, config)

    bindings.nixlAgent = make_calm_agent
