"""This module lists the vLLM flags and variables that the operator owns, for rendering to set and checks to refuse."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from epd_connector.contracts.keys import KEY_VARIABLE
from epd_connector.contracts.router_config import CONFIG_VARIABLE
from epd_operator.api.cluster import Spec
from epd_operator.api.engines import Pool
from epd_operator.plan.pod_layout import TRACES_FOLDER
from epd_operator.plan.ports import HTTP_PORT
from epd_operator.plan.revision import REVISION_VARIABLE
from epd_operator.plan.stopping import engine_stopping
from epd_operator.plan.void_flags import AT_A_GATEWAY


@dataclass(frozen=True)
class Owned:
    """An Owned describes one flag or variable that only the operator may set."""

    instead: str
    """What a user who sets it is told. `{pool}` stands for the pool's field."""

    value: Callable[[Spec, Pool], object] = lambda spec, pool: None
    """What the operator sets it to. None leaves it out, or to the code that renders a connector or an address."""

    def refusal(self, name: str, owner: str) -> str:
        """Return the error for a user who set it under the field `owner`, such as spec.decode."""
        return f"the operator owns {name}: {self.instead.format(pool='spec.POOL' if owner == 'spec.engine' else owner)}"


_ADDRESS = Owned(f"the router finds engines at the pod's address, on plain HTTP port {HTTP_PORT}; remove it")
_PLACEMENT = Owned("it places an engine's ranks; use {pool}.parallelism and {pool}.replicas")
_API_KEY = Owned("clients show their keys to the router; put them in a Secret that spec.router.apiKeySecretRef names")
_TOKEN = Owned("use spec.model.tokenSecretRef")
_PROFILER = json.dumps({"profiler": "torch", "torch_profiler_dir": TRACES_FOLDER}, separators=(",", ":"))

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
    "--shutdown-timeout": Owned("use spec.engine.drainTimeout", lambda spec, _: engine_stopping(spec).drain),
    "--enable-sleep-mode": Owned(
        "use spec.engine.sleep",
        lambda spec, _: [] if spec.engine.sleep.enabled and spec.engine.profile.has_sleep_mode else None,
    ),
    "--profiler-config": Owned(
        "use spec.engine.profiler", lambda spec, _: _PROFILER if spec.engine.profiler.enabled else None
    ),
    "--ec-transfer-config": Owned("use spec.encoder and spec.encoderCache"),
    "--mm-encoder-only": Owned("use spec.encoder"),
    "--kv-transfer-config": Owned("use spec.prefill and spec.kvCache"),
    "--kv-offloading-size": Owned("use spec.kvCache.offload"),
    "--config": Owned("a file of flags cannot be checked; list them in args"),
    "--hf-token": _TOKEN,
    "--api-key": _API_KEY,
    **dict.fromkeys(["--host", "--uds", "--grpc", "--grpc-port"], _ADDRESS),
    "--root-path": Owned(AT_A_GATEWAY.format("rewrite the path")),
    **dict.fromkeys(["--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs"], Owned(AT_A_GATEWAY.format("terminate TLS"))),
    **dict.fromkeys(["--nnodes", "--node-rank", "--master-addr", "--master-port"], _PLACEMENT),
    **dict.fromkeys(["--headless", "--headless-client-handshake-address"], _PLACEMENT),
    **dict.fromkeys(["--enable-elastic-ep", "--enable-fault-tolerance"], _PLACEMENT),
    **{f"--data-parallel-{name}": _PLACEMENT for name in ("size-local", "rank", "start-rank", "address")},
    **{f"--data-parallel-{name}": _PLACEMENT for name in ("rpc-port", "supervisor-port")},
    **{f"--data-parallel-{name}-lb": _PLACEMENT for name in ("hybrid", "external", "multi-port-external")},
}

OWNED_ENGINE_VARIABLES: dict[str, Owned] = {
    KEY_VARIABLE: Owned("use spec.security.cacheKeySecretRef"),
    **dict.fromkeys(["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"], _TOKEN),
    REVISION_VARIABLE: Owned("use spec.model.revision"),
    "VLLM_API_KEY": _API_KEY,
    "VLLM_HOST_IP": _ADDRESS,
    "VLLM_PORT": Owned("vLLM's inner sockets would take ports from there upwards, outside the port plan; remove it"),
    "VLLM_NIXL_SIDE_CHANNEL_HOST": Owned("it is the pod's address when spec.kvCache.connector is nixl; remove it"),
    "VLLM_NIXL_SIDE_CHANNEL_PORT": Owned("use spec.kvCache.port"),
    "MOONCAKE_CONFIG_PATH": Owned("use spec.encoderCache.mooncake.storeConfigMapName"),
    **dict.fromkeys(["MC_FORCE_TCP", "MC_FORCE_HCA"], Owned("use spec.encoderCache.mooncake.protocol")),
    "VLLM_USE_RUST_FRONTEND": Owned("only vLLM's Python server can demand the cluster's key; remove it"),
    **{f"VLLM_DP_{name}": _PLACEMENT for name in ("SIZE", "RANK", "RANK_LOCAL", "MASTER_IP", "MASTER_PORT")},
    "PYTHONPATH": Owned("it is how vLLM finds the connectors; install other packages in spec.engine.image"),
}

OWNED_ROUTER_VARIABLES: dict[str, Owned] = {
    KEY_VARIABLE: OWNED_ENGINE_VARIABLES[KEY_VARIABLE],
    CONFIG_VARIABLE: Owned("use the fields of spec.router"),
    **dict.fromkeys(["EPD_NAMESPACE", "EPD_PODS_FILE"], Owned("the router serves its own cluster's pods; remove it")),
    "EPD_LISTEN": Owned(f"the Service expects the router on port {HTTP_PORT}; remove it"),
}
