"""This package has the connectors that move embeddings and KV cache between stock vLLM engines.

The names below are the ones that vLLM's flags use. They load on first use, so that the operator and the router can
import this package's settings without torch or vLLM.
"""

import importlib

from epd_connector.contracts.versions import require_supported_vllm

_PUBLIC = {
    "EPDEncoderConnector": "epd_connector.vllm_adapter.encoder.connector",
    "EPDKVConnector": "epd_connector.vllm_adapter.kv.connector",
    "EPDOffloadingConnector": "epd_connector.vllm_adapter.offloading.connector",
    "RequireClusterKey": "epd_connector.vllm_adapter.api_server.middleware",
}


def __getattr__(name: str) -> object:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_supported_vllm()
    return getattr(importlib.import_module(_PUBLIC[name]), name)
