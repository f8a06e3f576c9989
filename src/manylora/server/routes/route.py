"""How every route reads its body, notices that its client has left, and writes its answer."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

import msgspec
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Message, Receive, Scope, Send

from manylora.errors import RequestError
from manylora.frontend.model_handle import ModelHandle
from manylora.http.bodies import decode_json
from manylora.http.identity import ADAPTER_HEADER, SESSION_HEADER, format_identity
from manylora.http.reporting import report_in
from manylora.server.routes.schemas import Addressed
from manylora.server.service import service_of
from manylora.tenancy.caller import Caller


class _JsonRequest(Request):
    async def json(self) -> Any:
        try:
            return decode_json(await self.body())
        except RequestError as error:
            # FastAPI would replace the message of any other exception.
            raise HTTPException(400, str(error)) from None


class JsonRoute(APIRoute):
    """A route that takes only strict JSON, and is cancelled when its client disconnects."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            if request.method == "POST":
                self._check_content_type(request)
            response = await handler(_JsonRequest(request.scope, request.receive))
            request_id = request.headers.get("x-request-id")
            if request_id:
                response.headers["x-request-id"] = request_id
            return response

        return handle

    def _check_content_type(self, request: Request) -> None:
        """A web page can post any type but JSON across origins without asking first."""
        if self.body_field is None and "origin" not in request.headers:
            return  # trainers post to routes such as /pause with no type
        media_type = request.headers.get("content-type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise HTTPException(
                400, "Send the body as JSON, with the header `Content-Type: application/json`."
            )

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Cancel the route when its client disconnects.

        Leaving a job's `with` block then frees its sequences.
        """
        if scope["method"] != "POST":
            await super().handle(scope, receive, send)
            return
        body = await receive()  # The guard has read all of it.

        async def replay() -> Message:
            return body

        def give_up(disconnect: asyncio.Future[Message]) -> None:
            if not work.done():
                work.cancel()

        work = asyncio.ensure_future(super().handle(scope, replay, send))
        disconnect = asyncio.ensure_future(receive())
        disconnect.add_done_callback(give_up)
        try:
            await work
        except asyncio.CancelledError:
            if not disconnect.done():
                raise
        finally:
            disconnect.cancel()


async def resolve_model(
    request: Request, caller: Caller, body: Addressed, *, runs: bool = True
) -> ModelHandle:
    """Return a handle on the body's `model`, which the route must release."""
    session = str(body.user) or request.headers.get(SESSION_HEADER, "")
    service = service_of(request)
    name = None if body.model == service.unlisted_base_name else body.model
    report = report_in(request.scope)
    if report is None:
        return await service.engine.resolve(name, caller, session, runs=runs)
    report.model = body.model
    model = await service.engine.resolve(
        name, caller, session, runs=runs, trace_headers=report.trace_headers
    )
    report.adapter = model.name
    report.digest = model.digest
    model.on_submit = report.jobs.append
    return model


class Attributed(Protocol):
    """An output, which names the adapter that produced it."""

    adapter_name: str | None
    adapter_digest: str | None


def identity_of(output: Attributed) -> str:
    return format_identity(output.adapter_name, output.adapter_digest)


def json_response(content: Any, identity: str | None = None) -> Response:
    headers = {ADAPTER_HEADER: identity} if identity else None
    return Response(msgspec.json.encode(content), headers=headers, media_type="application/json")
