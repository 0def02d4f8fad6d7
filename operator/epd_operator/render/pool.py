"""The values that a pool's template needs."""

import math

from epd_connector.keys import KEY_VARIABLE
from epd_operator.render.command import engine_args
from epd_operator.render.environment import environment, from_pod, from_secret
from epd_operator.render.fingerprint import fingerprint
from epd_operator.render.key import key_ref
from epd_operator.render.templating import Object
from epd_operator.spec import EPDCluster, Spec
from epd_operator.spec.engines import Pool, Role
from epd_operator.spec.ports import plan_ports
from epd_operator.spec.units import format_size

_PATHS = {"connector": "/epd/connector", "home": "/epd/home", "tmp": "/tmp", "models": "/models"}
_SHM_PER_RANK = 1 << 30
_STARTUP_PROBE_PERIOD = 2
_IMAGE_PULL_ALLOWANCE = 600


def pool_values(cluster: EPDCluster, role: Role) -> dict[str, object]:
    spec, pool = cluster.spec, cluster.spec.pools[role]
    digest = fingerprint(cluster)
    return {
        "role": role,
        "replicas": pool.replicas,
        "fingerprint": digest,
        "image": spec.engine.effective_image,
        "args": engine_args(spec, role, digest),
        "env": environment(_variables(cluster), [*spec.engine.env, *pool.env]),
        "ports": plan_ports(spec, role),
        "resources": _resources(spec, pool),
        "paths": _PATHS,
        "model_volume": spec.model.volume,
        "shm_size": format_size(_SHM_PER_RANK * pool.parallelism.ranks),
        "startup_period": _STARTUP_PROBE_PERIOD,
        "startup_failures": math.ceil(spec.engine.startup_timeout / _STARTUP_PROBE_PERIOD),
        "progress_deadline": math.ceil(spec.engine.startup_timeout) + _IMAGE_PULL_ALLOWANCE,
    }


def _variables(cluster: EPDCluster) -> dict[str, str | Object]:
    model = cluster.spec.model
    variables: dict[str, str | Object] = {
        KEY_VARIABLE: from_secret(key_ref(cluster)),
        "VLLM_HOST_IP": from_pod("status.podIP"),
        "PYTHONPATH": _PATHS["connector"],
        "HOME": _PATHS["home"],
        "TMPDIR": _PATHS["tmp"],
        "USER": "vllm",  # torch asks for the user's name on import, and an image may have no entry for the UID
    }
    if model.token_secret_ref:
        variables["HF_TOKEN"] = from_secret(model.token_secret_ref)
    if model.volume:
        variables["HF_HOME"] = f"{_PATHS['models']}/huggingface"
        variables["VLLM_CACHE_ROOT"] = f"{_PATHS['models']}/vllm"
    return variables


def _resources(spec: Spec, pool: Pool) -> Object:
    resources = pool.resources.model_dump(exclude_defaults=True)
    if accelerator := spec.engine.profile.resource:
        resources["limits"] = {**pool.resources.limits, accelerator: str(pool.parallelism.ranks)}
    return resources
