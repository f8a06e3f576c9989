"""Holds new requests back while a trainer changes weights."""

import asyncio

from manylora.errors import ManyloraError


class Pause:
    def __init__(self) -> None:
        self._over: asyncio.Future[ManyloraError | None] | None = None

    @property
    def is_on(self) -> bool:
        return self._over is not None

    def begin(self) -> None:
        self._over = self._over or asyncio.get_running_loop().create_future()

    def end(self, error: ManyloraError | None = None) -> None:
        """The requests that were held go on, or fail with the error."""
        if self._over:
            self._over.set_result(error)
            self._over = None

    async def wait(self) -> None:
        while self._over:
            if error := await asyncio.shield(self._over):
                raise error
