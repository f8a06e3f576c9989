"""Sends commands to the engine, and brings its replies and updates onto the event loop."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from manylora.config.engine import EngineConfig
from manylora.engine.channel import ChannelFactory
from manylora.errors import Detail, EngineDeadError, ErrorText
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
        """Takes the seconds between the last two tokens of each sequence that has a new one."""

    def on_finish(self, metrics: RequestMetrics) -> None:
        """A sequence has ended, for whatever reason."""


class EngineClient:
    """Serves one event loop at a time: whichever called it last."""

    def __init__(
        self, config: EngineConfig, channel: ChannelFactory, observer: Observer | None
    ) -> None:
        self.observer = observer
        self.times_tokens = observer is not None
        """Whether every sequence is streamed from the engine, so that its tokens have times."""
        self.on_tier: Callable[[TierChanged], None] = lambda event: None
        self.stats = Stats()
        self.death: EngineDeadError | None = None
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.states: dict[str, OutputState] = {}
        """The unfinished sequences, by the engine's request id."""
        self.numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._watchers: dict[asyncio.Future[None], Callable[[], object]] = {}
        self._inbox: deque[Event] = deque()
        self._dispatch_is_due = False
        self._heard_at = time.monotonic()
        """When the engine last reported, or was given work while it had none."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self.channel = channel(config, self._deliver)

    @property
    def silent_seconds(self) -> float:
        """While there is work, how long the engine or one of its replicas has said nothing."""
        if not self.states and not self._calls:
            return 0.0
        return max(time.monotonic() - self._heard_at, self.stats.silent_seconds)

    def attach(self) -> asyncio.AbstractEventLoop:
        """Deliver events to the running loop from now on, and return it."""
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
        self, requests: Sequence[Request], states: Sequence[OutputState], more: bool
    ) -> None:
        self.attach()
        self.check_alive()
        self._note_work()
        self.channel.send(Submit(requests, more))
        self.states.update(zip([request.id for request in requests], states, strict=True))

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition, which is tested after each batch of events."""
        done = self.attach().create_future()
        # Register before the test, or the channel's thread might change the stats and wake nobody.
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
        """Send a command, and wait for its reply."""
        reply = self.attach().create_future()
        number = next(self.numbers)
        self.check_alive()
        self._note_work()
        self._calls[number] = reply
        try:
            self.channel.send(command(number, *arguments))
            return await reply
        finally:
            del self._calls[number]

    def _note_work(self) -> None:
        if not self.states and not self._calls:
            self._heard_at = time.monotonic()

    def _deliver(self, event: Event | BaseException) -> None:
        """Queue an event for the loop. This runs on the channel's thread."""
        self._heard_at = time.monotonic()
        if isinstance(event, BaseException):
            self.death = self.death or _as_death(event)
        elif isinstance(event, Progress):
            self.stats = event.stats
            if event.updates:
                self._inbox.append(event)
            elif not self._watchers:
                return  # only the stats have changed, and nobody waits for them
        else:
            self._inbox.append(event)
        loop = self._loop
        if loop and not self._dispatch_is_due:
            self._dispatch_is_due = True
            with contextlib.suppress(RuntimeError):  # it has closed; the next loop finds the inbox
                loop.call_soon_threadsafe(self._dispatch)

    def _dispatch(self) -> None:
        """Handle the events that have come so far.

        Later ones wait for the next call, so that a fast engine cannot keep the loop from its
        other work.
        """
        self._dispatch_is_due = False
        death = self.death
        for _ in range(len(self._inbox)):
            event = self._inbox.popleft()
            if isinstance(event, Progress):
                self._route_updates(event.updates)
            elif isinstance(event, Reply):
                self._resolve_call(event.call, event.value, event.error)
            else:
                self.on_tier(event)
        if death:
            self._fail_all(death)
        for done, condition in self._watchers.items():
            if not done.done() and condition():
                done.set_result(None)

    def _resolve_call(self, call: int, value: Any, error: Exception | None) -> None:
        reply = self._calls.get(call)
        if reply is None or reply.done():
            return
        if error:
            reply.set_exception(error)
        else:
            reply.set_result(value)

    def _route_updates(self, updates: list[Update]) -> None:
        now = time.time()
        token_gaps = []
        finished = []
        stopped_here = []  # by a stop string or an error, of which the engine does not know
        for update in updates:
            state = self.states.get(update.request_id)
            if state is None:
                continue
            metrics = state.metrics
            if metrics.last_token_time is not None:
                if update.token_ids:
                    token_gaps.append(now - metrics.last_token_time)
            elif update.token_ids or update.pooled is not None:
                self.prompt_tokens += metrics.prompt_tokens
            self.generated_tokens += len(update.token_ids)
            state.receive(update, now)
            if metrics.finish_reason:
                del self.states[update.request_id]
                finished.append(metrics)
                if not update.finish_reason:
                    stopped_here.append(update.request_id)
        if stopped_here:
            self.channel.send(Abort(stopped_here))
        if self.observer:
            self.observer.on_step(token_gaps)
            for metrics in finished:
                self.observer.on_finish(metrics)

    def _fail_all(self, death: EngineDeadError) -> None:
        for call in self._calls:
            self._resolve_call(call, None, death)
        while self.states:
            _, state = self.states.popitem()
            state.fail(death, time.time())
            if self.observer:
                self.observer.on_finish(state.metrics)


def _as_death(cause: BaseException) -> EngineDeadError:
    if isinstance(cause, EngineDeadError):
        return cause
    message = ErrorText(f"The engine stopped with {type(cause).__name__}", Detail(f": {cause}"))
    death = EngineDeadError(message)
    death.__cause__ = cause
    return death
