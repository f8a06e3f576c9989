"""Passes one replica's answer on to the client, and counts its usage if the replica does not."""

from collections.abc import Iterable

import aiohttp
from starlette.responses import Response
from starlette.types import Scope, Send
from yarl import URL

from manylora.http.access import caller_in
from manylora.http.guard import headers_of
from manylora.http.identity import ADAPTER_HEADER, format_identity
from manylora.http.routes import path_of
from manylora.router.events import EventRelay
from manylora.router.fleet import Assignment, Fleet
from manylora.router.inspection import body_for_plain
from manylora.router.metering import Meter

ROUTE_HEADER = "x-manylora-route"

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
NOT_SENT = _HOP_BY_HOP | {b"host", b"content-length", b"expect"}
_NOT_RETURNED = _HOP_BY_HOP | {b"date", b"server", b"location"}


class Relay:
    """Passes one replica's answer on to the client."""

    def __init__(
        self, fleet: Fleet, assignment: Assignment, scope: Scope, body: bytes, send: Send
    ) -> None:
        self.body = body
        """The request as this replica needs it."""
        self.has_started = False
        self.events: EventRelay | None = None
        self._fleet = fleet
        self._assignment = assignment
        self._scope = scope
        self._send = send
        self._meter: Meter | None = None
        self._own_name = assignment.model if assignment.choice.adapter else None
        if assignment.replica.is_plain and body:
            if self._own_name:
                body, self._own_name = body_for_plain(
                    fleet.registry, body, self._own_name, headers_of(scope)
                )
            self._meter = Meter(path_of(scope), body)
            self.body = self._meter.body

    async def pass_on(self, upstream: aiohttp.ClientResponse) -> bytes:
        """Send all but the last chunk, which is returned."""
        # The head waits for the first byte: until then, another replica can still take over.
        chunk = await upstream.content.readany()
        if upstream.status != 200:
            self._meter = None
        if _is_event_stream(upstream):
            self.events = EventRelay(path_of(self._scope))
        elif self._meter:
            chunk += await upstream.content.read()
            self._meter.read_answer(chunk)
        await self._send_head(upstream)
        while not upstream.content.at_eof():
            part = self._whole_events(chunk)
            await self._send({"type": "http.response.body", "body": part, "more_body": True})
            chunk = await upstream.content.readany()
        if self.events:
            return self._whole_events(chunk) + self.events.held
        return chunk

    def count_usage(self) -> None:
        meter = self._meter
        if meter is None or not self.has_started or not (meter.prompt_tokens or self.events):
            return
        caller = caller_in(self._scope)
        counts = (meter.prompt_tokens, meter.cached_tokens, meter.completion_tokens)
        self._fleet.usage.log.add(caller.tenant, *self._version(), *counts)
        if caller.allowance:
            caller.allowance.spend_tokens(meter.prompt_tokens + meter.completion_tokens)

    def _version(self) -> tuple[str, str]:
        """Return the name and any digest that a plain replica was asked for."""
        if self._own_name is None:
            return "", ""
        name = self._fleet.availability.name_in(self._own_name)
        if not caller_in(self._scope).sees(name):  # an alias has lent it
            name = self._assignment.model or ""
        return name, self._assignment.replica.loaded.get(self._own_name, "")

    def _whole_events(self, chunk: bytes) -> bytes:
        if self.events is None:
            return chunk
        events = self.events.whole_events(chunk)
        return self._meter.read_events(events) if self._meter else events

    async def _send_head(self, upstream: aiohttp.ClientResponse) -> None:
        headers = without(upstream.raw_headers, _NOT_RETURNED)
        explanation = self._fleet.record(caller_in(self._scope), self._assignment, upstream.status)
        headers.append((ROUTE_HEADER.encode(), explanation.encode()))
        if "location" in upstream.headers:  # a redirect has the replica's own address
            target = URL(upstream.headers["location"]).raw_path_qs
            headers.append((b"location", f"{self._scope.get('root_path', '')}{target}".encode()))
        name, digest = self._version()
        # Only NAME@DIGEST cannot have been swapped while the request was on its way.
        if self._meter and digest and name != self._own_name:
            headers.append((ADAPTER_HEADER.encode(), format_identity(name, digest).encode()))
        await self._send(
            {"type": "http.response.start", "status": upstream.status, "headers": headers}
        )
        self.has_started = True


async def buffered(upstream: aiohttp.ClientResponse) -> Response:
    response = Response(await upstream.read(), upstream.status)
    response.raw_headers += without(upstream.raw_headers, _NOT_RETURNED | {b"content-length"})
    return response


def without(
    headers: Iterable[tuple[bytes, bytes]], names: frozenset[bytes]
) -> list[tuple[bytes, bytes]]:
    lowered = [(name.lower(), value) for name, value in headers]
    return [(name, value) for name, value in lowered if name not in names]


def _is_event_stream(upstream: aiohttp.ClientResponse) -> bool:
    """A compressed one can be neither read nor added to."""
    return (
        upstream.content_type == "text/event-stream" and "content-encoding" not in upstream.headers
    )
