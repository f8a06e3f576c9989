"""The routes that the router answers itself. Everything else is for a replica."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from urllib.parse import parse_qs, parse_qsl, urlencode

import msgspec
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from manylora.errors import ManyloraError, UnauthorizedError
from manylora.http.access import caller_in, key_in
from manylora.http.docs import docs_response
from manylora.http.errors import error_response, response_for
from manylora.http.guard import headers_of
from manylora.http.identity import ADAPTER_HEADER
from manylora.http.page import page_response
from manylora.http.records import audit_for
from manylora.http.routes import (
    MODEL_PREFIX,
    UPLOAD_PREFIX,
    ApiRoute,
    FanOut,
    find_route,
    is_upload,
    path_of,
)
from manylora.http.uploads import read_pieces
from manylora.http.usage import read_query, usage_response
from manylora.router import records
from manylora.router.broadcast import broadcast
from manylora.router.change import Change, read_load, read_unload, read_upload, unload_of
from manylora.router.console import FleetConsole
from manylora.router.fleet import Fleet
from manylora.router.proxy import Proxy
from manylora.router.replica import ReplicaResponse, Unavailable
from manylora.router.rollout import Rollout
from manylora.router.status import FleetCollector, merged_models, overview
from manylora.signals.report import TRACE_HEADERS
from manylora.tenancy.caller import Caller
from manylora.tenancy.tenants import fingerprint


class RouterApp:
    """An ASGI app for the guard to wrap.

    A router that checks keys itself (`guarded`) calls replicas with their own key. One that does
    not passes each client's key on, so that it never lends that key to a stranger. A tenant's key
    is always passed on. With `relays` off it only reports.
    """

    def __init__(self, fleet: Fleet, *, guarded: bool, relays: bool = True) -> None:
        self._fleet = fleet
        key = fleet.settings.api_key
        self._authorization = f"Bearer {key}" if guarded and key else None
        self._proxy = Proxy(fleet, self._authorization) if relays else None
        self._is_guarded = guarded
        self._metrics = _metrics_registry(fleet, shows_addresses=True)
        self._public_metrics = _metrics_registry(fleet, shows_addresses=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"]
        path = path_of(scope).rstrip("/")
        query = scope["query_string"].decode("latin-1")
        headers = headers_of(scope)
        caller = caller_in(scope)
        route = find_route(method, path)
        response: Response | None
        if route and route.fan_out is FanOut.LOCAL:
            response = await self._report(scope, route, query, key_in(headers))
        elif self._proxy is None:
            response = error_response(
                404, "This port only reports on the picker. Send API calls to the gateway."
            )
        elif is_upload(method, path):
            response = await self.answer(caller, method, path, query, headers, read_pieces(receive))
        else:
            body = (await receive()).get("body", b"")
            response = await self.answer(caller, method, path, query, headers, body)
            if response is None:
                await self._proxy(scope, body, receive, send)
                return
        assert response is not None
        await response(scope, receive, send)

    async def answer(
        self,
        caller: Caller,
        method: str,
        path: str,
        query: str,
        headers: Mapping[str, str],
        body: bytes | AsyncIterator[bytes],
    ) -> Response | None:
        """Answer a call that is about the whole fleet, or return None if one replica can.

        `path` is decoded, and has no trailing slash. Only an upload's body may be in pieces.
        """
        route = find_route(method, path)
        if route is None or not self._is_for_fleet(route):
            return None
        if route.fan_out is FanOut.MERGED:
            return self._models(caller, route, path)
        if route.fan_out is FanOut.INTERNAL:
            return error_response(404, f"{method} {path} is for a router's calls to its replicas.")
        # A web page can post any type but JSON across origins without asking first.
        is_json = headers.get("content-type", "").lower().startswith("application/json")
        if method == "POST" and "origin" in headers and not is_json:
            return error_response(400, "Send the header `Content-Type: application/json`.")

        key = key_in(headers)
        lent = self._headers(caller, key)
        lent |= {name: headers[name] for name in TRACE_HEADERS if name in headers}
        try:
            await self._check_key(key)
            if route.method == "GET":
                return await self._from_registry(caller, route, path, query, headers)
            if route.fan_out is FanOut.ROLLOUT:
                change = _read_change(route, path, query, body)
                return _relayed(await Rollout(self._fleet, caller, change, lent).run())
            if route.name == "pause" and query:
                path = f"{path}?{urlencode(parse_qsl(query))}"
            assert isinstance(body, bytes)
            return _relayed(await asyncio.shield(broadcast(self._fleet, caller, path, body, lent)))
        except ManyloraError as error:
            return response_for(error, caller)

    def _is_for_fleet(self, route: ApiRoute) -> bool:
        if route.name in ("list_adapters", "show_adapter"):
            return not any(
                each.up and each.listing.native for each in self._fleet.replicas.values()
            )
        return route.fan_out not in (FanOut.ONE, FanOut.LOCAL)

    async def _check_key(self, key: str) -> None:
        """A router that checks no keys must not do for a stranger what its replicas would not."""
        own_key = self._fleet.settings.api_key
        if self._is_guarded or not own_key or fingerprint(key) == fingerprint(own_key):
            return
        for replica in self._fleet.replicas.values():
            if replica.up:
                with contextlib.suppress(Unavailable):
                    headers = {"authorization": f"Bearer {key}"} if key else {}
                    if (await replica.get("/v1/models", headers=headers)).status == 200:
                        return
                    break
        raise UnauthorizedError("The API key is missing or wrong. Send the replicas' key.")

    async def _from_registry(
        self, caller: Caller, route: ApiRoute, path: str, query: str, headers: Mapping[str, str]
    ) -> Response:
        fleet = self._fleet
        if route.name == "usage":
            wanted = read_query(caller, query, headers)
            rows = await fleet.usage.read(list(fleet.replicas.values()), wanted)
            return await usage_response(rows, wanted, fleet.registry.id)
        if route.name == "list_adapters":
            return _json(records.list_adapters(fleet, caller))
        if route.name == "show_adapter":
            return _json(
                records.show_adapter(fleet, caller, path.removeprefix(UPLOAD_PREFIX), query)
            )
        return _json(await audit_for(fleet.registry, caller, query))

    def _models(self, caller: Caller, route: ApiRoute, path: str) -> Response:
        cards = merged_models(self._fleet, caller)
        if route.name == "list_models":
            return _json({"object": "list", "data": list(cards.values())})
        name = path.removeprefix(MODEL_PREFIX)
        if name not in cards:
            return error_response(404, f"No replica lists a model named {name[:200]!r}.")
        return _json(cards[name])

    def _headers(self, caller: Caller, key: str) -> dict[str, str]:
        """Return the headers that authorize a call to the replicas for a client with this key."""
        if self._authorization and not caller.rights:
            return {"authorization": self._authorization}
        if key:
            return {"authorization": f"Bearer {key}"}
        return {}

    async def _report(self, scope: Scope, route: ApiRoute, query: str, key: str) -> Response:
        """Answer a route that is about the router itself."""
        caller = caller_in(scope)
        if route.name == "health":
            return self._health()
        if route.name == "metrics":
            text = generate_latest(self._public_metrics if caller.rights else self._metrics)
            return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})
        if route.name == "placement":
            wanted = parse_qs(query).get("name", [""])[0]
            return _json(overview(self._fleet, wanted) | {"relays": self._proxy is not None})
        if route.name == "docs":
            return docs_response(path_of(scope))
        if route.name == "page":
            return page_response(scope)
        try:
            return _json(await self._for_console(caller, route, query, key))
        except ManyloraError as error:
            return response_for(error, caller)

    async def _for_console(self, caller: Caller, route: ApiRoute, query: str, key: str) -> object:
        await self._check_key(key)
        relays = self._proxy is not None
        console = FleetConsole(self._fleet, caller, self._headers(caller, key), relays)
        if route.name == "console_status":
            return await console.status()
        if route.name == "console_search":
            return await console.search(query)
        return await console.adapter(query)

    def _health(self) -> Response:
        if not self._fleet.settled.is_set():
            return error_response(503, "The router is still reading its replicas' adapters.")
        if not any(replica.up for replica in self._fleet.replicas.values()):
            return error_response(503, "No replica is up. The router's page and log say why.")
        return Response()


def _metrics_registry(fleet: Fleet, shows_addresses: bool) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(FleetCollector(fleet, shows_addresses))
    ProcessCollector(registry=registry)
    return registry


def _read_change(
    route: ApiRoute, path: str, query: str, body: bytes | AsyncIterator[bytes]
) -> Change:
    name = path.removeprefix(UPLOAD_PREFIX)
    if route.name == "upload":
        return read_upload(name, query, _one_piece(body) if isinstance(body, bytes) else body)
    if route.method == "DELETE":
        return unload_of(name)
    assert isinstance(body, bytes)
    if route.name == "unload":
        return read_unload(body)
    return read_load(body, inplace=route.name == "load_in_place")


def _relayed(answer: ReplicaResponse) -> Response:
    headers = {"content-type": answer.content_type or "text/plain"}
    if answer.identity:
        headers[ADAPTER_HEADER] = answer.identity
    if answer.status in (429, 503):
        headers["retry-after"] = "1"
    return Response(answer.body, answer.status, headers)


async def _one_piece(body: bytes) -> AsyncIterator[bytes]:
    yield body


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
