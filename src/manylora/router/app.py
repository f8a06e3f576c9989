"""The routes that the router answers itself. Everything else is for a replica."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Mapping
from importlib.resources import files
from urllib.parse import parse_qs, unquote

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
from manylora.http.admission import key_in
from manylora.http.errors import error_response, response_for
from manylora.http.guard import headers_of
from manylora.http.identity import ADAPTER_HEADER
from manylora.http.uploads import UPLOAD_PREFIX, is_upload, read_pieces
from manylora.router.archive import Archive, upload_fields
from manylora.router.fleet import Fleet
from manylora.router.proxy import Proxy
from manylora.router.replica import Answer
from manylora.router.rollout import IN_PLACE_PATHS, LOAD_PATH, UNLOAD_PATH
from manylora.router.status import FleetCollector, merged_models, overview
from manylora.tenancy.caller import current_caller

_BROADCAST = frozenset(
    {
        LOAD_PATH,
        UNLOAD_PATH,
        *IN_PLACE_PATHS,
        "/reset_prefix_cache",
        "/pause",
        "/resume",
        "/v1/clear_adapter_errors",
    }
)
_PAGE = {
    "": ("manylora.router", "index.html", "text/html"),
    "/page.js": ("manylora.router", "page.js", "text/javascript"),
    "/common.js": ("manylora.http", "common.js", "text/javascript"),
    "/page.css": ("manylora.http", "page.css", "text/css"),
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:",
    "x-content-type-options": "nosniff",
}


class Router:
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
        body = b"" if is_upload(scope) else (await receive()).get("body", b"")
        method, path = (
            scope["method"],
            scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/"),
        )
        response = self._report(path, scope["query_string"]) if method in ("GET", "HEAD") else None
        if response is None and self._proxy is not None:
            key = key_in(headers_of(scope))
            query = scope["query_string"].decode("latin-1")
            if is_upload(scope):
                response = await self._upload(path, query, read_pieces(receive), key)
            elif b"origin" in dict(scope["headers"]) and path in _BROADCAST and not _is_json(scope):
                response = error_response(400, "Send the header `Content-Type: application/json`.")
            elif (response := await self.answer(method, path, body, key, query)) is None:
                return await self._proxy(scope, body, receive, send)
        if response is None:
            response = error_response(
                404, "This port only reports on the picker. Send API calls to the gateway."
            )
        await response(scope, receive, send)

    async def answer(
        self, method: str, path: str, body: bytes, key: str, query: str = ""
    ) -> Response | None:
        """The answer to an API call that is about the whole fleet.

        None: one replica can answer it.
        """
        if method == "POST" and path in _BROADCAST:
            target = f"{path}?{query}" if query and path == "/pause" else path
            return await _relay(self._fleet.rollout.broadcast(target, body, self._headers(key)))
        # From the picker, which has read it whole.
        if method == "PUT" and path.startswith(UPLOAD_PREFIX):
            return await self._upload(unquote(path), query, _whole(body), key)
        if method == "GET" and path == "/v1/models":
            return _json({"object": "list", "data": list(merged_models(self._fleet).values())})
        if method == "GET" and path.startswith("/v1/models/"):
            name = path.removeprefix("/v1/models/")
            card = merged_models(self._fleet).get(name)
            return (
                _json(card)
                if card
                else error_response(404, f"No replica lists a model named {name[:200]!r}.")
            )
        return None

    async def _upload(
        self, path: str, query: str, pieces: AsyncIterator[bytes], key: str
    ) -> Response:
        async def roll_out() -> Answer:
            fields = upload_fields(path.removeprefix(UPLOAD_PREFIX), query)
            current_caller().check_change(fields["lora_name"])  # before its files take any room
            archive = await Archive.receive(pieces, self._fleet.settings.max_adapter_bytes)
            return await self._fleet.rollout.change(LOAD_PATH, fields, self._headers(key), archive)

        return await _relay(roll_out())

    def _headers(self, key: str) -> dict[str, str]:
        lent = None if current_caller().rights else self._authorization
        authorization = lent or (key and f"Bearer {key}")
        return {"authorization": authorization} if authorization else {}

    def _report(self, path: str, query: bytes) -> Response | None:
        if path in ("/health", "/ping"):
            if not self._fleet.settled.is_set():
                return error_response(503, "The router is still reading its replicas' adapters.")
            if not any(replica.up for replica in self._fleet.replicas.values()):
                return error_response(503, "No replica is up. The router's page and log say why.")
            return Response()
        if path == "/metrics":
            return Response(
                generate_latest(self._registry), headers={"content-type": CONTENT_TYPE_LATEST}
            )
        if path == "/v1/placement":
            wanted = parse_qs(query.decode("latin-1")).get("name", [""])[0]
            return _json(overview(self._fleet, wanted) | {"relays": self._proxy is not None})
        if path in _PAGE:
            package, name, kind = _PAGE[path]
            return Response(
                (files(package) / "static" / name).read_bytes(),
                headers=_PAGE_HEADERS,
                media_type=kind,
            )
        return None


async def _relay(change: Awaitable[Answer]) -> Response:
    try:  # A client that leaves must not stop a change halfway through the fleet.
        answer = await asyncio.shield(change)
    except ManyloraError as error:
        return response_for(error)
    identity = {ADAPTER_HEADER: answer.identity} if answer.identity else {}
    return Response(
        answer.body, answer.status, {"content-type": answer.content_type or "text/plain"} | identity
    )


async def _whole(body: bytes) -> AsyncIterator[bytes]:
    yield body


def _is_json(scope: Scope) -> bool:
    """A web page can post any other type across origins without asking first."""
    return dict(scope["headers"]).get(b"content-type", b"").lower().startswith(b"application/json")


def _json(value: Mapping[str, object]) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
