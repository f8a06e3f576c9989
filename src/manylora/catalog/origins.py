"""Where a version's content comes from, and what is kept so that the engine can reread it."""

import contextlib
import shutil
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from manylora.errors import AdapterError, NotFoundError
from manylora.sources.fetch import Fetcher
from manylora.sources.identity import changed_while_read, file_sizes, stamp
from manylora.sources.roots import AdapterRoots


class Origin:
    """Content that was handed to us, and so cannot change or be fetched again."""

    remote = False
    has_files = True
    """False while the disk cache is free to evict the files."""
    was_read_ahead = False
    """Whether the engine has read the files already, so that the load need not queue again."""

    def __init__(self, source: str) -> None:
        self.source = source

    def release_files(self, threads: Executor) -> None:
        """Let the disk cache evict the files, which nothing reads for now."""

    def close(self, threads: Executor) -> None:
        """Give up the files, which nothing will read again."""


class Fetched(Origin):
    """A folder: the user's own, or a download from the Hub or S3.

    All methods but `release_files` and `close` block.
    """

    def __init__(
        self, source: str, folder: Path, fetcher: Fetcher, max_bytes: int, kept: bool = False
    ) -> None:
        """With `kept`, the disk cache holds the files until they are unloaded, whatever becomes of
        the source.
        """
        super().__init__(source)
        self.folder = folder
        self._fetcher = fetcher
        self._max_bytes = max_bytes
        self._kept = kept
        self.stamp = 0
        self.sizes: dict[str, int] = {}
        self.written_at = 0.0

    def open(self, within: AdapterRoots | None) -> Path:
        """Note how the files are before they are read. Returns where to read them."""
        if within and not self._fetcher.cache.owns(self.folder):
            within.check_files(self.folder)
        self.stamp = stamp(self.folder)
        self.sizes = file_sizes(self.folder)
        with contextlib.suppress(OSError):  # reading it explains why
            self.written_at = self.folder.stat().st_ctime
        if self._is_copy:
            self.folder = self._fetcher.copy(self.folder, self._max_bytes)
        return self.folder.absolute()

    def check_unchanged(self) -> None:
        if not self._is_copy and stamp(self.folder) != self.stamp:
            raise changed_while_read(self.folder)

    @property
    def _is_copy(self) -> bool:
        return self._kept and not self.remote

    def is_current(self) -> bool:
        """Whether the source still holds the files that were read. Nothing is hashed."""
        try:
            folder = self._fetcher.adapter(self.source, self._max_bytes, quiet=True, fresh=True)
        except (NotFoundError, AdapterError):
            if self._kept:
                return True
            raise
        try:
            return stamp(folder) == self.stamp
        finally:
            self._fetcher.cache.release(folder)

    def has_grown(self) -> bool:
        """Whether the source has the same weights as were read, with more or longer other files."""
        try:
            now = self._fetcher.sizes(self.source if self.remote else Path(self.source))
        except (NotFoundError, AdapterError):
            return False
        weights_file = list(self.sizes)[-1]  # `file_sizes` lists it last
        none_shrank = all(now.get(name, -1) >= size for name, size in self.sizes.items())
        return now != self.sizes and none_shrank and now[weights_file] == self.sizes[weights_file]

    def regain_files(self) -> bool:
        """Hold the files in the disk cache again. False if they have been evicted."""
        return self._fetcher.cache.reacquire(self.folder)

    def release_files(self, threads: Executor) -> None:
        if not self._kept:
            self.close(threads)

    def close(self, threads: Executor) -> None:
        if self.has_files and self._fetcher.cache.owns(self.folder):
            self.has_files = False
            threads.submit(self._fetcher.cache.release, self.folder)


class Uploaded(Origin):
    """A private folder, which is the only copy."""

    def __init__(self, source: str, folder: Path) -> None:
        super().__init__(source)
        self._folder = folder

    def close(self, threads: Executor) -> None:
        threads.submit(shutil.rmtree, self._folder, ignore_errors=True)


class Mixed(Origin):
    """Other versions, which it keeps alive even when their names are unloaded or swapped."""

    def __init__(self, source: str, parts: Collection[Any], release: Callable[[Any], None]) -> None:
        super().__init__(source)
        self.parts = parts
        self._release = release

    def close(self, threads: Executor) -> None:
        for part in self.parts:
            self._release(part)
