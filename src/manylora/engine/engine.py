"""The step loop, like vLLM's EngineCore. Every other thread reaches it through one inbox."""

import gc
import logging
import queue
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch

from manylora.config.engine import EngineConfig
from manylora.engine.adapters import AdapterCommands
from manylora.engine.grammars import GrammarCompiler
from manylora.engine.inbox import Inbox
from manylora.errors import (
    ConfigError,
    DraftHeadError,
    ManyloraError,
    NoRoomForTowerError,
    RequestError,
)
from manylora.protocol import (
    Abort,
    Command,
    DropAdapter,
    Event,
    LoadAdapter,
    PinAdapter,
    Ping,
    Progress,
    ReadAhead,
    Reply,
    Request,
    ResetPrefixCache,
    Sampling,
    Shutdown,
    Stats,
    Submit,
    Update,
)
from manylora.runner.runner import Runner
from manylora.scheduler.plan import Result
from manylora.scheduler.scheduler import Scheduler
from manylora.scheduler.step import ScheduledStep
from manylora.text.matchers import follow_grammars
from manylora.weights.sharding import Ranks

logger = logging.getLogger(__name__)

_SUBMIT_CHUNK = 256
"""Requests are taken in this many at a time, so that the device starts while the rest are."""
_MORE_INPUTS_SECONDS = 0.05
"""How long a step's results may wait for inputs that were announced."""


class _InFlight(NamedTuple):
    """A step that has been launched and not yet committed."""

    step: ScheduledStep
    wait: Callable[[], Result]


