"""Runs an ASGI app on uvicorn behind the guard, and drains it on SIGTERM."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import socket
import stat
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from manylora.errors import ConfigError
from manylora.http.errors import error_response
from manylora.http.guard import Guard
from manylora.http.hosts import AllowedHosts
from manylora.http.reporting import Reporting
from manylora.http.routes import path_of
from manylora.http.settings import HttpSettings
from manylora.signals.report import Reporter

if TYPE_CHECKING:
    from manylora.signals.tracer import Tracer

MAX_HEAD_BYTES = 64 * 2**10
_LONG_HEAD = f"The request line and headers are over {MAX_HEAD_BYTES} bytes."
_CLOSING_SECONDS = 1
_ACCEPTS_PER_ITERATION = 32
"""uvloop accepts one connection for each listening descriptor in an iteration of the loop, and a
busy iteration lasts as long as an engine step.
"""
# Longer than most clients' pools, so that they close first and never race us.
_KEEP_ALIVE_SECONDS = 75

logger = logging.getLogger(__name__)


class HttpListener:
    """Takes the port and reads its files at once, so that a mistake shows before a model loads."""

    def __init__(self, settings: HttpSettings) -> None:
        self._settings = settings
        self._app: ASGIApp | None = None
        self._guarded: ASGIApp = Guard(self._call_app, settings)
        self._server = _DrainingServer(_configure(self._dispatch, settings))
        self._socket = _bind(settings)
        self._hosts = _hosts_to_check(settings, self._socket)

    @property
    def fixed_address(self) -> str | None:
        """Where it listens at every start. None if it takes any free port."""
        settings = self._settings
        if settings.uds:
            return os.path.abspath(settings.uds)
        return f"{settings.host}:{settings.port}" if settings.port else None

    @property
    def url(self) -> str:
        if self._settings.uds:
            return f"unix:{self._settings.uds}"
        host, port = self._socket.getsockname()[:2]
        if ":" in host:
            host = f"[{host}]"
        scheme = "https" if self._settings.ssl_certfile else "http"
        return f"{scheme}://{host}:{port}"

    async def serve(
        self,
        app: ASGIApp,
        cut_off: Callable[[], None] | None = None,
        tracer: "Tracer | None" = None,
    ) -> None:
        """Answer until SIGTERM, SIGINT or `stop()`, then let running requests finish.

        Sends no lifespan events. `cut_off` is called when their time is up, so that the app can
        answer them before they are cancelled.
        """
        self._server.cut_off = cut_off
        self._app = app
        reporter = Reporter(tracer, logs_requests=self._settings.log_format == "json")
        if reporter.is_on:
            self._guarded = Reporting(self._guarded, reporter)
        if self._settings.allowed_origins:
            self._guarded = CORSMiddleware(
                self._guarded,
                allow_origins=self._settings.allowed_origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["*"],
            )
        with self._socket, contextlib.ExitStack() as opened:
            try:
                self._socket.listen(self._server.config.backlog)
            except OSError as error:
                raise ConfigError(
                    f"Cannot listen on {self.url}: {error.strerror}. Choose another --port."
                ) from None
            logger.info("Listening on %s", self.url)
            copies = [
                opened.enter_context(self._socket.dup()) for _ in range(_ACCEPTS_PER_ITERATION - 1)
            ]
            await self._server.serve([self._socket, *copies])

    def stop(self) -> None:
        self._server.should_exit = True

    async def _dispatch(self, scope: Any, receive: Any, send: Any) -> None:
        # The connection stops a head that never ends. One that came whole in its last read is
        # measured here.
        head_bytes = len(scope["raw_path"]) + len(scope["query_string"])
        host = None
        for name, value in scope["headers"]:
            head_bytes += len(name) + len(value) + 4  # with ": " and the line's end
            if name == b"host":
                host = value.decode("latin-1")
        if head_bytes > MAX_HEAD_BYTES:
            await error_response(400, _LONG_HEAD)(scope, receive, send)
            return
        if host and self._hosts and host not in self._hosts and not _is_health_check(scope):
            message = (
                f"This server has no key, so it does not answer to the name {host[:200]!r}. Start "
                "it with --allowed-hosts and that name, or with --api-key."
            )
            await error_response(403, message)(scope, receive, send)
            return
        # uvicorn puts the root before every path, but not every proxy has stripped it.
        root = scope["root_path"]
        if root and scope["path"].startswith(f"{root}{root}/"):
            scope["path"] = scope["path"][len(root) :]
            scope["raw_path"] = scope["raw_path"][len(root) :]
        elif root and scope["path"] == f"{root}{root}":
            scope["path"] = f"{root}/"
        await self._guarded(scope, receive, send)

    async def _call_app(self, scope: Any, receive: Any, send: Any) -> None:
        assert self._app is not None
        if self._settings.disable_fastapi_docs and f"{path_of(scope)}/".startswith("/docs/"):
            await error_response(404, "--disable-fastapi-docs is set.")(scope, receive, send)
            return
        await self._app(scope, receive, send)


class _DrainingServer(uvicorn.Server):
    cut_off: Callable[[], None] | None = None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self.config.timeout_graceful_shutdown
        if self.cut_off and seconds is not None:
            asyncio.get_running_loop().call_later(seconds, self.cut_off)
            self.config.timeout_graceful_shutdown = seconds + _CLOSING_SECONDS
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Handle signals without raising them again, since the caller has more to shut down."""
        previous = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous[number] = signal.signal(number, self.handle_exit)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


