"""The names that requests give as `model`: the registry's first, and then the sources'."""

import asyncio
import contextlib
from collections.abc import Collection, Sequence
from functools import partial
from typing import Generic, TypeVar

from manylora.catalog.failures import Failures
from manylora.catalog.follower import Follower
from manylora.catalog.keyed_queue import KeyedQueue
from manylora.catalog.names import name_problem, unknown_name, unknown_version
from manylora.catalog.source_listing import SourceListing
from manylora.catalog.source_names import SourceNames
from manylora.catalog.version import Version
from manylora.catalog.versions import VersionStore
from manylora.errors import GoneError, ManyloraError, Name, NotFoundError, UnavailableError
from manylora.registry.index import Resolved
from manylora.registry.records import split_digest
from manylora.registry.registry import Registry
from manylora.sources.roots import AdapterRoots
from manylora.tenancy.caller import OPERATOR, Caller

T = TypeVar("T")

_CATCH_UP_SECONDS = 0.25
"""How long a name that is not found waits, in case another replica has only just loaded it."""
_PIN_RETRY_SECONDS = 15


class ServedNames(Generic[T]):
    def __init__(
        self,
        store: VersionStore[T],
        roots: AdapterRoots,
        failures: Failures,
        base_names: Sequence[str],
        keep_files: bool,
    ) -> None:
        self.store = store
        self.roots = roots
        self.failures = failures
        self.base_names = base_names
        self.keep_files = keep_files
        self.sources = SourceNames(store, roots, failures, keep_files)
        self.listing = SourceListing(roots.roots, store.fetcher, store.threads)
        self.changes = KeyedQueue()
        """Runs the changes to each name, and to its pins, in order."""
        self._pins: dict[str, list[Version[T]]] = {}
        self.follow(store.keeper.registry)

    def follow(self, registry: Registry) -> None:
        """Serve this registry's names. Call it before any name is used."""
        self.registry = registry
        self.follower = Follower(self.store, registry, self.failures)
        self.store.keeper.registry = registry
        registry.subscribe(self._on_change)

    async def acquire(self, caller: Caller, model: str, session: str = "") -> Version[T]:
        """Hold the version that NAME or NAME@DIGEST stands for, if the caller may use it."""
        version = await self._acquire(caller, model, session)
        if version is None and self.registry.is_shared and not self.registry.is_away:
            with contextlib.suppress(TimeoutError, UnavailableError):
                catching_up = self.changes.refresh(None, self.registry.catch_up)
                await asyncio.wait_for(catching_up, _CATCH_UP_SECONDS)
            if self.registry.resolve(model):
                version = await self._acquire(caller, model, session)
        if version is None:
            raise await self.not_found(caller, model)
        return version

    async def not_found(self, caller: Caller, model: str) -> NotFoundError:
        name, _, digest = model.rpartition("@")
        record = self.registry.get(name)
        if record and record.versions and caller.sees(name):
            return NotFoundError(unknown_version(record, digest))
        if self.registry.get(model) and caller.sees(model):
            return NotFoundError(
                f"The alias {model!r} leads to an adapter that is no longer there. Point it at "
                "another."
            )
        await self.listing.refresh(remote=False)
        records = list(self.registry.index)
        in_sources = [*self.sources.followed, *self.listing.known()]

        def describe() -> str:
            names = [record.name for record in records if record.is_served] + in_sources
            asked = Name(model, given_by=caller.tenant)
            return unknown_name(asked, list(filter(caller.sees, names)), self.base_names)

        return NotFoundError(await self.store.threads.local(caller.flow, describe))

    def current(self, name: str) -> Version[T] | None:
        """Return the version that a name points to, if it is loaded."""
        record = self.registry.get(name)
        if record:
            return self.follower.find(name, record.digest)
        followed = self.sources.followed.get(name)
        return followed.version if followed else None

    def is_lent(self, version: Version[T]) -> bool:
        """Whether its name has it only on loan, even if that alias has changed since."""
        return version.was_lent and not self.registry.version(version.name, version.digest)

    async def restore_pins(self) -> None:
        """Load the names that were pinned before the start. A failure is only noted."""
        pinned = [record.name for record in self.registry.records() if record.pinned]
        await asyncio.gather(*map(self._settle_later, pinned))

    async def settle_pins(self, name: str) -> None:
        """Pin what a name stands for now, if it is pinned, and unpin what it stood for.

        Call this only in the name's turn.
        """
        old = self._pins.pop(name, [])
        new: list[Version[T]] = []
        try:
            if self.registry.index.record(name).pinned:
                self._pins[name] = new
                for leaf in self.registry.index.leaves(name):
                    version = await self._acquire_leaf(OPERATOR, name, leaf)
                    if version is None:
                        continue
                    try:
                        await self.store.pin(version)
                    finally:
                        version.release()
                    new.append(version)
        finally:
            for version in old:
                await self.store.unpin(version)

    async def _acquire(self, caller: Caller, model: str, session: str) -> Version[T] | None:
        resolved = self.registry.resolve(model, session)
        name, digest = (model, None) if self.registry.get(model) else split_digest(model)
        if resolved is None:
            return await self._acquire_from_source(caller, model, name, digest)
        if not caller.sees(name):
            return None
        try:
            return await self._acquire_leaf(caller, name, resolved, by_digest=digest is not None)
        except GoneError:
            # A swap may have deleted the files of the version that this request was about to load.
            leaves = self.registry.index.leaves(name)
            digests = [leaf.version.digest for leaf in leaves if leaf.version]
            if digest or (resolved.version and resolved.version.digest in digests):
                raise
        return await self._acquire(caller, model, session)

    async def _acquire_leaf(
        self, caller: Caller, name: str, leaf: Resolved, *, by_digest: bool = False
    ) -> Version[T] | None:
        """An alias lends its target to whoever sees it, under the alias's own name if need be."""
        if any(author == caller.tenant and not caller.sees(led) for author, led in leaf.hops):
            return None  # the tenant has lost the right that it made the alias with
        if leaf.version is None:
            return await self._acquire_from_source(caller, leaf.name, leaf.name, None)
        is_visible = caller.sees(leaf.name)
        label = leaf.name if is_visible else name
        version = await self.follower.acquire(caller, label, leaf.version, by_digest=by_digest)
        if not is_visible:
            version.was_lent = True
        return version

    async def _acquire_from_source(
        self, caller: Caller, model: str, name: str, digest: str | None
    ) -> Version[T] | None:
        """A source has only a name's present version, unless a folder is itself called `model`."""
        if not self.roots.roots:
            return None
        if digest and self._may_be_in_source(caller, name):
            version = await self.sources.acquire(caller, name)
            if version and version.digest.startswith(digest):
                return version
            if version:
                version.release()
        if self._may_be_in_source(caller, model):
            return await self.sources.acquire(caller, model)
        return None

    def _may_be_in_source(self, caller: Caller, name: str) -> bool:
        is_free = not self.registry.get(name) and not name_problem(name, self.base_names)
        return is_free and caller.sees(name)

    def _on_change(self, names: Collection[str]) -> None:
        index = self.registry.index
        pinned_aliases = [name for name in self._pins if index.record(name).targets]
        for name in {*names, *pinned_aliases}:
            record = index.record(name)
            if record.is_served:
                self.sources.forget(name)
            if record.pinned or name in self._pins:
                self._settle_later(name)
        for name in names:
            self.failures.forget(name)

    def _settle_later(self, name: str) -> asyncio.Task[None]:
        return self.changes.submit(name, partial(self._try_to_settle, name))

    async def _try_to_settle(self, name: str) -> None:
        try:
            await self.settle_pins(name)
        except ManyloraError as error:
            self.failures.note(name, error)
            if isinstance(error, UnavailableError):
                loop = asyncio.get_running_loop()
                loop.call_later(_PIN_RETRY_SECONDS, self._settle_later, name)
