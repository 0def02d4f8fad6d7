"""Flags that vLLM's parser takes, but with which an engine cannot do its part in the cluster."""

from collections.abc import Iterator

from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError, warning
from epd_operator.plan.topology import moves_embeddings, moves_kv_cache
from epd_operator.plan.user_pods import variables
from epd_operator.plan.vllm_parser import flags_of

_COMPANIONS = {
    "--enable-auto-tool-choice": "--tool-call-parser",
    "--lora-modules": "--enable-lora",
    "--enable-log-outputs": "--enable-log-requests",
    "--enable-eplb": "--enable-expert-parallel",
}


def flags_have_their_companions(spec: Spec) -> Iterator[FieldError]:
    for role in spec.pools:
        flags = flags_of(spec, role)
        for name, companion in _COMPANIONS.items():
            if (flag := flags.on(name)) and not flags.on(companion):
                yield FieldError(flag.path, f"vLLM refuses {name} without {companion}; add that too")
        if (flag := flags.last("--attention-backend")) and flags.mapping("--attention-config").get("backend"):
            yield FieldError(flag.path, "vLLM refuses this together with the backend in --attention-config; keep one")
        if role == "encoder" and (flag := flags.last("--mamba-block-size")) and not flags.on("--enable-prefix-caching"):
            yield FieldError(flag.path, "needs prefix caching, which encoders lack; give it to the other pools alone")


def limits_are_possible(spec: Spec) -> Iterator[FieldError]:
    for role in spec.pools:
        flags = flags_of(spec, role)
        tokens, requests = flags.last("--max-num-batched-tokens"), flags.last("--max-num-seqs")
        if tokens and requests and tokens.number and tokens.number < (requests.number or 0):
            yield FieldError(tokens.path, f"must be at least --max-num-seqs, which is {requests.value}; raise it")
        whole, longest = flags.last("--enable-chunked-prefill"), spec.model.max_model_len or 0
        if whole and whole.negated and tokens and 0 < (tokens.number or 0) < longest:
            yield FieldError(
                tokens.path, f"must be at least spec.model.maxModelLen ({longest}) without chunked prefill"
            )


def engines_serve_chat(spec: Spec) -> Iterator[FieldError]:
    for role in spec.pools:
        flags = flags_of(spec, role)
        for deaf in filter(None, map(flags.on, ("--tokens-only", "--skip-tokenizer-init"))):
            yield FieldError(deaf.path, "the router sends engines text, which they could not read; remove the flag")
        if (flag := flags.last("--runner")) and flag.value == "pooling":
            yield FieldError(flag.path, "a pooling engine writes no answers for the router to serve; remove the flag")
        if (flag := flags.last("--api-server-count")) and flag.number is not None and flag.number < 1:
            yield FieldError(flag.path, "leaves the engine with no HTTP server; use 1 or more")


def adapters_leave_the_embeddings_alone(spec: Spec) -> Iterator[FieldError]:
    if "encoder" in spec.pools and (flag := flags_of(spec, "decode").on("--enable-tower-connector-lora")):
        yield FieldError(flag.path, "encoders load no adapters; remove this flag or the encoder pool")


def ranks_follow_the_parallelism(spec: Spec) -> Iterator[FieldError]:
    for role, pool in spec.pools.items():
        flags, sizes = flags_of(spec, role), pool.parallelism
        if (flag := flags.last("--prefill-context-parallel-size")) and (flag.number or 1) > 1:
            yield FieldError(flag.path, f"adds ranks that get no accelerator or port; use spec.{role}.parallelism")
        if (flag := flags.last("--decode-context-parallel-size")) and sizes.tensor % (flag.number or 1):
            yield FieldError(
                flag.path,
                f"must divide spec.{role}.parallelism.tensor, which is {sizes.tensor}; "
                "change one, or give the flag only to the pools that it suits",
            )
        if (flag := flags.on("--enable-eplb")) and sizes.tensor * sizes.data == 1:
            yield FieldError(flag.path, f"needs several ranks; raise spec.{role}.parallelism, or keep it off that pool")


def ranks_see_their_devices(spec: Spec) -> Iterator[FieldError]:
    for role, pool in spec.pools.items() if spec.engine.profile.buffer_device == "cuda" else ():
        visible, ranks = variables(spec, role).get("CUDA_VISIBLE_DEVICES"), pool.parallelism.ranks_in_a_pod
        if visible and visible.value and len(visible.value.split(",")) < ranks:
            yield FieldError(
                visible.path, f"hides some of the {ranks} devices that {role} pods need; remove the variable"
            )


def ranks_are_processes_of_the_pod(spec: Spec) -> Iterator[FieldError]:
    for role, pool in spec.pools.items():
        flags, sizes = flags_of(spec, role), pool.parallelism
        for flag in filter(None, map(flags.last, ("--distributed-executor-backend", "--data-parallel-backend"))):
            if flag.value in ("ray", "external_launcher"):
                yield FieldError(
                    flag.path, f"{flag.value} is not there to start ranks: each pod starts its own; remove the flag"
                )
            if flag.value == "uni" and sizes.tensor * sizes.pipeline > 1:
                yield FieldError(flag.path, f"uni runs one rank, but spec.{role}.parallelism has more; remove the flag")


def transfers_are_counted(spec: Spec) -> Iterator[FieldError]:
    for role in spec.pools:
        flag = flags_of(spec, role).on("--disable-log-stats")
        if flag and (moves_embeddings(spec, role) or moves_kv_cache(spec, role)):
            yield warning(flag.path, "also turns off the metrics that show failed transfers; remove it")


CHECKS = (
    flags_have_their_companions,
    limits_are_possible,
    engines_serve_chat,
    adapters_leave_the_embeddings_alone,
    ranks_follow_the_parallelism,
    ranks_see_their_devices,
    ranks_are_processes_of_the_pod,
    transfers_are_counted,
)
