"""Gives each request a `RequestReport`, when there is a JSON log or a tracer to take it."""

from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manylora.http.identity import ADAPTER_HEADER, parse_identity
from manylora.http.routes import Access, find_route, path_of
from manylora.signals.report import CUT_SHORT, TRACE_HEADERS, Reporter, RequestReport

_REPORT_KEY = "manylora.report"


def report_in(scope: Scope) -> RequestReport | None:
    return scope.get(_REPORT_KEY)


def begin_report(
    reporter: Reporter, method: str, path: str, headers: Mapping[str, str]
) -> RequestReport | None:
    """Probes, scrapes, and the console's files and polls get none."""
    route = find_route(method, path)
    if route and (route.access is Access.OPEN or route.name.startswith("console_")):
        return None
    pattern = route.path.replace(":path}", "}") if route else ""
    return RequestReport(reporter, method, path, pattern, headers)


def note_answer(report: RequestReport, status: int, headers: Mapping[str, str]) -> None:
    report.status = status
    identity = parse_identity(headers.get(ADAPTER_HEADER, ""))
    if identity:
        report.adapter, report.digest = identity


class Reporting:
    """ASGI middleware that goes around the guard, so that refusals are reported too.

    The app gets this request's span as its `traceparent`, and need only pass that header on.
    """

    def __init__(self, app: ASGIApp, reporter: Reporter) -> None:
        self._app = app
        self._reporter = reporter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        report = begin_report(self._reporter, scope["method"], path_of(scope), Headers(scope=scope))
        if report is None:
            await self._app(scope, receive, send)
            return
        scope[_REPORT_KEY] = report
        if report.trace_headers:
            _replace_trace_headers(scope, report.trace_headers)
        is_whole = False

        async def send_and_note(message: Message) -> None:
            nonlocal is_whole
            if message["type"] == "http.response.start":
                note_answer(report, message["status"], Headers(raw=message["headers"]))
            elif not message.get("more_body"):
                is_whole = True
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except Exception as error:
            report.error = type(error).__name__
            raise
        finally:
            if not is_whole:
                report.error = report.error or CUT_SHORT
            report.end()


def _replace_trace_headers(scope: Scope, headers: Mapping[str, str]) -> None:
    kept = [pair for pair in scope["headers"] if pair[0].decode("latin-1") not in TRACE_HEADERS]
    scope["headers"] = kept + [(name.encode(), value.encode()) for name, value in headers.items()]
