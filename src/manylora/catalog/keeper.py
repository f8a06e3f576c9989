"""Sees to it that the weights in memory are never the last of a version.

A user's folder has a backup for as long as its weights are in memory. If the folder changes or
goes, the backup is saved: to the registry if that knows the version, or else to the disk cache.
"""

import asyncio
import contextlib
import logging
import shutil
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from manylora.catalog.file_threads import FileThreads
from manylora.catalog.keyed_queue import KeyedQueue
from manylora.catalog.origins import Cached, Fetched, Origin, Stored
from manylora.catalog.version import Version
from manylora.errors import (
    AdapterError,
    ErrorText,
    GoneError,
    ManyloraError,
    Name,
    Place,
    UnavailableError,
)
from manylora.registry.files import storage_errors
from manylora.registry.registry import Registry
from manylora.sources.backup import copy_files
from manylora.sources.cache import DiskCache
from manylora.sources.identity import file_sizes, identify

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 2.0
"""How often folders with a backup are looked at. One that has changed is saved at the second look,
since a trainer that saves over a folder loads it again at once.
"""
_SECONDS_PER_FOLDER = 0.005
"""Thousands of folders are looked at less often, so that it takes under 1% of a core."""
SETTLED_SECONDS = 10.0
"""Weights that are swapped or evicted sooner than this are not worth a temporary copy."""
_RETRY_SECONDS = 30.0
_STOP_SECONDS = 5.0
"""How long a stop waits for buckets to say whether they still have their versions."""
_FLOW = "(keeper)"
"""Its work takes turns with the tenants' as that of one more."""


@dataclass(slots=True)
class _Watch:
    copy_at: float | None
    """When to make its temporary copy. None once that has been asked for."""
    has_changed: bool = False
    """Whether the last look found other weights."""


