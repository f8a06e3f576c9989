"""Relays one request to a replica and streams its answer back."""

import asyncio
from collections.abc import Iterable

import aiohttp
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from manylora.errors import ManyloraError
from manylora.http.access import caller_in
from manylora.http.errors import ErrorResponse, error_body, error_response, response_for
from manylora.http.routes import path_of
from manylora.router.events import EventRelay
from manylora.router.fleet import Assignment, Fleet
from manylora.router.inspection import inspect_body
from manylora.router.replica import Replica, describe

ROUTE_HEADER = "x-manylora-route"

_ATTEMPTS = 3
_BUSY = frozenset({429, 502, 503})
_HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    }
)
_NOT_SENT = _HOP_BY_HOP | {b"host", b"content-length", b"expect"}
_NOT_RETURNED = _HOP_BY_HOP | {b"date", b"server"}


class _NotReached(ErrorResponse):
    """The failure to connect to a replica.

    That uses up no attempt, but no replica is tried twice.
    """


class Proxy:
    """`authorization` replaces each client's own header, if it is given and the client is not a
    tenant.
    """

    def __init__(self, fleet: Fleet, authorization: str | None) -> None:
        self._fleet = fleet
        self._authorization = authorization

    async def __call__(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        # Cancelling the relay closes its connection, which is how a replica learns to stop
        # generating.
        relay = asyncio.ensure_future(self._relay(scope, body, receive, send))
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((relay, disconnect), return_when=asyncio.FIRST_COMPLETED)
        finally:
            relay.cancel()
            disconnect.cancel()
        if relay.done() and not relay.cancelled():
            relay.result()

    async def _relay(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        tried: list[Replica] = []
        attempts = 0
        caller = caller_in(scope)
        failure: Response | None = None
        try:
            model, prefix = inspect_body(caller, body)
            while attempts < _ATTEMPTS:
                assignment = await self._fleet.route(
                    caller, model, prefix, lambda replica: replica not in tried
                )
                if failure is not None:
                    self._fleet.events["retry"] += 1
                try:
                    failure = await self._attempt(assignment, scope, body, send)
                finally:
                    self._fleet.release(assignment)
                if failure is None:
                    return
                tried.append(assignment.replica)
                if not isinstance(failure, _NotReached):
                    attempts += 1
        except ManyloraError as error:
            failure = failure or response_for(error)
        assert failure is not None
        await failure(scope, receive, send)

    async def _attempt(
        self, assignment: Assignment, scope: Scope, body: bytes, send: Send
    ) -> Response | None:
        """None once the client has had the answer.

        Otherwise nothing was sent, and this is the failure.
        """
        replica = assignment.replica
        started = False
        events: EventRelay | None = None
        try:
            async with asyncio.timeout(None) as exchange:
                replica.exchanges.add(exchange)
                try:
                    async with self._request(replica, scope, body) as upstream:
                        if upstream.status in _BUSY or (
                            upstream.status == 404 and self._fleet.note_missing(assignment)
                        ):
                            if upstream.status == 503:
                                replica.suspect.set()
                            return await _buffered(upstream)
                        # The head waits for the first byte: until then, another replica can still
                        # take over.
                        chunk = await upstream.content.readany()
                        headers = _without(upstream.raw_headers, _NOT_RETURNED)
                        headers.append(
                            (
                                ROUTE_HEADER.encode(),
                                self._fleet.record(assignment, upstream.status).encode(),
                            )
                        )
                        await send(
                            {
                                "type": "http.response.start",
                                "status": upstream.status,
                                "headers": headers,
                            }
                        )
                        started = True
                        if _is_event_stream(upstream):
                            events = EventRelay(path_of(scope))
                        while not upstream.content.at_eof():
                            part = events.whole_events(chunk) if events else chunk
                            await send(
                                {"type": "http.response.body", "body": part, "more_body": True}
                            )
                            chunk = await upstream.content.readany()
                        if events:
                            chunk = events.held + chunk
                finally:
                    replica.exchanges.discard(exchange)
        except (aiohttp.ClientError, OSError) as error:
            message = f"Replica {replica.url} failed: {describe(error)}."
            if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                self._fleet.eject(replica, describe(error))
                return _NotReached(502, error_body(502, message))
            replica.suspect.set()
            if not started:
                return error_response(502, message)
            if not events:
                return None  # Left unfinished, the connection closes short of its length.
            chunk = events.error_event(502, message)
        await send({"type": "http.response.body", "body": chunk})
        return None

    def _request(
        self, replica: Replica, scope: Scope, body: bytes
    ) -> "aiohttp.client._RequestContextManager":
        lent = None if caller_in(scope).rights else self._authorization
        replaced = _NOT_SENT | {b"authorization", b"x-api-key"} if lent else _NOT_SENT
        headers = [
            (k.decode("latin-1"), v.decode(errors="replace"))
            for k, v in _without(scope["headers"], replaced)
        ]
        if lent:
            headers.append(("authorization", lent))
        target = scope["raw_path"].decode("latin-1").removeprefix(scope.get("root_path", ""))
        query = f"?{scope['query_string'].decode('latin-1')}" if scope["query_string"] else ""
        url = URL(f"{replica.url}/{target.removeprefix('/')}{query}", encoded=True)
        return self._fleet.session.request(
            scope["method"], url, data=body or None, headers=headers, allow_redirects=False
        )


def _is_event_stream(upstream: aiohttp.ClientResponse) -> bool:
    """A compressed one can be neither read nor added to."""
    return (
        upstream.content_type == "text/event-stream" and "content-encoding" not in upstream.headers
    )


def _without(
    headers: Iterable[tuple[bytes, bytes]], names: frozenset[bytes]
) -> list[tuple[bytes, bytes]]:
    lowered = [(name.lower(), value) for name, value in headers]
    return [(name, value) for name, value in lowered if name not in names]


async def _buffered(upstream: aiohttp.ClientResponse) -> Response:
    response = Response(await upstream.read(), upstream.status)
    response.raw_headers += _without(upstream.raw_headers, _NOT_RETURNED | {b"content-length"})
    return response
