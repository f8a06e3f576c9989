"""Deletes the stored files that no version names and nothing in this process reads."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from manylora.errors import ManyloraError
from manylora.registry.files import FileStore

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 3600
"""How often the store is searched for files that a crash left without a row."""
_GRACE_SECONDS = 600
"""How long another process may take between placing files and writing their row."""
_RETRY_SECONDS = 5


class Collector:
    """`is_named` asks the names in memory about a digest, and `delete` asks the database again."""

    def __init__(
        self, files: FileStore, is_named: Callable[[str], bool], delete: Callable[[str], None]
    ) -> None:
        self._files = files
        self._is_named = is_named
        self._delete = delete
        self._holds: Counter[str] = Counter()
        self._deletions: dict[str, asyncio.Task[None]] = {}
        self._thread = ThreadPoolExecutor(1, "manylora-collector")
        self._is_closed = False

    async def hold(self, digest: str) -> None:
        """Keep a digest's files from being deleted until `release`."""
        while digest in self._deletions:
            await asyncio.wait([self._deletions[digest]])
        self._holds[digest] += 1

    def release(self, digest: str) -> None:
        self._holds[digest] -= 1
        if not self._holds[digest]:
            del self._holds[digest]
            self.collect(digest)

    def collect(self, digest: str) -> None:
        """Delete a digest's files soon, if nothing needs them."""
        is_needed = digest in self._holds or self._is_named(digest)
        if not is_needed and digest not in self._deletions and not self._is_closed:
            self._deletions[digest] = asyncio.create_task(self._run_deletion(digest))

    async def sweep_forever(self, is_shared: bool) -> None:
        while True:
            with contextlib.suppress(ManyloraError, OSError):  # the next sweep makes up for it
                await asyncio.wrap_future(self._thread.submit(self._files.drafts.clear_dead))
                digests = await asyncio.wrap_future(self._thread.submit(self._files.digests))
                digests = [digest for digest in digests if not self._is_named(digest)]
                if is_shared:
                    await asyncio.sleep(_GRACE_SECONDS)
                for digest in digests:
                    self.collect(digest)
            await asyncio.sleep(_SWEEP_SECONDS)

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _run_deletion(self, digest: str) -> None:
        try:
            await asyncio.wrap_future(self._thread.submit(self._delete, digest))
        except ManyloraError as error:
            logger.debug("The files of %s are not deleted yet: %s", digest, error)
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.collect, digest)
        finally:
            del self._deletions[digest]
