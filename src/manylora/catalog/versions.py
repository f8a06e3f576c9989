"""Loads versions of adapters, and frees their weights and files when nothing needs them."""

import asyncio
import contextlib
import functools
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from manylora.catalog.file_threads import FileThreads
from manylora.catalog.origins import Fetched, Mixed, Origin, Uploaded
from manylora.catalog.version import SharedWeights, Version
from manylora.errors import (
    AdapterError,
    ErrorText,
    FilesGoneError,
    ManyloraError,
    Name,
    NotFoundError,
    Place,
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

HashInEngine = Callable[[str, str], Awaitable[Mapping[str, str]]]
"""Has the engine read a name's folder. Gives the hashes of what it read, by relative path."""

_LOADS_PER_TENANT = 4
"""How many of a tenant's loads may be in the engine at once.

The engine reads in the order of arrival, so these are all that another tenant's load waits for.
"""


class AdapterEngine(Protocol):
    """The engine's three adapter commands. Each must be sent in the order of the calls."""

    async def load_adapter(self, ref: AdapterRef) -> Adapter: ...

    async def pin_adapter(self, adapter: Adapter, pinned: bool) -> None: ...

    def drop_adapter(self, digest: str) -> None: ...


class VersionStore(Generic[T]):
    def __init__(
        self,
        engine: AdapterEngine,
        prepare: Callable[[AdapterRef, Mapping[str, bytes]], T],
        fetcher: Fetcher,
        max_bytes: int,
        keep_files: bool = False,
    ) -> None:
        self.threads = FileThreads()
        self.read_ahead: HashInEngine | None = None
        self.read_ahead_bytes = 0
        """The size of the largest adapter that the engine may be asked to read ahead."""
        self._engine = engine
        self._prepare = prepare
        self._fetcher = fetcher
        self._max_bytes = max_bytes
        self._keep_files = keep_files
        self._cache = fetcher.cache
        self._weights: dict[str, SharedWeights] = {}
        self._resident: dict[str, SharedWeights] = {}
        """Those of the weights that are in memory, by digest."""
        self._tenant_loads: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_LOADS_PER_TENANT)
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
        remote = is_s3(spec)
        if not remote and not within:  # what is no folder is a Hub id
            remote = not await self.threads.local(os.path.isdir, os.path.expanduser(spec))
        if remote:
            folder = await self.threads.remote(spec, fetch)
        else:
            folder = await self.threads.local(fetch)
        origin = Fetched(spec, folder, self._fetcher, self._max_bytes, self._keep_files)
        origin.remote = remote
        return await self._load(origin, self._identify(name, origin, within), started)

    async def receive(self, name: str, fill: Callable[[Upload], None]) -> Version[T]:
        """Load the files that `fill` writes, which may wait for a client."""
        started = time.monotonic()
        with self._disk_errors():
            upload = Upload(await self.threads.local(self._cache.private_folder), self._max_bytes)

        def read() -> tuple[AdapterRef, T]:
            with self._disk_errors():
                fill(upload)
            ref, small_files = upload.finish(name)
            return ref, self._prepare(ref, small_files)

        reading = self.threads.start_alone(read)
        return await self._load(Uploaded(UPLOAD, upload.folder), reading, started)

    async def mix(
        self, name: str, source: str, parts: Sequence[tuple[Version[T], float]], text: T
    ) -> Version[T]:
        """Load the weighted sum of versions that the caller holds."""

        async def read() -> tuple[AdapterRef, T]:
            return identify_mix(name, [(part.adapter.ref, weight) for part, weight in parts]), text

        def release(part: Version[T]) -> None:
            part.mixes -= 1
            self.free_if_idle(part)

        leaves: set[Version[T]] = set()
        for part, _ in parts:
            if isinstance(part.origin, Mixed):
                leaves.update(part.origin.parts)
            else:
                leaves.add(part)
        for leaf in leaves:
            leaf.mixes += 1
        return await self._load(Mixed(source, leaves, release), read(), time.monotonic())

    async def is_current(self, version: Version[T]) -> bool:
        """Whether the version's source still holds the files that were read."""
        origin = version.origin
        if not isinstance(origin, Fetched):
            return True
        if origin.remote:
            return await self.threads.remote(origin.source, origin.is_current)
        return await self.threads.check_folder(origin.is_current)

    async def has_grown(self, version: Version[T]) -> bool:
        """Whether a trainer has added to the checkpoint since it was read."""
        origin = version.origin
        if not isinstance(origin, Fetched):
            return False
        if origin.remote:
            return await self.threads.remote(origin.source, origin.has_grown)
        return await self.threads.local(origin.has_grown)

    async def regain_files(self, version: Version[T]) -> bool:
        """Hold the version's files in the disk cache again. False if they have been evicted."""
        origin = version.origin
        if isinstance(origin, Fetched) and not origin.has_files:
            origin.has_files = await self.threads.local(origin.regain_files)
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
                ErrorText(
                    "The files of adapter ",
                    Name(ref.name),
                    " have vanished from ",
                    Place(old.source),
                    f". {cure}",
                )
            ) from error
        if version.adapter.ref.digest != ref.digest:
            self.unname(version)
            raise FilesGoneError(
                ErrorText(
                    "The files of adapter ",
                    Name(ref.name),
                    " in ",
                    Place(old.source),
                    f" have changed since it was loaded. {cure}",
                )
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
        """Note that no name points to the version any more."""
        version.named = False
        self.free_if_idle(version)

    def free_if_idle(self, version: Version[T]) -> None:
        """Give back whatever an idle version no longer needs."""
        weights = version.weights
        if version.requests or version.mixes or version not in weights.versions or self._closed:
            return
        if not version.named:
            weights.versions.remove(version)
            self._drop_if_unused(version.adapter.ref.digest)
            version.origin.close(self.threads.cleanup)
        elif weights.tier == "disk" and not version.pinned:
            version.origin.release_files(self.threads.cleanup)

    def set_tier(self, digest: str, tier: Tier) -> None:
        weights = self._weights.get(digest)
        if weights:
            weights.tier = tier
            self._note_residency(digest)
            for version in tuple(weights.versions):
                self.free_if_idle(version)

    def resident(self) -> list[Version[T]]:
        return [version for weights in self._resident.values() for version in weights.versions]

    def close(self) -> None:
        self._closed = True
        self.threads.close()
        self._cache.close()

    async def _load(
        self, origin: Origin, reading: Awaitable[tuple[AdapterRef, T]], started: float
    ) -> Version[T]:
        """Make a version of what `reading` identifies, or else close its origin."""
        try:
            ref, text = await reading
            version = await self._load_in_engine(origin, ref, text, started)
        except BaseException:
            if not self._closed:
                origin.close(self.threads.cleanup)
            raise
        self._note_residency(ref.digest)
        return version

    async def _load_in_engine(
        self, origin: Origin, ref: AdapterRef, text: T, started: float
    ) -> Version[T]:
        weights = self._weights.setdefault(ref.digest, SharedWeights())
        weights.loading += 1  # unloading another name meanwhile must not drop these weights
        try:
            slot = contextlib.nullcontext() if origin.was_read_ahead else self._tenant_slot()
            async with slot:
                adapter = await self._engine.load_adapter(ref)
            version = Version(
                adapter=adapter,
                text=text,
                weights=weights,
                origin=origin,
                load_seconds=time.monotonic() - started,
                on_idle=self.free_if_idle,
            )
            weights.versions.add(version)
            return version
        finally:
            weights.loading -= 1
            self._drop_if_unused(ref.digest)

    def _tenant_slot(self) -> contextlib.AbstractAsyncContextManager[None]:
        tenant = current_caller().tenant
        if tenant:
            return self._tenant_loads[tenant]
        return contextlib.nullcontext()

    async def _identify(
        self, name: str, origin: Fetched, within: AdapterRoots | None
    ) -> tuple[AdapterRef, T]:
        """Find the digest and the text settings of a folder.

        Hashing is most of a load, so an engine that can keep what it reads is the only one to hash
        the weights.
        """
        folder = await self.threads.local(origin.open, within)
        if not self.read_ahead or sum(origin.sizes.values()) > self.read_ahead_bytes:
            return await self.threads.local(self._survey, name, origin, {})
        try:
            async with self._tenant_slot():
                hashes = await self.read_ahead(name, str(folder))
        except AdapterError:
            # A save that is still being written is not a damaged one.
            await self.threads.local(origin.check_unchanged)
            raise
        origin.was_read_ahead = True
        known = {folder / path: file_hash for path, file_hash in hashes.items()}
        try:
            return await self.threads.local(self._survey, name, origin, known)
        except ManyloraError:
            digest = digest_of(hashes)
            if digest not in self._weights and not self._closed:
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
    def _disk_errors(self) -> Iterator[None]:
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