class Keeper:
    def __init__(self, registry: Registry, cache: DiskCache, threads: FileThreads) -> None:
        self.registry = registry
        self._cache = cache
        self._threads = threads
        self._queue = KeyedQueue()
        self._watched: dict[Version, _Watch] = {}
        """The versions with a backup."""
        self._in_cache: list[Version] = []
        """Those whose last copy is held in the disk cache, the oldest first."""
        self._markings: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, version: Version) -> None:
        origin = version.origin
        if not isinstance(origin, Fetched) or not origin.backup:
            return
        self._watched[version] = _Watch(time.monotonic() + SETTLED_SECONDS)
        if origin.backup.needs_copies:
            self._queue.submit(version, partial(self._make_copies, version))
        if self._timer is None:
            self._look_later()

    def copy_soon(self, version: Version) -> None:
        """Guard a version against being written over in place. Such copies are made one by one."""
        if version in self._watched:
            self._watched[version].copy_at = None
            copy = partial(self._make_copies, version)
            self._queue.submit("copies", partial(self._queue.run, version, copy))

    def release(self, version: Version) -> None:
        """Let go of the files of a version that has been evicted."""
        origin = version.origin
        if origin.releases_files and origin.has_files:
            origin.has_files = False
            self._queue.submit(version, partial(self._release, version, origin))

    async def regain(self, version: Version, flow: str) -> bool:
        """Hold an evicted version's files again. Return False if they are no longer there."""

        async def work() -> bool:
            if version in self._watched:  # so saving it has failed
                await self._save_if_changed(version)
            origin = version.origin
            if not origin.has_files and version in version.weights.versions:
                if isinstance(origin, Stored):  # this may download them
                    origin.has_files = await self._threads.stored(flow, origin.regain_files)
                else:
                    origin.has_files = await self._threads.local(flow, origin.regain_files)
                self.watch(version)
            return origin.has_files

        return version.origin.has_files or await self._queue.run(version, work)

    async def store(self, version: Version) -> None:
        """Copy the files of a version that the caller holds into the registry."""
        await self._queue.run(version, partial(self._store, version))

    async def cached_copy(self, version: Version) -> Cached:
        """Copy a version's files to the disk cache, which keeps them until they are closed."""
        size = version.origin.size
        key = f"saved: {version.digest}"
        fill = partial(_copy_checked, version)
        folder = await self._threads.local(_FLOW, self._cache.acquire, key, size, fill)
        origin = Cached(folder, size, self._cache)
        origin.releases_files = False
        return origin

    @contextlib.asynccontextmanager
    async def files_of(self, version: Version) -> AsyncIterator[Path]:
        """Lend a folder that is known to have the files of a version that the caller holds."""
        if isinstance(version.origin, Stored):
            yield version.origin.folder
            return
        copy = partial(self._threads.local, _FLOW, _copy_to_draft, version, self._cache)
        draft = await self._queue.run(version, copy)
        try:
            yield draft
        finally:
            await self._threads.local(_FLOW, shutil.rmtree, draft, True)

    def close(self, version: Version) -> None:
        """Give up the files of a version that nothing will use again."""
        self._queue.submit(version, partial(self._close, version))

    async def close_origin(self, origin: Origin) -> None:
        try:
            await self._threads.local(_FLOW, origin.close)
        finally:
            origin.after_close()

    async def save_changed(self, versions: Iterable[Version]) -> None:
        """Save the registered versions whose files have changed, since the process will end."""
        local = []
        remote = []
        for version in filter(self._is_registered, versions):
            if version in self._watched or version in self._in_cache:
                local.append(self._save_soon(version))
            elif version.origin.has_files:
                remote.append(self._save_soon(version))
        await asyncio.gather(*local, return_exceptions=True)
        if remote:
            await asyncio.wait(remote, timeout=_STOP_SECONDS)
        await asyncio.gather(*self._markings, return_exceptions=True)

    def stop(self) -> None:
        """Close every backup. This blocks."""
        if self._timer:
            self._timer.cancel()
        self._in_cache.clear()
        while self._watched:
            version, _ = self._watched.popitem()
            version.origin.release_files()

    def _is_registered(self, version: Version) -> bool:
        record = self.registry.index.record(version.name)
        if record.targets:  # an alias may lend a version under its own name
            return self.registry.index.has_digest(version.digest)
        return record.version(version.digest) is not None

    def _save_soon(self, version: Version) -> asyncio.Task[bool]:
        return self._queue.submit(version, partial(self._try_save, version))

    def _look_later(self) -> None:
        seconds = max(_LOOK_SECONDS, _SECONDS_PER_FOLDER * len(self._watched))
        self._timer = asyncio.get_running_loop().call_later(
            seconds, self._queue.submit, None, self._look
        )

    async def _look(self) -> None:
        try:
            changed = await self._threads.local(_FLOW, _with_other_weights, list(self._watched))
            now = time.monotonic()
            for version, watch in self._watched.items():
                if version in changed:
                    if watch.has_changed and not self._queue.is_busy(version):
                        self._save_soon(version)
                elif watch.copy_at and now >= watch.copy_at and self._is_registered(version):
                    self.copy_soon(version)
                watch.has_changed = version in changed
        finally:
            self._timer = None
            if self._watched:
                self._look_later()

    async def _make_copies(self, version: Version) -> None:
        origin = version.origin
        if not isinstance(origin, Fetched) or not origin.backup:
            return
        copied = [each for each, watch in self._watched.items() if watch.copy_at is None]
        try:
            if origin.backup.needs_copies or await self._have_room(copied):
                copy = partial(origin.backup.make_copies, self._cache.private_folder)
                await self._threads.local(_FLOW, copy)
        except OSError as error:
            logger.warning("%s has no copy, so leave it as it is: %s", origin.folder, error)

    async def _have_room(self, versions: Iterable[Version]) -> bool:
        """Whether copies of these versions take no more of the cache's disk than is still free."""
        size = sum(version.origin.size for version in versions)
        return size <= await self._threads.local(_FLOW, self._cache.free_bytes)

    async def _release(self, version: Version, origin: Origin) -> None:
        if version.origin is origin and await self._try_save(version) and version.origin is origin:
            self._watched.pop(version, None)
            await self._threads.local(_FLOW, origin.release_files)

    async def _close(self, version: Version) -> None:
        self._forget(version)
        await self.close_origin(version.origin)

    def _forget(self, version: Version) -> None:
        self._watched.pop(version, None)
        if version in self._in_cache:
            self._in_cache.remove(version)

    async def _try_save(self, version: Version) -> bool:
        """Return False if the version needs saving, and that must be tried again."""
        try:
            await self._save_if_changed(version)
        except UnavailableError as error:
            logger.debug("Adapter %r is not saved yet: %s", version.name, error)
            return version not in self._watched
        return True

    async def _save_if_changed(self, version: Version) -> None:
        if not version.named or not await self._needs_saving(version):
            return
        try:
            if self._is_registered(version):
                await self._store_and_record(version)
            else:
                await self._move_to_cache(version)
        except GoneError as error:
            logger.warning("%s", error)
            self._forget(version)

    async def _needs_saving(self, version: Version) -> bool:
        origin = version.origin
        if not isinstance(origin, Fetched):
            return version in self._in_cache
        if origin.backup:
            return not await self._threads.local(_FLOW, origin.is_intact)
        if self._is_registered(version) and self._cache.owns(origin.folder):
            return not await self._threads.remote(_FLOW, origin.source, origin.is_intact)
        return False

    async def _store_and_record(self, version: Version) -> None:
        try:
            await self._store(version)
        except UnavailableError as error:
            logger.warning("Adapter %r is not in the registry yet. %s", version.name, error)
            await self._move_to_cache(version)
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._save_soon, version)
            return
        logger.info("Saved adapter %r in the registry, as its files have changed.", version.name)
        # Requests may be waiting for this turn to end, and none may wait for the database.
        marking = asyncio.create_task(self._mark_stored(version))
        self._markings.add(marking)
        marking.add_done_callback(self._markings.discard)

    async def _mark_stored(self, version: Version) -> None:
        with contextlib.suppress(ManyloraError):  # files are found by their digest even so
            await self.registry.mark_stored(version.name, version.digest)

    async def _store(self, version: Version) -> None:
        if isinstance(version.origin, Stored):
            return
        registry = self.registry
        size = version.origin.size

        def copy() -> Path:
            draft = _copy_to_draft(version, registry.files.drafts)
            try:
                folder = registry.files.place(version.digest, size, draft)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            try:
                registry.files.sync(version.digest, folder)
            except ManyloraError:
                registry.files.release(folder)
                raise
            return folder

        await registry.create()
        await registry.collector.hold(version.digest)
        try:
            folder = await self._threads.stored(_FLOW, copy)
        except BaseException:
            registry.collector.release(version.digest)
            raise
        await self._move(version, Stored(version.digest, size, folder, registry))

    async def _move_to_cache(self, version: Version) -> None:
        if version in self._in_cache:
            return
        await self._move(version, await self.cached_copy(version))
        self._in_cache.append(version)
        logger.info("Saved adapter %r in the disk cache, as its files have changed.", version.name)
        # A trainer that deletes a checkpoint at each step must not fill the disk.
        while not await self._have_room(self._in_cache) and self._in_cache:
            oldest = self._in_cache.pop(0)
            logger.warning("The disk is filling, so the cache may evict %r.", oldest.name)
            oldest.origin.releases_files = True
            oldest.on_idle(oldest)

    async def _move(self, version: Version, origin: Cached | Stored) -> None:
        """Have later requests name the files' new place to the engine."""
        old = version.origin
        ref = replace(version.adapter.ref, path=str(origin.folder))
        version.adapter = replace(version.adapter, ref=ref)
        version.origin = origin
        self._forget(version)
        await self._threads.local(_FLOW, old.release_files)
        version.on_idle(version)


def _with_other_weights(versions: Sequence[Version]) -> set[Version]:
    changed = set()
    for version in versions:
        origin = version.origin
        if isinstance(origin, Fetched) and not origin.has_same_weights():
            changed.add(version)
    return changed


def _copy_to_draft(version: Version, drafts: DiskCache) -> Path:
    with storage_errors():
        draft = drafts.private_folder()
        try:
            _copy_checked(version, draft)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
    return draft


def _copy_checked(version: Version, target: Path) -> None:
    """Copy a version's files, from its backup if it has one. Raises GoneError for other files."""
    origin = version.origin
    folder = Path(version.adapter.ref.path)
    with contextlib.suppress(FileNotFoundError, AdapterError):
        if isinstance(origin, Fetched) and origin.backup:
            origin.backup.restore(target)
        else:
            copy_files(folder, file_sizes(folder), target)
        if identify(version.name, target, origin.size).digest == version.digest:
            return
    raise GoneError(
        ErrorText(
            "The files of adapter ",
            Name(version.name),
            " in ",
            Place(folder),
            " have been written over or lost, so this version is only in memory.",
        )
    )
