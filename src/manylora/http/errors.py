"""Errors as HTTP answers, in the body that each route's clients read."""

import json
from http import HTTPStatus
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from manylora.errors import (
    AdapterError,
    ContextLengthError,
    Detail,
    EngineDeadError,
    ErrorText,
    ForbiddenError,
    GoneError,
    ManyloraError,
    Name,
    NotFoundError,
    NumericalError,
    OverloadedError,
    Place,
    RateLimitError,
    RequestError,
    SourceError,
    TextPart,
    UnauthorizedError,
    UnavailableError,
)
from manylora.http.routes import Dialect, dialect_of, path_of
from manylora.tenancy.caller import Caller, Rights

_STATUSES: dict[type[Exception], int] = {
    UnavailableError: 503,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    GoneError: 410,
    RequestError: 400,
    AdapterError: 400,
    SourceError: 400,
    NumericalError: 400,  # The same request would overflow again, so a client should not retry it.
    OverloadedError: 429,
    RateLimitError: 429,
    EngineDeadError: 503,
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    410: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_CONTEXT_LENGTH_CODE = "context_length_exceeded"
_ANYONE = Caller(rights=Rights())


def word(text: TextPart, reader: Caller) -> str:
    """Put a message into words, without the fields that this reader may not know."""
    if reader.rights is None:
        return str(text)
    match text:
        case ErrorText():
            return "".join(word(part, reader) for part in text.parts)
        case Name() if text.given_by != reader.tenant and not reader.sees(text.text):
            return "(hidden)"
        case Place():
            return "(path)"
        case Detail():
            return ""
    return str(text)


def status_of(error: BaseException) -> int:
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status
    return 500


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    """Word an error as OpenAI's API does, for anyone. `body_for` words it for one reader."""
    kind = HTTPStatus(status).phrase.title().replace(" ", "").removesuffix("Error") + "Error"
    message = word(message, _ANYONE)
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def body_for(error: ManyloraError, reader: Caller) -> dict[str, Any]:
    body = error_body(status_of(error), word(error.message, reader), getattr(error, "param", None))
    if isinstance(error, ContextLengthError):
        body["error"]["code"] = _CONTEXT_LENGTH_CODE
    return body


def for_anthropic(body: dict[str, Any]) -> dict[str, Any]:
    """Reword an error body as Anthropic's clients read it."""
    error = body["error"]
    status = 400 if error["code"] == _CONTEXT_LENGTH_CODE else error["code"]
    usual = "invalid_request_error" if status < 500 else "api_error"
    return {"type": "error", "error": error | {"type": _ANTHROPIC_TYPES.get(status, usual)}}


def for_responses(body: dict[str, Any]) -> dict[str, Any]:
    """Reword an error body as an event of the Responses API. OpenAI's SDK raises on its `error`."""
    error = body["error"]
    return body | {"type": "error", "code": error["type"], "message": error["message"]}


class ErrorResponse(Response):
    """An error that takes the dialect of the route that it answers, wherever the error arose."""

    def __init__(self, status: int, content: dict[str, Any]) -> None:
        super().__init__(json.dumps(content), status, _HEADERS.get(status), "application/json")
        self._content = content

    def use_dialect_of(self, path: str) -> None:
        if dialect_of(path) is Dialect.ANTHROPIC:
            self.body = json.dumps(for_anthropic(self._content)).encode()
            self.headers["content-length"] = str(len(self.body))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.use_dialect_of(path_of(scope))
        await super().__call__(scope, receive, send)


def error_response(status: int, message: str, param: str | None = None) -> ErrorResponse:
    return ErrorResponse(status, error_body(status, message, param))


def response_for(error: ManyloraError, reader: Caller = _ANYONE) -> ErrorResponse:
    response = ErrorResponse(status_of(error), body_for(error, reader))
    if isinstance(error, RateLimitError):
        response.headers["retry-after"] = str(error.retry_seconds)
    return response


def response_for_bug(error: BaseException) -> ErrorResponse:
    """Answer an unexpected exception, whose text may hold anything, by its type alone."""
    return error_response(
        500, f"manylora failed with {type(error).__name__}. The server's log has the details."
    )
