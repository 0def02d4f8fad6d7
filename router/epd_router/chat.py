"""A chat completions request, and the body that each stage gets for it."""

from collections.abc import Callable

import msgspec

from epd_router.errors import ApiError
from epd_router.media.parts import Json, Part, embeddings_refused, read_part

EC_PARAMS = "ec_transfer_params"
KV_PARAMS = "kv_transfer_params"
TRANSFER_FIELDS = (EC_PARAMS, KV_PARAMS)

_MEDIA_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs")
_ENCODER_FIELDS = ("model", "priority", "session_id", "cache_salt", *_MEDIA_OPTIONS)
# These shape the output and never the prompt. Prefill's one token is thrown away, and some contradict its limit.
_OUTPUT_FIELDS = frozenset(
    {
        *("stream", "stream_options", "max_completion_tokens", "min_tokens", "n", "stop", "stop_token_ids"),
        *("logprobs", "top_logprobs", "logprob_token_ids", "return_token_ids", "return_prompt_text"),
    }
)
_VIDEO_PARTITION = "_epd_video_partition"


class Chat:
    path = "/v1/chat/completions"

    def __init__(self, body: bytes) -> None:
        self._fields = _without_transfer_fields(_decode(body))
        messages = self._fields.get("messages")
        if not isinstance(messages, list):
            raise ApiError.of(400, "messages must be a list", "messages")
        self.parts: list[Part] = []
        self._fields["messages"] = [self._read_message(message) for message in messages]

    @property
    def may_stream(self) -> bool:
        # vLLM also takes 1 and "true".
        return bool(self._fields.get("stream"))

    @property
    def media_scope(self) -> object:
        return [self._fields.get(name) or None for name in (*_MEDIA_OPTIONS, "cache_salt")]

    @property
    def indivisible(self) -> bool:
        """Whether only one engine doing everything gives the answer that a plain server would."""
        get = self._fields.get
        return (
            # One handoff covers one sequence.
            get("n") not in (None, 1)
            or bool(get("use_beam_search"))
            # Only the engine that computes the prompt has its log-probabilities.
            or get("prompt_logprobs") is not None
            or bool(get("echo"))
            # Where the prompt is cut can depend on the output limit, which prefill does not get.
            or get("truncate_prompt_tokens") is not None
            or self._has_options_by_video()
        )

    def for_encoder(self, part: Json) -> Json:
        fields = {name: self._fields[name] for name in _ENCODER_FIELDS if name in self._fields}
        return {**fields, "messages": [{"role": "user", "content": [part]}], "max_tokens": 1}

    def for_prefill(self, write: Callable[[Part], Json]) -> Json:
        fields = {name: value for name, value in self.for_decode(write).items() if name not in _OUTPUT_FIELDS}
        return {**fields, "max_tokens": 1, "stream": False}

    def for_decode(self, write: Callable[[Part], Json]) -> Json:
        if not self.parts:
            return dict(self._fields)
        return {**self._fields, "messages": [_written(message, write) for message in self._fields["messages"]]}

    def _read_message(self, message: object) -> Json:
        if not isinstance(message, dict):
            raise ApiError.of(400, "Each message must be an object", "messages")
        if any(isinstance(message.get(name), dict) for name in ("reasoning", "reasoning_content")):
            raise embeddings_refused()
        content = message.get("content")
        if content is None or isinstance(content, str):
            return message
        if not isinstance(content, list):
            raise ApiError.of(400, "A message's content must be a string or a list of parts", "messages")
        parts = [read_part(part) for part in content]
        self.parts += [part for part in parts if isinstance(part, Part)]
        return {**message, "content": parts}

    def _has_options_by_video(self) -> bool:
        """A list of these has one entry for each video, and an encoder sees one video at a time."""
        options = self._fields.get("mm_processor_kwargs")
        if not isinstance(options, dict) or sum(part.modality == "video" for part in self.parts) < 2:
            return False
        scopes = [scope for scope in (options, options.get("videos_kwargs")) if isinstance(scope, dict)]
        return any(isinstance(scope.get(name), list) for scope in scopes for name in ("fps", "num_frames"))


def _decode(body: bytes) -> Json:
    try:
        return msgspec.json.decode(body, type=dict)
    except ValueError as error:
        raise ApiError.of(400, f"The body must be a JSON object: {error}") from None


def _without_transfer_fields(fields: Json) -> Json:
    # vLLM merges vllm_xargs into the dictionary that its connectors read.
    for scope in (fields, fields.get("vllm_xargs")):
        if isinstance(scope, dict):
            for name in TRANSFER_FIELDS:
                scope.pop(name, None)
    if isinstance(options := fields.get("mm_processor_kwargs"), dict):
        options.pop(_VIDEO_PARTITION, None)
    return fields


def _written(message: Json, write: Callable[[Part], Json]) -> Json:
    if not isinstance(content := message.get("content"), list):
        return message
    return {**message, "content": [write(part) if isinstance(part, Part) else part for part in content]}
