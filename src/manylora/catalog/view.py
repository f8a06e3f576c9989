"""What one caller sees of the served names, and may do to them. Routes reach names only so."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from manylora.catalog.changes import NameChange
from manylora.catalog.failures import Failure, outdated
from manylora.catalog.names import name_problem
from manylora.catalog.origins import Mixed
from manylora.catalog.served import ServedNames
from manylora.catalog.version import Version
from manylora.errors import ForbiddenError, NotFoundError, RequestError
from manylora.registry.records import AliasTarget, NameRecord
from manylora.sources.archive import Archive
from manylora.sources.fetch import Spec
from manylora.sources.roots import may_follow
from manylora.sources.upload import Upload
from manylora.tenancy.caller import Caller

T = TypeVar("T")

_NAMES_AT_ONCE = 200
"""A listing lets streams go on after so many names, which take about two milliseconds."""


class NameStatus(NamedTuple, Generic[T]):
    name: str
    record: NameRecord | None
    """None for a name from a source, and for one whose first load was refused."""
    version: Version[T] | None
    """The version that it points to, if that is loaded."""
    source: str | None
    """Where its adapter is from. None for an alias, and for a name that has none."""
    failure: Failure | None

    @property
    def is_served(self) -> bool:
        return bool(self.record or self.source)


class CatalogView(Generic[T]):
    """To a caller, a name that it may not see is one that does not exist."""

    def __init__(self, names: ServedNames[T], caller: Caller) -> None:
        self._names = names
        self._caller = caller

    def __contains__(self, name: str) -> bool:
        """Whether the name has been loaded, by request or from a source."""
        is_known = self._names.registry.get(name) or self._follows(name)
        return bool(is_known) and self._caller.sees(name)

    def __len__(self) -> int:
        names = self._names
        if not self._caller.rights:
            return names.registry.index.num_served + len(names.sources.followed)
        known = [*(record.name for record in names.registry.records()), *names.sources.followed]
        return sum(map(self._caller.sees, known))

    @property
    def is_listed(self) -> bool:
        """Whether `statuses` has the sources' names yet."""
        return self._names.listing.is_complete

    async def acquire(self, model: str, session: str = "") -> Version[T]:
        """Hold the version that a request will use. The caller must `release` it.

        Requests with one `session` stay on one target of an alias.
        """
        return await self._names.acquire(self._caller, model, session)

    async def load(
        self,
        name: str,
        spec: Spec,
        *,
        inplace: bool = False,
        confined: bool = False,
        pinned: bool | None = None,
    ) -> Version[T]:
        """Point a name at what `spec` holds now, or at a mix.

        With `confined`, and always for a tenant, a path must lie in the adapter sources.
        """
        change = self._change(name, inplace, pinned)
        return await change.load(os.fspath(spec), confined=confined)

    async def upload(
        self, name: str, fill: Callable[[Upload], None], *, pinned: bool | None = None
    ) -> Version[T]:
        return await self._change(name, True, pinned).upload(fill)

    async def alias(
        self,
        name: str,
        targets: Sequence[AliasTarget],
        *,
        inplace: bool = False,
        pinned: bool | None = None,
    ) -> None:
        await self._change(name, inplace, pinned).alias(targets)

    async def unload(self, name: str) -> None:
        self._caller.check_change(name)
        await NameChange(self._names, self._caller, name).unload()

    async def download(self, model: str) -> tuple[Version[T], Archive]:
        """Open a version's files. That takes the right to change its name, not only to use it."""
        version = await self.acquire(model)
        try:
            rights = self._caller.rights
            if rights and (version.name not in rights.load or self._names.is_lent(version)):
                raise ForbiddenError("This key may use that adapter, but not download it.")
            if isinstance(version.origin, Mixed):
                raise RequestError("A mix has no files of its own. Download its parts.")
            store = self._names.store
            async with store.keeper.files_of(version) as folder:
                archive = await store.threads.local(self._caller.flow, Archive, folder)
        finally:
            version.release()
        return version, archive

    async def statuses(
        self, is_wanted: Callable[[str], bool] = lambda name: True
    ) -> AsyncIterator[NameStatus[T]]:
        """Yield the registry's names, the sources', and then those that were only refused."""
        names = self._names
        failures = await self._current_failures()
        await names.listing.refresh()
        places = names.listing.known()
        registered = [record.name for record in names.registry.records()]
        every = dict.fromkeys([*registered, *names.sources.followed, *places, *failures])
        for number, name in enumerate(every, 1):
            if is_wanted(name) and self._caller.sees(name):
                status = self._status(name, places.get(name), failures.get(name))
                if status.is_served or status.failure:
                    yield status
            if number % _NAMES_AT_ONCE == 0:
                await asyncio.sleep(0)

    async def status(self, name: str) -> NameStatus[T]:
        """Describe a name that is served. Raises NotFoundError for any other."""
        names = self._names
        if self._caller.sees(name):
            failures = await self._current_failures()
            place = None
            if name not in self:
                await names.listing.refresh()
                place = names.listing.known().get(name)
            status = self._status(name, place, failures.get(name))
            if status.is_served:
                return status
        raise NotFoundError(f"No adapter named {name[:256]!r} is loaded.")

    def resident(self) -> list[Version[T]]:
        """List the served versions that are in memory. Its cost does not grow with the names."""
        names = self._names
        return [
            version
            for version in names.store.resident()
            if version is names.current(version.name) and version.name in self
        ]

    def clear_errors(self, name: str | None = None) -> None:
        """Forget the errors of one name, or of all names."""
        failures = self._names.failures
        for refused in failures.visible_to(self._caller):
            if name in (None, refused):
                failures.forget(refused)
        for version in self._names.store.versions():
            if name in (None, version.name) and self._caller.sees(version.name):
                version.last_error = None

    def _change(self, name: str, inplace: bool, pinned: bool | None) -> NameChange[T]:
        self._caller.check_change(name, pinned)
        problem = name_problem(name, self._names.base_names)
        if problem:
            raise RequestError(problem, "lora_name")
        return NameChange(self._names, self._caller, name, inplace=inplace, pinned=pinned)

    def _follows(self, name: str) -> bool:
        followed = self._names.sources.followed.get(name)
        return followed is not None and may_follow(self._caller, followed.links)

    def _status(self, name: str, place: str | None, failure: Failure | None) -> NameStatus[T]:
        names = self._names
        record = names.registry.get(name)
        if record:
            source = record.current.source if record.current else None
            return NameStatus(name, record, names.current(name), source, failure)
        if self._follows(name):
            followed = names.sources.followed[name]
            return NameStatus(name, None, followed.version, followed.source.text, failure)
        if name in names.sources.followed or name_problem(name, names.base_names):
            place = None
        return NameStatus(name, None, None, place, failure)

    async def _current_failures(self) -> dict[str, Failure]:
        names = self._names
        failures = names.failures.visible_to(self._caller)
        if failures:
            stale = await names.store.threads.local(self._caller.flow, outdated, failures)
            names.failures.forget_all(stale)
        return names.failures.visible_to(self._caller)