class _Connection(HttpToolsProtocol):
    """Adds two limits that uvicorn lacks: on a request's head, and on a client that stalls."""

    client_timeout: float
    _head_bytes: int | None = 0
    """The size so far of the head that is arriving. It is None while a body arrives."""
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_progress()

    def connection_lost(self, exc: Exception | None) -> None:
        self._made_progress()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        between_requests = self._head_bytes is not None
        if between_requests and self._deadline is None:
            self._expect_progress()
        cycle = self.cycle
        super().data_received(data)
        if between_requests and self.cycle is cycle and self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(_LONG_HEAD)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if not self.flow.write_paused:
            self._made_progress()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_progress()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._made_progress()

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(_CLOSING_SECONDS, self._finish_closing)

    def _finish_closing(self) -> None:
        """TLS waits for the peer's goodbye, which an idle client never sends."""
        if self not in self.connections:
            return
        if self.transport.is_closing() and not self.transport.get_write_buffer_size():
            self.transport.abort()
        else:
            self.loop.call_later(_CLOSING_SECONDS, self._finish_closing)

    def _expect_progress(self) -> None:
        self._made_progress()
        self._deadline = self.loop.call_later(self.client_timeout, self.transport.abort)

    def _made_progress(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None


def _hosts_to_check(settings: HttpSettings, listener: socket.socket) -> AllowedHosts | None:
    """A key, or an address that others are meant to reach, makes the check needless."""
    if settings.checks_keys or settings.uds:
        return None
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        return None
    return AllowedHosts([settings.host, *settings.allowed_hosts])


def _is_health_check(scope: Any) -> bool:
    """Envoy's checks have the name of its cluster as their host."""
    return path_of(scope) == "/health"


def _configure(app: ASGIApp, settings: HttpSettings) -> uvicorn.Config:
    tls: dict[str, Any] = {
        name: value for name, value in vars(settings).items() if name.startswith("ssl_") and value
    }
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=type("Connection", (_Connection,), {"client_timeout": settings.client_timeout}),
        ws="none",
        lifespan="off",
        root_path=settings.root_path.rstrip("/"),
        server_header=False,
        # Without a config of its own, uvicorn writes through our handler.
        log_config=None if settings.log_format == "json" else uvicorn.config.LOGGING_CONFIG,
        log_level=settings.uvicorn_log_level,
        access_log=not settings.disable_uvicorn_access_log,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.shutdown_timeout,  # type: ignore[arg-type]
        **tls,
    )
    try:
        config.load()
    except OSError as error:
        files = ", ".join(
            str(value) for name, value in tls.items() if name.endswith(("file", "certs"))
        )
        raise ConfigError(
            f"Cannot set up TLS from {files}: {error}. Give PEM files that belong together."
        ) from None
    return config


def _bind(settings: HttpSettings) -> socket.socket:
    address: Any
    try:
        if settings.uds:
            family = socket.AF_UNIX
            address = settings.uds
            if os.path.exists(address) and stat.S_ISSOCK(os.stat(address).st_mode):
                os.unlink(address)
        else:
            found = socket.getaddrinfo(
                settings.host or "0.0.0.0", settings.port, type=socket.SOCK_STREAM
            )
            family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        place = settings.uds or f"{settings.host}:{settings.port}"
        raise ConfigError(
            f"Cannot listen on {place}: {error.strerror}. Choose another --host or --port."
        ) from None
    return listener
