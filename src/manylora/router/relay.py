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
from manylora.registry.records import split_digest
from manylora.router.events import EventRelay
from manylora.router.fleet import Assignment, Fleet
from manylora.router.inspection import body_for_plain, with_tenant_salt
from manylora.router.masking import Mask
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
        self._caller = caller_in(scope)
        self._path = path_of(scope)
        self._meter: Meter | None = None
        self._mask: Mask | None = None
        self._name = ""
        self._digest = ""
        """What a plain replica is asked for, as the caller knows it."""
        self._is_fixed = False
        if assignment.replica.is_plain and body:
            self._prepare_for_plain()

    async def pass_on(self, upstream: aiohttp.ClientResponse) -> bytes:
        """Send all but the last chunk, which is returned."""
        # The head waits for the first byte: until then, another replica can still take over.
        chunk = await upstream.content.readany()
        headers = without(upstream.raw_headers, _NOT_RETURNED)
        if self._meter:  # the answer may change
            headers = without(headers, frozenset({b"content-length"}))
        if _is_event_stream(upstream):
            self.events = EventRelay(self._path)
        elif self._meter:
            chunk += await upstream.content.read()
            self._meter.read_answer(chunk)
            chunk = self._masked(upstream.status, chunk)
            headers.append((b"content-length", b"%d" % len(chunk)))
        if upstream.status != 200:
            self._meter = None
        await self._send_head(upstream, headers)
        while not upstream.content.at_eof():
            part = self._whole_events(chunk)
            await self._send({"type": "http.response.body", "body": part, "more_body": True})
            chunk = await upstream.content.readany()
        if self.events:
            last = self._whole_events(chunk)
            return last + (b"" if self._mask else self.events.held)  # half an event has no mask
        return chunk

    async def buffered(self, upstream: aiohttp.ClientResponse) -> Response:
        """Keep a refusal, for the case that no other replica does better."""
        response = Response(self._masked(upstream.status, await upstream.read()), upstream.status)
        response.raw_headers += without(upstream.raw_headers, _NOT_RETURNED | {b"content-length"})
        return response

    def count_usage(self) -> None:
        if self._meter is None or not self.has_started:
            return
        counts = self._meter.counts()
        if not counts.prompt_tokens and not self.events:
            return
        self._fleet.usage.log.add(self._caller.tenant, self._name, self._digest, *counts)
        if self._caller.allowance:
            self._caller.allowance.spend_tokens(counts.prompt_tokens + counts.completion_tokens)

    def _prepare_for_plain(self) -> None:
        replica, choice, model = self._assignment
        own_name = None
        alias = None
        if model and choice.adapter:
            self.body, own_name = body_for_plain(
                self._fleet.registry, self._caller, self.body, model, headers_of(self._scope)
            )
            name = self._fleet.availability.name_in(own_name)
            if not self._caller.sees(name):
                alias = model
            self._name = alias or name
            self._digest = replica.loaded.get(own_name, "")
            self._is_fixed = split_digest(own_name)[1] == self._digest
        if self._caller.rights:
            self._mask = Mask(replica, own_name, alias)
        self._meter = Meter(self._path, with_tenant_salt(self._caller, self.body))
        self.body = self._meter.body

    def _masked(self, status: int, text: bytes) -> bytes:
        return self._mask.answer(status, text, self._path) if self._mask else text

    def _whole_events(self, chunk: bytes) -> bytes:
        if self.events is None:
            return chunk
        events = self.events.whole_events(chunk)
        if self._meter:
            events = self._meter.read_events(events)
        return self._mask.events(events, self.events) if self._mask else events

    async def _send_head(
        self, upstream: aiohttp.ClientResponse, headers: list[tuple[bytes, bytes]]
    ) -> None:
        explanation = self._fleet.record(self._caller, self._assignment, upstream.status)
        headers.append((ROUTE_HEADER.encode(), explanation.encode()))
        if "location" in upstream.headers:  # a redirect has the replica's own address
            target = URL(upstream.headers["location"]).raw_path_qs
            headers.append((b"location", f"{self._scope.get('root_path', '')}{target}".encode()))
        # Only NAME@DIGEST cannot have been swapped while the request was on its way.
        if self._meter and self._is_fixed:
            identity = format_identity(self._name, self._digest)
            headers.append((ADAPTER_HEADER.encode(), identity.encode()))
        await self._send(
            {"type": "http.response.start", "status": upstream.status, "headers": headers}
        )
        self.has_started = True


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
