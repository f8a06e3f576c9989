"""An adapter's files as a request's body.

It streams past the guard, since it may be far over the limit on JSON.
"""

import asyncio
from collections.abc import AsyncIterator, Generator

from starlette.types import Receive, Scope

from manylora.errors import RequestError

UPLOAD_PREFIX = "/v1/adapters/"
_PIECE_BYTES = 4 * 2**20


def is_upload(scope: Scope) -> bool:
    return scope["method"] == "PUT" and scope["path"].removeprefix(
        scope.get("root_path", "")
    ).startswith(UPLOAD_PREFIX)


def impatient(receive: Receive, seconds: float) -> Receive:
    """A client that falls silent counts as gone."""

    async def bounded() -> dict:
        try:
            return dict(await asyncio.wait_for(receive(), seconds))
        except TimeoutError:
            return {"type": "http.disconnect"}

    return bounded


async def read_pieces(receive: Receive) -> AsyncIterator[bytes]:
    """In large pieces, since each has to pass to another thread."""
    chunks, size, more = [], 0, True
    while more:
        if (message := await receive())["type"] != "http.request":
            raise RequestError(
                "The upload stopped before its end, or paused for over --client-timeout. Send it "
                "again."
            )
        more = message.get("more_body", False)
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size >= _PIECE_BYTES or (size and not more):
            yield b"".join(chunks)
            chunks, size = [], 0


def from_thread(
    pieces: AsyncIterator[bytes], loop: asyncio.AbstractEventLoop
) -> Generator[bytes, None, None]:
    """The loop receives each piece while the thread works on the one before."""

    async def following() -> bytes:
        return await anext(pieces, b"")

    coming = asyncio.run_coroutine_threadsafe(following(), loop)
    try:
        while piece := coming.result():
            coming = asyncio.run_coroutine_threadsafe(following(), loop)
            yield piece
    finally:
        coming.cancel()
