"""`manylora route`: send each request to a replica that holds its adapter."""

import argparse
import asyncio
import contextlib
import os
import resource
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import uvloop

from manylora.config.flags import OTLP_HELP, parse_size
from manylora.config.parser import FlexibleArgumentParser
from manylora.errors import ConfigError
from manylora.http.listener import HttpListener
from manylora.http.settings import HttpSettings
from manylora.registry.location import open_registry
from manylora.registry.settings import RegistrySettings
from manylora.router.app import RouterApp
from manylora.router.discovery import sources as discovery
from manylora.router.discovery.kubernetes import POOL_GROUPS, KubernetesClient, Selection
from manylora.router.fleet import open_fleet
from manylora.router.settings import FleetSettings, PickerSettings
from manylora.signals.endpoint import open_tracer
from manylora.signals.logs import logging_to_stderr
from manylora.sources.cache import DiskCache

_KEY_VARIABLE = "MANYLORA_REPLICA_API_KEY"
_METRICS_PORT = 9090


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    with logging_to_stderr(args.log_format):
        _route(args)
    return 0


def _route(args: argparse.Namespace) -> None:
    picker = _picker_settings(args)
    if args.port is None:
        args.port = _METRICS_PORT if picker else HttpSettings.port
    http = HttpSettings.from_flags(args)
    fleet = FleetSettings(
        api_key=args.replica_api_key
        or os.environ.get(_KEY_VARIABLE)
        or next(iter(http.api_keys), None),
        ca_file=args.replica_ca_certs,
        scrape_interval=args.scrape_interval,
        listing_interval=args.listing_interval,
        max_replica_queue=args.max_replica_queue,
        max_imbalance=args.max_imbalance,
        assume_on_demand=args.assume_on_demand,
        max_adapter_bytes=args.max_adapter_bytes,
        tenants=bool(http.tenants),
    )
    # Each request holds two sockets, and shells often allow only 1,024.
    with contextlib.suppress(ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
    registry = RegistrySettings.from_flags(args)
    uvloop.run(_run(_sources(args), http, fleet, picker, registry, args.otlp_traces_endpoint))


async def _run(
    sources: Sequence[discovery.Source],
    http: HttpSettings,
    settings: FleetSettings,
    picker: PickerSettings | None,
    place: RegistrySettings,
    traces_endpoint: str | None,
) -> None:
    listener = HttpListener(http)

    def stop_on_failure(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            listener.stop()

    async with contextlib.AsyncExitStack() as stack:
        tracer = open_tracer(traces_endpoint, "manylora-router")
        if tracer:
            stack.callback(tracer.close)
        cache = stack.enter_context(contextlib.closing(DiskCache()))
        registry = open_registry(place, listener.fixed_address, "router", cache)
        fleet = await stack.enter_async_context(open_fleet(settings, registry))
        following = asyncio.create_task(discovery.follow(sources, fleet.set_members))
        stack.callback(following.cancel)
        following.add_done_callback(stop_on_failure)
        if picker is not None:
            await stack.enter_async_context(_import_picker()(fleet, http, picker, tracer))
        app = RouterApp(fleet, guarded=http.checks_keys, relays=picker is None)
        await listener.serve(app, tracer=tracer)
        if following.done():
            following.result()


def _import_picker() -> Callable[..., Any]:
    try:
        from manylora.router.envoy.gateway import serve_picker
    except ImportError as error:
        raise ConfigError(
            f"--picker needs {error.name}. In manylora's clone, run: pip install '.[gateway]'"
        ) from None
    return serve_picker


def _picker_settings(args: argparse.Namespace) -> PickerSettings | None:
    given = {
        f.name: value
        for f in fields(PickerSettings)
        if (value := getattr(args, f.name)) is not None
    }
    if given and not args.picker:
        raise ConfigError(
            f"--{next(iter(given)).replace('_', '-')} is a flag of the endpoint picker. Add "
            "--picker."
        )
    return PickerSettings(**given) if args.picker else None


def _sources(args: argparse.Namespace) -> list[discovery.Source]:
    listed = [
        discovery.replica_url(url)
        for item in args.replica
        for url in item.split(",")
        if url.strip()
    ]
    names = [discovery.replica_url(url) for url in args.replica_dns]
    if args.picker:  # Envoy takes addresses, not names.
        listed, names = [], listed + names
    sources = [discovery.resolved(url) for url in names] + (
        [discovery.fixed(listed)] if listed else []
    )
    if bool(args.endpoint_selector) != bool(args.endpoint_target_ports):
        raise ConfigError("--endpoint-selector and --endpoint-target-ports go together. Give both.")
    if args.pool_name or args.endpoint_selector:
        cluster = KubernetesClient(args.kube_api, args.kube_credentials, args.pool_namespace)
        if args.pool_name:
            sources.append(cluster.pool(args.pool_name, args.pool_group))
        if args.endpoint_selector:
            sources.append(
                cluster.pods(Selection(args.endpoint_selector, args.endpoint_target_ports))
            )
    if not sources:
        raise ConfigError(
            "There are no replicas. Give --replica, --replica-dns, --pool-name or "
            "--endpoint-selector."
        )
    return sources


def _ports(text: str) -> tuple[int, ...]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and 0 < int(part) < 65536 for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of ports, such as 8000,8001")
    return tuple(map(int, parts))


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() == "true"


def _parser() -> argparse.ArgumentParser:
    parser = FlexibleArgumentParser(
        prog="manylora route",
        description=(
            "Send each request to a replica that holds its adapter, as a proxy or as Envoy's "
            "endpoint picker."
        ),
        epilog="--config FILE.yaml reads any of these flags from a file.",
    )
    add = parser.add_argument_group("replicas").add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "URL"}
    add("--replica", **many, help="a manylora or vLLM server; repeat it for each")
    add(
        "--replica-dns",
        **many,
        help="a replica at each address of this URL's host, such as a headless Service",
    )
    add(
        "--replica-api-key",
        metavar="KEY",
        help=f"their key (default: ${_KEY_VARIABLE}, or the first --api-key)",
    )
    add("--replica-ca-certs", metavar="FILE", help="authorities for https replicas")
    add(
        "--assume-on-demand",
        action="store_true",
        help="vLLM replicas have a resolver for names they do not list",
    )
    for name, kind, metavar, summary in (
        (
            "max_replica_queue",
            int,
            "N",
            "pass over a replica with this many requests waiting; 429 if all have",
        ),
        (
            "max_imbalance",
            float,
            "SHARE",
            "how far over the mean load a replica may go to save an adapter load",
        ),
        ("max_adapter_bytes", parse_size, "SIZE", "the largest upload to pass on"),
        ("scrape_interval", float, "SECONDS", "between reads of a replica's metrics"),
        ("listing_interval", float, "SECONDS", "between reads of a replica's adapters"),
    ):
        default = getattr(FleetSettings, name)
        add(
            f"--{name.replace('_', '-')}",
            type=kind,
            metavar=metavar,
            default=default,
            help=f"{summary} ({default})",
        )

    add = parser.add_argument_group("replicas from Kubernetes").add_argument
    add("--pool-name", metavar="NAME", help="follow this InferencePool and its pods")
    add("--pool-namespace", metavar="NAME", help="default: the pod's own")
    add(
        "--pool-group",
        choices=POOL_GROUPS,
        default=next(iter(POOL_GROUPS)),
        help="default: %(default)s",
    )
    add(
        "--endpoint-selector",
        metavar="LABELS",
        help="follow the pods with these labels, such as app=llama",
    )
    add(
        "--endpoint-target-ports",
        type=_ports,
        metavar="PORTS",
        help="the ports of those pods, such as 8000,8001",
    )
    add(
        "--kube-api", metavar="URL", help="the API server, when the router runs outside the cluster"
    )
    add(
        "--kube-credentials",
        metavar="FOLDER",
        help="holds token and ca.crt (default: the pod's service account)",
    )

    add = parser.add_argument_group("Envoy's endpoint picker").add_argument
    add(
        "--picker",
        action="store_true",
        help="answer Envoy's ext_proc calls instead of relaying requests",
    )
    add("--grpc-port", type=int, metavar="PORT", help=f"for ext_proc ({PickerSettings.grpc_port})")
    add(
        "--grpc-health-port",
        type=int,
        metavar="PORT",
        help=f"for probes ({PickerSettings.grpc_health_port})",
    )
    add(
        "--metrics-port",
        dest="port",
        type=int,
        metavar="PORT",
        help=f"for metrics and the page ({_METRICS_PORT})",
    )
    add(
        "--secure-serving",
        type=_switch,
        nargs="?",
        const=True,
        metavar="BOOL",
        help="TLS on --grpc-port (true)",
    )
    add(
        "--no-secure-serving",
        dest="secure_serving",
        action="store_false",
        default=None,
        help="no TLS there",
    )
    add(
        "--cert-path",
        metavar="FOLDER",
        help="holds tls.crt and tls.key (default: a self-signed certificate)",
    )
    add(
        "--fallback-endpoints",
        type=int,
        metavar="N",
        help="name this many more replicas for Envoy to retry on (0)",
    )

    parser.add_argument("--otlp-traces-endpoint", help=OTLP_HELP)
    RegistrySettings.add_flags(parser)
    HttpSettings.add_flags(parser)
    parser.set_defaults(port=None)
    return parser
