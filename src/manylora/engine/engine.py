"""The step loop. Every other thread reaches it through one inbox."""

import logging
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

import torch

from manylora.concurrency.fair_executor import FairExecutor
from manylora.config.engine import EngineConfig, Speculation
from manylora.errors import AdapterError, ConfigError, ManyloraError, RequestError
from manylora.protocol import (
    Abort,
    Adapter,
    AdapterRef,
    Command,
    DropAdapter,
    Event,
    FinishReason,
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
    Tier,
    TierChanged,
    Update,
)
from manylora.runner.runner import Runner
from manylora.scheduler.plan import Evict, Limits, Result, Upload
from manylora.scheduler.scheduler import Scheduler
from manylora.scheduler.sequence import Matcher
from manylora.scheduler.step import Step
from manylora.weights.sharding import Ranks

if TYPE_CHECKING:
    from manylora.text.grammar import Matchers

logger = logging.getLogger(__name__)

_INTAKE = 256
_SLOW_GRAMMAR_SECONDS = 0.02
_MORE_SECONDS = 0.05
"""How long a step's results may wait for inputs that were announced."""


class Engine:
    """Build and run it on one thread, which is also where `emit` is called."""

    def __init__(self, config: EngineConfig, emit: Callable[[Event], None]) -> None:
        self._emit, self._online = emit, config.online
        self._inbox: queue.SimpleQueue[Command | Callable[[], None]] = queue.SimpleQueue()
        try:
            self._runner = self._start_runner(config)
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"The model does not fit on the GPU: {str(error).partition(' If ')[0]} "
                "Free the GPU, raise --tensor-parallel-size or lower --max-num-batched-tokens."
            ) from None
        self.info = self._runner.info
        self._overlap = (
            self._runner.backend.asynchronous if config.overlap is None else config.overlap
        )
        limits = self._runner.limits
        self._scheduler = Scheduler(
            limits, config.seed, config.online, _speculation(config, limits)
        )
        self._compiler = FairExecutor("manylora-grammars", threads=4, each=1)
        self._uncompiled: dict[str, Request] = {}
        self._compiling: dict[str, tuple[Request, Future[Matcher]]] = {}
        self._pinning: dict[str, list[int]] = {}  # by digest, the calls that wait for its upload
        self._turned_away: list[Update] = []
        self._stats = Stats()
        self._more_is_coming = False

    def _start_runner(self, config: EngineConfig) -> Runner:
        def on_host_evict(digest: str) -> None:
            self._inbox.put(partial(self._report_tier, digest))

        if config.tensor_parallel_size == 1:
            return Runner(config, Ranks(), on_host_evict)
        from manylora.engine.tensor_parallel.leader import Leader

        # Should this thread hang with the ranks, the failure goes out as a last event: a host takes
        # exceptions too.
        return Leader(
            config,
            on_host_evict,
            self._inbox.put,
            cast(Callable[[BaseException], None], self._emit),
        )

    def send(self, command: Command) -> None:
        # In parts, so that the device starts while the rest is taken in.
        if isinstance(command, Submit):
            for start in range(0, len(command.requests), _INTAKE):
                self._inbox.put(
                    command._replace(requests=command.requests[start : start + _INTAKE])
                )
        else:
            self._inbox.put(command)

    def run(self) -> None:
        """Serve until Shutdown."""
        scheduler, runner = self._scheduler, self._runner
        in_flight: tuple[Step, Callable[[], Result]] | None = None
        patience: float | None = None
        try:
            while self._read_inbox(patience):
                step = scheduler.plan()
                self._transfer()
                # Compiling would hold up a quiet tenant's step.
                if self._uncompiled and not scheduler.is_express:
                    self._compile()
                # Queue it behind the step in flight.
                if in_flight and not step and self._more_is_coming:
                    patience, self._more_is_coming = _MORE_SECONDS, False
                    continue
                forward = runner.forward(step.plan) if step else None
                busy = bool(step or in_flight)
                if in_flight:  # the device has the next pass to work on meanwhile
                    # And the caller, who waits to hear of this launch, its next inputs.
                    if self._more_is_coming:
                        self._report()
                    scheduler.commit(in_flight[0], in_flight[1]())
                    self._report()
                in_flight = (
                    (step, runner.finish(forward, step.ending)) if step and forward else None
                )
                if in_flight and (not self._overlap or scheduler.runs_alone(in_flight[0])):
                    scheduler.commit(in_flight[0], in_flight[1]())
                    in_flight = None
                patience = 0 if self._report() or busy else None
        finally:
            for _, matcher in self._compiling.values():
                matcher.cancel()
            runner.close()

    def _read_inbox(self, patience: float | None) -> bool:
        """Handle what has come, after waiting this many seconds for a first message.

        False on Shutdown.
        """
        for _ in range(max(patience != 0, self._inbox.qsize())):
            try:
                message = self._inbox.get(timeout=patience)
            except queue.Empty:
                break
            match message:
                case Shutdown():
                    return False
                case Submit(requests, more):
                    self._more_is_coming = more
                    for request in requests:
                        self._submit(request)
                    if len(requests) == _INTAKE and not (self._online and self._stats.running):
                        # But a busy server takes all in, or other callers would wait behind this
                        # one.
                        break
                case Abort(request_ids):
                    for request_id in request_ids:
                        self._abort(request_id)
                case LoadAdapter(call, ref):
                    self._scheduler.residency.keep(ref.digest)
                    self._then(self._runner.read(ref), partial(self._loaded, call, ref))
                case ReadAhead(call, name, folder):
                    self._then(
                        self._runner.arena.read_ahead(name, folder),
                        partial(self._hashed, call, name),
                    )
                case PinAdapter(call, adapter, pinned):
                    self._pin(call, adapter, pinned)
                case DropAdapter(digest):
                    self._scheduler.residency.drop(digest)
                case ResetPrefixCache(call):
                    self._scheduler.cache.forget()
                    self._emit(Reply(call))
                case Ping():
                    self._emit(Progress([], self._stats))
                case _:
                    message()
        return True

    def _then(self, future: Future, handle: Callable[[Future], None]) -> None:
        """Handle another thread's result on this one, between steps."""
        future.add_done_callback(lambda _: self._inbox.put(partial(handle, future)))

    def _report(self) -> bool:
        """Send the news, if there is any."""
        updates, self._turned_away = self._turned_away + self._scheduler.take_updates(), []
        before, self._stats = self._stats, self._scheduler.stats()
        if news := bool(updates) or self._stats != before:
            self._emit(Progress(updates, self._stats))
        return news

    def _submit(self, request: Request) -> None:
        try:
            self._runner.check(request)
        except RequestError as error:
            return self._turn_away(request, "error", error)
        if not (isinstance(params := request.params, Sampling) and params.grammar):
            return self._scheduler.add(request)
        size = self._vocab_size(request)
        if not request.generated and self._matchers.starts_at_once(params.grammar, size):
            self._scheduler.add(
                request, self._matchers.start(params.grammar, size, params.stop_token_ids)
            )
        else:
            self._uncompiled[request.id] = request

    def _vocab_size(self, request: Request) -> int:
        return request.adapter.vocab_size if request.adapter else self.info.vocab_size

    def _compile(self) -> None:
        for request in self._uncompiled.values():
            owner = (
                request.tenant
                or request.fairness_id
                or (request.adapter and request.adapter.ref.digest)
            )
            matcher = self._compiler.submit(
                owner, _start_matcher, self._matchers, request, self._vocab_size(request)
            )
            self._compiling[request.id] = request, matcher
            self._then(matcher, partial(self._compiled, request))
        self._uncompiled.clear()

    @cached_property
    def _matchers(self) -> "Matchers":
        from manylora.text.grammar import Matchers

        return Matchers()

    def _compiled(self, request: Request, matcher: Future[Matcher]) -> None:
        if self._compiling.get(request.id, (None, None))[1] is not matcher:
            return
        del self._compiling[request.id]
        if error := matcher.exception():
            self._turn_away(
                request, "error", RequestError(f"The output format cannot be enforced: {error}")
            )
        else:
            self._scheduler.add(request, matcher.result())

    def _abort(self, request_id: str) -> None:
        if request_id in self._uncompiled:
            self._turn_away(self._uncompiled.pop(request_id), "abort")
        elif request_id in self._compiling:
            request, matcher = self._compiling.pop(request_id)
            matcher.cancel()
            self._turn_away(request, "abort")
        self._scheduler.abort(request_id)

    def _turn_away(
        self, request: Request, reason: FinishReason, error: ManyloraError | None = None
    ) -> None:
        digest = request.adapter.ref.digest if request.adapter else None
        self._turned_away.append(Update(request.id, digest, [], reason, error=error))

    def _loaded(self, call: int, ref: AdapterRef, read: Future[Adapter]) -> None:
        residency = self._scheduler.residency
        try:
            residency.check_fits(adapter := read.result())
        except (
            BaseException
        ) as error:  # whatever a file does to the loader, a Rust panic too, only it is refused
            residency.drop(ref.digest) if self._tier(ref.digest) == "host" else None
            return self._emit(Reply(call, error=_refusal(ref.name, error)))
        residency.offer(adapter)
        self._emit(Reply(call, adapter))
        self._report_tier(ref.digest)

    def _hashed(self, call: int, name: str, read: Future) -> None:
        error = read.exception()
        self._emit(
            Reply(call, error=_refusal(name, error)) if error else Reply(call, read.result())
        )

    def _pin(self, call: int, adapter: Adapter, pinned: bool) -> None:
        residency = self._scheduler.residency
        try:
            residency.pin(adapter) if pinned else residency.unpin(adapter.ref.digest)
        except AdapterError as error:
            return self._emit(Reply(call, error=error))
        if pinned and not residency.is_ready(adapter.ref.digest):
            self._pinning.setdefault(adapter.ref.digest, []).append(call)
        else:
            self._emit(Reply(call))

    def _transfer(self) -> None:
        for transfer in self._scheduler.residency.take_transfers():
            future = self._runner.apply(transfer)
            if isinstance(transfer, Upload) and future:
                self._then(future, partial(self._uploaded, transfer.adapter.ref))
            elif isinstance(transfer, Evict):
                self._report_tier(transfer.digest)

    def _uploaded(self, ref: AdapterRef, upload: Future) -> None:
        pins, refusal = self._pinning.pop(ref.digest, []), None
        if error := upload.exception():
            if pins:
                self._scheduler.residency.unpin(ref.digest)
            self._scheduler.fail_adapter(ref.digest, refusal := _refusal(ref.name, error))
        else:
            self._scheduler.residency.arrived(ref.digest)
            self._report_tier(ref.digest)
        for call in pins:
            self._emit(Reply(call, error=refusal))

    def _report_tier(self, digest: str) -> None:
        self._emit(TierChanged(digest, self._tier(digest)))

    def _tier(self, digest: str) -> Tier:
        if self._scheduler.residency.is_ready(digest):
            return "device"
        return "host" if self._runner.arena.has_host_copy(digest) else "disk"


def _speculation(config: EngineConfig, limits: Limits) -> Speculation | None:
    if config.speculation and any(pool.recurrent for pool in limits.pools):
        logger.warning(
            "--speculative-config is not used: a recurrent layer's state cannot take back a "
            "wrong guess."
        )
        return None
    return config.speculation if limits.generates else None


def _start_matcher(matchers: "Matchers", request: Request, vocab_size: int) -> Matcher:
    params = request.params
    assert isinstance(params, Sampling) and params.grammar
    started = time.thread_time()
    matcher = matchers.start(params.grammar, vocab_size, params.stop_token_ids)
    for token in request.token_ids[len(request.token_ids) - request.generated :]:
        matcher.accept(token)
    # Compiling holds the interpreter's lock. Steps get as long again before this owner's next
    # grammar.
    if (seconds := time.thread_time() - started) > _SLOW_GRAMMAR_SECONDS:
        time.sleep(min(seconds, 0.5))
    return matcher


def _refusal(name: str, error: BaseException) -> ManyloraError:
    if isinstance(error, ManyloraError):
        return error
    logger.error("Reading adapter %r failed", name, exc_info=error)
    return AdapterError(
        f"Adapter {name!r} could not be read: {error!r}. Check it with `manylora check`."
    )
