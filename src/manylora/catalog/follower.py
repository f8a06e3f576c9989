"""Follows the registry: loads each version at its first use, and drops those that it has left."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator
from functools import partial
from typing import Generic, TypeVar

from manylora.catalog.failures import Failures
from manylora.catalog.keyed_queue import KeyedQueue
from manylora.catalog.rechecks import watch_folder
from manylora.catalog.text_budget import TextBudget
from manylora.catalog.version import Version
from manylora.catalog.versions import VersionStore
from manylora.errors import ErrorText, GoneError, ManyloraError, Name, NotFoundError
from manylora.registry.records import VersionRecord
from manylora.registry.registry import Registry
from manylora.sources.spec import Source, SourceKind, parse_source
from manylora.tenancy.caller import Caller

T = TypeVar("T")

_HANDOVER_SECONDS = 1.0
"""Time for requests to take a version that they waited for, though its name has moved on."""


class Follower(Generic[T]):
    def __init__(self, store: VersionStore[T], registry: Registry, failures: Failures) -> None:
        self.texts = TextBudget()
        self._store = store
        self._registry = registry
        self._failures = failures
        self._loaded: dict[str, dict[str, Version[T]]] = {}
        """By name, and then by digest."""
        self._incoming: set[Version[T]] = set()
        """The versions whose change is being written."""
        self._asked_for: set[Version[T]] = set()
        """Those that a request has named by digest, which stay for as long as they are kept."""
        self._with_others: set[str] = set()
        """The names that have a version loaded besides their current one."""
        self._loads = KeyedQueue()
        registry.subscribe(self._on_change)

    def find(self, name: str, digest: str | None) -> Version[T] | None:
        versions = self._loaded.get(name)
        return versions.get(digest) if versions and digest else None

    def has_loaded(self, name: str) -> bool:
        return name in self._loaded

    async def acquire(
        self, caller: Caller, name: str, record: VersionRecord, *, by_digest: bool = False
    ) -> Version[T]:
        """Hold a version under this name, loading it if need be."""
        version = self.find(name, record.digest)
        while version is None or not version.origin.has_files:
            make_ready = partial(self._make_ready, caller, name, record)
            await self._loads.refresh((name, record.digest), make_ready)
            version = self.find(name, record.digest)
        if by_digest:
            self._asked_for.add(version)
        self.texts.touch(version)
        return version.retain()

    @contextlib.contextmanager
    def adopting(self, version: Version[T]) -> Iterator[None]:
        """Take a new version, and keep it after the block if the registry wants it by then."""
        self._incoming.add(version)
        self._add(version)
        try:
            yield
        finally:
            self._incoming.discard(version)
            self._prune(version.name)

    async def _make_ready(self, caller: Caller, name: str, record: VersionRecord) -> None:
        version = self.find(name, record.digest)
        try:
            if version and await self._store.keeper.regain(version, caller.flow):
                return
            if version:
                self._drop(version)
            version = await self._open(caller, name, record)
        except ManyloraError as error:
            if self._registry.index.record(name).digest == record.digest:
                await self._note_failure(caller, name, record, error)
            raise
        self._add(version)
        self._failures.loaded(version)
        if self._registry.index.record(name).digest != record.digest:
            asyncio.get_running_loop().call_later(_HANDOVER_SECONDS, self._prune, name)

    async def _open(self, caller: Caller, name: str, record: VersionRecord) -> Version[T]:
        if record.parts:
            return await self._open_mix(caller, name, record)
        # Even if the row knows of no copy, one may have been saved while the database was away.
        attempts = [partial(self._store.open_stored, caller, name, record)]
        for location in dict.fromkeys([record.location, *self._store.locations(record.digest)]):
            if location:
                source = _source_at(location)
                attempts.append(partial(self._store.reopen, caller, name, source, record.digest))
        if not record.stored:
            attempts.append(attempts.pop(0))
        causes = []
        for attempt in attempts:
            try:
                return await attempt()
            except NotFoundError as error:
                causes.append(error.message)
        raise _gone(name, record.digest, causes[0])

    async def _open_mix(self, caller: Caller, name: str, record: VersionRecord) -> Version[T]:
        held = []
        try:
            for part in record.parts:
                kept = self._registry.version(part.name, part.digest)
                if kept is None:
                    raise _gone(name, record.digest, "One of its parts is no longer kept.")
                held.append((await self.acquire(caller, part.name, kept), part.weight))
            return await self._store.mix(caller, name, held)
        finally:
            for version, _ in held:
                version.release()

    async def _note_failure(
        self, caller: Caller, name: str, record: VersionRecord, error: ManyloraError
    ) -> None:
        has_gone = None
        if record.location:
            watch = partial(watch_folder, self._store.fetcher, _source_at(record.location))
            has_gone = await self._store.threads.local(caller.flow, watch)
        self._failures.note(name, error, has_gone=has_gone)

    def _add(self, version: Version[T]) -> None:
        old = self.find(version.name, version.digest)
        if old:
            self._drop(old)
        self._loaded.setdefault(version.name, {})[version.digest] = version
        self.texts.add(version)
        for idle in self.texts.excess():
            if idle not in self._incoming:
                self._drop(idle)

    def _drop(self, version: Version[T]) -> None:
        if self.find(version.name, version.digest) is not version:
            return
        versions = self._loaded[version.name]
        del versions[version.digest]
        if not versions:
            del self._loaded[version.name]
        self._asked_for.discard(version)
        self.texts.remove(version)
        self._store.unname(version)

    def _on_change(self, names: Collection[str]) -> None:
        for name in self._with_others.union(filter(self.has_loaded, names)):
            self._prune(name)

    def _prune(self, name: str) -> None:
        current = self._registry.index.record(name).digest
        self._with_others.discard(name)
        for version in list(self._loaded.get(name, {}).values()):
            if version.digest == current:
                continue
            if self._is_wanted(version):
                self._with_others.add(name)
            else:
                self._drop(version)

    def _is_wanted(self, version: Version[T]) -> bool:
        """Whether a version that is not its name's current one should stay loaded."""
        index = self._registry.index
        if version in self._incoming or index.is_referenced(version.name, version.digest):
            return True
        if version in self._asked_for and self._registry.version(version.name, version.digest):
            return True
        served = [leaf.version for leaf in index.leaves(version.name)]  # if the name is an alias
        return any(each and each.digest == version.digest for each in served)


def _source_at(location: str) -> Source:
    if location.startswith("hf://"):
        return Source(SourceKind.HUB, location)
    return parse_source(location, may_be_hub=False)


def _gone(name: str, digest: str, causes: str) -> GoneError:
    return GoneError(
        ErrorText(
            f"The weights of version {digest[:12]} of adapter ",
            Name(name),
            " are nowhere any more. ",
            causes,
            " Put its files back, upload them, or load another version (load_inplace).",
        )
    )
