"""Loads versions of adapters, and frees their weights and files when nothing needs them."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

from manylora.catalog.file_threads import FileThreads
from manylora.catalog.keeper import Keeper
from manylora.catalog.origins import Fetched, Mixed, Origin, Pushed, Stored
from manylora.catalog.version import SharedWeights, Version
from manylora.errors import (
    AdapterError,
    ErrorText,
    ManyloraError,
    Name,
    NotFoundError,
    Place,
    SourceError,
    UnavailableError,
)
from manylora.protocol import Adapter, AdapterRef, Tier
from manylora.registry.files import storage_errors
from manylora.registry.records import VersionRecord
from manylora.registry.registry import Registry
from manylora.registry.uploads import Received
from manylora.signals.logs import log_fields
from manylora.sources.fetch import Fetcher
from manylora.sources.identity import digest_of, survey
from manylora.sources.layout import TOKENIZER_FILES
from manylora.sources.mix import identify_mix
from manylora.sources.spec import Source
from manylora.sources.upload import Upload
from manylora.tenancy.caller import OPERATOR, Caller

logger = logging.getLogger(__name__)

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


class _Identified(NamedTuple, Generic[T]):
    ref: AdapterRef
    text: T
    text_sizes: Mapping[Hashable, int]


class VersionStore(Generic[T]):
    """Each version that it makes counts as named until it is given to `unname`."""

    def __init__(
        self,
        engine: AdapterEngine,
        prepare: Callable[[AdapterRef, Mapping[str, bytes]], T],
        same_text: Callable[[T, T], bool],
        fetcher: Fetcher,
        max_bytes: int,
    ) -> None:
        self.threads = FileThreads()
        self.fetcher = fetcher
        self.max_bytes = max_bytes
        self.keeper = Keeper(Registry.transient(fetcher.cache), fetcher.cache, self.threads)
        self.read_ahead: HashInEngine | None = None
        self.read_ahead_bytes = 0
        """The size of the largest adapter that the engine may be asked to read ahead."""
        self._engine = engine
        self._prepare = prepare
        self._same_text = same_text
        self._weights: dict[str, SharedWeights] = {}
        self._resident: dict[str, SharedWeights] = {}
        """Those of the weights that are in memory, by digest."""
        self._tenant_loads: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_LOADS_PER_TENANT)
        )
        self._closed = False

    async def open(
        self,
        caller: Caller,
        name: str,
        source: Source,
        *,
        check: Callable[[Path], None] | None = None,
        fresh: bool = False,
        keep: bool = False,
        back_up: bool = True,
    ) -> Version[T]:
        """Fetch, identify and load what is at `source` now.

        `check` may refuse a user's folder before it is read. With `fresh`, the Hub's cache does
        not stand in for the Hub. `keep` and `back_up` are as for `Fetched.open`.
        """
        started = time.monotonic()
        origin = await self._fetch(caller, source, fresh)

        def open_files() -> None:
            if check and not source.is_remote:
                check(origin.folder)
            origin.open(keep=keep, back_up=back_up)

        async def identify() -> _Identified[T]:
            await self.threads.local(caller.flow, open_files)
            return await self._identify(caller, name, origin)

        return await self._load(caller, origin, identify(), started)

    async def reopen(self, caller: Caller, name: str, source: Source, digest: str) -> Version[T]:
        """Load a version from where it once was. Raises NotFoundError if it is there no more."""
        started = time.monotonic()
        with _as_missing():
            origin = await self._fetch(caller, source, fresh=False)

        def identify() -> _Identified[T]:
            with _as_missing():
                origin.open(keep=False, back_up=True)
            identified = self._survey_for(name, origin.folder, digest)
            origin.check_unchanged()
            return identified

        return await self._load(caller, origin, self.threads.local(caller.flow, identify), started)

    async def open_stored(self, caller: Caller, name: str, record: VersionRecord) -> Version[T]:
        """Load the registry's copy of a version. Raises NotFoundError if it has none."""
        started = time.monotonic()
        origin = await self._hold_stored(caller, record)
        identify = partial(self._survey_for, name, origin.folder, record.digest)
        return await self._load(caller, origin, self.threads.local(caller.flow, identify), started)

    async def open_received(self, caller: Caller, received: Received) -> Version[T]:
        """Load an upload, which was hashed as it arrived."""
        started = time.monotonic()
        origin = await self._hold_stored(caller, received.version)
        prepare = partial(self._with_text, received.ref, received.small_files)
        return await self._load(caller, origin, self.threads.local(caller.flow, prepare), started)

    async def open_pushed(self, name: str, fill: Callable[[Upload], None]) -> Version[T]:
        """Load the files that `fill` writes, on a thread."""
        started = time.monotonic()
        with storage_errors():
            folder = await self.threads.local(OPERATOR.flow, self.fetcher.cache.private_folder)

        def write() -> _Identified[T]:
            upload = Upload(folder, self.max_bytes)
            with storage_errors():
                fill(upload)
            return self._with_text(*upload.finish(name))

        writing = self.threads.local(OPERATOR.flow, write)
        return await self._load(OPERATOR, Pushed(folder), writing, started)

    async def open_copy(self, version: Version[T]) -> Version[T]:
        """Load a copy of a version that the caller holds, which its folder's fate cannot reach."""
        origin = await self.keeper.cached_copy(version)

        async def identify() -> _Identified[T]:
            ref = replace(version.adapter.ref, path=str(origin.folder))
            return _Identified(ref, version.text, {})

        return await self._load(OPERATOR, origin, identify(), time.monotonic())

    async def mix(
        self, caller: Caller, name: str, parts: Sequence[tuple[Version[T], float]]
    ) -> Version[T]:
        """Load the weighted sum of versions that the caller holds."""
        first = parts[0][0]
        for part, _ in parts:
            if not self._same_text(first.text, part.text):
                raise _different_texts(name, first, part)

        async def identify() -> _Identified[T]:
            ref = identify_mix(name, [(part.adapter.ref, weight) for part, weight in parts])
            return _Identified(ref, first.text, {})

        def release(leaf: Version[T]) -> None:
            leaf.mixes -= 1
            self.free_if_idle(leaf)

        leaves = {leaf for part, _ in parts for leaf in leaves_of(part)}
        for leaf in leaves:
            leaf.mixes += 1
        return await self._load(caller, Mixed(leaves, release), identify(), time.monotonic())

    async def pin(self, version: Version[T]) -> None:
        """Keep a version on the device until as many calls to `unpin`."""
        version.pins += 1
        version.weights.pins += 1
        try:
            await self._engine.pin_adapter(version.adapter, True)
        except BaseException:
            version.pins -= 1
            version.weights.pins -= 1
            self.free_if_idle(version)
            raise

    async def unpin(self, version: Version[T]) -> None:
        version.weights.pins -= 1
        try:
            if not version.weights.pins:
                await self._engine.pin_adapter(version.adapter, False)
        finally:
            version.pins -= 1
            self.free_if_idle(version)

    def unname(self, version: Version[T]) -> None:
        """Note that no name points to the version any more."""
        version.named = False
        self.free_if_idle(version)

    def free_if_idle(self, version: Version[T]) -> None:
        """Give back whatever an idle version no longer needs."""
        weights = version.weights
        if version.is_held or version not in weights.versions or self._closed:
            return
        if not version.named:
            weights.versions.remove(version)
            self._drop_if_unused(version.digest)
            self.keeper.close(version)
        elif weights.tier == "disk":
            self.keeper.release(version)

    def set_tier(self, digest: str, tier: Tier) -> None:
        weights = self._weights.get(digest)
        if weights:
            weights.tier = tier
            if tier == "device":
                weights.placed_at = time.time()
            self._note_residency(digest)
            for version in tuple(weights.versions):
                if tier == "device":
                    version.last_error = None
                self.free_if_idle(version)

    def locations(self, digest: str) -> list[str]:
        """List the places from which any name has loaded this digest."""
        versions = self._weights[digest].versions if digest in self._weights else ()
        return [each.origin.location for each in versions if isinstance(each.origin, Fetched)]

    def versions(self) -> list[Version[T]]:
        return [version for weights in self._weights.values() for version in weights.versions]

    def resident(self) -> list[Version[T]]:
        return [version for weights in self._resident.values() for version in weights.versions]

    def close(self) -> None:
        self._closed = True
        self.threads.close()
        self.keeper.stop()
        self.fetcher.cache.close()

    async def _fetch(self, caller: Caller, source: Source, fresh: bool) -> Fetched:
        fetch = partial(self.fetcher.download, source.place, self.max_bytes, fresh=fresh)
        if source.is_remote:
            download = await self.threads.remote(caller.flow, source, fetch)
        else:
            download = await self.threads.local(caller.flow, fetch)
        return Fetched(source, download, self.fetcher, self.max_bytes)

    async def _hold_stored(self, caller: Caller, record: VersionRecord) -> Stored:
        registry = self.keeper.registry
        await registry.collector.hold(record.digest)
        try:
            fetch = partial(registry.files.fetch, record.digest, record.size)
            folder = await self.threads.stored(caller.flow, fetch)
        except BaseException:
            registry.collector.release(record.digest)
            raise
        return Stored(record.digest, record.size, folder, registry)

    async def _load(
        self, caller: Caller, origin: Origin, reading: Awaitable[_Identified[T]], started: float
    ) -> Version[T]:
        """Make a version of what `reading` identifies, or else close its origin."""
        try:
            version = await self._load_in_engine(caller, origin, await reading, started)
        except BaseException:
            if not self._closed:
                await self.keeper.close_origin(origin)
            raise
        self._note_residency(version.digest)
        self.keeper.watch(version)
        _log_loaded(version.adapter)
        return version

    async def _load_in_engine(
        self, caller: Caller, origin: Origin, identified: _Identified[T], started: float
    ) -> Version[T]:
        ref = identified.ref
        weights = self._weights.setdefault(ref.digest, SharedWeights())
        weights.loading += 1  # unloading another name meanwhile must not drop these weights
        try:
            slot = contextlib.nullcontext() if origin.was_read_ahead else self._tenant_slot(caller)
            async with slot:
                adapter = await self._engine.load_adapter(ref)
            version = Version(
                adapter=adapter,
                text=identified.text,
                text_sizes=identified.text_sizes if isinstance(origin, Stored) else None,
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

    def _tenant_slot(self, caller: Caller) -> contextlib.AbstractAsyncContextManager[None]:
        if caller.tenant:
            return self._tenant_loads[caller.tenant]
        return contextlib.nullcontext()

    async def _identify(self, caller: Caller, name: str, origin: Fetched) -> _Identified[T]:
        """Find the digest and the text settings of a folder.

        Hashing is most of a load, so an engine that can keep what it reads is the only one to hash
        the weights.
        """
        if not self.read_ahead or origin.size > self.read_ahead_bytes:
            return await self.threads.local(caller.flow, self._survey, name, origin, {})
        folder = origin.folder.absolute()
        try:
            async with self._tenant_slot(caller):
                hashes = await self.read_ahead(name, str(folder))
        except AdapterError:
            # A save that is still being written is not a damaged one.
            await self.threads.local(caller.flow, origin.check_unchanged)
            raise
        origin.was_read_ahead = True
        known = {folder / path: file_hash for path, file_hash in hashes.items()}
        try:
            return await self.threads.local(caller.flow, self._survey, name, origin, known)
        except ManyloraError:
            digest = digest_of(hashes)
            if digest not in self._weights and not self._closed:
                self._engine.drop_adapter(digest)
            raise

    def _survey(self, name: str, origin: Fetched, known: Mapping[Path, str]) -> _Identified[T]:
        identified = self._with_text(*survey(name, origin.folder, self.max_bytes, known))
        origin.check_unchanged()
        return identified

    def _survey_for(self, name: str, folder: Path, digest: str) -> _Identified[T]:
        with _as_missing():
            ref, small_files = survey(name, folder, self.max_bytes)
        if ref.digest != digest:
            raise NotFoundError(ErrorText("The files in ", Place(folder), " have changed."))
        return self._with_text(ref, small_files)

    def _with_text(self, ref: AdapterRef, small_files: Mapping[str, bytes]) -> _Identified[T]:
        sizes: dict[Hashable, int] = {}
        for path, content in small_files.items():
            is_shared = path in TOKENIZER_FILES  # equal tokenizers are loaded once
            sizes[hash(content) if is_shared else (ref.name, ref.digest, path)] = len(content)
        return _Identified(ref, self._prepare(ref, small_files), sizes)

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


def leaves_of(version: Version[T]) -> Collection[Version[T]]:
    """Return the versions whose files a version is read from."""
    if isinstance(version.origin, Mixed):
        return version.origin.parts
    return [version]


@contextlib.contextmanager
def _as_missing() -> Iterator[None]:
    """Take a place that no longer has a whole adapter for one that lacks the version."""
    try:
        yield
    except UnavailableError:
        raise
    except (AdapterError, SourceError) as error:
        raise NotFoundError(error.message) from error


def _different_texts(name: str, first: Version, other: Version) -> AdapterError:
    return AdapterError(
        ErrorText(
            f"The mix {name!r} is refused: ",
            Name(first.name),
            " and ",
            Name(other.name),
            " differ in their tokenizer, chat template or settings for generation or images. "
            "Give both folders the same files, or none.",
        )
    )


def _log_loaded(adapter: Adapter) -> None:
    ref = adapter.ref
    logger.info(
        "Loaded adapter %r: rank %d, %d bytes, %s",
        ref.name,
        adapter.rank,
        adapter.nbytes,
        ref.digest,
        extra=log_fields("loaded", adapter=ref.name, digest=ref.digest),
    )
    for warning in adapter.warnings:
        logger.warning("Adapter %r: %s", ref.name, warning)
