"""This module reads what the connectors need from the engine that loaded them, and from its requests."""

import os
import ssl
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import pydantic
import torch
import vllm
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.v1.request import Request, RequestStatus

from epd_connector.contracts.failures import Reason
from epd_connector.contracts.handoff import REPORT_KEY, Peer, Report
from epd_connector.contracts.keys import ClusterKey, Identity
from epd_connector.contracts.metrics import Outcome
from epd_connector.contracts.ranks import RankPorts
from epd_connector.contracts.settings import CacheSettings, Settings
from epd_connector.transport.handshake import Credentials
from epd_connector.vllm_adapter.weights import loaded_weights

_S = TypeVar("_S", bound=Settings)


def read_settings(kind: type[_S], values: Mapping[str, Any], flag: str) -> _S:
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise ValueError(f"Bad {flag}: {problems}") from None


def identity(config: VllmConfig, fingerprint: str) -> Identity:
    """Return what decides a cache's meaning. It names entries on disks, so a change loses what users have stored."""
    model = config.model_config
    return {
        "vllm": vllm.__version__,
        "weights": loaded_weights(model),
        "dtype": str(model.dtype),
        "quantization": str(model.quantization),
        "fingerprint": fingerprint,
    }


def credentials(config: VllmConfig, settings: CacheSettings, more: Identity, *, producer: bool) -> Credentials:
    key = ClusterKey.from_environment()
    tls = _tls(key, producer=producer) if settings.encrypt else None
    return Credentials(key, {**identity(config, settings.fingerprint), **more}, tls)


def as_a_consumer(own: Credentials) -> Credentials:
    """Return the credentials with which an encoder calls another."""
    return Credentials(own.key, own.identity, own.tls and _tls(own.key, producer=False))


def require_stable_identifiers(config: VllmConfig) -> None:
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


def drop_malformed_kv_params(request: Request) -> None:
    """Drop parameters that are no dictionary, as vLLM's scheduler and connectors call `.get` on them."""
    if not isinstance(request.kv_transfer_params, dict):
        request.kv_transfer_params = None


def ran_to_its_end(request: Request) -> bool:
    return request.status in (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


def report_on(outcomes: Sequence[Outcome], failure: Reason | None, complete: bool = False) -> dict[str, Any]:
    """Return the transfer parameters of a consumer's response. Its transfers ran side by side."""
    seconds = max((each.seconds for each in outcomes), default=0.0)
    return {REPORT_KEY: msgspec.to_builtins(Report(sum(each.bytes for each in outcomes), seconds, failure, complete))}
