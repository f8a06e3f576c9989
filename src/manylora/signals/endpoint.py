"""Where traces go: --otlp-traces-endpoint, with OpenTelemetry's environment variables."""

import os
from typing import TYPE_CHECKING, NamedTuple

from yarl import URL

from manylora.errors import ConfigError

if TYPE_CHECKING:
    from manylora.signals.tracer import Tracer

_HTTP_PATH = "/v1/traces"


class OtlpEndpoint(NamedTuple):
    url: str
    is_grpc: bool


def open_tracer(endpoint: str | None, service: str) -> "Tracer | None":
    """Without an endpoint there is no tracer, and the SDK is not imported."""
    if endpoint is None:
        return None
    target = read_endpoint(endpoint)
    try:
        from manylora.signals.tracer import Tracer

        return Tracer(target.url, service, is_grpc=target.is_grpc)
    except ImportError as error:
        raise ConfigError(
            f"--otlp-traces-endpoint needs {error.name}. In manylora's clone, run: "
            "pip install '.[otel]'"
        ) from None


def read_endpoint(text: str) -> OtlpEndpoint:
    url = _parse_url(text.strip())
    usual = "http/protobuf" if url.path.rstrip("/").endswith(_HTTP_PATH) else "grpc"
    protocol = _variable("PROTOCOL") or usual
    if protocol not in ("grpc", "http/protobuf"):
        raise ConfigError(
            f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL is {protocol!r}; use grpc or http/protobuf."
        )
    if url.scheme == "grpc":
        # The exporters choose TLS by the scheme, and know only these two.
        wants_tls = _variable("INSECURE").lower() == "false" or _variable("CERTIFICATE")
        url = url.with_scheme("https" if wants_tls else "http")
    if protocol != "grpc":
        url = url.with_path(url.path.rstrip("/") or _HTTP_PATH).with_query(url.query)
    return OtlpEndpoint(str(url), protocol == "grpc")


def _parse_url(text: str) -> URL:
    try:
        url = URL(text if "://" in text else f"grpc://{text}")
    except ValueError:
        url = URL()
    if url.scheme not in ("grpc", "http", "https") or not url.host:
        raise ConfigError(
            f"--otlp-traces-endpoint is {text!r}; write grpc://HOST:4317 or "
            f"http://HOST:4318{_HTTP_PATH}."
        )
    return url


def _variable(name: str) -> str:
    for_all_signals = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return (os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or for_all_signals).strip()
