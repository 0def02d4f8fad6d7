"""This module builds the arguments of `vllm serve` for each role."""

from collections.abc import Iterator

from epd_connector.contracts.labels import Role
from epd_operator.api.cluster import Spec
from epd_operator.plan.flags import OWNED_FLAGS
from epd_operator.plan.ports import MASTER_PORT
from epd_operator.plan.revision import REVISION_VARIABLE, model_ref, other_repository
from epd_operator.plan.vllm_parser import flags_of, read_flags, without
from epd_operator.render.connectors import PACKAGE, POD_ADDRESS, connector_args
from epd_operator.render.environment import literal

# An encoder has no language model, and vLLM stops when an adapter names a module that is not there.
_NOT_FOR_ENCODERS = ("--enable-lora", "--lora-modules", "--default-mm-loras")
_NOT_FOR_FOLLOWERS = ("--api-server-count",)

# LeaderWorkerSet's webhook puts both variables in front of every container's own.
LEADER_ADDRESS = "$(LWS_LEADER_ADDRESS)"
_NODE_RANK = "$(LWS_WORKER_INDEX)"

RECORDED_REVISION = f"--revision=$({REVISION_VARIABLE})"


def engine_args(spec: Spec, role: Role, fingerprint: str, follower: bool = False) -> list[str]:
    """Return the operator's arguments, then the defaults that the user has not replaced, and then the user's own."""
    users = flags_of(spec, role)
    omitted = (*(_NOT_FOR_ENCODERS if role == "encoder" else ()), *(_NOT_FOR_FOLLOWERS if follower else ()))
    defaults = [arg for arg in _defaults(spec, role) if not users.last(read_flags([arg], role)[0].name)]
    return [
        literal(spec.model.name),
        f"--host={POD_ADDRESS}",
        *_from_fields(spec, role),
        *_among_nodes(spec.pools[role].parallelism.nodes, follower),
        f"--middleware={PACKAGE}.RequireClusterKey",
        *connector_args(spec, role, fingerprint),
        *map(literal, [*defaults, *without(omitted, spec.args_of(role))]),
    ]


def _among_nodes(nodes: int, follower: bool) -> Iterator[str]:
    if nodes == 1:
        return
    yield from (f"--nnodes={nodes}", f"--master-port={MASTER_PORT}")
    if follower:
        yield from (f"--node-rank={_NODE_RANK}", f"--master-addr={LEADER_ADDRESS}", "--headless")
    else:
        # The leader binds sockets to this, and its name may not be in DNS yet.
        yield from ("--node-rank=0", f"--master-addr={POD_ADDRESS}")


def _from_fields(spec: Spec, role: Role) -> Iterator[str]:
    for name, owned in OWNED_FLAGS.items():
        value = owned.value(spec, spec.pools[role])
        if name == "--revision" and model_ref(spec):
            yield RECORDED_REVISION
        elif isinstance(value, list):
            yield from map(literal, (name, *value))
        elif value is not None:
            yield literal(f"{name}={value}")


def _defaults(spec: Spec, role: Role) -> Iterator[str]:
    yield "--disable-access-log-for-endpoints=/health,/metrics"
    if model_ref(spec) and other_repository(spec, role, "--tokenizer"):
        # vLLM would look for the model's commit in the tokenizer's repository.
        yield f"--tokenizer-revision={spec.model.revision or 'main'}"
    if role == "encoder":
        # vLLM's guide to disaggregated encoders asks for both.
        yield from ("--enforce-eager", "--no-enable-prefix-caching")
        yield from spec.engine.profile.encoder_args
