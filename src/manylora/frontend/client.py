"""Brings a channel's events onto the event loop: replies to their callers, and updates to their
sequences.
"""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from manylora.config.engine import EngineConfig
from manylora.engine.channel import ChannelFactory
from manylora.errors import EngineDeadError
from manylora.frontend.output_state import OutputState
from manylora.frontend.outputs import RequestMetrics
from manylora.protocol import (
    Abort,
    Adapter,
    AdapterRef,
    Command,
    DropAdapter,
    Event,
    LoadAdapter,
    PinAdapter,
    Progress,
    ReadAhead,
    Reply,
    Request,
    ResetPrefixCache,
    Stats,
    Submit,
    TierChanged,
    Update,
)


class Observer(Protocol):
    """A hook for metrics, called on the event loop."""

    def on_step(self, token_gaps: list[float]) -> None:
        """The seconds since its previous token, for each sequence that has just got another."""

    def on_finish(self, metrics: RequestMetrics) -> None:
        """A sequence has ended, for whatever reason."""


class EngineClient:
    """Serves one event loop at a time: whichever called it last."""

    def __init__(
        self, config: EngineConfig, channel: ChannelFactory, observer: Observer | None
    ) -> None:
        self.observer = observer
        self.on_tier: Callable[[TierChanged], None] = lambda event: None
        self.stats = Stats()
        self.death: EngineDeadError | None = None
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.trackers: dict[str, OutputState] = {}
        self.numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._watchers: dict[asyncio.Future[None], Callable[[], object]] = {}
        self._inbox: deque[Event] = deque()
        self._dispatch_is_due = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self.channel = channel(config, self._deliver)

    def enter(self) -> asyncio.AbstractEventLoop:
        """Attach to the running loop."""
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            if self._loop and self._loop.is_running():
                raise RuntimeError(
                    "This engine is in use by another event loop; call it from that one."
                )
            self._loop = loop
            self._dispatch()
        return loop

    def check_alive(self) -> None:
        if self.death:
            raise EngineDeadError(*self.death.args) from self.death.__cause__

    def submit(
        self, requests: Sequence[Request], trackers: Sequence[OutputState], more: bool
    ) -> None:
        self.enter()
        self.check_alive()
        self.channel.send(Submit(requests, more))
        self.trackers.update(zip([request.id for request in requests], trackers, strict=True))

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """The condition is tested after each batch of events."""
        done = self.enter().create_future()
        # First, or the channel's thread might change the stats and wake nobody.
        self._watchers[done] = condition
        try:
            if not condition():
                await done
        finally:
            del self._watchers[done]

    async def load_adapter(self, ref: AdapterRef) -> Adapter:
        return await self._call(LoadAdapter, ref)

    async def read_ahead(self, name: str, folder: str) -> Mapping[str, str]:
        return await self._call(ReadAhead, name, folder)

    async def pin_adapter(self, adapter: Adapter, pinned: bool) -> None:
        await self._call(PinAdapter, adapter, pinned)

    def drop_adapter(self, digest: str) -> None:
        self.channel.send(DropAdapter(digest))

    async def reset_prefix_cache(self) -> None:
        await self._call(ResetPrefixCache)

    def close(self) -> None:
        self._deliver(EngineDeadError("The engine was shut down."))
        self.channel.close()

    async def _call(self, command: Callable[..., Command], *arguments: Any) -> Any:
        reply, number = self.enter().create_future(), next(self.numbers)
        self.check_alive()
        self._calls[number] = reply
        try:
            self.channel.send(command(number, *arguments))
            return await reply
        finally:
            del self._calls[number]

    def _deliver(self, event: Event | BaseException) -> None:
        """Runs on the channel's thread."""
        if isinstance(event, BaseException):
            self.death = self.death or _as_death(event)
        elif isinstance(event, Progress) and not event.updates:
            self.stats = event.stats
            if not self._watchers:
                return
        else:
            self.stats = event.stats if isinstance(event, Progress) else self.stats
            self._inbox.append(event)
        if (loop := self._loop) and not self._dispatch_is_due:
            self._dispatch_is_due = True
            with contextlib.suppress(RuntimeError):  # it has closed; the next loop finds the inbox
                loop.call_soon_threadsafe(self._dispatch)

    def _dispatch(self) -> None:
        """Takes only what has come so far, so that a fast engine cannot keep the loop from its
        other work.
        """
        self._dispatch_is_due = False
        death = self.death
        for _ in range(len(self._inbox)):
            event = self._inbox.popleft()
            if isinstance(event, Progress):
                self._route(event.updates)
            elif isinstance(event, Reply):
                self._answer(event.call, event.value, event.error)
            else:
                self.on_tier(event)
        if death:
            self._fail_all(death)
        for done, condition in self._watchers.items():
            if not done.done() and condition():
                done.set_result(None)

    def _answer(self, call: int, value: Any, error: Exception | None) -> None:
        if (reply := self._calls.get(call)) and not reply.done():
            reply.set_exception(error) if error else reply.set_result(value)

    def _route(self, updates: list[Update]) -> None:
        now = time.time()
        gaps, stopped_here, finished = [], [], []
        for update in updates:
            if (tracker := self.trackers.get(update.request_id)) is None:
                continue
            metrics = tracker.metrics
            if metrics.last_token_time is not None:
                gaps += [now - metrics.last_token_time] if update.token_ids else []
            elif update.token_ids or update.pooled is not None:
                self.prompt_tokens += metrics.prompt_tokens
            self.generated_tokens += len(update.token_ids)
            tracker.receive(update, now)
            if metrics.finish_reason:
                del self.trackers[update.request_id]
                finished.append(metrics)
                if not update.finish_reason:
                    stopped_here.append(update.request_id)
        if stopped_here:
            self.channel.send(Abort(stopped_here))
        if self.observer:
            self.observer.on_step(gaps)
            for metrics in finished:
                self.observer.on_finish(metrics)

    def _fail_all(self, death: EngineDeadError) -> None:
        for call in self._calls:
            self._answer(call, None, death)
        while self.trackers:
            _, tracker = self.trackers.popitem()
            tracker.fail(death, time.time())
            if self.observer:
                self.observer.on_finish(tracker.metrics)


def _as_death(cause: BaseException) -> EngineDeadError:
    if isinstance(cause, EngineDeadError):
        return cause
    death = EngineDeadError(f"The engine stopped with {type(cause).__name__}: {cause}")
    death.__cause__ = cause
    return death
