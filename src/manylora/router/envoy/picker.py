"""Envoy's endpoint picker: one ext_proc stream for each HTTP request, answered with the replica to
send it to.
"""

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from starlette.responses import Response

from manylora.errors import Detail, ErrorText, ManyloraError
from manylora.http.admission import Gate
from manylora.http.errors import ErrorResponse, error_response, response_for, word
from manylora.http.reporting import begin_report, note_answer
from manylora.http.settings import HttpSettings
from manylora.router import plain
from manylora.router.app import RouterApp
from manylora.router.availability import Allowed
from manylora.router.envoy import ext_proc
from manylora.router.envoy.ext_proc import ProcessingResponse
from manylora.router.fleet import Assignment, Fleet
from manylora.router.inspection import (
    body_for_plain,
    inspect_body,
    model_in_url,
    with_model,
    with_tenant_salt,
)
from manylora.router.proxy import replicas_for
from manylora.router.relay import ROUTE_HEADER
from manylora.router.replica import Replica
from manylora.signals.report import Reporter, RequestReport
from manylora.tenancy.caller import Caller, Rights

DESTINATION = "x-gateway-destination-endpoint"

_REWRITE = "x-llm-d-model-name-rewrite"
_GATEWAY_REWRITE = "x-gateway-model-name-rewrite"
_PIECE_BYTES = 62_000  # Some proxies take no more than 64 KB in one message.


class _Refusal(Exception):
    """Holds the Response that Envoy should give in a replica's place."""


class Picker:
    def __init__(
        self, fleet: Fleet, http: HttpSettings, fallbacks: int, reporter: Reporter
    ) -> None:
        self.reporter = reporter
        self.fleet = fleet
        self.http = http
        self.fallbacks = fallbacks
        self.router = RouterApp(fleet, guarded=http.checks_keys)
        self.gate = Gate(http)

    async def process(self, messages: AsyncIterator[Any], context: Any) -> AsyncIterator[Any]:
        """The gRPC handler. Envoy ends the stream when the response ends or the client leaves."""
        exchange = _Exchange(self)
        try:
            async for message in messages:
                for reply in await exchange.handle(message):
                    yield reply
        except _Refusal as refusal:
            yield exchange.answer_with(refusal.args[0])
        except ManyloraError as error:
            yield exchange.answer_with(response_for(error, exchange.caller))
        finally:
            exchange.admitted.close()
            if exchange.assignment is not None:
                self.fleet.release(exchange.assignment)
            if exchange.report:
                exchange.report.end()


