"""The routes that the router answers itself. Everything else is for a replica."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Mapping
from urllib.parse import parse_qs

import msgspec
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from manylora.errors import ManyloraError
from manylora.http.access import caller_in, key_in
from manylora.http.errors import error_response, response_for
from manylora.http.guard import headers_of
from manylora.http.identity import ADAPTER_HEADER
from manylora.http.page import page_response
from manylora.http.routes import (
    LOAD_PATH,
    MODEL_PREFIX,
    UPLOAD_PREFIX,
    ApiRoute,
    FanOut,
    find_route,
    path_of,
)
from manylora.http.uploads import read_pieces
from manylora.router.archive import Archive, upload_fields
from manylora.router.fleet import Fleet
from manylora.router.proxy import Proxy
from manylora.router.replica import ReplicaResponse
from manylora.router.status import FleetCollector, merged_models, overview
from manylora.tenancy.caller import Caller

_OWN_PAGE_PATHS = ("/", "/page.js")
_TO_EVERY_REPLICA = (FanOut.BROADCAST, FanOut.ROLLOUT)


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
        self._registry = CollectorRegistry()
        self._registry.register(FleetCollector(fleet))
        ProcessCollector(registry=self._registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"]
        path = path_of(scope).rstrip("/")
        query = scope["query_string"].decode("latin-1")
        headers = headers_of(scope)
        caller = caller_in(scope)
        route = find_route(method, path)
        response: Response | None
        if route and route.fan_out is FanOut.LOCAL:
            response = self._report(route, query)
        elif self._proxy is None:
            response = error_response(
                404, "This port only reports on the picker. Send API calls to the gateway."
            )
        elif route and route.name == "upload":
            response = await self._upload(
                caller, path, query, read_pieces(receive), key_in(headers)
            )
        else:
            body = (await receive()).get("body", b"")
            response = await self.answer(caller, method, path, query, headers, body)
            if response is None:
                await self._proxy(scope, body, receive, send)
                return
        await response(scope, receive, send)

    async def answer(
        self,
        caller: Caller,
        method: str,
        path: str,
        query: str,
        headers: Mapping[str, str],
        body: bytes,
    ) -> Response | None:
        """Answer a call that is about the whole fleet, or return None if one replica can.

        `path` is decoded, and has no trailing slash.
        """
        route = find_route(method, path)
        if route is None:
            return None
        if route.fan_out is FanOut.MERGED:
            return self._models(caller, route, path)
        if route.fan_out not in _TO_EVERY_REPLICA:
            return None

        key = key_in(headers)
        if route.name == "upload":  # from the picker, which has read it whole
            return await self._upload(caller, path, query, _one_piece(body), key)
        # A web page can post any type but JSON across origins without asking first.
        is_json = headers.get("content-type", "").lower().startswith("application/json")
        if "origin" in headers and not is_json:
            return error_response(400, "Send the header `Content-Type: application/json`.")
        rollout = self._fleet.rollout
        if route.fan_out is FanOut.ROLLOUT:
            return await _relay(
                rollout.load_or_unload(caller, route, body, self._headers(caller, key))
            )
        if route.name == "pause" and query:
            path = f"{path}?{query}"
        return await _relay(rollout.broadcast(path, body, self._headers(caller, key)))

    def _models(self, caller: Caller, route: ApiRoute, path: str) -> Response:
        cards = merged_models(self._fleet, caller)
        if route.name == "list_models":
            return _json({"object": "list", "data": list(cards.values())})
        name = path.removeprefix(MODEL_PREFIX)
        if name not in cards:
            return error_response(404, f"No replica lists a model named {name[:200]!r}.")
        return _json(cards[name])

    async def _upload(
        self, caller: Caller, path: str, query: str, pieces: AsyncIterator[bytes], key: str
    ) -> Response:
        async def roll_out() -> ReplicaResponse:
            fields = upload_fields(path.removeprefix(UPLOAD_PREFIX), query)
            caller.check_change(fields["lora_name"], fields.get("pinned"))
            archive = await Archive.receive(pieces, self._fleet.settings.max_adapter_bytes)
            return await self._fleet.rollout.change(
                LOAD_PATH, fields, self._headers(caller, key), archive
            )

        return await _relay(roll_out())

    def _headers(self, caller: Caller, key: str) -> dict[str, str]:
        """Return the headers that authorize a call to the replicas for a client with this key."""
        if self._authorization and not caller.rights:
            return {"authorization": self._authorization}
        if key:
            return {"authorization": f"Bearer {key}"}
        return {}

    def _report(self, route: ApiRoute, query: str) -> Response:
        """Answer a route that is about the router itself."""
        if route.name == "health":
            return self._health()
        if route.name == "metrics":
            text = generate_latest(self._registry)
            return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})
        if route.name == "placement":
            wanted = parse_qs(query).get("name", [""])[0]
            return _json(overview(self._fleet, wanted) | {"relays": self._proxy is not None})
        if route.path in _OWN_PAGE_PATHS:
            return page_response(route.path, "manylora.router")
        return page_response(route.path)

    def _health(self) -> Response:
        if not self._fleet.settled.is_set():
            return error_response(503, "The router is still reading its replicas' adapters.")
        if not any(replica.up for replica in self._fleet.replicas.values()):
            return error_response(503, "No replica is up. The router's page and log say why.")
        return Response()


async def _relay(change: Awaitable[ReplicaResponse]) -> Response:
    try:  # A client that leaves must not stop a change halfway through the fleet.
        answer = await asyncio.shield(change)
    except ManyloraError as error:
        return response_for(error)
    headers = {"content-type": answer.content_type or "text/plain"}
    if answer.identity:
        headers[ADAPTER_HEADER] = answer.identity
    return Response(answer.body, answer.status, headers)


async def _one_piece(body: bytes) -> AsyncIterator[bytes]:
    yield body


def _json(value: Mapping[str, object]) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
