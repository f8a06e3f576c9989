"""Holds new requests back while a trainer changes weights."""

import asyncio

from manylora.errors import ManyloraError


class Pause:
    def __init__(self) -> None:
        self._ended: asyncio.Future[ManyloraError | None] | None = None

    @property
    def is_on(self) -> bool:
        return self._ended is not None

    def begin(self) -> None:
        if self._ended is None:
            self._ended = asyncio.get_running_loop().create_future()

    def end(self, error: ManyloraError | None = None) -> None:
        """Let the requests that were held go on, or fail them with the error."""
        if self._ended:
            self._ended.set_result(error)
            self._ended = None

    async def wait(self) -> None:
        while self._ended:
            error = await asyncio.shield(self._ended)
            if error:
                raise error
