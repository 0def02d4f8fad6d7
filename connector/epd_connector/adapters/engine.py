"""What both connectors read from the engine that loaded them."""

import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pydantic
import torch
import vllm
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank

from epd_connector.handoff import Peer
from epd_connector.identity import Identity, digest_model_files
from epd_connector.keys import ClusterKey
from epd_connector.ports import RankPorts
from epd_connector.settings import CacheSettings
from epd_connector.wire.handshake import Credentials

_S = TypeVar("_S", bound=CacheSettings)


def read_settings(kind: type[_S], values: Mapping[str, Any], flag: str) -> _S:
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise ValueError(f"Bad {flag}: {problems}") from None


def credentials(config: VllmConfig, settings: CacheSettings, more: Identity, *, producer: bool) -> Credentials:
    model = config.model_config
    identity = {
        "vllm": vllm.__version__,
        "weights": _weights(model),
        "dtype": str(model.dtype),
        "quantization": str(model.quantization),
        "fingerprint": settings.fingerprint,
    }
    key = ClusterKey.from_environment()
    return Credentials(key, {**identity, **more}, _tls(key, producer=producer) if settings.encrypt else None)


def own_address(ports: RankPorts) -> Peer:
    host = os.environ.get("VLLM_HOST_IP", "")
    if host in ("", "0.0.0.0", "::"):
        raise ValueError("Set VLLM_HOST_IP to the address at which other engines reach this one, such as the pod's IP")
    try:
        return msgspec.convert({"host": host, "control": ports.control, "data": ports.data}, Peer)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"This rank cannot listen on {host!r}, ports {ports.control} and {ports.data}: {error}"
        ) from None


def tp_rank() -> int:
    return int(get_tensor_model_parallel_rank())


def is_first_stage() -> bool:
    return bool(get_pp_group().is_first_rank)


def worker_device(config: VllmConfig) -> torch.device:
    kind = config.device_config.device_type
    return torch.device("cpu") if kind == "cpu" else torch.device(kind, torch.accelerator.current_device_index())


def _tls(key: ClusterKey, *, producer: bool) -> ssl.SSLContext:
    try:
        from epd_connector.wire.certificates import tls_context
    except ImportError as error:  # vLLM's images have it, but only through another package
        raise ValueError(f"Encrypted transfers need the package cryptography in the engine's image: {error}") from None
    return tls_context(key, producer=producer)


def _weights(model: Any) -> str:
    """A branch or a folder can change under one name, so this is the commit or a digest of the files."""
    if Path(model.model).exists():
        return digest_model_files(Path(model.model))
    commit = getattr(model.revision, "resolved", None) or getattr(model.hf_config, "_commit_hash", None)
    return f"{model.model}@{commit or model.revision or 'main'}"
