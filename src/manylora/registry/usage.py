"""Counts what each tenant uses, and writes that behind the requests.

Each process writes its own running totals, and a bill is their sum. A total can be written any
number of times, so after a crash or an outage nothing is counted twice.
"""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from manylora.errors import NotFoundError, UnavailableError
from manylora.registry.registry import Registry
from manylora.registry.usage_records import UsageFilter, UsageRow, UsageTotal
from manylora.registry.usage_spool import UsageSpool

logger = logging.getLogger(__name__)

R = TypeVar("R")
_Key = tuple[str, str, str, str]
"""The writer, the tenant, the adapter and the digest."""

_WRITE_SECONDS = 0.5
"""Half of the second that a kill may lose, which leaves the other half for the write."""
_ANSWER_SECONDS = 30
_CLOSING_SECONDS = 3
_DAY_SECONDS = 86_400


class UsageLog:
    """Use it from one event loop. It counts only inside `writing_to`."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._registry: Registry | None = None
        self._spool: UsageSpool | None = None
        self._day_number = -1
        self._day = ""
        self._writer = ""
        self._totals: dict[_Key, UsageTotal] = {}
        self._unwritten: dict[_Key, UsageTotal] = {}
        self._spool_is_behind = False
        self._has_leftovers = False
        self._writing = asyncio.Lock()
        # The spool has its own, since the database may hold a thread for as long as it is away.
        self._spool_thread = ThreadPoolExecutor(1, "manylora-spool")
        self._database_threads = ThreadPoolExecutor(3, "manylora-usage")

    @property
    def registry_id(self) -> str:
        return self._registry.id if self._registry else ""

    def add(
        self,
        tenant: str,
        adapter: str,
        digest: str,
        prompt_tokens: int,
        cached_tokens: int,
        completion_tokens: int,
    ) -> None:
        """Count one request. The base has no adapter and no digest."""
        if self._registry is None:
            return
        day_number = int(self._clock() // _DAY_SECONDS)
        if day_number != self._day_number:
            self._begin_day(day_number)
        key = (self._writer, tenant, adapter, digest)
        old = self._totals.get(key) or UsageTotal(self._day, tenant, adapter, digest)
        total = UsageTotal(
            self._day,
            tenant,
            adapter,
            digest,
            requests=old.requests + 1,
            prompt_tokens=old.prompt_tokens + prompt_tokens,
            cached_tokens=old.cached_tokens + cached_tokens,
            completion_tokens=old.completion_tokens + completion_tokens,
            writer=self._writer,
        )
        self._totals[key] = total
        self._unwritten[key] = total
        self._spool_is_behind = True

    @contextlib.asynccontextmanager
    async def writing_to(self, registry: Registry) -> AsyncIterator[None]:
        """Write behind for as long as the block runs, beginning with what a crash has left."""
        self._registry = registry
        if registry.local_folder:
            self._spool = UsageSpool(_spool_folder(registry, registry.local_folder))
            self._has_leftovers = self._spool.has_leftovers()
        tasks = [
            asyncio.create_task(self._keep_spooling()),
            asyncio.create_task(self._keep_writing()),
        ]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._close()

    async def read(self, wanted: UsageFilter) -> list[UsageRow]:
        """Return the sums of all writers, with everything that this process has counted."""
        if self._registry is None:
            raise NotFoundError("This server keeps no registry, and so no usage.")
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._write()
                return await _run(self._database_threads, _read, self._registry, wanted)
        except TimeoutError:
            raise UnavailableError("The registry does not answer. Retry.") from None

    async def copy(self, writer: str, rows: Sequence[UsageRow]) -> None:
        """Take in the sums of another registry, which count as one writer's totals."""
        if writer != self.registry_id:  # a replica may have restarted on this registry
            await self._store([row.total_of(writer) for row in rows])

    def _begin_day(self, day_number: int) -> None:
        """A new writer needs none of the old totals, even if the clock has gone back."""
        self._day_number = day_number
        self._day = time.strftime("%Y-%m-%d", time.gmtime(day_number * _DAY_SECONDS))
        self._writer = uuid.uuid4().hex
        self._totals = {}

    async def _keep_spooling(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_SECONDS)
            await self._update_spool()

    async def _update_spool(self) -> None:
        if self._spool is None or not self._spool_is_behind:
            return
        self._spool_is_behind = False
        totals = list(self._unwritten.values())
        is_spooled = False
        try:
            is_spooled = await _run(self._spool_thread, self._spool.replace, totals)
        finally:
            if not is_spooled:  # it failed, or a stop cancelled it
                self._spool_is_behind = True

    async def _keep_writing(self) -> None:
        is_away = False
        while True:
            await asyncio.sleep(_WRITE_SECONDS)
            try:
                await self._write()
            except UnavailableError as error:
                if not is_away:
                    logger.warning("Usage is spooled until it can be written. %s", error)
                is_away = True
            except Exception:
                logger.exception("Usage could not be written")
            else:
                is_away = False

    async def _write(self) -> None:
        async with self._writing:
            if self._spool and self._has_leftovers:
                files, totals = await _run(self._spool_thread, self._spool.claim_leftovers)
                await self._store(totals)
                await _run(self._spool_thread, self._spool.discard, files)
                self._has_leftovers = False
            written = dict(self._unwritten)
            await self._store(list(written.values()))
            for key, total in written.items():
                if self._unwritten[key] is total:
                    del self._unwritten[key]
                    self._spool_is_behind = True

    async def _store(self, totals: Sequence[UsageTotal]) -> None:
        assert self._registry is not None
        if totals:
            await self._registry.create()
            await _run(self._database_threads, _write, self._registry, totals)

    async def _close(self) -> None:
        await self._update_spool()
        try:
            await asyncio.wait_for(self._write(), _CLOSING_SECONDS)
        except (UnavailableError, TimeoutError):
            logger.warning("The last usage is not in the registry yet. The next start adds it.")
        await self._update_spool()
        self._registry = None
        self._spool_thread.shutdown(wait=False)
        self._database_threads.shutdown(wait=False, cancel_futures=True)


def _read(registry: Registry, wanted: UsageFilter) -> list[UsageRow]:
    # SQLAlchemy is slow to import, and run-batch has the server's routes but no database.
    from manylora.registry.usage_rows import read_rows

    assert registry.database is not None
    return read_rows(registry.database, wanted)


def _write(registry: Registry, totals: Sequence[UsageTotal]) -> None:
    from manylora.registry.usage_rows import write_totals

    assert registry.database is not None
    write_totals(registry.database, totals)


def _spool_folder(registry: Registry, local_folder: Path) -> Path:
    """One machine may write to several shared registries."""
    return local_folder / (f"usage-{registry.id}" if registry.is_shared else "usage")


def _run(threads: ThreadPoolExecutor, work: Callable[..., R], *arguments: Any) -> asyncio.Future[R]:
    return asyncio.wrap_future(threads.submit(work, *arguments))
