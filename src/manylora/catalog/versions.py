"""Immutable versions of adapters, and what each keeps alive: its weights in the engine and its files on disk."""

import asyncio
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from manylora.errors import AdapterError, NotFoundError
from manylora.protocol import Adapter, AdapterRef, Tier
from manylora.sources.fetch import Fetcher
from manylora.sources.identity import stamp, survey
from manylora.sources.roots import AdapterRoots
from manylora.sources.s3 import is_s3

T = TypeVar("T")
R = TypeVar("R")

_TURN_SECONDS = 0.1


class AdapterEngine(Protocol):
    """The engine's three adapter commands. Each must be sent in the order of the calls."""

    async def load_adapter(self, ref: AdapterRef) -> Adapter: ...

    async def pin_adapter(self, adapter: Adapter, pinned: bool) -> None: ...

    def drop_adapter(self, digest: str) -> None: ...


@dataclass(slots=True)
class _Weights:
    """One digest in the engine, which several names may share."""

    versions: set["Version"] = field(default_factory=set)
    loading: int = 0
    pins: int = 0
    tier: Tier = "host"


@dataclass(eq=False, slots=True, kw_only=True)
class Version(Generic[T]):
    """An adapter as it was when loaded. It lives for as long as a name points to it or a request holds it."""

    adapter: Adapter
    text: T
    """What the catalog's `prepare` made for it."""
    weights: _Weights
    source: str
    via: str = "source"
    """How its name came to be loaded: at "startup", at "runtime", or from a "source" on first use."""
    remote: bool
    stamp: int
    load_seconds: float
    loaded_at: float = field(default_factory=time.time)
    last_error: str | None = None
    requests: int = 0
    """How many hold it now."""
    named: bool = True
    pinned: bool = False
    has_files: bool = True
    """False while the disk cache is free to evict them."""
    on_idle: Callable[["Version[T]"], None] = field(repr=False)

    @property
    def name(self) -> str:
        return self.adapter.ref.name

    @property
    def tier(self) -> Tier:
        return self.weights.tier

    def retain(self) -> "Version[T]":
        self.requests += 1
        return self

    def release(self) -> None:
        if not self.requests:
            raise RuntimeError(f"Adapter {self.name!r} was released more often than it was held.")
        self.requests -= 1
        if not self.requests:
            self.on_idle(self)


