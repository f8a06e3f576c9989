"""Immutable versions of adapters, and what each keeps alive: its weights in the engine and its
files on disk.
"""

import asyncio
import contextlib
import functools
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from manylora.catalog.origins import Fetched, Mixed, Origin, Uploaded
from manylora.concurrency.fair_executor import FairExecutor
from manylora.errors import (
    AdapterError,
    FilesGoneError,
    ManyloraError,
    NotFoundError,
    UnavailableError,
)
from manylora.protocol import Adapter, AdapterRef, Tier
from manylora.sources.fetch import Fetcher
from manylora.sources.identity import digest_of, survey
from manylora.sources.mix import identify_mix
from manylora.sources.roots import AdapterRoots
from manylora.sources.s3 import is_s3
from manylora.sources.upload import UPLOAD, Upload
from manylora.tenancy.caller import current_caller

T = TypeVar("T")
R = TypeVar("R")

HashInEngine = Callable[[str, str], Awaitable[Mapping[str, str]]]
"""Has the engine read a name's folder. Gives the hashes of what it read, by relative path."""

_TURN_SECONDS = 0.1
_TENANT_LOADS = 4
"""In the engine at once. It reads in the order of arrival, so these are all that another tenant's
load waits for.
"""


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
    """An adapter as it was when loaded.

    It lives for as long as a name points to it or a request holds it.
    """

    adapter: Adapter
    text: T
    """What the catalog's `prepare` made for it."""
    weights: _Weights
    origin: Origin
    via: str = "source"
    """How its name came to be loaded: at "startup", at "runtime", or from a "source" on first use.
    """
    load_seconds: float
    loaded_at: float = field(default_factory=time.time)
    last_error: str | None = None
    requests: int = 0
    """How many hold it now."""
    mixes: int = 0
    """How many mixes have it as a part."""
    named: bool = True
    pinned: bool = False
    on_idle: Callable[["Version[T]"], None] = field(repr=False)

    @property
    def name(self) -> str:
        return self.adapter.ref.name

    @property
    def source(self) -> str:
        return self.origin.source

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
        keep_files: bool = False,
    ) -> None:
        self.read_ahead: HashInEngine | None = None
        self.ahead_bytes = 0
        self._keep_files = keep_files
        self._engine, self._prepare, self._fetcher, self._max_bytes = (
            engine,
            prepare,
            fetcher,
            max_bytes,
        )
        self._cache = fetcher.cache
        self._weights: dict[str, _Weights] = {}
        self._resident: dict[str, _Weights] = {}
        # A silent store must hold up neither local adapters nor another store, and no tenant
        # another.
        self._downloads = FairExecutor("manylora-downloads", threads=64, each=16)
        self._reads = FairExecutor("manylora-adapters", threads=24, each=16)
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="manylora-cleanup")
        self._looker = ThreadPoolExecutor(1, thread_name_prefix="manylora-folders")
        self._tenant_loads: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_TENANT_LOADS)
        )
        self._closed = False

    async def open(
        self, name: str, spec: str, within: AdapterRoots | None = None, fresh: bool = False
    ) -> Version[T]:
        """Fetch, identify and load what is at `spec` now.

        With `fresh`, the Hub's cache does not stand in for it.
        """
        started = time.monotonic()
        # A Path is never taken for a Hub id, as a relative one that names no folder would be.
        place = Path(spec) if within and not is_s3(spec) else spec
        fetch = functools.partial(self._fetcher.adapter, place, self._max_bytes, fresh=fresh)
        remote = is_s3(spec) or (
            not within and not await self.run(os.path.isdir, os.path.expanduser(spec))
        )
        folder = await (self._download(spec, fetch) if remote else self.run(fetch))
        origin = Fetched(spec, folder, self._fetcher, self._max_bytes, self._keep_files)
        origin.remote = remote
        return await self._load(origin, self._identify(name, origin, within), started)

    async def receive(self, name: str, fill: Callable[[Upload], None]) -> Version[T]:
        """Load the files that `fill` writes.

        It has a thread to itself, since it may wait for a client.
        """
        started = time.monotonic()
        with self._writing():
            upload = Upload(await self.run(self._cache.private_folder), self._max_bytes)

        def read() -> tuple[AdapterRef, T]:
            with self._writing():
                fill(upload)
            ref, small_files = upload.finish(name)
            return ref, self._prepare(ref, small_files)

        thread = ThreadPoolExecutor(1, "manylora-upload")
        reading = asyncio.wrap_future(thread.submit(read))
        thread.shutdown(wait=False)
        return await self._load(Uploaded(UPLOAD, upload.folder), reading, started)

    async def mix(
        self, name: str, source: str, parts: Sequence[tuple[Version[T], float]], text: T
    ) -> Version[T]:
        """Load the weighted sum of versions that the caller holds."""

        async def read() -> tuple[AdapterRef, T]:
            return identify_mix(name, [(part.adapter.ref, weight) for part, weight in parts]), text

        def release(part: Version[T]) -> None:
            part.mixes -= 1
            self.settle(part)

        leaves = {
            leaf
            for part, _ in parts
            for leaf in (part.origin.parts if isinstance(part.origin, Mixed) else [part])
        }
        for leaf in leaves:
            leaf.mixes += 1
        return await self._load(Mixed(source, leaves, release), read(), time.monotonic())

    async def is_current(self, version: Version[T]) -> bool:
        if not isinstance(origin := version.origin, Fetched):
            return True
        if not origin.remote:
            # Folders take turns on one thread: on one each, passing the GIL around takes most of
            # the time.
            look = self._looker.submit(origin.is_current)
            await asyncio.wait([found := asyncio.wrap_future(look)], timeout=_TURN_SECONDS)
            if not look.cancel():  # or else it was still behind a slow one
                return await found
        return await self._look(origin, origin.is_current)

    async def has_grown(self, version: Version[T]) -> bool:
        return isinstance(origin := version.origin, Fetched) and await self._look(
            origin, origin.has_grown
        )

    async def run(self, work: Callable[..., R], *arguments: Any) -> R:
        """For work on local files."""
        return await self._reads.run(current_caller().flow, work, *arguments)

    def fail_downloads(self, error: Exception) -> None:
        self._downloads.fail(error)

    async def has_files(self, version: Version[T]) -> bool:
        """Hold its files in the disk cache again, if they were let go.

        False if they have been evicted.
        """
        if isinstance(origin := version.origin, Fetched) and not origin.has_files:
            origin.has_files = await self.run(origin.regain_files)
        return origin.has_files

    async def reopen(self, old: Version[T]) -> Version[T]:
        """Download an evicted version again, and refuse anything but the same content."""
        ref = old.adapter.ref
        cure = (
            "Put the files back, or load the adapter again (load_inplace) to serve what is there "
            "now."
        )
        try:
            version = await self.open(ref.name, old.source)
        except NotFoundError as error:
            raise FilesGoneError(
                f"The files of adapter {ref.name!r} have vanished from {old.source}. {cure}"
            ) from error
        if version.adapter.ref.digest != ref.digest:
            self.unname(version)
            raise FilesGoneError(
                f"The files of adapter {ref.name!r} in {old.source} have changed since it was "
                f"loaded. {cure}"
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
        if version.requests or version.mixes or version not in weights.versions or self._closed:
            return
        if not version.named:
            weights.versions.remove(version)
            self._drop_if_unused(version.adapter.ref.digest)
            version.origin.close(self._threads)
        elif weights.tier == "disk" and not version.pinned:
            version.origin.rest(self._threads)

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
        self.fail_downloads(UnavailableError("The engine was shut down."))
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._looker.shutdown(wait=False)
        self._cache.close()

    async def _load(
        self, origin: Origin, reading: Awaitable[tuple[AdapterRef, T]], started: float
    ) -> Version[T]:
        try:
            ref, text = await reading
            weights = self._weights.setdefault(ref.digest, _Weights())
            weights.loading += 1  # Unloading another name meanwhile must not drop these weights.
            try:
                async with (
                    contextlib.nullcontext() if origin.was_read_ahead else self._tenant_turn()
                ):
                    adapter = await self._engine.load_adapter(ref)
                version = Version(
                    adapter=adapter,
                    text=text,
                    weights=weights,
                    origin=origin,
                    load_seconds=time.monotonic() - started,
                    on_idle=self.settle,
                )
                weights.versions.add(version)
            finally:
                weights.loading -= 1
                self._drop_if_unused(ref.digest)
        except BaseException:
            if not self._closed:
                origin.close(self._threads)
            raise
        self._note_residency(ref.digest)
        return version

    def _tenant_turn(self) -> contextlib.AbstractAsyncContextManager[None]:
        tenant = current_caller().tenant
        return self._tenant_loads[tenant] if tenant else contextlib.nullcontext()

    async def _identify(
        self, name: str, origin: Fetched, within: AdapterRoots | None
    ) -> tuple[AdapterRef, T]:
        """Hashing is most of a load, so an engine that can keep what it reads is the only one to
        hash the weights.
        """
        folder = await self.run(origin.open, within)
        if not self.read_ahead or sum(origin.sizes.values()) > self.ahead_bytes:
            return await self.run(self._survey, name, origin, {})
        try:
            async with self._tenant_turn():
                hashes = await self.read_ahead(name, str(folder))
        except AdapterError:
            # A save that is still being written is not a damaged one.
            await self.run(origin.check_unchanged)
            raise
        origin.was_read_ahead = True
        try:
            return await self.run(
                self._survey, name, origin, {folder / path: each for path, each in hashes.items()}
            )
        except ManyloraError:
            if (digest := digest_of(hashes)) not in self._weights and not self._closed:
                self._engine.drop_adapter(digest)
            raise

    def _survey(
        self, name: str, origin: Fetched, known: Mapping[Path, str]
    ) -> tuple[AdapterRef, T]:
        ref, small_files = survey(name, origin.folder, self._max_bytes, known)
        text = self._prepare(ref, small_files)
        origin.check_unchanged()
        return ref, text

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UnavailableError(
                f"Cannot keep the upload in the disk cache: {error.strerror}. Free some space, or "
                "choose another folder with --download-dir or MANYLORA_CACHE_DIR."
            ) from error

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

    async def _look(self, origin: Fetched, look: Callable[[], R]) -> R:
        return await (self._download(origin.source, look) if origin.remote else self.run(look))

    async def _download(self, spec: str, work: Callable[[], R]) -> R:
        return await self._downloads.run((current_caller().flow, is_s3(spec)), work)
