"""A capacity that owners share, so that one's backlog does not keep another waiting."""

import asyncio
from collections import Counter, deque
from collections.abc import Hashable
from contextlib import ExitStack
from typing import NamedTuple

_RESERVE = 1 / 16
"""An owner with a reserve does not wait while it holds less than this part of the capacity."""


class _Waiter(NamedTuple):
    amount: int
    has_reserve: bool
    granted: asyncio.Future[None]


class FairSemaphore:
    """The owner that holds least goes next. It is used on the event loop only."""

    def __init__(self, capacity: float) -> None:
        self._capacity = capacity
        self._used = 0
        self._held: Counter[Hashable] = Counter()
        self._queues: dict[Hashable, deque[_Waiter]] = {}

    async def acquire(self, owner: Hashable, amount: int, *, has_reserve: bool) -> ExitStack:
        """Wait for the amount, and return what gives it back. One that cannot fit goes alone."""
        hold = ExitStack()
        if amount == 0:
            return hold
        hold.callback(self._release, owner, amount)
        granted = asyncio.get_running_loop().create_future()
        self._queues.setdefault(owner, deque()).append(_Waiter(amount, has_reserve, granted))
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            if granted.cancelled():
                self._grant()
            else:
                hold.close()
            raise
        return hold

    def _release(self, owner: Hashable, amount: int) -> None:
        self._used -= amount
        self._held[owner] -= amount
        if self._held[owner] == 0:
            del self._held[owner]
        self._grant()

    def _grant(self) -> None:
        while self._queues:
            owner = min(self._queues, key=lambda each: self._held[each])
            queue = self._queues[owner]
            waiter = queue[0]
            if not waiter.granted.cancelled():
                if not self._admits(owner, waiter):
                    return
                self._used += waiter.amount
                self._held[owner] += waiter.amount
                waiter.granted.set_result(None)
            queue.popleft()
            if not queue:
                del self._queues[owner]

    def _admits(self, owner: Hashable, waiter: _Waiter) -> bool:
        if waiter.has_reserve and self._held[owner] < _RESERVE * self._capacity:
            return True
        return self._used == 0 or self._used + waiter.amount <= self._capacity
