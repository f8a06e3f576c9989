"""Where a version's files lie, and what is held so that the engine can reread them.

Methods block, unless they say otherwise. `Keeper` calls them one at a time.
"""

import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from manylora.errors import AdapterError, ManyloraError, NotFoundError, UnavailableError
from manylora.registry.registry import Registry
from manylora.sources.backup import Backup
from manylora.sources.cache import DiskCache
from manylora.sources.fetch import Download, Fetcher
from manylora.sources.identity import changed_while_read, file_sizes, stamp
from manylora.sources.spec import Source
from manylora.sources.tree import LocalTree


class Origin:
    has_files = True
    """False from when the version is evicted until its files are held again."""
    releases_files = False
    """Whether there is anything to give up when the version is evicted."""
    was_read_ahead = False
    """Whether the engine has read the files already, so that the load need not queue again."""
    size = 0

    def regain_files(self) -> bool:
        """Hold the files again. Return False if they are no longer there."""
        return True

    def release_files(self) -> None:
        """Let go of the files, which nothing reads for now."""

    def close(self) -> None:
        """Give up the files, which nothing will read again."""
        if self.has_files:
            self.release_files()

    def after_close(self) -> None:
        """Do the part of closing that belongs on the event loop. This does not block."""


class Cached(Origin):
    """A folder in the disk cache, which may evict it once it is released."""

    releases_files = True

    def __init__(self, folder: Path, size: int, cache: DiskCache) -> None:
        self.folder = folder
        self.size = size
        self._cache = cache

    def regain_files(self) -> bool:
        return self._cache.reacquire(self.folder)

    def release_files(self) -> None:
        self._cache.release(self.folder)


class Fetched(Cached):
    """A folder of the user's own, or a download from the Hub or S3."""

    def __init__(
        self, source: Source, download: Download, fetcher: Fetcher, max_bytes: int
    ) -> None:
        super().__init__(download.folder, 0, fetcher.cache)
        self.source = source
        self.location = download.location
        self.backup: Backup | None = None
        self.releases_files = fetcher.cache.owns(self.folder)
        self._state = download.state
        self._fetcher = fetcher
        self._max_bytes = max_bytes
        self._is_kept = False
        self._stamp = 0
        self._weights_file = ""
        self._weights_mark: object = None

    def open(self, *, keep: bool, back_up: bool) -> None:
        """Note how the files are, before they are read.

        With `keep`, the disk cache holds them until they are unloaded. With `back_up`, a folder of
        the user's can be restored for as long as its weights are in memory.
        """
        self._stamp = stamp(self.folder)
        sizes = file_sizes(self.folder)
        self.size = sum(sizes.values())
        if keep:
            self._is_kept = True
            self.releases_files = False
            if not self.source.is_remote:
                self.folder = self._fetcher.copy(self.folder, self._max_bytes)
        elif back_up and not self.releases_files and not self.source.is_remote:
            self.releases_files = True
            self._back_up(sizes)

    def check_unchanged(self) -> None:
        if not self._cache.owns(self.folder) and stamp(self.folder) != self._stamp:
            raise changed_while_read(self.folder)

    def is_current(self) -> bool:
        """Whether the source, as it was written, still leads to the files that were read."""
        try:
            folder = self._fetcher.adapter(
                self.source.place, self._max_bytes, quiet=True, fresh=True
            )
        except (NotFoundError, AdapterError):
            if self._is_kept:
                return True
            raise
        try:
            return stamp(folder) == self._stamp
        finally:
            self._cache.release(folder)

    def has_same_weights(self) -> bool:
        """Make a quick guess at `is_intact`, for a folder with a backup."""
        try:
            return self._mark_weights() == self._weights_mark
        except ManyloraError:
            return False

    def is_intact(self) -> bool:
        """Whether the files are still as they were read, in the place where they were found."""
        try:
            if self._state is None:
                return stamp(self.folder) == self._stamp
            state = self._fetcher.save_state(self.source.place)
            return state is not None and state.files == self._state.files
        except UnavailableError:
            return self.source.is_remote  # a mount says so of a file that was deleted elsewhere
        except ManyloraError:
            return False

    def regain_files(self) -> bool:
        if self._cache.owns(self.folder):
            return super().regain_files()
        self.release_files()
        try:
            self._back_up(file_sizes(self.folder))
        except ManyloraError:
            return False
        if not self.is_intact():
            self.release_files()
        return self.backup is not None

    def release_files(self) -> None:
        super().release_files()
        if self.backup:
            self.backup.close()
            self.backup = None
            self._weights_mark = None

    def close(self) -> None:
        if self.has_files or self.backup:
            self.release_files()

    def _back_up(self, sizes: Mapping[str, int]) -> None:
        self._weights_file = list(sizes)[-1]  # `file_sizes` lists it last
        self._weights_mark = self._mark_weights()
        self.backup = Backup(self.folder, sizes)

    def _mark_weights(self) -> object:
        return LocalTree(self.folder).mark(self._weights_file)


class Stored(Origin):
    """The registry's copy. Whoever makes this has asked the registry's collector to hold it."""

    def __init__(self, digest: str, size: int, folder: Path, registry: Registry) -> None:
        self.folder = folder
        self.size = size
        self.releases_files = registry.files.is_remote
        self._digest = digest
        self._registry = registry

    def regain_files(self) -> bool:
        try:
            self._registry.files.fetch(self._digest, self.size)
        except NotFoundError:
            return False
        return True

    def release_files(self) -> None:
        self._registry.files.release(self.folder)

    def after_close(self) -> None:
        self._registry.collector.release(self._digest)


class Pushed(Origin):
    """A private folder that a Python caller's tensors were written to, which is the only copy."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class Mixed(Origin):
    """Other versions, which it keeps alive even when their names are unloaded or swapped."""

    def __init__(self, parts: Collection[Any], release: Callable[[Any], None]) -> None:
        self.parts = parts
        self._release = release

    def after_close(self) -> None:
        for part in self.parts:
            self._release(part)
