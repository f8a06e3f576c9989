"""How every route reads its body, notices that its client has left, and writes its answer."""

import asyncio
import codecs
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Protocol

import msgspec
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Message, Receive, Scope, Send

from manylora.errors import ManyloraError
from manylora.frontend.job import Job
from manylora.http.identity import ADAPTER_HEADER, format_identity


class _JsonRequest(Request):
    async def json(self) -> Any:
        """Stricter than the standard library: NaN, Infinity and lone surrogates are not JSON."""
        try:
            return msgspec.json.decode((await self.body()).removeprefix(codecs.BOM_UTF8))
        except (msgspec.DecodeError, UnicodeError) as error:
            raise HTTPException(400, f"The body is not valid JSON in UTF-8: {error}.") from None


class Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
            # A web page can post any other type across origins without asking first. Trainers post
            # to some with none.
            is_bare = self.body_field is None and "origin" not in request.headers
            if request.method == "POST" and media_type != "application/json" and not is_bare:
                raise HTTPException(
                    400, "Send the body as JSON, with the header `Content-Type: application/json`."
                )
            response = await handler(_JsonRequest(request.scope, request.receive))
            if request_id := request.headers.get("x-request-id"):
                response.headers["x-request-id"] = request_id
            return response

        return handle

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Cancel the route when its client disconnects.

        Leaving a job's `with` block then frees its sequences.
        """
        if scope["method"] != "POST":
            return await super().handle(scope, receive, send)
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


class Attributed(Protocol):
    adapter_name: str | None
    adapter_digest: str | None


def identity_of(output: Attributed) -> str:
    return format_identity(output.adapter_name, output.adapter_digest)


def json_response(content: Any, identity: str | None = None) -> Response:
    headers = {ADAPTER_HEADER: identity} if identity else None
    return Response(msgspec.json.encode(content), headers=headers, media_type="application/json")


class Chunks(Protocol):
    ending: bytes

    async def events(self, outputs: list[Any]) -> bytes: ...

    def last_chunks(self) -> Iterable[Any]: ...

    def failure(self, error: ManyloraError) -> Any: ...

    def encode(self, chunks: Iterable[Any]) -> bytes: ...


class EventStream(Response):
    """A job's outputs as server-sent events.

    The head waits for the first output: it names the digest that the engine used, and an early
    failure gets its status.
    """

    def __init__(self, job: Job, writer: Chunks) -> None:
        self.status_code = 200
        self.background = None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        self._job = job
        self._writer = writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False
        with self._job:
            try:
                async for outputs in self._job:
                    if not started:
                        self.headers[ADAPTER_HEADER] = identity_of(outputs[0])
                        await send(
                            {
                                "type": "http.response.start",
                                "status": 200,
                                "headers": self.raw_headers,
                            }
                        )
                        started = True
                    if events := await self._writer.events(outputs):
                        await send(
                            {"type": "http.response.body", "body": events, "more_body": True}
                        )
                last = self._writer.last_chunks()
            except ManyloraError as error:
                if not started:
                    raise
                last = [self._writer.failure(error)]
        await send(
            {"type": "http.response.body", "body": self._writer.encode(last) + self._writer.ending}
        )
