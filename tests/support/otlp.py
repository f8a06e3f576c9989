"""Takes traces on loopback by gRPC and by HTTP, with OpenTelemetry's own message types."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.server import wait_until

QUICK_EXPORT = {"OTEL_BSP_SCHEDULE_DELAY": "20"}


class Received(NamedTuple):
    service: str
    name: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    failed: bool
    attributes: dict


class Receiver:
    def __init__(self):
        self.spans = []
        self.raw = b""

    def Export(self, request, context=None):
        self.raw += request.SerializeToString()
        for group in request.resource_spans:
            service = _values(group.resource)["service.name"]
            for span in (span for scope in group.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                times = span.start_time_unix_nano, span.end_time_unix_nano
                failed = span.status.code == span.status.STATUS_CODE_ERROR
                self.spans.append(Received(service, span.name, *ids, *times, failed, _values(span)))
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id, *names):
        """Wait for spans of these names, and return all of the trace's by name.

        The router's span is under "router", and the replica's under "replica".
        """

        def arrived():
            spans = {_short_name(span): span for span in self.spans if span.trace == trace_id}
            return spans.keys() >= set(names) and spans

        return wait_until(arrived)


def _short_name(span):
    if "/" not in span.name:
        return span.name
    return "router" if span.service == "manylora-router" else "replica"


def _values(item):
    return {
        pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in item.attributes
    }


@contextlib.contextmanager
def receiving():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            receiver.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response_only(200)
            self.end_headers()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    receiver.grpc_url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        receiver.http_url = f"http://127.0.0.1:{http.server_port}/v1/traces"
        threading.Thread(target=http.serve_forever, daemon=True).start()
        try:
            yield receiver
        finally:
            http.shutdown()
            server.stop(None)
