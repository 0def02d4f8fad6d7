"""A call ends badly in two ways: an `ApiError` goes to the client, and an `EngineFailure` can be tried elsewhere."""

from http import HTTPStatus
from typing import Literal, Self

import msgspec

from epd_connector.contracts.routes import ABORTED_TYPE

RETRY_LATER = frozenset({HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE})
ASLEEP = "asleep"
"""The reason of a call that was not sent, as its pod sleeps."""
RefusalReason = Literal["late", "displaced", "tenant_limit", "router_limit"]
# Python has renamed these two since 3.11, and an error's type must not depend on the interpreter.
_PHRASES = {413: "Content Too Large", 422: "Unprocessable Entity"}


class ApiError(Exception):
    """This ends a request. The body may quote the request, so it is kept out of the exception's text."""

    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(status)
        self.status = status
        self.body = body

    @classmethod
    def of(cls, status: int, message: str, param: str | None = None) -> Self:
        """Make an error in OpenAI's shape, as vLLM writes it."""
        kind = _PHRASES.get(status, HTTPStatus(status).phrase).replace(" ", "").removesuffix("Error") + "Error"
        error = {"message": message, "type": kind, "param": param, "code": status}
        return cls(status, msgspec.json.encode({"error": error}))


class Refusal(ApiError):
    """This is a 429 of the router's own."""

    reason: RefusalReason

    @classmethod
    def because(cls, reason: RefusalReason, message: str) -> Self:
        refusal = cls.of(HTTPStatus.TOO_MANY_REQUESTS, message)
        refusal.reason = reason
        return refusal


class EngineFailure(Exception):
    """An engine failed at work that another might do."""

    def __init__(self, reason: str, error: ApiError | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.error = error
        """What the engine responded, if it did."""


def engine_error(status: int, body: bytes) -> ApiError | EngineFailure:
    """Tell a fault of the request, which any engine would refuse, from a fault of the engine."""
    if status == HTTPStatus.UNAUTHORIZED:
        # It is the router's key that was refused, and a 401 would blame the client's.
        return EngineFailure("key_refused")
    if status == HTTPStatus.SERVICE_UNAVAILABLE and f'"type":"{ABORTED_TYPE}"'.encode() in body:
        return EngineFailure("aborted")
    error = ApiError(status, body) if _is_object(body) else ApiError.of(502, f"An engine answered HTTP {status}")
    # vLLM answers 501 to features and encodings that it lacks.
    if status == HTTPStatus.NOT_IMPLEMENTED or (400 <= status < 500 and status not in RETRY_LATER):
        return error
    return EngineFailure("overloaded" if status in RETRY_LATER else "engine_error", error)


def is_over(error: BaseException) -> bool:
    """Return whether the engine is known to be doing nothing for the call that ended with this."""
    if isinstance(error, EngineFailure):
        return error.error is not None or error.reason in ("unreachable", "key_refused", ASLEEP)
    return isinstance(error, ApiError)


def _is_object(body: bytes) -> bool:
    try:
        return isinstance(msgspec.json.decode(body), dict)
    except ValueError:
        return False
