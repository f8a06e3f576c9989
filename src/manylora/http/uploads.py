"""An adapter's files as a request's body.

It streams past the guard, since it may be far over the limit on JSON.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Generator

from starlette.types import Message, Receive

from manylora.errors import RequestError
from manylora.sources.archive import Archive
from manylora.sources.upload import Upload

_PIECE_BYTES = 4 * 2**20


def with_timeout(receive: Receive, seconds: float) -> Receive:
    """Wrap `receive` so that a client that falls silent counts as gone."""

    async def receive_in_time() -> Message:
        try:
            return await asyncio.wait_for(receive(), seconds)
        except TimeoutError:
            return {"type": "http.disconnect"}

    return receive_in_time


async def read_pieces(receive: Receive) -> AsyncIterator[bytes]:
    """Yield the body in large pieces, since each has to pass to another thread."""
    chunks = []
    size = 0
    more_body = True
    while more_body:
        message = await receive()
        if message["type"] != "http.request":
            raise RequestError(
                "The upload stopped before its end, or paused for over --client-timeout. Send it "
                "again."
            )
        more_body = message.get("more_body", False)
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size >= _PIECE_BYTES or (size and not more_body):
            yield b"".join(chunks)
            chunks = []
            size = 0


def unpacking(pieces: AsyncIterator[bytes]) -> Callable[[Upload], None]:
    """Return a function that fills an upload from these pieces of a tar archive, on a thread."""
    loop = asyncio.get_running_loop()

    def fill(files: Upload) -> None:
        with contextlib.closing(_from_thread(pieces, loop)) as arrived:
            files.unpack(arrived)

    return fill


async def archive_pieces(archive: Archive) -> AsyncIterator[bytes]:
    """Yield an archive, and close it."""
    with archive:
        pieces = archive.pieces()
        while piece := await asyncio.to_thread(next, pieces, b""):
            yield piece


def _from_thread(
    pieces: AsyncIterator[bytes], loop: asyncio.AbstractEventLoop
) -> Generator[bytes, None, None]:
    """Iterate on another thread. The loop receives each piece while it works on the last."""

    async def next_piece() -> bytes:
        return await anext(pieces, b"")

    future = asyncio.run_coroutine_threadsafe(next_piece(), loop)
    try:
        while piece := future.result():
            future = asyncio.run_coroutine_threadsafe(next_piece(), loop)
            yield piece
    finally:
        future.cancel()