class Versions(Generic[T]):
    def __init__(
        self,
        engine: AdapterEngine,
        prepare: Callable[[AdapterRef, Mapping[str, bytes]], T],
        fetcher: Fetcher,
        max_bytes: int,
    ) -> None:
        self._engine, self._prepare, self._fetcher, self._max_bytes = engine, prepare, fetcher, max_bytes
        self._cache = fetcher.cache
        self._weights: dict[str, _Weights] = {}
        self._resident: dict[str, _Weights] = {}
        # Slow downloads must not fill the loop's own threads, which also tokenize.
        self._threads = ThreadPoolExecutor(16, thread_name_prefix="manylora-adapters")
        self._looker = ThreadPoolExecutor(1, thread_name_prefix="manylora-folders")
        self._closed = False

    async def open(self, name: str, spec: str, within: AdapterRoots | None = None) -> Version[T]:
        """Fetch, identify and load what is at `spec` now."""
        started = time.monotonic()
        # A Path is never taken for a Hub id, as a relative one that names no folder would be.
        place = Path(spec) if within and not is_s3(spec) else spec
        folder = await self._run(self._fetcher.adapter, place, self._max_bytes)
        try:
            ref, text, mark = await self._run(self._read, name, folder, within)
            remote = not await self._run(os.path.isdir, os.path.expanduser(spec))
            weights = self._weights.setdefault(ref.digest, _Weights())
            weights.loading += 1  # Unloading another name meanwhile must not drop these weights.
            try:
                version = Version(
                    adapter=await self._engine.load_adapter(ref),
                    text=text,
                    weights=weights,
                    source=spec,
                    remote=remote,
                    stamp=mark,
                    load_seconds=time.monotonic() - started,
                    on_idle=self.settle,
                )
                weights.versions.add(version)
            finally:
                weights.loading -= 1
                self._drop_if_unused(ref.digest)
        except BaseException:
            self._release_files(folder)
            raise
        self._note_residency(ref.digest)
        return version

    async def is_current(self, version: Version[T]) -> bool:
        """Whether its source still holds the files that it was made from. Nothing is hashed."""

        def current_stamp() -> int:
            folder = self._fetcher.adapter(version.source, self._max_bytes, quiet=True)
            try:
                return stamp(folder)
            finally:
                self._cache.release(folder)

        if not version.remote:
            # Folders take turns on one thread: on one each, passing the GIL around takes most of the time.
            look = self._looker.submit(current_stamp)
            await asyncio.wait([found := asyncio.wrap_future(look)], timeout=_TURN_SECONDS)
            if not look.cancel():  # or else it was still behind a slow one
                return await found == version.stamp
        return await asyncio.to_thread(current_stamp) == version.stamp

    async def regain_files(self, version: Version[T]) -> bool:
        """Hold its files in the disk cache again. False if they have been evicted."""
        version.has_files = await asyncio.to_thread(self._cache.reacquire, Path(version.adapter.ref.path))
        return version.has_files

    async def reopen(self, old: Version[T]) -> Version[T]:
        """Download an evicted version again, and refuse anything but the same content."""
        ref = old.adapter.ref
        cure = "Put the files back, or load the adapter again (load_inplace) to serve what is there now."
        try:
            version = await self.open(ref.name, old.source)
        except NotFoundError as error:
            raise AdapterError(f"The files of adapter {ref.name!r} have vanished from {old.source}. {cure}") from error
        if version.adapter.ref.digest != ref.digest:
            self.unname(version)
            raise AdapterError(
                f"The files of adapter {ref.name!r} in {old.source} have changed since it was loaded. {cure}"
            )
        version.via = old.via
        return version

    async def pin(self, version: Version[T], pinned: bool) -> None:
        if version.pinned == pinned:
            return
        weights = version.weights
        version.pinned = pinned
        weights.pins += 1 if pinned else -1
        if pinned:
            try:
                await self._engine.pin_adapter(version.adapter, True)
            except BaseException:
                version.pinned = False
                weights.pins -= 1
                raise
        elif not weights.pins:
            await self._engine.pin_adapter(version.adapter, False)

    def unname(self, version: Version[T]) -> None:
        version.named = False
        self.settle(version)

    def settle(self, version: Version[T]) -> None:
        """Give back whatever an idle version no longer needs."""
        weights = version.weights
        if version.requests or version not in weights.versions:
            return
        folder = Path(version.adapter.ref.path)
        needs_files = version.named and (version.pinned or weights.tier != "disk")
        if version.has_files and not needs_files and self._cache.owns(folder):
            version.has_files = False
            self._release_files(folder)
        if not version.named:
            weights.versions.remove(version)
            self._drop_if_unused(version.adapter.ref.digest)

    def set_tier(self, digest: str, tier: Tier) -> None:
        if weights := self._weights.get(digest):
            weights.tier = tier
            self._note_residency(digest)
            for version in tuple(weights.versions):
                self.settle(version)

    def resident(self) -> list[Version[T]]:
        return [version for weights in self._resident.values() for version in weights.versions]

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._looker.shutdown(wait=False)
        self._cache.close()

    def _read(self, name: str, folder: Path, within: AdapterRoots | None) -> tuple[AdapterRef, T, int]:
        if within and not self._cache.owns(folder):
            within.check_files(folder)
        mark = stamp(folder)
        ref, small_files = survey(name, folder, self._max_bytes)
        text = self._prepare(ref, small_files)
        if stamp(folder) != mark:
            raise AdapterError(f"The files in {folder} changed while they were read. Try again once they are written.")
        return ref, text, mark

    def _note_residency(self, digest: str) -> None:
        weights = self._weights[digest]
        if weights.tier == "disk":
            self._resident.pop(digest, None)
        else:
            self._resident[digest] = weights

    def _drop_if_unused(self, digest: str) -> None:
        weights = self._weights[digest]
        if not weights.versions and not weights.loading:
            del self._weights[digest]
            self._resident.pop(digest, None)
            if not self._closed:
                self._engine.drop_adapter(digest)

    def _release_files(self, folder: Path) -> None:
        if self._cache.owns(folder) and not self._closed:
            self._threads.submit(self._cache.release, folder)

    async def _run(self, work: Callable[..., R], *arguments: Any) -> R:
        return await asyncio.wrap_future(self._threads.submit(work, *arguments))
