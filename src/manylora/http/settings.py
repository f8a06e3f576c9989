"""The HTTP flags that `manylora serve` and `manylora route` share."""

import argparse
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, Self

from manylora.errors import ConfigError
from manylora.signals.logs import LOG_FORMATS

_KEY_VARIABLES = ("MANYLORA_API_KEY", "VLLM_API_KEY")
_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    uds: str | None = None
    root_path: str = ""
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    tenants: str | None = None
    open_metrics: bool = False
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    max_body_bytes: int = 32 * 2**20
    max_pending_requests: int = 4096
    client_timeout: float = 60.0
    shutdown_timeout: float = 25.0
    disable_fastapi_docs: bool = False
    log_format: str = "text"
    uvicorn_log_level: str = "warning"
    disable_uvicorn_access_log: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ConfigError(f"--port is {self.port}; use 1 to 65535, or 0 for any free port.")
        for name in ("max_body_bytes", "max_pending_requests", "client_timeout"):
            if not getattr(self, name) > 0:
                raise ConfigError(
                    f"--{name.replace('_', '-')} is {getattr(self, name)}; use a number above 0."
                )
        if not self.shutdown_timeout >= 0:
            raise ConfigError(
                f"--shutdown-timeout is {self.shutdown_timeout}; use 0 or more seconds."
            )
        if not all(key.strip() for key in self.api_keys):
            raise ConfigError(
                "--api-key is empty. Give a key, or leave the flag out to serve without one."
            )
        if self.tenants is not None and not self.tenants.strip():
            raise ConfigError(
                "--tenants is empty. Give a file, or leave the flag out to serve without tenants."
            )
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise ConfigError(
                "The --ssl flags need --ssl-certfile; without it the server would speak plain HTTP."
            )

    @property
    def checks_keys(self) -> bool:
        return bool(self.api_keys or self.tenants)

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("HTTP")

        def add(name: str, kind: type, metavar: str, summary: str) -> None:
            default = getattr(cls, name.replace("-", "_"))
            if default:
                summary += f" (default: {default})"
            group.add_argument(
                f"--{name}", type=kind, metavar=metavar, default=default, help=summary
            )

        add("host", str, "ADDRESS", "the address to listen on")
        add("port", int, "PORT", "the port to listen on; 0 takes a free one")
        add("uds", str, "PATH", "listen on a Unix socket instead")
        add("root-path", str, "PATH", "the prefix that a proxy in front strips")
        group.add_argument(
            "--api-key",
            nargs="+",
            action="extend",
            metavar="KEY",
            help=(
                f"require one of these bearer tokens (default: ${_KEY_VARIABLES[0]} or "
                f"${_KEY_VARIABLES[1]})"
            ),
        )
        add(
            "tenants",
            str,
            "FILE",
            "a YAML file that gives keys their own adapters, weight and limits",
        )
        group.add_argument(
            "--open-metrics",
            action="store_true",
            help="show adapters' and tenants' names in /metrics without a key",
        )
        group.add_argument(
            "--allowed-hosts",
            nargs="+",
            metavar="NAME",
            help="further names that a server on loopback with no key answers to; * for any",
        )
        group.add_argument(
            "--allowed-origins",
            nargs="+",
            metavar="ORIGIN",
            help="web origins that may call the API",
        )
        add("ssl-certfile", str, "FILE", "serve HTTPS with this certificate")
        add("ssl-keyfile", str, "FILE", "the certificate's private key")
        add("ssl-ca-certs", str, "FILE", "authorities for client certificates")
        group.add_argument(
            "--ssl-cert-reqs",
            type=int,
            choices=(0, 1, 2),
            default=0,
            help="client certificate: 1 optional, 2 required",
        )
        add("ssl-ciphers", str, "LIST", "an OpenSSL cipher list")
        add("max-body-bytes", int, "N", "answer 413 to a larger request")
        add("max-pending-requests", int, "N", "answer 429 while this many requests are unfinished")
        add(
            "client-timeout",
            float,
            "SECONDS",
            "drop a client that takes this long to send a request or to read on",
        )
        add(
            "shutdown-timeout", float, "SECONDS", "how long running requests may take after SIGTERM"
        )
        group.add_argument(
            "--disable-fastapi-docs",
            action=argparse.BooleanOptionalAction,
            default=False,
            help="serve no /docs",
        )
        group.add_argument(
            "--log-format",
            choices=LOG_FORMATS,
            default="text",
            help="json also has a line for each request, with its tenant, adapter and digest",
        )
        group.add_argument(
            "--uvicorn-log-level",
            choices=_LOG_LEVELS,
            default="warning",
            help="info logs a line for each request",
        )
        group.add_argument(
            "--disable-uvicorn-access-log", action="store_true", help="leave those lines out"
        )

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> Self:
        values: dict[str, Any] = {
            f.name: getattr(args, f.name) for f in fields(cls) if hasattr(args, f.name)
        }
        values["api_keys"] = tuple(args.api_key or keys_from_environment())
        values["allowed_hosts"] = tuple(_split_lists(args.allowed_hosts or ()))
        values["allowed_origins"] = tuple(_split_lists(args.allowed_origins or ()))
        return cls(**values)


def keys_from_environment() -> list[str]:
    for name in _KEY_VARIABLES:
        if os.environ.get(name):
            return [os.environ[name]]
    return []


def _split_lists(arguments: Iterable[str]) -> Iterator[str]:
    """vLLM takes the origins as one JSON list, so an argument may hold several."""
    for argument in arguments:
        for part in argument.split(","):
            item = part.strip("[]\"' ")
            if item:
                yield item
