"""Sends a job's outputs as server-sent events."""

from collections.abc import Iterable
from typing import Any, Protocol

from fastapi import Response
from starlette.types import Receive, Scope, Send

from manylora.errors import ManyloraError
from manylora.frontend.job import Job
from manylora.http.identity import ADAPTER_HEADER
from manylora.server.routes.route import identity_of


class EventWriter(Protocol):
    """Words a stream in the format of one API."""

    ending: bytes
    """The bytes that follow the last event."""

    async def events(self, outputs: list[Any]) -> bytes:
        """Encode what is new in these outputs, which may be nothing."""

    def last_chunks(self) -> Iterable[Any]:
        """Return the chunks that end a stream which has finished."""

    def failure(self, error: ManyloraError) -> Any:
        """Return the chunk that ends a stream which breaks off."""

    def encode(self, chunks: Iterable[Any]) -> bytes:
        """Encode each chunk as an event."""


class EventStream(Response):
    """A response that streams a job's outputs.

    The head waits for the first output: it names the digest that the engine used, and an early
    failure gets its status.
    """

    def __init__(self, job: Job, writer: EventWriter) -> None:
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
        sent_head = False
        with self._job:
            try:
                async for outputs in self._job:
                    if not sent_head:
                        await self._send_head(send, identity_of(outputs[0]))
                        sent_head = True
                    body = await self._writer.events(outputs)
                    if body:
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                last_chunks = self._writer.last_chunks()
            except ManyloraError as error:
                if not sent_head:
                    raise
                last_chunks = [self._writer.failure(error)]
        body = self._writer.encode(last_chunks) + self._writer.ending
        await send({"type": "http.response.body", "body": body})

    async def _send_head(self, send: Send, identity: str) -> None:
        self.headers[ADAPTER_HEADER] = identity
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
