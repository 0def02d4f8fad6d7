"""The vLLM flags and variables that the operator owns, and those that every pool must agree on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from epd_connector.keys import KEY_VARIABLE
from epd_operator.spec.cluster import Spec
from epd_operator.spec.engines import Pool
from epd_operator.spec.ports import HTTP_PORT


@dataclass(frozen=True)
class Owned:
    instead: str
    """What a user who sets it is told. `{pool}` stands for the pool's field."""

    value: Callable[[Spec, Pool], object] = lambda spec, pool: None
    """What the operator sets it to. None leaves it out, or to the code that renders a connector or an address."""


_ADDRESS = Owned(f"the router finds engines at the pod's address, on plain HTTP port {HTTP_PORT}; remove it")
_ONE_POD = Owned("the ranks of an engine share one pod; use {pool}.parallelism and {pool}.replicas")
_API_KEY = Owned("engines already demand the cluster's key, which spec.security.cacheKeySecretRef sets; remove it")
_TOKEN = Owned("use spec.model.tokenSecretRef")

OWNED_FLAGS: dict[str, Owned] = {
    "--model": Owned("use spec.model.name"),
    "--served-model-name": Owned(
        "use spec.model.servedNames", lambda spec, _: spec.model.served_names or [spec.model.name]
    ),
    "--revision": Owned("use spec.model.revision", lambda spec, _: spec.model.revision),
    "--dtype": Owned("use spec.model.dtype", lambda spec, _: spec.model.dtype),
    "--max-model-len": Owned("use spec.model.maxModelLen", lambda spec, _: spec.model.max_model_len),
    "--tensor-parallel-size": Owned("use {pool}.parallelism.tensor", lambda _, pool: pool.parallelism.tensor),
    "--data-parallel-size": Owned("use {pool}.parallelism.data", lambda _, pool: pool.parallelism.data),
    "--pipeline-parallel-size": Owned("use {pool}.parallelism.pipeline", lambda _, pool: pool.parallelism.pipeline),
    "--port": Owned(_ADDRESS.instead, lambda *_: HTTP_PORT),
    "--ec-transfer-config": Owned("use spec.encoder and spec.encoderCache"),
    "--mm-encoder-only": Owned("use spec.encoder"),
    "--kv-transfer-config": Owned("use spec.prefill and spec.kvCache"),
    "--kv-offloading-size": Owned("it would replace the KV connector that spec.kvCache sets; remove it"),
    "--config": Owned("a file of flags cannot be checked; list them in args"),
    "--hf-token": _TOKEN,
    "--api-key": _API_KEY,
    **dict.fromkeys(["--host", "--uds", "--grpc", "--ssl-keyfile", "--ssl-certfile"], _ADDRESS),
    **dict.fromkeys(["--headless", "--nnodes", "--node-rank", "--master-addr", "--master-port"], _ONE_POD),
    **{f"--data-parallel-{name}": _ONE_POD for name in ("size-local", "rank", "start-rank", "address", "rpc-port")},
    **{f"--data-parallel-{name}-lb": _ONE_POD for name in ("hybrid", "external", "multi-port-external")},
}

OWNED_ENGINE_VARIABLES: dict[str, Owned] = {
    KEY_VARIABLE: Owned("use spec.security.cacheKeySecretRef"),
    "HF_TOKEN": _TOKEN,
    "VLLM_API_KEY": _API_KEY,
    "VLLM_HOST_IP": _ADDRESS,
    "PYTHONPATH": Owned("it is how vLLM finds the connectors; install other packages in spec.engine.image"),
}

OWNED_ROUTER_VARIABLES: dict[str, Owned] = {
    KEY_VARIABLE: OWNED_ENGINE_VARIABLES[KEY_VARIABLE],
    "EPD_ROUTER_CONFIG": Owned("use the fields of spec.router"),
    **dict.fromkeys(["EPD_NAMESPACE", "EPD_PODS_FILE"], Owned("the router serves its own cluster's pods; remove it")),
    "EPD_LISTEN": Owned(f"the Service expects the router on port {HTTP_PORT}; remove it"),
}

CACHE_FLAGS = frozenset(
    {
        # The weights, and how they are run.
        *("--quantization", "--hf-overrides", "--hf-config-path", "--code-revision", "--model-impl", "--load-format"),
        "--lora-modules",
        # The tokens of a prompt.
        *("--tokenizer", "--tokenizer-mode", "--tokenizer-revision"),
        *("--chat-template", "--chat-template-content-format", "--default-chat-template-kwargs"),
        # The embeddings of an item, and its name.
        *("--mm-processor-kwargs", "--media-io-kwargs", "--mm-hasher-algorithm", "--video-pruning-rate"),
        "--video-pruning-method",
        # The bytes of a page.
        *("--kv-cache-dtype", "--block-size", "--attention-backend", "--mamba-cache-dtype", "--mamba-ssm-cache-dtype"),
    }
)
"""Flags that change what a cache holds. They are part of the fingerprint."""

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-q": "--quantization",
}


@dataclass(frozen=True)
class Flag:
    index: int
    """Its place in the list of arguments."""

    name: str
    """The full long spelling, if the flag is in one of the tables above."""

    setting: str
    """The name, with the key if the flag was given as `--name.key`."""

    values: tuple[str, ...]


def read_flags(args: Sequence[str]) -> list[Flag]:
    """Groups arguments as vLLM's parser does, which also takes underscores, short forms and unambiguous prefixes."""
    starts = [index for index, arg in enumerate(args) if is_flag(arg)]
    flags = []
    for start, end in zip(starts, [*starts[1:], len(args)], strict=False):
        spelling, equals, value = args[start].partition("=")
        stem, dot, key = spelling.partition(".")
        name = _full_name(stem)
        flags.append(Flag(start, name, name + dot + key, (*([value] if equals else []), *args[start + 1 : end])))
    return flags


def is_flag(arg: str) -> bool:
    return arg.startswith("-") and arg.lstrip("-")[:1].isalpha()


def cache_flags(args: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The value that each of `CACHE_FLAGS` ends up with, however it was spelt."""
    return {flag.setting: flag.values for flag in read_flags(args) if flag.name in CACHE_FLAGS}


def _full_name(spelling: str) -> str:
    name = _SHORT.get(spelling, spelling.replace("_", "-"))
    if not name.startswith("--"):
        return name
    return min((known for known in (*OWNED_FLAGS, *CACHE_FLAGS) if known.startswith(name)), default=name)
