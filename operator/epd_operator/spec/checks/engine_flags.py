"""Flags that vLLM's parser takes, but with which an engine cannot do its part in the cluster."""

from collections.abc import Iterator

from epd_operator.spec.cluster import Spec
from epd_operator.spec.links import moves_embeddings, moves_kv_cache
from epd_operator.spec.problems import Problem, Risk
from epd_operator.spec.vllm_parser import Flags, flags_of

_COMPANIONS = {
    "--enable-auto-tool-choice": "--tool-call-parser",
    "--lora-modules": "--enable-lora",
    "--enable-log-outputs": "--enable-log-requests",
}


def flags_have_their_companions(spec: Spec) -> Iterator[Problem]:
    for role in spec.pools:
        flags = flags_of(spec, role)
        for name, companion in _COMPANIONS.items():
            if (flag := flags.on(name)) and not flags.on(companion):
                yield Problem(flag.path, f"vLLM refuses {name} without {companion}; add that too")
        if (flag := flags.last("--attention-backend")) and flags.mapping("--attention-config").get("backend"):
            yield Problem(flag.path, "vLLM refuses this together with the backend in --attention-config; keep one")


def limits_are_possible(spec: Spec) -> Iterator[Problem]:
    for role in spec.pools:
        flags = flags_of(spec, role)
        share, tokens, requests = map(
            flags.last, ("--gpu-memory-utilization", "--max-num-batched-tokens", "--max-num-seqs")
        )
        if share and share.number is not None and not 0 < share.number <= 1:
            yield Problem(
                share.path, "is a share of the device's memory; use a number above 0 and up to 1, such as 0.9"
            )
        if tokens and requests and tokens.number and tokens.number < (requests.number or 0):
            yield Problem(tokens.path, f"must be at least --max-num-seqs, which is {requests.value}; raise it")


def engines_serve_chat(spec: Spec) -> Iterator[Problem]:
    for role in spec.pools:
        flags = flags_of(spec, role)
        for deaf in filter(None, map(flags.on, ("--tokens-only", "--skip-tokenizer-init"))):
            yield Problem(deaf.path, "the router sends engines text, which they could not read; remove the flag")
        if (flag := flags.last("--runner")) and flag.value == "pooling":
            yield Problem(flag.path, "a pooling engine writes no answers for the router to serve; remove the flag")
        if (flag := flags.last("--api-server-count")) and flag.number is not None and flag.number < 1:
            yield Problem(flag.path, "leaves the engine with no HTTP server; use 1 or more")


def ranks_follow_the_parallelism(spec: Spec) -> Iterator[Problem]:
    for role, pool in spec.pools.items():
        flags, sizes = flags_of(spec, role), pool.parallelism
        if (flag := flags.last("--prefill-context-parallel-size")) and (flag.number or 1) > 1:
            yield Problem(flag.path, f"adds ranks that get no accelerator or port; use spec.{role}.parallelism")
        if (flag := flags.last("--decode-context-parallel-size")) and sizes.tensor % (flag.number or 1):
            yield Problem(
                flag.path,
                f"must divide spec.{role}.parallelism.tensor, which is {sizes.tensor}; "
                "change one, or give the flag only to the pools that it suits",
            )
        if (flag := flags.on("--enable-eplb")) and sizes.tensor * sizes.data == 1:
            yield Problem(flag.path, f"needs several ranks; raise spec.{role}.parallelism, or keep it off that pool")


def ranks_are_processes_of_the_pod(spec: Spec) -> Iterator[Problem]:
    for role, pool in spec.pools.items():
        flags, sizes = flags_of(spec, role), pool.parallelism
        for flag in filter(None, map(flags.last, ("--distributed-executor-backend", "--data-parallel-backend"))):
            if flag.value in ("ray", "external_launcher"):
                yield Problem(
                    flag.path, f"{flag.value} is not there to start ranks: they share one pod; remove the flag"
                )
            if flag.value == "uni" and sizes.tensor * sizes.pipeline > 1:
                yield Problem(flag.path, f"uni runs one rank, but spec.{role}.parallelism has more; remove the flag")


def engines_take_media(spec: Spec) -> Iterator[Problem]:
    for role in spec.pools if spec.encoder else ():
        flags = flags_of(spec, role)
        limits, limit = _media_limits(flags), flags.last("--limit-mm-per-prompt")
        # Only the model's files say whether it takes audio.
        no_pictures = limits.get("image") == limits.get("video") == 0 and not limits.get("audio")
        flag = flags.on("--language-model-only") or (limit if no_pictures else None)
        if flag and role == "encoder":
            yield Problem(flag.path, "leaves encoders with no media to encode; remove it, or remove spec.encoder")
        elif flag:
            yield Risk(
                flag.path,
                f"{role} engines then refuse media, which they are sent when a transfer fails, and always for "
                "some models; remove it",
            )


def _media_limits(flags: Flags) -> dict[str, object]:
    limits = flags.mapping("--limit-mm-per-prompt")
    return {kind: limit.get("count") if isinstance(limit, dict) else limit for kind, limit in limits.items()}


def only_encoders_preprocess_on_the_accelerator(spec: Spec) -> Iterator[Problem]:
    device = spec.engine.profile.buffer_device
    for role in spec.pools:
        flag = flags_of(spec, role).last("--mm-processor-device")
        if flag and flag.value == device != "cpu" and role != "encoder":
            yield Problem(flag.path, f"vLLM preprocesses on {device} only in encoders; move it to spec.encoder.args")


def encoders_can_return_metadata(spec: Spec) -> Iterator[Problem]:
    """On a hit in the shared-memory cache, the encoder's scheduler never sees the item's shape."""
    flag = flags_of(spec, "encoder").last("--mm-processor-cache-type") if spec.encoder else None
    if flag and flag.value == "shm":
        yield Risk(
            flag.path,
            "with shm an encoder cannot describe media that it has seen before, so the other pools "
            "preprocess it again; use lru on encoders",
        )


def pruned_videos_stay_on_one_engine(spec: Spec) -> Iterator[Problem]:
    """vLLM corrects a pruned video's positions when it reads the embeddings, which decode never does."""
    for role in spec.pools if spec.prefill else ():
        if (flag := flags_of(spec, role).last("--video-pruning-rate")) and flag.number:
            yield Problem(
                flag.path,
                "decode would continue a pruned video at the wrong positions; remove the flag or spec.prefill",
            )


def transfers_are_counted(spec: Spec) -> Iterator[Problem]:
    for role in spec.pools:
        flag = flags_of(spec, role).on("--disable-log-stats")
        if flag and (moves_embeddings(spec, role) or moves_kv_cache(spec, role)):
            yield Risk(flag.path, "also turns off the metrics that show failed transfers; remove it")


CHECKS = (
    flags_have_their_companions,
    limits_are_possible,
    engines_serve_chat,
    ranks_follow_the_parallelism,
    ranks_are_processes_of_the_pod,
    engines_take_media,
    only_encoders_preprocess_on_the_accelerator,
    encoders_can_return_metadata,
    pruned_videos_stay_on_one_engine,
    transfers_are_counted,
)
