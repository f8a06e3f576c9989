"""A thread pool in which owners take turns, so that one's backlog does not delay another's work."""

import asyncio
import contextlib
import contextvars
import functools
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple, TypeVar

R = TypeVar("R")

_REST = 8
"""While others wait, an owner stands back for this many times as long as its last piece of work
took.
"""
_REMEMBERED_OWNERS = 1024
_IDLE_SECONDS = 10


class _Work(NamedTuple):
    future: Future[Any]
    call: Callable[[], Any]
    queued_at: float


class FairExecutor:
    """An owner uses at most `each` of the threads.

    They end when idle, and never keep the process from exiting.
    """

    def __init__(self, name: str, threads: int, each: int) -> None:
        self._name = name
        self._most_threads = threads
        self._each = each
        self._changed = threading.Condition()
        self._queues: dict[Hashable, deque[_Work]] = {}
        self._busy: Counter[Hashable] = Counter()
        self._resting_until: OrderedDict[Hashable, float] = OrderedDict()
        self._barred_until: dict[Hashable, float] = {}
        self._unfinished: set[Future[Any]] = set()
        self._threads = 0

    def submit(self, owner: Hashable, work: Callable[..., R], *arguments: Any) -> Future[R]:
        """Work whose future is cancelled before its turn is dropped."""
        future: Future[R] = Future()
        call = functools.partial(contextvars.copy_context().run, work, *arguments)
        with self._changed:
            self._queues.setdefault(owner, deque()).append(_Work(future, call, time.monotonic()))
            self._unfinished.add(future)
            if self._threads < min(len(self._unfinished), self._most_threads):
                self._threads += 1
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            self._changed.notify()
        return future

    async def run(self, owner: Hashable, work: Callable[..., R], *arguments: Any) -> R:
        return await asyncio.wrap_future(self.submit(owner, work, *arguments))

    def bar(self, owner: Hashable, seconds: float) -> None:
        """Start none of this owner's work for so long, even on an idle thread."""
        with self._changed:
            now = time.monotonic()
            self._barred_until = {
                each: until for each, until in self._barred_until.items() if until > now
            }
            self._barred_until[owner] = now + seconds
            self._changed.notify()

    def fail(self, error: BaseException) -> None:
        """Give this error to all who wait. Work under way runs on, and its result is dropped."""
        with self._changed:
            futures = self._unfinished
            self._unfinished = set()
            self._queues = {}
        for future in futures:
            with contextlib.suppress(InvalidStateError):
                future.set_exception(error)

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """Run the next piece of work. Return False if this thread has been idle and should end."""
        with self._changed:
            owners = self._wait_for_owners()
            if not owners:
                self._threads -= 1
                return False
            owner = min(owners, key=self._due_at)
            future, call, _ = self._queues[owner].popleft()
            if not self._queues[owner]:
                del self._queues[owner]
            if not future.set_running_or_notify_cancel():
                self._unfinished.discard(future)
                return True
            self._busy[owner] += 1
        start = time.monotonic()
        result = None
        error = None
        try:
            result = call()
        except BaseException as raised:
            error = raised
        self._finish(owner, future, start)
        with contextlib.suppress(InvalidStateError):
            if error:
                future.set_exception(error)
            else:
                future.set_result(result)
        del future, error  # the error's traceback holds this frame
        return True

    def _wait_for_owners(self) -> list[Hashable]:
        """Return the owners whose work may start, or none after a long time with no work."""
        while True:
            now = time.monotonic()
            owners = self._eligible(now)
            if owners:
                return owners
            bars = [self._barred_until.get(owner, now) - now for owner in self._queues]
            timeout = min([seconds for seconds in bars if seconds > 0], default=_IDLE_SECONDS)
            if not self._changed.wait(timeout) and not self._queues:
                return []

    def _due_at(self, owner: Hashable) -> float:
        return max(self._queues[owner][0].queued_at, self._resting_until.get(owner, 0))

    def _eligible(self, now: float) -> list[Hashable]:
        return [
            each
            for each in self._queues
            if self._busy[each] < self._each and self._barred_until.get(each, 0) <= now
        ]

    def _finish(self, owner: Hashable, future: Future[Any], start: float) -> None:
        with self._changed:
            self._unfinished.discard(future)
            self._busy -= Counter([owner])
            now = time.monotonic()
            self._resting_until[owner] = now + _REST * (now - start)
            self._resting_until.move_to_end(owner)
            if len(self._resting_until) > _REMEMBERED_OWNERS:
                self._resting_until.popitem(last=False)
