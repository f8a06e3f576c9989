"""What every request passes before any route sees it: the gate, then the limits on its body."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manylora.concurrency.fair_executor import FairExecutor
from manylora.errors import ManyloraError
from manylora.http.access import note_caller
from manylora.http.admission import Gate
from manylora.http.bodies import PIECE_BYTES, ShapeScanner, shape_problem
from manylora.http.errors import error_response, response_for
from manylora.http.reporting import report_in
from manylora.http.routes import is_upload, path_of
from manylora.http.settings import HttpSettings
from manylora.http.uploads import with_timeout

_INLINE_BYTES = 2**18
"""A smaller body is scanned on the event loop, which is quicker than passing it to a thread."""


class _BodyRefused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def headers_of(scope: Scope) -> dict[str, str]:
    return {
        name.decode("latin-1"): value.decode(errors="replace") for name, value in scope["headers"]
    }


class Guard:
    """ASGI middleware that admits a request and reads its body.

    The app's first `receive()` gives the whole body, and the next waits for a disconnect. Only an
    upload streams through.
    """

    def __init__(self, app: ASGIApp, settings: HttpSettings) -> None:
        self._app = app
        self._settings = settings
        self._gate = Gate(settings)
        # One at a time, so that large bodies also reach the event loop one at a time.
        self._executor = FairExecutor("manylora-bodies", threads=1, each=1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        method = scope["method"]
        path = path_of(scope)
        headers = headers_of(scope)
        await self._gate.keys.refresh(headers)
        report = report_in(scope)
        if report:
            report.tenant = self._gate.keys.tenant_of(headers)
        with contextlib.ExitStack() as admission:
            try:
                caller = admission.enter_context(self._gate.admit(method, path, headers))
                note_caller(scope, caller)
                if caller.rights:
                    # A tenant at its cap may send its next request once it has the whole answer.
                    send = _before_last_message(send, admission.close)
                if is_upload(method, path):
                    receive = with_timeout(receive, self._settings.client_timeout)
                else:
                    self._check_size(int(headers.get("content-length", 0)))
                    body = b""
                    if method not in ("GET", "HEAD"):
                        body = await self._read_body(receive, caller.flow)
                    receive = _replay(body, receive)
            except ClientDisconnect:
                pass
            except ManyloraError as error:
                await response_for(error)(scope, receive, send)
            except _BodyRefused as refusal:
                await error_response(refusal.status, str(refusal))(scope, receive, send)
            else:
                await self._app(scope, receive, send)

    def _check_size(self, size: int) -> None:
        limit = self._settings.max_body_bytes
        if size > limit:
            raise _BodyRefused(
                413,
                f"The body is over {limit} bytes. Split the request, or raise --max-body-bytes.",
            )

    async def _read_body(self, receive: Receive, flow: str) -> bytes:
        """Read the whole body, and refuse one whose JSON would be too costly to parse."""
        scanner = ShapeScanner()
        pieces: list[bytes] = []
        problem = None
        async for piece in self._receive_pieces(receive):
            if problem:
                continue  # read on, so that the client gets the answer, but keep nothing
            pieces.append(piece)
            if len(pieces) == 1 and len(piece) < _INLINE_BYTES:  # so it is the whole body
                problem = shape_problem(piece)
            else:
                problem = await self._executor.run(flow, scanner.feed, piece)
        if problem:
            raise _BodyRefused(400, problem)
        if len(pieces) == 1:
            return pieces[0]
        return await self._executor.run(flow, b"".join, pieces)

    async def _receive_pieces(self, receive: Receive) -> AsyncIterator[bytes]:
        """Yield the body as it arrives. Only the wait for the client counts towards its timeout."""
        timeout = self._settings.client_timeout
        seconds_left = timeout
        size = 0
        more_body = True
        while more_body:
            chunks = []
            piece_end = size + PIECE_BYTES
            start = time.monotonic()
            try:
                async with asyncio.timeout(seconds_left):
                    while more_body and size < piece_end:
                        message = await receive()
                        if message["type"] != "http.request":
                            raise ClientDisconnect
                        chunks.append(message.get("body", b""))
                        more_body = message.get("more_body", False)
                        size += len(chunks[-1])
                        self._check_size(size)
            except TimeoutError:
                raise _BodyRefused(
                    408, f"The body did not arrive within {timeout:g} s (--client-timeout)."
                ) from None
            seconds_left -= time.monotonic() - start
            yield b"".join(chunks)


def _before_last_message(send: Send, callback: Callable[[], None]) -> Send:
    """Wrap `send` so that `callback` runs just before the end of the response is sent."""

    async def send_message(message: Message) -> None:
        if message["type"] == "http.response.body" and not message.get("more_body"):
            callback()
        await send(message)

    return send_message


def _replay(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body, "more_body": False}]

    async def replayed() -> Message:
        if unread:
            return unread.pop()
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                return message

    return replayed
