"""OpenTelemetry's SDK, behind the few calls that we make. `open_tracer` alone imports this."""

import threading
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from manylora.version import __version__

_FLUSH_SECONDS = 3
"""How long a stop waits for a collector that does not answer."""
_MAX_TEXT_LENGTH = 256


class Tracer:
    """Exports spans from a thread. It is not the process's global tracer, so no library adds any.

    Times are from `time.time()`.
    """

    def __init__(self, url: str, service: str, *, is_grpc: bool) -> None:
        resource = Resource.create({"service.version": __version__})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": service}))
        exporter = GrpcExporter if is_grpc else HttpExporter
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter(url)))
        self._tracer = self._provider.get_tracer("manylora", __version__)

    def start(
        self, name: str, headers: Mapping[str, str], time: float, *, is_server: bool = False
    ) -> "TraceSpan":
        """Start a span below the headers' `traceparent`, or else in a new trace."""
        parent = TraceContextTextMapPropagator().extract(headers, Context())
        kind = trace.SpanKind.SERVER if is_server else trace.SpanKind.INTERNAL
        span = self._tracer.start_span(name, parent, kind, start_time=_nanoseconds(time))
        return TraceSpan(self._tracer, span)

    def close(self) -> None:
        """Send the spans that are left."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


class TraceSpan:
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span, Context())

    @property
    def is_sampled(self) -> bool:
        return self._span.is_recording()

    def headers(self) -> dict[str, str]:
        """Return the headers that make this span the parent of the receiver's."""
        headers: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(headers, self._context)
        return headers

    def add_child(self, name: str, start: float, end: float) -> None:
        child = self._tracer.start_span(name, self._context, start_time=_nanoseconds(start))
        child.end(_nanoseconds(end))

    def end(self, time: float, attributes: Mapping[str, Any], error: str | None = None) -> None:
        """Attributes that are None or empty are left out.

        `error` is only its type, since a message may quote the prompt.
        """
        if error:
            self._span.set_status(trace.StatusCode.ERROR)
            self._span.set_attribute("error.type", error)
        given = {name: value for name, value in attributes.items() if value not in (None, "")}
        self._span.set_attributes({name: _bounded(value) for name, value in given.items()})
        self._span.end(_nanoseconds(time))


def _bounded(value: Any) -> Any:
    return value[:_MAX_TEXT_LENGTH] if isinstance(value, str) else value


def _nanoseconds(time: float) -> int:
    return int(time * 1e9)
