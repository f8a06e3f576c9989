"""Encodes and sends a large JSON answer in small parts, none of which holds up the event loop."""

import asyncio
from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from manylora.concurrency.lockstep import Lockstep
from manylora.http.identity import ADAPTER_HEADER

_PIECE_BYTES = 2**18
_FEW_ITEMS = 4
"""A list this short may have large items, as a chunk's choices are. A longer one has small ones."""
_ITEMS_PER_PART = 64


class LargeJsonResponse(Response):
    """Make it on a thread: it encodes its content at once."""

    media_type = "application/json"

    def __init__(self, content: Any, identity: str, lockstep: Lockstep) -> None:
        self._pieces = deque([bytearray()])
        for part in _parts(content):
            if len(self._pieces[-1]) >= _PIECE_BYTES:
                self._pieces.append(bytearray())
            self._pieces[-1] += part
            lockstep.give_way()
        length = sum(map(len, self._pieces))
        super().__init__(headers={ADAPTER_HEADER: identity, "content-length": str(length)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while self._pieces:
            body = bytes(self._pieces.popleft())
            more_body = bool(self._pieces)
            await send({"type": "http.response.body", "body": body, "more_body": more_body})
            await asyncio.sleep(0)  # `send` itself does not yield to a client that keeps up


def encode_in_parts(value: Any, lockstep: Lockstep) -> bytes:
    """Return what msgspec would, without holding the interpreter's lock throughout."""
    encoded = bytearray()
    for part in _parts(value):
        encoded += part
        lockstep.give_way()
    return bytes(encoded)


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict):
        yield b"{"
        for position, (name, item) in enumerate(value.items()):
            if position:
                yield b","
            yield msgspec.json.encode(str(name)) + b":"
            yield from _parts(item)
        yield b"}"
    elif isinstance(value, list):
        yield b"["
        yield from _parts_of_items(value)
        yield b"]"
    else:
        yield msgspec.json.encode(value)


def _parts_of_items(items: list[Any]) -> Iterator[bytes]:
    are_large = len(items) <= _FEW_ITEMS or isinstance(items[0], msgspec.Raw)
    for start in range(0, len(items), 1 if are_large else _ITEMS_PER_PART):
        if start:
            yield b","
        if are_large:
            yield from _parts(items[start])
        else:
            yield msgspec.json.encode(items[start : start + _ITEMS_PER_PART])[1:-1]
