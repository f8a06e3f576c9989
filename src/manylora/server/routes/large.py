"""Sends a large JSON answer piece by piece, since joining it would hold up the event loop."""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from manylora.http.identity import ADAPTER_HEADER

_PIECE_BYTES = 2**18


class LargeJsonResponse(Response):
    """Make it on a thread: it encodes its content at once."""

    media_type = "application/json"

    def __init__(self, content: Mapping[str, Any], identity: str) -> None:
        self._pieces = deque([bytearray()])
        for part in _encode_in_parts(content):
            if len(self._pieces[-1]) >= _PIECE_BYTES:
                self._pieces.append(bytearray())
            self._pieces[-1] += part
        length = sum(map(len, self._pieces))
        super().__init__(headers={ADAPTER_HEADER: identity, "content-length": str(length)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while self._pieces:
            body = bytes(self._pieces.popleft())
            await send(
                {"type": "http.response.body", "body": body, "more_body": bool(self._pieces)}
            )
            await asyncio.sleep(0)  # `send` itself does not yield to a client that keeps up


def _encode_in_parts(content: Mapping[str, Any]) -> Iterator[bytes]:
    """Yield an object's JSON, with each item of its lists as a part of its own."""
    encode = msgspec.json.encode
    yield b"{"
    for position, (name, value) in enumerate(content.items()):
        if position:
            yield b","
        yield encode(name) + b":"
        if not isinstance(value, list):
            yield encode(value)
            continue
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield encode(item)
        yield b"]"
    yield b"}"