class _Exchange:
    """The state of one HTTP request."""

    def __init__(self, picker: Picker) -> None:
        self.assignment: Assignment | None = None
        self.admitted = contextlib.ExitStack()
        self.caller = Caller(rights=Rights())  # until its headers have come
        self.report: RequestReport | None = None
        self._picker = picker
        self._fleet = picker.fleet
        # An Envoy too old to state its modes is taken to use the one that the protocol requires.
        self._request_mode = self._response_mode = ext_proc.FULL_DUPLEX_STREAMED
        self._headers: dict[str, str] = {}
        self._has_body = False
        self._body = bytearray()
        self._model: str | None = None
        self._subset: set[str] | None = None

    async def handle(self, message: Any) -> list[Any]:
        kind = message.WhichOneof("kind")
        if message.HasField("protocol_config"):
            config = message.protocol_config
            self._request_mode = config.request_body_mode
            self._response_mode = config.response_body_mode
        hint = _metadata(message, "envoy.lb.subset_hint", f"{DESTINATION}-subset")
        if hint is not None:
            self._subset = set(hint)
        if kind == "request_headers":
            return await self._on_request_headers(message.request_headers)
        if kind == "request_body":
            self._body += message.request_body.body
            self._check_size(len(self._body))
            if not message.request_body.end_of_stream:
                return []
            return await self._dispatch(trailers=False)
        if kind == "response_headers":
            return [self._on_response_headers(message)]
        if kind == "response_body" and self._response_mode == ext_proc.FULL_DUPLEX_STREAMED:
            return list(
                _pieces(kind, message.response_body.body, message.response_body.end_of_stream)
            )
        replies = []
        if kind == "request_trailers" and self.assignment is None:
            replies = await self._dispatch(trailers=True)
        if kind:
            replies.append(ProcessingResponse(**{kind: {}}))  # pass this part on as it is
        return replies

    def answer_with(self, response: Response) -> Any:
        if isinstance(response, ErrorResponse):
            response.use_dialect_of(self._path)
        if self.report:
            note_answer(self.report, response.status_code, response.headers)
        return _immediate(response)

    async def _on_request_headers(self, message: Any) -> list[Any]:
        self._headers = _headers(message)
        self._has_body = not message.end_of_stream
        await self._picker.gate.keys.refresh(self._headers)
        method = self._headers.get(":method", "")
        if self._picker.reporter.is_on:
            self.report = begin_report(self._picker.reporter, method, self._path, self._headers)
        if self.report:
            self.report.tenant = self._picker.gate.keys.tenant_of(self._headers)
            self._headers |= self.report.trace_headers
        admission = self._picker.gate.admit(method, self._path, self._headers)
        self.caller = self.admitted.enter_context(admission)
        if message.end_of_stream:
            return await self._dispatch(trailers=False)
        if self._request_mode == ext_proc.FULL_DUPLEX_STREAMED:
            return []
        # Envoy holds the request until the body's reply.
        if self._request_mode == ext_proc.BUFFERED:
            return [ProcessingResponse(request_headers={})]
        cure = "Set request_body_mode to FULL_DUPLEX_STREAMED in Envoy's ext_proc filter."
        raise _Refusal(
            error_response(500, f"The picker must read `model` before the request goes on. {cure}")
        )

    @property
    def _path(self) -> str:
        return unquote(self._headers.get(":path", "").partition("?")[0])

    def _check_size(self, size: int) -> None:
        limit = self._picker.http.max_body_bytes
        if size > limit:
            raise _Refusal(
                error_response(
                    413, f"The body is over {limit} bytes, the picker's --max-body-bytes."
                )
            )

    async def _dispatch(self, *, trailers: bool) -> list[Any]:
        """The request is whole: choose, and send Envoy the headers and the body that it has been
        holding back.
        """
        body = bytes(self._body)
        self._body = bytearray()
        method = self._headers.get(":method", "")
        path = self._path.rstrip("/")
        query = self._headers.get(":path", "").partition("?")[2]
        answer = await self._picker.router.answer(
            self.caller, method, path, query, self._headers, body
        )
        if answer:
            raise _Refusal(answer)
        self._model, prefix = inspect_body(self.caller, body)
        if not body:
            self._model = model_in_url(method, path, query)
        sent = body
        changes: dict[str, str] = {}
        rewrite = self._headers.get(_REWRITE) or self._headers.get(_GATEWAY_REWRITE)
        if body and rewrite:
            self._model = rewrite
            body = with_model(body, rewrite)
        if self.report:
            self.report.model = self._model
            changes |= self.report.trace_headers
        allowed = self._allowed()
        self.assignment = await self._fleet.route(self.caller, self._model, prefix, allowed)
        self._note_attempt(self.assignment)
        if self._model and self.assignment.choice.adapter and self.assignment.replica.is_plain:
            registry = self._fleet.registry
            body, _ = body_for_plain(registry, self.caller, body, self._model, self._headers)
        fallbacks = self._fleet.fallbacks(
            self._model, self.assignment, self._picker.fallbacks, allowed
        )
        replicas = (self.assignment.replica, *fallbacks)
        if any(replica.is_plain for replica in replicas):
            body = with_tenant_salt(self.caller, body)
        if body is not sent:
            changes["content-length"] = str(len(body))
        changes[DESTINATION] = ",".join(replica.endpoint for replica in replicas)
        buffered = self._request_mode == ext_proc.BUFFERED and self._has_body
        reply = ProcessingResponse()
        response = (reply.request_body if buffered else reply.request_headers).response
        response.clear_route_cache = True
        _set_headers(response.header_mutation, changes)
        reply.dynamic_metadata.update({"envoy.lb": {DESTINATION: changes[DESTINATION]}})
        if buffered and "content-length" in changes:
            response.body_mutation.body = body
        if buffered or not self._has_body:
            return [reply]
        return [reply, *_pieces("request_body", body, not trailers)]

    def _allowed(self) -> Allowed:
        subset = self._subset
        has_route = replicas_for(self._fleet, self.caller, self._path, needs_mask=self._is_lent())

        def allowed(replica: Replica) -> bool:
            is_in_subset = subset is None or replica.endpoint in subset or replica.host in subset
            return is_in_subset and has_route(replica)

        return allowed

    def _is_lent(self) -> bool:
        """Whether an answer may name an adapter that the caller does not see."""
        if not self._model or not self.caller.rights or not self.caller.sees(self._model):
            return False
        own_names = plain.names_for(self._fleet.registry, self._model)
        return not all(map(self.caller.sees, map(self._fleet.availability.name_in, own_names)))

    def _on_response_headers(self, message: Any) -> Any:
        reply = ProcessingResponse(response_headers={})
        if self.assignment is None:
            return reply
        served = _metadata(message, "envoy.lb", f"{DESTINATION}-served")
        headers = _headers(message.response_headers)
        status = int(headers.get(":status", 200))
        if served and self.assignment.replica.endpoint not in served:
            self._move(served)
            if status < 400 and self._fleet.is_stale(self._model, served):
                cause = ErrorText(
                    "Envoy fell back on a replica",
                    Detail(f", {served[0]},"),
                    f" that is not up to date on {self._model!r}. Retry.",
                )
                raise _Refusal(error_response(503, word(cause, self.caller)))
        if self.report:
            note_answer(self.report, status, headers)
        if status in (502, 503):
            self.assignment.replica.suspect.set()
        elif status == 404:
            self._fleet.note_missing(self.assignment)
        elif status == 410:
            self._fleet.note_gone(self.assignment)
        explanation = {ROUTE_HEADER: self._fleet.record(self.caller, self.assignment, status)}
        _set_headers(reply.response_headers.response.header_mutation, explanation)
        return reply

    def _move(self, served: list[str]) -> None:
        """Envoy has fallen back on another replica, so the request counts there."""
        assert self.assignment is not None
        self.assignment.replica.suspect.set()
        self._fleet.events["retry"] += 1
        try:
            moved = self._fleet.choose(
                self.caller, self._model, allowed=lambda replica: replica.endpoint in served
            )
        except ManyloraError:
            return
        self._fleet.release(self.assignment)
        self.assignment = moved
        self._note_attempt(moved)

    def _note_attempt(self, assignment: Assignment) -> None:
        if self.report:
            choice = assignment.choice
            self.report.note_attempt(choice.replica, choice.reason, choice.adapter)


