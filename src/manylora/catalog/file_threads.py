"""The threads on which adapters' files are fetched, read, checked and deleted."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from manylora.concurrency.fair_executor import FairExecutor
from manylora.errors import UnavailableError
from manylora.sources.spec import Source

R = TypeVar("R")

_SHARED_CHECK_SECONDS = 0.1
"""A check that waits this long behind a slow folder's moves to a thread of its own."""


class FileThreads:
    """A silent store holds up neither local adapters nor another store, and no flow another.

    A `flow` is that of the caller for whom the work is done.
    """

    def __init__(self) -> None:
        self._downloads = FairExecutor("manylora-downloads", threads=64, each=16)
        self._reads = FairExecutor("manylora-adapters", threads=24, each=16)
        self._folder_checks = ThreadPoolExecutor(1, thread_name_prefix="manylora-folders")

    async def local(self, flow: str, work: Callable[..., R], *arguments: Any) -> R:
        """Run work on local files."""
        return await self._reads.run(flow, work, *arguments)

    async def remote(self, flow: str, source: Source, work: Callable[[], R]) -> R:
        """Run work that reaches S3 or the Hub."""
        return await self._downloads.run((flow, source.kind), work)

    async def stored(self, flow: str, work: Callable[[], R]) -> R:
        """Run work on the registry's files, which may be in S3."""
        return await self._downloads.run((flow, "registry"), work)

    async def check(self, flow: str, source: Source, check: Callable[[], R]) -> R:
        """Run a quick check of a source.

        Checks of folders share one thread: on a thread each, passing the GIL around takes most of
        the time.
        """
        if source.is_remote:
            return await self.remote(flow, source, check)
        queued = self._folder_checks.submit(check)
        result = asyncio.wrap_future(queued)
        await asyncio.wait([result], timeout=_SHARED_CHECK_SECONDS)
        if queued.cancel():  # it had not started
            return await self.local(flow, check)
        return await result

    def fail_downloads(self, error: Exception) -> None:
        self._downloads.fail(error)

    def close(self) -> None:
        self.fail_downloads(UnavailableError("The engine was shut down."))
        self._folder_checks.shutdown(wait=False)
