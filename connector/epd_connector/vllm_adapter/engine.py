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

from epd_connector.contracts.handoff import Peer
from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.ranks import RankPorts
from epd_connector.contracts.settings import CacheSettings, Settings
from epd_connector.transport.handshake import Credentials
from epd_connector.transport.identity import Identity, digest_model_files

_S = TypeVar("_S", bound=Settings)


def read_settings(kind: type[_S], values: Mapping[str, Any], flag: str) -> _S:
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise ValueError(f"Bad {flag}: {problems}") from None


def identity(config: VllmConfig, fingerprint: str) -> Identity:
    """Entries on disks are named by this, so a release that changes it no longer finds what users have stored."""
    model = config.model_config
    return {
        "vllm": vllm.__version__,
        "weights": loaded_weights(model),
        "dtype": str(model.dtype),
        "quantization": str(model.quantization),
        "fingerprint": fingerprint,
    }


def loaded_weights(model: Any) -> str:
    """A branch or a folder can change under one name, so this is the commit or a digest of the files."""
    if Path(model.model).exists():
        return digest_model_files(Path(model.model))
    commit = getattr(model.revision, "resolved", None) or getattr(model.hf_config, "_commit_hash", None)
    return f"{model.model}@{commit or model.revision or 'main'}"


def credentials(config: VllmConfig, settings: CacheSettings, more: Identity, *, producer: bool) -> Credentials:
    key = ClusterKey.from_environment()
    tls = _tls(key, producer=producer) if settings.encrypt else None
    return Credentials(key, {**identity(config, settings.fingerprint), **more}, tls)


def as_a_consumer(own: Credentials) -> Credentials:
    """With which an encoder calls another."""
    return Credentials(own.key, own.identity, own.tls and _tls(own.key, producer=False))


def require_lasting_names(config: VllmConfig) -> None:
    media = config.model_config.multimodal_config
    if media and media.mm_processor_cache_gb == 0 and not config.cache_config.enable_prefix_caching:
        raise ValueError(
            "With --mm-processor-cache-gb 0 and no prefix caching, vLLM names media by a counter that repeats in "
            "every engine, so a stored or shared cache would answer for the wrong media. Remove that flag."
        )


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
        from epd_connector.transport.certificates import tls_context
    except ImportError as error:  # vLLM's images have it, but only through another package
        raise ValueError(f"Encrypted transfers need the package cryptography in the engine's image: {error}") from None
    return tls_context(key, producer=producer)
