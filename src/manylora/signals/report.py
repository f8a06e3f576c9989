"""What is told of one HTTP request once it has ended: a line of the JSON log, and a span."""

import logging
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from manylora.signals.logs import log_fields

if TYPE_CHECKING:
    from manylora.signals.tracer import Tracer, TraceSpan

logger = logging.getLogger("manylora.requests")

TRACE_HEADERS = ("traceparent", "tracestate")
CUT_SHORT = "CutShort"
"""The error of an answer that was not sent to its end, as when the client has left."""

_NO_ANSWER = 499  # as nginx logs a client that left first
_MAX_TEXT_LENGTH = 256
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")
_ATTRIBUTES = {
    "method": "http.request.method",
    "path": "url.path",
    "status": "http.response.status_code",
    "request_id": "gen_ai.request.id",
    "model": "gen_ai.request.model",
    "tenant": "manylora.tenant",
    "adapter": "manylora.adapter",
    "digest": "manylora.digest",
    "replica": "manylora.replica",
    "reason": "manylora.route_reason",
    "attempts": "manylora.attempts",
}
"""The span's name for each field of the log's line. Tokens are counted in the spans below it."""


class CountedJob(Protocol):
    """A request's work in the engine."""

    request_id: str

    @property
    def error(self) -> Exception | None: ...

    def token_counts(self) -> tuple[int, int, int]:
        """Return the prompt's tokens, those of them that were cached, and the generated ones."""


@dataclass(frozen=True)
class Reporter:
    tracer: "Tracer | None"
    logs_requests: bool

    @property
    def is_on(self) -> bool:
        return bool(self.tracer or self.logs_requests)


class RequestReport:
    """Whoever handles the request notes here what it learns. Nothing of the prompt belongs here."""

    def __init__(
        self, reporter: Reporter, method: str, path: str, route: str, headers: Mapping[str, str]
    ) -> None:
        """`route` is the path as the table of routes has it, or empty if it is not there."""
        self.tenant = ""
        self.model: str | None = None
        """The name that was asked for, which may be an alias."""
        self.adapter: str | None = None
        self.digest: str | None = None
        self.status = _NO_ANSWER
        self.error: str | None = None
        """The type of a failure that the status does not show."""
        self.jobs: list[CountedJob] = []
        self.trace_headers: dict[str, str] = {}
        """The headers that put further spans below this request's, if it is traced."""
        self._logs = reporter.logs_requests
        self._method = method
        self._path = path
        self._route = route
        self._request_id = headers.get("x-request-id")
        self._routing: dict[str, Any] = {}
        self._start = time.time()
        self._span: TraceSpan | None = None
        # Reads are mostly the polls of pages and routers, which would bury the other traces.
        if reporter.tracer and route and method not in ("GET", "HEAD"):
            name = f"{method} {route}"
            self._span = reporter.tracer.start(name, headers, self._start, is_server=True)
            self.trace_headers = self._span.headers()
        self._traceparent = (self.trace_headers or headers).get("traceparent", "")

    def note_attempt(self, replica: str, reason: str, adapter: str | None) -> None:
        """A router has chosen a replica. The last choice is the one that is told."""
        attempts = self._routing.get("attempts", 0) + 1
        self._routing = {"replica": replica, "reason": reason, "attempts": attempts}
        self.adapter = adapter

    def end(self) -> None:
        now = time.time()
        fields = self._fields(now - self._start)
        if self._logs:
            summary = f"{self._method} {fields['path']} {self.status}"
            logger.info("%s", summary, extra=log_fields("request", **fields))
        if self._span:
            attributes = {name: fields.get(field) for field, name in _ATTRIBUTES.items()}
            attributes["http.route"] = self._route
            error = fields["error"]
            if self.status >= 500:
                error = error or str(self.status)
            self._span.end(now, attributes, error)

    def _fields(self, seconds: float) -> dict[str, Any]:
        trace = _TRACEPARENT.match(self._traceparent)
        fields: dict[str, Any] = {
            "method": self._method,
            "path": self._path,
            "status": self.status,
            "error": self.error,
            "seconds": round(seconds, 4),
            "tenant": self.tenant or None,
            "model": self.model or None,
            "adapter": self.adapter,
            "digest": self.digest,
            "request_id": self._request_id,
            "trace_id": trace and trace[1],
            **self._routing,
        }
        for job in self.jobs:
            fields["request_id"] = job.request_id
            if job.error:
                fields["error"] = type(job.error).__name__
            names = ("prompt_tokens", "cached_tokens", "completion_tokens")
            for name, count in zip(names, job.token_counts(), strict=True):
                fields[name] = fields.get(name, 0) + count
        for name in "path", "model", "request_id":  # a client chooses these
            if fields[name]:
                fields[name] = fields[name][:_MAX_TEXT_LENGTH]
        return fields
