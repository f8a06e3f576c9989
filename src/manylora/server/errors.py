"""Errors as HTTP answers, in the body that OpenAI's and vLLM's clients read."""

import json
from http import HTTPStatus
from typing import Any

from starlette.responses import Response

from manylora.caller import current_caller
from manylora.errors import (
    AdapterError,
    EngineDeadError,
    ForbiddenError,
    NotFoundError,
    NumericalError,
    OverloadedError,
    RequestError,
    SourceError,
    UnauthorizedError,
    UnavailableError,
)

_STATUSES: dict[type[Exception], int] = {
    UnavailableError: 503,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    RequestError: 400,
    AdapterError: 400,
    SourceError: 400,
    NumericalError: 400,  # The same request would overflow again, so a client should not retry it.
    OverloadedError: 429,
    EngineDeadError: 503,
}


def status_of(error: BaseException) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = HTTPStatus(status).phrase.title().replace(" ", "").removesuffix("Error") + "Error"
    return {"error": {"message": current_caller().redact(message), "type": kind, "param": param, "code": status}}


def error_response(status: int, message: str, param: str | None = None) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}.get(status)
    return Response(json.dumps(error_body(status, message, param)), status, headers, "application/json")


def response_for(error: BaseException) -> Response:
    return error_response(status_of(error), str(error), getattr(error, "param", None))


def for_anthropic(body: dict[str, Any]) -> dict[str, Any]:
    """The same error as Anthropic's clients read it."""
    error = body["error"]
    kinds = {400: "invalid_request_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
    return {"type": "error", "error": error | {"type": kinds.get(error["code"], "api_error")}}
