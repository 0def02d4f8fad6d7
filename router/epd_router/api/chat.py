"""Chat completions, and tokenizing, which can take the same messages."""

from collections.abc import Iterator

from epd_router.api.base import MAX_ENTRIES, Prompt, Write, contents_of, written
from epd_router.errors import ApiError
from epd_router.media.parts import embeddings_refused
from epd_router.request_json import Json, Strings

_OPTIONS_BY_VIDEO = ("fps", "num_frames", "second_per_grid_ts")


class Chat(Prompt):
    output_limits = ("max_completion_tokens", "max_tokens")

    def __init__(self, path: str, fields: Json, strings: Strings) -> None:
        super().__init__(path, fields, strings)
        if self.generates or fields.get("messages") is not None:
            fields["messages"] = self._read_messages(fields.get("messages"))

    @property
    def indivisible(self) -> bool:
        return super().indivisible or self._has_options_by_video()

    def contents(self) -> Iterator[object]:
        return (each for message in self.fields["messages"] for each in contents_of(message.get("content")))

    def for_decode(self, write: Write) -> Json:
        if not self.parts:
            return dict(self.fields)
        return {**self.fields, "messages": [written(message, "content", write) for message in self.fields["messages"]]}

    def _read_messages(self, messages: object) -> list[Json]:
        if not isinstance(messages, list):
            raise ApiError.of(400, "messages must be a list", "messages")
        for message in messages[:MAX_ENTRIES]:
            if not isinstance(message, dict):
                raise ApiError.of(400, "Each message must be an object", "messages")
            refuse_embedded_reasoning(message)
        return [self.read_content(message, "content") for message in messages]

    def _has_options_by_video(self) -> bool:
        """A list of these has one entry for each video, and an encoder sees one video at a time."""
        options = self.fields.get("mm_processor_kwargs")
        if not isinstance(options, dict) or sum(part.modality == "video" for part in self.parts) < 2:
            return False
        scopes = [scope for scope in (options, options.get("videos_kwargs")) if isinstance(scope, dict)]
        return any(isinstance(scope.get(name), list) for scope in scopes for name in _OPTIONS_BY_VIDEO)


class Tokens(Chat):
    """An engine would fetch the messages' media to count its tokens, so it passes the same guard."""

    generates = False


def refuse_embedded_reasoning(message: Json) -> None:
    if isinstance(message.get("reasoning"), dict) or isinstance(message.get("reasoning_content"), dict):
        raise embeddings_refused()
