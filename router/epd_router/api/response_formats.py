"""How each API says that an answer has begun, has ended or has failed. Anything malformed raises ValueError."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable

import msgspec
from msgspec import Raw, Struct

from epd_router.api.whole import Whole
from epd_router.errors import ApiError, EngineFailure, engine_error

END = b"\n\n"
DONE = b"data: [DONE]" + END


class ResponseFormat(ABC):
    needs_a_look: re.Pattern[bytes]
    """Matches the few events that cannot be passed on unread. Generated text is escaped, so it cannot match."""
    when_cut = "connection_lost"
    """What it means if a stream just stops before its first token."""

    @abstractmethod
    def check(self, answer: Whole) -> None:
        """Raise if the answer itself says that it was aborted. An engine's middleware reports the other aborts."""

    @abstractmethod
    def begins(self, data: bytes) -> bool:
        """Whether this event is more than the opening that vLLM sends even for a request that then fails."""

    @abstractmethod
    def ends(self, events: bytes) -> bool: ...

    @abstractmethod
    def inspect(self, data: bytes, on_answer: Callable[[Whole], None]) -> bytes:
        """Return an event's data for the client, or raise the error that it reports.

        `on_answer` sees, and may change, what the event says of the whole answer.
        """

    @abstractmethod
    def error_events(self, error: ApiError, sent: int) -> bytes:
        """The end of a stream that broke after `sent` events."""


class _Error(Struct):
    message: str
    code: int = 500


def _raise_if_error(error: _Error | None, data: bytes) -> None:
    if error:
        raise engine_error(error.code if 400 <= error.code < 600 else 500, data)


class _Delta(Struct):
    role: str | None = None
    content: str | None = None


class _Choice(Struct):
    finish_reason: str | None = None
    delta: _Delta | None = None

    @property
    def only_names_the_role(self) -> bool:
        return bool(self.delta and self.delta.role and not self.delta.content and not self.finish_reason)


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    error: _Error | None = None


class _Choices(ResponseFormat):
    """Chat, completions and transcriptions."""

    needs_a_look = re.compile(
        rb'"(?:error": ?\{|finish_reason": ?"abort"|(?:kv|ec)_transfer_params": ?\{|created_cache_tokens")'
    )
    _choices = msgspec.json.Decoder(list[_Choice])

    def check(self, answer: Whole) -> None:
        self._check(self._choices.decode(answer.fields.get("choices", b"[]")))

    def begins(self, data: bytes) -> bool:
        chunk = msgspec.json.decode(data, type=_Chunk)
        _raise_if_error(chunk.error, data)
        self._check(chunk.choices or [])
        return chunk.choices is None or not all(choice.only_names_the_role for choice in chunk.choices)

    def ends(self, events: bytes) -> bool:
        return events == DONE or events.endswith(b"\n" + DONE)

    def inspect(self, data: bytes, on_answer: Callable[[Whole], None]) -> bytes:
        _raise_if_error(msgspec.json.decode(data, type=_Chunk).error, data)
        self.check(answer := Whole.parse(data))
        on_answer(answer)
        return answer.for_client()

    def error_events(self, error: ApiError, sent: int) -> bytes:
        return b"data: " + error.body + END + DONE

    def _check(self, choices: list[_Choice]) -> None:
        if any(choice.finish_reason == "abort" for choice in choices):
            raise EngineFailure("aborted")


class _Usage(Struct):
    output_tokens: int = 1


class _Event(Struct):
    type: str = ""
    error: _Error | None = None

    def raise_if_error(self, data: bytes) -> None:
        _raise_if_error(self.error, data)
        if self.type in ("error", "response.failed"):
            raise EngineFailure("engine_error")


class _Responses(ResponseFormat):
    needs_a_look = re.compile(rb"event: (?:error|response\.(?:completed|incomplete|failed))\n")
    when_cut = "engine_error"  # vLLM's own error event fails its validation, which ends the connection

    def check(self, answer: Whole) -> None:
        usage: _Usage | None = msgspec.json.decode(answer.fields.get("usage", b"null"), type=_Usage | None)
        if answer.fields.get("status") == Raw(b'"cancelled"') or (usage and not usage.output_tokens):
            raise EngineFailure("aborted")

    def begins(self, data: bytes) -> bool:
        event = msgspec.json.decode(data, type=_Event)
        event.raise_if_error(data)
        if event.type in ("response.completed", "response.incomplete"):
            self.inspect(data, lambda _: None)
        return event.type not in ("response.created", "response.in_progress")

    def ends(self, events: bytes) -> bool:
        return bool(self.needs_a_look.search(events))

    def inspect(self, data: bytes, on_answer: Callable[[Whole], None]) -> bytes:
        msgspec.json.decode(data, type=_Event).raise_if_error(data)
        event = Whole.parse(data).fields
        self.check(answer := Whole.parse(event.get("response", b"")))
        on_answer(answer)
        return msgspec.json.encode(event | {"response": Raw(answer.for_client())})

    def error_events(self, error: ApiError, sent: int) -> bytes:
        """OpenAI's event for this API, with the field on which OpenAI's client raises."""
        inner = msgspec.json.decode(error.body)["error"]
        event = {"type": "error", "code": str(error.status), "message": inner["message"], "param": None}
        return b"event: error\ndata: " + msgspec.json.encode(event | {"sequence_number": sent, "error": inner}) + END


CHOICES, RESPONSES = _Choices(), _Responses()
