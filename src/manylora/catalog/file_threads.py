"""The threads on which adapters' files are fetched, read, checked and deleted."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from manylora.concurrency.fair_executor import FairExecutor
from manylora.errors import UnavailableError
from manylora.sources.s3 import is_s3
from manylora.tenancy.caller import current_caller

R = TypeVar("R")

_SHARED_CHECK_SECONDS = 0.1
"""A check that waits this long behind a slow folder's moves to a thread of its own."""


class FileThreads:
    """A silent store holds up neither local adapters nor another store, and no tenant another."""

    def __init__(self) -> None:
        self.cleanup = ThreadPoolExecutor(2, thread_name_prefix="manylora-cleanup")
        self._downloads = FairExecutor("manylora-downloads", threads=64, each=16)
        self._reads = FairExecutor("manylora-adapters", threads=24, each=16)
        self._folder_checks = ThreadPoolExecutor(1, thread_name_prefix="manylora-folders")

    async def local(self, work: Callable[..., R], *arguments: Any) -> R:
        """Run work on local files."""
        return await self._reads.run(current_caller().flow, work, *arguments)

    async def remote(self, spec: str, work: Callable[[], R]) -> R:
        """Run work that reaches S3 or the Hub."""
        return await self._downloads.run((current_caller().flow, is_s3(spec)), work)

    async def check_folder(self, check: Callable[[], R]) -> R:
        """Run a quick check of a folder.

        Checks share one thread: on a thread each, passing the GIL around takes most of the time.
        """
        queued = self._folder_checks.submit(check)
        result = asyncio.wrap_future(queued)
        await asyncio.wait([result], timeout=_SHARED_CHECK_SECONDS)
        if queued.cancel():  # it had not started
            return await self.local(check)
        return await result

    def start_alone(self, work: Callable[[], R]) -> asyncio.Future[R]:
        """Start work that may wait for a client, on a thread of its own."""
        thread = ThreadPoolExecutor(1, "manylora-upload")
        result = asyncio.wrap_future(thread.submit(work))
        thread.shutdown(wait=False)
        return result

    def fail_downloads(self, error: Exception) -> None:
        self._downloads.fail(error)

    def close(self) -> None:
        self.fail_downloads(UnavailableError("The engine was shut down."))
        self.cleanup.shutdown(wait=False, cancel_futures=True)
        self._folder_checks.shutdown(wait=False)
