"""Several replicas that answer as one engine, and are started again when they are lost."""

import asyncio
import contextlib
import logging
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any

from manylora.engine.data_parallel.dispatcher import Dispatcher
from manylora.engine.data_parallel.member import Member
from manylora.errors import ConfigError, Detail, EngineDeadError, ErrorText, ManyloraError
from manylora.protocol import (
    Abort,
    Adapter,
    AdapterRef,
    Command,
    DropAdapter,
    Event,
    LoadAdapter,
    ModelInfo,
    PinAdapter,
    Progress,
    Reply,
    ResetPrefixCache,
    Shutdown,
    Stats,
    Submit,
    Tier,
    TierChanged,
    Update,
)

logger = logging.getLogger(__name__)

_RESTARTS = 3
"""With no replica left, the pool gives up once each has failed to start this many times in a row.
"""
_LONGEST_PAUSE_SECONDS = 60
_GAUGES = {"running": 0, "waiting": 0, "kv_usage": 0, "adapter_bytes": 0}


class ReplicaPool:
    info: ModelInfo

    def __init__(
        self,
        start: Callable[[int], Awaitable[Member]],
        size: int,
        seed: int,
        emit: Callable[[Event], None],
    ) -> None:
        self._start = start
        self._size = size
        self._emit = emit
        self._live: dict[str, Member] = {}
        self._started: set[Member] = set()
        self._some_live = asyncio.Event()
        self._failed_starts = [0] * size
        self._dispatcher = Dispatcher(self._live, seed, self._report, self._spawn)
        self._stats: dict[Member, Stats] = {}
        self._heard_at: dict[Member, float] = {}
        self._lost_stats = Stats()
        """The counters of lost replicas."""
        self._tiers: dict[str, dict[Member, Tier]] = {}
        self._pins: dict[str, Adapter] = {}
        self._adapter_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )
        self._tasks: set[asyncio.Task[Any]] = set()

    def send(self, command: Command) -> None:
        """Queue a command. Any thread may call this."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, command)

    async def run(self, on_ready: "Callable[[ReplicaPool], None]") -> None:
        """Serve until Shutdown."""
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Command | BaseException] = asyncio.Queue()
        try:
            replicas = await asyncio.gather(
                *(self._spawn(self._launch(index)) for index in range(self._size))
            )
            self.info = _combined([replica.info for replica in replicas])
            for replica in replicas:
                self._admit(replica)
                self._spawn(self._supervise(replica))
            on_ready(self)
            while True:
                command = await self._inbox.get()
                if isinstance(command, Shutdown):
                    break
                self._handle(command)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(
                *self._tasks, *(each.stop() for each in self._started), return_exceptions=True
            )

    def _handle(self, command: Command | BaseException) -> None:
        match command:
            case Submit(requests):
                self._dispatcher.submit(requests)
            case Abort(request_ids):
                self._dispatcher.abort(request_ids)
            case LoadAdapter(call, ref):
                self._spawn(self._answer(call, ref.digest, lambda: self._load(ref)))
            case PinAdapter(call, adapter, pinned):
                self._spawn(
                    self._answer(call, adapter.ref.digest, lambda: self._pin(adapter, pinned))
                )
            case DropAdapter(digest):
                self._spawn(self._drop(digest))
            case ResetPrefixCache(call):
                self._spawn(self._answer(call, "", self._reset_prefix_caches))
            case BaseException():
                raise command

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task. Any error in it ends the pool."""

        def finished(task: asyncio.Task[Any]) -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if error:
                self._inbox.put_nowait(error)

        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(finished)
        return task

    async def _launch(self, index: int) -> Member:
        replica = await self._start(index)
        self._started.add(replica)
        logger.info("Replica %d is ready: %s.", index, replica.place)
        return replica

    async def _supervise(self, replica: Member) -> None:
        """Relay a replica's events, and start another in its place whenever it is lost."""
        while True:
            try:
                async for event in replica.events():
                    self._on_event(replica, event)
            except EngineDeadError as error:
                self._dismiss(replica, str(error))
            await self._retire(replica)
            replica = await self._restart(replica.index)
            self._admit(replica)
            for digest in self._pins:
                self._spawn(self._pin_again(replica, digest))

    async def _retire(self, replica: Member) -> None:
        await replica.stop()
        self._started.remove(replica)

    async def _restart(self, index: int) -> Member:
        while True:
            began = time.monotonic()
            try:
                replica = await self._launch(index)
                if (
                    replica.info.dtype == self.info.dtype
                    and replica.info.max_model_len >= self.info.max_model_len
                ):
                    self._failed_starts[index] = 0
                    return replica
                await self._retire(replica)
                raise ConfigError(
                    "Its dtype or context is not the others'. Set --dtype and --max-model-len."
                )
            except Exception as error:
                # Having waited in vain for a node, there is no use in waiting twice more before
                # giving up.
                waited_long = time.monotonic() - began >= 10 * _LONGEST_PAUSE_SECONDS
                self._failed_starts[index] += _RESTARTS if waited_long else 1
                if not self._live and min(self._failed_starts) >= _RESTARTS:
                    raise EngineDeadError(
                        ErrorText(
                            "Every replica is lost, and none starts again", Detail(f": {error}")
                        )
                    ) from None
                logger.error("Replica %d did not start again: %s", index, error)
            await asyncio.sleep(min(2 ** (self._failed_starts[index] - 1), _LONGEST_PAUSE_SECONDS))

    def _admit(self, replica: Member) -> None:
        self._live[str(replica.index)] = replica
        self._heard_at[replica] = time.monotonic()
        self._some_live.set()
        self._dispatcher.add(replica)

    def _dismiss(self, replica: Member, cause: str) -> None:
        del self._live[str(replica.index)]
        del self._heard_at[replica]
        if not self._live:
            self._some_live.clear()
        last_stats = self._stats.pop(replica, Stats())
        self._lost_stats = _total([self._lost_stats, last_stats._replace(**_GAUGES)])
        for digest in [digest for digest, tiers in self._tiers.items() if replica in tiers]:
            self._set_tier(replica, digest, "disk")
        moved = self._dispatcher.remove(replica, cause)
        logger.warning(
            "%s\nStarting it again; its %d unfinished requests go on elsewhere.",
            cause.rstrip(),
            moved,
        )
        self._report([])

    def _on_event(self, replica: Member, event: Progress | TierChanged) -> None:
        self._heard_at[replica] = time.monotonic()
        if isinstance(event, Progress):
            self._stats[replica] = event.stats
            self._report(self._dispatcher.accept(replica, event.updates))
        else:
            self._set_tier(replica, *event)

    def _report(self, updates: list[Update]) -> None:
        stats = _total([self._lost_stats, *self._stats.values()])
        mean_usage = stats.kv_usage / max(1, len(self._live))
        now = time.monotonic()
        silence = now - min(self._heard_at.values(), default=now)
        self._emit(Progress(updates, stats._replace(kv_usage=mean_usage, silent_seconds=silence)))

    def _set_tier(self, replica: Member, digest: str, tier: Tier) -> None:
        """The pool's tier for an adapter is the nearest of any replica's."""
        tiers = self._tiers.setdefault(digest, {})
        tiers[replica] = tier
        if tier == "disk":
            del tiers[replica]
        if tier != "device":
            self._dispatcher.placement.report_evicted(str(replica.index), digest)
        if not tiers:
            del self._tiers[digest]
        nearest: Tier = "disk"
        if "device" in tiers.values():
            nearest = "device"
        elif tiers:
            nearest = "host"
        self._emit(TierChanged(digest, nearest))

    def _lock_for(self, digest: str) -> asyncio.Lock:
        """Return the lock that makes one adapter's commands take effect in order."""
        return self._adapter_locks.setdefault(digest, asyncio.Lock())

    async def _answer(
        self, call: int, digest: str, work: Callable[[], Awaitable[Adapter | None]]
    ) -> None:
        async with self._lock_for(digest):
            try:
                self._emit(Reply(call, await work()))
            except ManyloraError as error:
                self._emit(Reply(call, error=error))

    async def _on_all_replicas(self, work: Callable[[Member], Awaitable[Any]]) -> Any:
        """Do the work on every replica, and return one of the results.

        A refusal by any is raised; lost replicas are passed over.
        """
        lost: set[Member] = set()
        while True:
            await self._some_live.wait()
            replicas = list(self._live.values())
            results = await asyncio.gather(*map(work, replicas), return_exceptions=True)
            answers = [result for result in results if not isinstance(result, EngineDeadError)]
            for answer in answers:
                if isinstance(answer, BaseException):
                    raise answer
            if answers:
                return answers[0]
            lost.update(replicas)
            if len(lost) >= _RESTARTS * self._size:
                raise results[0]
            await asyncio.sleep(0.1)  # for `_supervise` to dismiss them

    async def _load(self, ref: AdapterRef) -> Adapter:
        ref = replace(ref, is_just_hashed=False)  # replicas may get copies, now or much later

        async def load(replica: Member) -> Adapter:
            return await replica.call(LoadAdapter, await replica.stage(ref))

        return replace(await self._on_all_replicas(load), ref=ref)

    async def _pin(self, adapter: Adapter, pinned: bool) -> None:
        digest = adapter.ref.digest
        if pinned:
            self._pins[digest] = adapter
        else:
            self._pins.pop(digest, None)
        try:
            await self._on_all_replicas(lambda replica: _pin_on(replica, adapter, pinned))
        except ManyloraError:
            if pinned:
                await self._pin(adapter, False)
            raise

    async def _pin_again(self, replica: Member, digest: str) -> None:
        """Pin an adapter on a restarted replica. Others reach it with their first request."""
        async with self._lock_for(digest):
            adapter = self._pins.get(digest)
            if adapter:
                try:
                    await _pin_on(replica, adapter, True)
                except ManyloraError as error:
                    logger.warning(
                        "Replica %d did not pin adapter %r: %s",
                        replica.index,
                        adapter.ref.name,
                        error,
                    )

    async def _drop(self, digest: str) -> None:
        async with self._lock_for(digest):
            self._pins.pop(digest, None)
            for replica in self._live.values():
                replica.drop(digest)

    async def _reset_prefix_caches(self) -> None:
        await self._on_all_replicas(lambda replica: replica.call(ResetPrefixCache))


async def _pin_on(replica: Member, adapter: Adapter, pinned: bool) -> None:
    if pinned:
        adapter = replace(adapter, ref=await replica.stage(adapter.ref))
    await replica.call(PinAdapter, adapter, pinned)


def _total(stats: list[Stats]) -> Stats:
    return Stats(*map(sum, zip(*stats, strict=True)))


def _combined(infos: list[ModelInfo]) -> ModelInfo:
    dtypes = sorted({info.dtype for info in infos})
    if len(dtypes) > 1:
        raise ConfigError(
            f"The replicas' GPUs differ, and they chose {' and '.join(dtypes)}. Set --dtype."
        )
    image_supports = [info.images for info in infos if info.images]
    return replace(
        infos[0],
        images=min(image_supports, key=lambda support: support.max_tokens, default=None),
        max_model_len=min(info.max_model_len for info in infos),
        kv_pages=sum(info.kv_pages for info in infos),
        adapter_memory=sum(info.adapter_memory for info in infos),
        host_adapter_memory=sum(info.host_adapter_memory for info in infos),
    )
