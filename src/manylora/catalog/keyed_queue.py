"""Runs the changes to one key in order."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar

R = TypeVar("R")


class KeyedQueue:
    """Each change is a task of its own, so that a caller who leaves cuts none short."""

    def __init__(self) -> None:
        self._last: dict[Hashable, asyncio.Task] = {}
        self._unstarted: dict[Hashable, asyncio.Task] = {}

    def is_busy(self, key: Hashable) -> bool:
        return key in self._last

    async def run(self, key: Hashable, work: Callable[[], Awaitable[R]]) -> R:
        """Queue the work and wait for it. Cancelling the wait leaves the work queued."""
        return await asyncio.shield(self.submit(key, work))

    async def refresh(self, key: Hashable, work: Callable[[], Awaitable[R]]) -> R:
        """Like `run`, but join the key's last refresh if that has not begun.

        One that is under way may miss files that the caller has just written.
        """

        async def begin() -> R:
            del self._unstarted[key]
            return await work()

        if key not in self._unstarted or self._unstarted[key].done():
            self._unstarted[key] = self.submit(key, begin)
        return await asyncio.shield(self._unstarted[key])

    def submit(self, key: Hashable, work: Callable[[], Awaitable[R]]) -> asyncio.Task[R]:
        previous = self._last.get(key)

        async def run_after_previous() -> R:
            if previous:
                await asyncio.wait([previous])
            return await work()

        def finish(task: asyncio.Task) -> None:
            if self._last.get(key) is task:
                del self._last[key]
            if not task.cancelled():
                task.exception()  # marks it as seen, in case every caller has left

        task = asyncio.create_task(run_after_previous())
        task.add_done_callback(finish)
        self._last[key] = task
        return task
