"""Holds new requests back while a trainer changes weights."""

import asyncio
from weakref import WeakSet

from manylora.errors import ManyloraError
from manylora.frontend.model_handle import ModelHandle


class Pause:
    """A request is *preparing* from the choice of its version until it is submitted.

    A pause lets those through and waits for them. Held, they would start later on old weights.
    """

    def __init__(self) -> None:
        self.count = 0
        """How many pauses have begun."""
        self.aborts = False
        """Whether the requests that the present pause lets through are aborted at once."""
        self._ended: asyncio.Future[ManyloraError | None] | None = None
        self._preparing: WeakSet[ModelHandle] = WeakSet()
        self._all_prepared = asyncio.Event()

    @property
    def is_on(self) -> bool:
        return self._ended is not None

    def begin(self, aborts: bool) -> None:
        self.aborts = self.aborts or aborts
        if self._ended is None:
            self.count += 1
            self._ended = asyncio.get_running_loop().create_future()
            self._all_prepared = asyncio.Event()

    def end(self, error: ManyloraError | None = None) -> None:
        """Let the requests that were held go on, or fail them with the error."""
        if self._ended:
            self._ended.set_result(error)
            self._ended = None
            self.aborts = False
            self._all_prepared.set()

    async def wait(self) -> None:
        while self._ended:
            error = await asyncio.shield(self._ended)
            if error:
                raise error

    def start_preparing(self, model: ModelHandle) -> None:
        self._preparing.add(model)
        model.on_release = self.stop_preparing

    def is_preparing(self, model: ModelHandle) -> bool:
        return model in self._preparing

    def stop_preparing(self, model: ModelHandle) -> None:
        self._preparing.discard(model)
        if self.is_on and not self._preparing:
            self._all_prepared.set()

    async def wait_for_preparing(self) -> None:
        if self._preparing:
            await self._all_prepared.wait()
