"""What every request passes before any route sees it: the gate, then the limits on its body."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Collection

import numpy as np
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manylora.concurrency.fair_executor import FairExecutor
from manylora.errors import ManyloraError
from manylora.http.admission import OPEN_PATHS, Gate
from manylora.http.errors import error_response, path_of, response_for
from manylora.http.settings import HttpSettings
from manylora.http.uploads import impatient, is_upload
from manylora.tenancy.caller import acting_for, current_caller

MAX_NESTING = 64
MAX_VALUES = 3_000_000
MAX_OBJECTS = 500_000
"""Strings, lists and objects, each of which costs the event loop many times what a number does."""

_INLINE_BYTES = 2**18
_PIECE_BYTES = 2**20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = bytes.maketrans(b"[{]},", b"\x01\x01\xff\xff\x00")


class _Refusal(Exception):
    """Holds a status and a message."""


class _Shape:
    """Finds JSON text that is too deep or has too many parts, as it arrives, in linear time and
    without parsing it.
    """

    def __init__(self) -> None:
        self._depth, self._values, self._objects, self._in_string, self._escaped = (
            0,
            0,
            0.0,
            False,
            False,
        )

    def problem(self, more: bytes) -> str | None:
        # In pieces, so that no call holds the interpreter's lock for long.
        pieces = (more[start : start + _PIECE_BYTES] for start in range(0, len(more), _PIECE_BYTES))
        return next(filter(None, map(self._read, pieces)), None)

    def _read(self, text: bytes) -> str | None:
        text = text[self._escaped :]
        self._escaped = False
        if b"\\" in text:
            text = text.replace(b"\\\\", b"")
            self._escaped = text.endswith(b"\\")
            text = text.replace(b'\\"', b"")
        if self._in_string and b'"' not in text:
            return None
        piece = np.frombuffer(text.translate(_STEPS, _NOT_STRUCTURE), np.int8)
        if not piece.size:
            return None
        quotes = piece == ord('"')
        inside = np.logical_xor.accumulate(quotes) ^ self._in_string
        steps = piece[~(inside | quotes)]
        if self._depth + steps.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
            return f"The JSON body nests more than {MAX_NESTING} levels deep."
        self._depth, self._in_string = self._depth + int(steps.sum()), inside[-1]
        self._values += int(np.count_nonzero(steps == 0))
        self._objects += int(np.count_nonzero(steps == 1)) + np.count_nonzero(quotes) / 2
        if self._objects > MAX_OBJECTS:
            return (
                f"The JSON body has over {MAX_OBJECTS:,} strings, lists and objects. Split the "
                "request."
            )
        if self._values > MAX_VALUES:
            return f"The JSON body has over {MAX_VALUES:,} values. Split the request."
        return None


def shape_problem(body: bytes) -> str | None:
    if len(body) < MAX_OBJECTS and body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return None
    return _Shape().problem(body)


def headers_of(scope: Scope) -> dict[str, str]:
    return {
        name.decode("latin-1"): value.decode(errors="replace") for name, value in scope["headers"]
    }


class Guard:
    """ASGI middleware. The app's first `receive()` gives the whole body; the next waits for a
    disconnect.
    """

    def __init__(
        self, app: ASGIApp, settings: HttpSettings, open_paths: Collection[str] = OPEN_PATHS
    ) -> None:
        self._app = app
        self._settings = settings
        self._gate = Gate(settings, open_paths)
        # One at a time, so that large bodies also reach the event loop one at a time.
        self._inspections = FairExecutor("manylora-bodies", threads=1, each=1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        method, headers = scope["method"], headers_of(scope)
        path = path_of(scope)
        with contextlib.ExitStack() as admitted, contextlib.ExitStack() as acting:
            try:
                caller = admitted.enter_context(self._gate.admit(method, path, headers))
                acting.enter_context(acting_for(caller))
                send = _before_last(send, admitted.close) if caller.rights else send
                self._check_size(0 if is_upload(scope) else int(headers.get("content-length", 0)))
                body = (
                    b""
                    if method in ("GET", "HEAD") or is_upload(scope)
                    else await self._read(receive)
                )
            except ManyloraError as error:
                return await response_for(error)(scope, receive, send)
            except _Refusal as refusal:
                return await error_response(*refusal.args)(scope, receive, send)
            if is_upload(scope):
                await self._app(scope, impatient(receive, self._settings.client_timeout), send)
            elif body is not None:
                await self._app(scope, _replay(body, receive), send)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise _Refusal(
                413,
                f"The body is over {limit} bytes. Split the request, or raise --max-body-bytes.",
            )

    async def _read(self, receive: Receive) -> bytes | None:
        """The body, or None if the client left.

        Nothing more is kept or inspected of one that has a problem.
        """
        inspections, flow, shape = self._inspections, current_caller().flow, _Shape()
        pieces: list[bytes] = []
        problem = None
        try:
            async for piece in self._pieces(receive):
                if not problem:
                    pieces.append(piece)
                    if len(pieces) == 1 and len(piece) < _INLINE_BYTES:  # so it is the whole body
                        problem = shape_problem(piece)
                    else:
                        problem = await inspections.run(flow, shape.problem, piece)
        except ClientDisconnect:
            return None
        if problem:
            raise _Refusal(400, problem)
        return pieces[0] if len(pieces) == 1 else await inspections.run(flow, b"".join, pieces)

    async def _pieces(self, receive: Receive) -> AsyncIterator[bytes]:
        """The body as it arrives. Only the wait for the client counts towards its timeout."""
        patience, size, more = self._settings.client_timeout, 0, True
        while more:
            chunks, end, start = [], size + _PIECE_BYTES, time.monotonic()
            try:
                async with asyncio.timeout(patience):
                    while more and size < end:
                        if (message := await receive())["type"] != "http.request":
                            raise ClientDisconnect
                        chunks.append(message.get("body", b""))
                        size, more = size + len(chunks[-1]), message.get("more_body", False)
                        self._check_size(size)
            except TimeoutError:
                seconds = self._settings.client_timeout
                raise _Refusal(
                    408, f"The body did not arrive within {seconds:g} s (--client-timeout)."
                ) from None
            patience -= time.monotonic() - start
            yield b"".join(chunks)


def _before_last(send: Send, finish: Callable[[], None]) -> Send:
    """A tenant at its cap may send its next request as soon as it has the whole answer."""

    async def finishing(message: Message) -> None:
        if message["type"] == "http.response.body" and not message.get("more_body"):
            finish()
        await send(message)

    return finishing


def _replay(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body, "more_body": False}]

    async def replayed() -> Message:
        if unread:
            return unread.pop()
        while (message := await receive())["type"] != "http.disconnect":
            pass
        return message

    return replayed