class Engine:
    """Build and run it on one thread, which is also where `emit` is called.

    It starts the runner that `config` describes, unless it is given one.
    """

    def __init__(
        self, config: EngineConfig, emit: Callable[[Event], None], runner: Runner | None = None
    ) -> None:
        self._emit = emit
        self._online = config.online
        self._inbox = Inbox()
        self._runner = runner or self._start_runner(config)
        self.info = self._runner.info
        self._overlap = config.overlap
        if self._overlap is None:
            self._overlap = self._runner.backend.asynchronous

        self._scheduler = Scheduler(
            self._runner.limits, config.seed, config.online, config.speculation, follow_grammars
        )
        self._adapters = AdapterCommands(self._runner, self._scheduler, self._inbox, emit)
        self._grammars = GrammarCompiler(
            self._inbox, self.info.vocab_size, on_ready=self._scheduler.add, on_error=self._reject
        )

        self._in_flight: _InFlight | None = None
        self._more_is_coming = False
        self._rejections: list[Update] = []
        """The last updates of requests that never reached the scheduler."""
        self._reported_stats = Stats()

    def send(self, command: Command) -> None:
        """Queue a command. Any thread may call this."""
        if not isinstance(command, Submit):
            self._inbox.put(command)
            return
        for start in range(0, len(command.requests), _SUBMIT_CHUNK):
            chunk = command.requests[start : start + _SUBMIT_CHUNK]
            self._inbox.put(Submit(chunk, command.more))

    def run(self) -> None:
        """Serve until Shutdown."""
        timeout: float | None = None
        try:
            while self.read_inbox(timeout):
                timeout = self.step()
        finally:
            self._in_flight = None  # it holds device memory
            self._grammars.close()
            self._runner.close()

    def step(self) -> float | None:
        """Launch the next step, and commit the one before while the device works.

        Returns how many seconds to wait for a command before the next call, or None to wait until
        one comes.
        """
        scheduler = self._scheduler
        is_awaited = self._in_flight is not None and self._in_flight.step.drafts.is_awaited
        if is_awaited:
            self._commit()
        step = scheduler.plan()
        self._adapters.start_transfers()
        if step is None and self._in_flight and self._more_is_coming:
            # The announced inputs should be queued on the device behind the step in flight.
            self._more_is_coming = False
            return _MORE_INPUTS_SECONDS
        is_busy = bool(step or self._in_flight or is_awaited)

        forward = self._runner.forward(step.plan) if step else None
        if is_awaited:
            self._report()  # only now that the device has work again
        if self._in_flight:
            if self._more_is_coming:
                self._report()  # the caller sends its next inputs once it hears of this launch
            self._commit()
            self._report()
        if step and forward:
            # Sampling follows that commit, because grammars and penalties read its tokens.
            wait = self._runner.finish(forward, scheduler.sampling_inputs(step))
            self._in_flight = _InFlight(step, wait)
            if not self._overlap:
                self._commit()
            elif scheduler.delays_next_plan(step):
                self._runner.backend.wait_until_nearly_done()

        had_news = self._report()
        return 0 if had_news or is_busy else None

    def read_inbox(self, timeout: float | None) -> bool:
        """Handle the messages that have come, waiting up to `timeout` seconds for a first one.

        Returns False on Shutdown.
        """
        count = self._inbox.qsize()
        if count == 0 and timeout != 0:
            count = 1  # idle: block for the next message
        for _ in range(count):
            try:
                message = self._inbox.get(timeout=timeout)
            except queue.Empty:
                break
            if isinstance(message, Shutdown):
                return False
            self._handle(message)
            if isinstance(message, Submit) and len(message.requests) == _SUBMIT_CHUNK:
                # Step before the next chunk. But a busy server takes all in, or other callers
                # would wait behind this one.
                is_busy_server = self._online and self._reported_stats.running
                if not is_busy_server:
                    break
        return True

    def _handle(self, message: Command | Callable[[], None]) -> None:
        match message:
            case Submit(requests, more):
                self._more_is_coming = more
                for request in requests:
                    self._submit(request)
            case Abort(request_ids):
                for request_id in request_ids:
                    self._abort(request_id)
            case LoadAdapter(call, ref):
                self._adapters.load(call, ref)
            case ReadAhead(call, name, folder):
                self._adapters.read_ahead(call, name, folder)
            case PinAdapter(call, adapter, pinned):
                if pinned:
                    self._adapters.pin(call, adapter)
                else:
                    self._adapters.unpin(call, adapter)
            case DropAdapter(digest):
                self._adapters.drop(digest)
            case ResetPrefixCache(call):
                self._scheduler.cache.forget()
                self._emit(Reply(call))
            case Ping():
                self._emit(Progress([], self._reported_stats))
            case _:
                assert callable(message)
                message()

    def _submit(self, request: Request) -> None:
        try:
            self._runner.check(request)
        except RequestError as error:
            self._reject(request, error)
            return
        if isinstance(request.params, Sampling) and request.params.grammar:
            self._grammars.add(request)
        else:
            self._scheduler.add(request)

    def _abort(self, request_id: str) -> None:
        request = self._grammars.abort(request_id)
        if request:
            self._rejections.append(Update(request.id, _digest(request), [], "abort"))
        self._scheduler.abort(request_id)

    def _reject(self, request: Request, error: ManyloraError) -> None:
        self._rejections.append(Update(request.id, _digest(request), [], "error", error=error))

    def _commit(self) -> None:
        """Wait for the step in flight, and give its result to the scheduler."""
        assert self._in_flight
        step, wait = self._in_flight
        self._in_flight = None
        self._scheduler.commit(step, wait())

    def _report(self) -> bool:
        """Send the updates and the stats, and return True, unless nothing is new."""
        updates = self._rejections + self._scheduler.take_updates()
        self._rejections = []
        stats = self._scheduler.stats()
        if not updates and stats == self._reported_stats:
            return False
        self._reported_stats = stats
        self._emit(Progress(updates, stats))
        return True

    def _start_runner(self, config: EngineConfig) -> Runner:
        """If a part that nobody asked for fails, start afresh, so that its memory is freed."""
        try:
            return self._new_runner(config)
        except NoRoomForTowerError:
            config = replace(config, language_model_only=True)
            warning = (
                "Only text is served, since the GPU has no room for the vision tower. For images, "
                "use --quantization, raise --gpu-memory-utilization or lower --max-num-seqs."
            )
        except DraftHeadError as error:
            if not config.speculation or config.speculation.method != "auto":
                raise
            config = replace(config, speculation=config.speculation._replace(head_tokens=0))
            warning = f"The draft head is left out. {error}"
        self._inbox = Inbox()  # the other ranks have posted the same failure
        gc.collect()
        torch.cuda.empty_cache()
        runner = self._start_runner(config)
        logger.warning(warning)
        return runner

    def _new_runner(self, config: EngineConfig) -> Runner:
        try:
            if config.tensor_parallel_size == 1:
                return Runner(config, Ranks(), self._on_host_evict)
            from manylora.engine.tensor_parallel.leader import Leader

            # Should this thread hang with the ranks, the failure goes out as a last event: a
            # channel takes exceptions too.
            on_stuck = cast(Callable[[BaseException], None], self._emit)
            return Leader(config, self._on_host_evict, self._inbox.put, on_stuck)
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"The model does not fit on the GPU: {str(error).partition(' If ')[0]} "
                "Free the GPU, raise --tensor-parallel-size or lower --max-num-batched-tokens."
            ) from None

    def _on_host_evict(self, digest: str) -> None:
        """Report an adapter that has left host memory. A reader's thread calls this."""
        self._inbox.put(partial(self._adapters.report_tier, digest))


def _digest(request: Request) -> str | None:
    return request.adapter.ref.digest if request.adapter else None