def _headers(message: Any) -> dict[str, str]:
    return {
        item.key.lower(): (item.raw_value or item.value).decode(errors="replace")
        for item in message.headers.headers
    }


def _set_headers(mutation: Any, headers: Mapping[str, str]) -> None:
    for key, value in headers.items():
        mutation.set_headers.add(
            header={"key": key, "raw_value": value.encode()}, append_action=ext_proc.OVERWRITE
        )


def _metadata(message: Any, namespace: str, key: str) -> list[str] | None:
    """The endpoints under a key, which gateways write as a list or as one string with commas."""
    for entry in message.metadata_context.filter_metadata:
        if entry.key == namespace and key in entry.value.fields:
            value = entry.value.fields[key]
            texts = [item.string_value for item in value.list_value.values] or [value.string_value]
            return [part.strip() for text in texts for part in text.split(",") if part.strip()]
    return None


def _pieces(kind: str, body: bytes, last: bool) -> Iterator[Any]:
    for start in range(0, len(body) or 1, _PIECE_BYTES):
        reply = ProcessingResponse()
        piece = getattr(reply, kind).response.body_mutation.streamed_response
        piece.body = body[start : start + _PIECE_BYTES]
        piece.end_of_stream = last and start + _PIECE_BYTES >= len(body)
        yield reply


def _immediate(response: Response) -> Any:
    reply = ProcessingResponse(
        immediate_response={"status": {"code": response.status_code}, "body": response.body}
    )
    headers = {name: value for name, value in response.headers.items() if name != "content-length"}
    _set_headers(reply.immediate_response.headers, headers)
    return reply
