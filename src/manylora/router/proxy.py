"""Relays one request to a replica and streams its answer back."""

import asyncio

import aiohttp
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from manylora.errors import Detail, ErrorText, ForbiddenError, ManyloraError
from manylora.http.access import caller_in
from manylora.http.errors import ErrorResponse, error_body, error_response, response_for, word
from manylora.http.reporting import report_in
from manylora.http.routes import UPLOAD_PREFIX, path_of
from manylora.router.availability import Allowed
from manylora.router.fleet import Assignment, Fleet
from manylora.router.inspection import inspect_body, model_in_url
from manylora.router.relay import NOT_SENT, Relay, without
from manylora.router.replica import Replica, describe
from manylora.tenancy.caller import Caller

_ATTEMPTS = 3
_BUSY = frozenset({429, 502, 503})
_ROUTES_WITH_PATHS = ("/server_info", "/tokenizer_info")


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
        path = path_of(scope)
        report = report_in(scope)
        failure: Response | None = None

        def allowed(replica: Replica) -> bool:
            return replica not in tried and has_route(replica)

        try:
            has_route = replicas_for(self._fleet, caller, path)
            model, prefix = inspect_body(caller, body)
            if not body:
                model = model_in_url(scope["method"], path, scope["query_string"].decode("latin-1"))
            if report:
                report.model = model
            while attempts < _ATTEMPTS:
                assignment = await self._fleet.route(caller, model, prefix, allowed)
                if report:
                    choice = assignment.choice
                    report.note_attempt(choice.replica, choice.reason, choice.adapter)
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
            failure = failure or response_for(error, caller)
        assert failure is not None
        await failure(scope, receive, send)

    async def _attempt(
        self, assignment: Assignment, scope: Scope, body: bytes, send: Send
    ) -> Response | None:
        """None once the client has had the answer.

        Otherwise nothing was sent, and this is the failure.
        """
        replica = assignment.replica
        relay = Relay(self._fleet, assignment, scope, body, send)
        try:
            async with asyncio.timeout(None) as exchange:
                replica.exchanges.add(exchange)
                try:
                    async with self._request(replica, scope, relay.body) as upstream:
                        if self._is_worth_a_retry(assignment, upstream.status):
                            return await relay.buffered(upstream)
                        last_chunk = await relay.pass_on(upstream)
                finally:
                    replica.exchanges.discard(exchange)
                    relay.count_usage()
        except (aiohttp.ClientError, OSError) as error:
            cause = Detail(f": {describe(error)}")
            text = ErrorText("Replica", Detail(f" {replica.url}"), " failed", cause, ".")
            message = word(text, caller_in(scope))
            if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                self._fleet.eject(replica, describe(error))
                return _NotReached(502, error_body(502, message))
            replica.suspect.set()
            if not relay.has_started:
                return error_response(502, message)
            report = report_in(scope)
            if report:
                report.error = type(error).__name__
            if not relay.events:
                return None  # Left unfinished, the connection closes short of its length.
            last_chunk = relay.events.error_event(502, message)
        await send({"type": "http.response.body", "body": last_chunk})
        return None

    def _is_worth_a_retry(self, assignment: Assignment, status: int) -> bool:
        if status == 404:
            return self._fleet.note_missing(assignment)
        if status == 410:
            self._fleet.note_gone(assignment)
            return True
        if status == 503:
            assignment.replica.suspect.set()
        return status in _BUSY

    def _request(
        self, replica: Replica, scope: Scope, body: bytes
    ) -> "aiohttp.client._RequestContextManager":
        lent = None if caller_in(scope).rights else self._authorization
        replaced = NOT_SENT | {b"authorization", b"x-api-key"} if lent else NOT_SENT
        if replica.is_plain:  # the router must read its answer
            replaced |= {b"accept-encoding"}
        headers = [
            (k.decode("latin-1"), v.decode(errors="replace"))
            for k, v in without(scope["headers"], replaced)
        ]
        if lent:
            headers.append(("authorization", lent))
        target = scope["raw_path"].decode("latin-1").removeprefix(scope.get("root_path", ""))
        query = f"?{scope['query_string'].decode('latin-1')}" if scope["query_string"] else ""
        url = URL(f"{replica.url}/{target.removeprefix('/')}{query}", encoded=True)
        return self._fleet.session.request(
            scope["method"], url, data=body or None, headers=headers, allow_redirects=False
        )


def replicas_for(fleet: Fleet, caller: Caller, path: str, needs_mask: bool = False) -> Allowed:
    """vLLM has no routes that describe adapters, and keeps no name or path from a tenant."""
    if caller.rights and (needs_mask or path.rstrip("/") in _ROUTES_WITH_PATHS):
        if fleet.has_only_plain:
            raise ForbiddenError("For a tenant, that needs a manylora replica, and none is up.")
        return lambda replica: not replica.is_plain
    return lambda replica: replica.listing.native or not path.startswith(UPLOAD_PREFIX.rstrip("/"))
