"""Serves the picker over gRPC, with TLS and health checks."""

import asyncio
import contextlib
import datetime
import logging
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from manylora.errors import ConfigError
from manylora.http.settings import HttpSettings
from manylora.router.discovery.sources import endpoint_url
from manylora.router.envoy import ext_proc
from manylora.router.envoy.picker import Picker
from manylora.router.fleet import Fleet
from manylora.router.settings import PickerSettings
from manylora.signals.report import Reporter

_READINESS = ("", "readiness", ext_proc.SERVICE)

if TYPE_CHECKING:
    from manylora.signals.tracer import Tracer

logger = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def serve_picker(
    fleet: Fleet, http: HttpSettings, settings: PickerSettings, tracer: "Tracer | None" = None
) -> AsyncIterator[int]:
    """Yields the picker's port.

    On leaving, readiness fails and open streams get --shutdown-timeout to end.
    """
    credentials = _credentials(settings.cert_path) if settings.secure_serving else None
    # With port reuse, a second picker would share the port instead of failing.
    options = [
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", min(2 * http.max_body_bytes + 2**22, 2**30)),
    ]
    main = grpc.aio.server(options=options)
    probes = grpc.aio.server(options=options)
    reporter = Reporter(tracer, logs_requests=http.log_format == "json")
    handler = grpc.stream_stream_rpc_method_handler(
        Picker(fleet, http, settings.fallback_endpoints, reporter).process,
        ext_proc.ProcessingRequest.FromString,
        ext_proc.ProcessingResponse.SerializeToString,
    )
    main.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(ext_proc.SERVICE, {"Process": handler})]
    )
    checks = health.aio.HealthServicer()

    async def set_ready(ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        status = statuses.SERVING if ready else statuses.NOT_SERVING
        for name in _READINESS:
            await checks.set(name, status)

    async def become_ready() -> None:
        await fleet.settled.wait()
        await set_ready(True)

    await checks.set("liveness", health_pb2.HealthCheckResponse.SERVING)
    await set_ready(False)
    port = _bind(main, http.host, settings.grpc_port, credentials, "--grpc-port")
    health_port = _bind(probes, http.host, settings.grpc_health_port, None, "--grpc-health-port")
    for server in (main, probes):
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        await server.start()
    logger.info(
        "Picking on port %d (%s), health on port %d",
        port,
        "TLS" if credentials else "plain",
        health_port,
    )
    waiting = asyncio.create_task(become_ready())
    try:
        yield port
    finally:
        waiting.cancel()
        await set_ready(False)
        await main.stop(http.shutdown_timeout)
        await probes.stop(None)


def _bind(
    server: grpc.aio.Server,
    host: str,
    port: int,
    credentials: grpc.ServerCredentials | None,
    flag: str,
) -> int:
    address = endpoint_url(host or "0.0.0.0", port).removeprefix("http://")
    try:
        if credentials:
            return server.add_secure_port(address, credentials)
        return server.add_insecure_port(address)
    except RuntimeError:
        raise ConfigError(f"Cannot listen on {address}. Choose another --host or {flag}.") from None


def _credentials(folder: str | None) -> grpc.ServerCredentials:
    if folder is None:
        return grpc.ssl_server_credentials([self_signed()])
    try:
        pair = _read_pair(Path(folder))
    except OSError as error:
        raise ConfigError(
            f"--cert-path {folder} needs a matching tls.crt and tls.key in PEM: {error}."
        ) from None

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this for each new connection, so a rotated Secret needs no restart."""
        nonlocal pair
        with contextlib.suppress(OSError):
            current = _read_pair(Path(folder))
            if current != pair:
                pair = current
                return grpc.ssl_server_certificate_configuration([pair])
        return None

    return grpc.dynamic_ssl_server_credentials(
        grpc.ssl_server_certificate_configuration([pair]), renewed
    )


def _read_pair(folder: Path) -> tuple[bytes, bytes]:
    key = folder / "tls.key"
    certificate = folder / "tls.crt"
    # gRPC gives no cause.
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    return key.read_bytes(), certificate.read_bytes()


def self_signed() -> tuple[bytes, bytes]:
    """A new private key and its certificate, in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "manylora-picker")])
    now = datetime.datetime.now(datetime.UTC)
    start = now - datetime.timedelta(days=1)
    end = now + datetime.timedelta(days=3650)
    certificate = (
        x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), start, end
        )
        .add_extension(
            x509.SubjectAlternativeName([x509.DNSName("manylora-picker")]), critical=False
        )
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return (
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        certificate.public_bytes(pem),
    )
