"""The adapters that Python callers give by path. Their names are only labels."""

import asyncio
import contextlib
import logging
import os
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from manylora.catalog.keyed_queue import KeyedQueue
from manylora.catalog.origins import Fetched
from manylora.catalog.rechecks import PathChecks
from manylora.catalog.version import Version
from manylora.catalog.versions import VersionStore
from manylora.errors import ManyloraError, NotFoundError, SourceError, UnavailableError
from manylora.sources.fetch import Spec
from manylora.sources.spec import SourceKind, parse_source
from manylora.sources.upload import UPLOAD, Upload
from manylora.tenancy.caller import OPERATOR

logger = logging.getLogger(__name__)

T = TypeVar("T")
AcquirePart = Callable[[], Awaitable[Version[T]]]
"""Acquires one part of a mix."""
_Key = tuple[str, str]
"""A label and a path."""

_MAX_PATHS = 16384
"""A training loop gives a new path at every step and never unloads one, so old ones are dropped."""
_MAX_IDS = 256
"""A script may give each request for one path a new id, so only the latest are remembered."""


class PathCatalog(Generic[T]):
    """A path stands for what lies there now.

    A folder is looked at for each request, and the Hub and S3 every half minute.
    """

    def __init__(self, store: VersionStore[T], keep_files: bool) -> None:
        self._store = store
        self._keep_files = keep_files
        self._versions: OrderedDict[_Key, Version[T]] = OrderedDict()
        self._ids: dict[_Key, deque[int]] = {}
        """The latest of vLLM's integer ids that each path was given. They are only labels."""
        self._checks = PathChecks()
        self._changes = KeyedQueue()

    async def acquire(
        self, name: str, path: Spec, *, refresh: bool = False, lora_id: int | None = None
    ) -> Version[T]:
        """Hold the version that a request will use. The caller must `release` it."""
        key = (name, os.fspath(path))
        if refresh:
            self._checks.forget(key)
        is_due = self._checks.is_due(key)
        while is_due or key not in self._versions or not self._versions[key].origin.has_files:
            await self._changes.refresh(key, partial(self._make_ready, key))
            is_due = False

        self._versions.move_to_end(key)
        if lora_id is not None:
            ids = self._ids.setdefault(key, deque(maxlen=_MAX_IDS))
            if lora_id not in ids:
                ids.append(lora_id)
        return self._versions[key].retain()

    async def push(self, name: str, fill: Callable[[Upload], None]) -> None:
        """Load the files that `fill` writes, which are then acquired with UPLOAD as their path."""

        async def work() -> None:
            await self._replace((name, UPLOAD), await self._store.open_pushed(name, fill))

        await self._changes.run((name, UPLOAD), work)

    async def mix(
        self, name: str, path: str, parts: Sequence[tuple[AcquirePart[T], float]]
    ) -> None:
        """Make a mix, which is then acquired with this path."""

        async def work() -> None:
            with contextlib.ExitStack() as holds:
                held = []
                for acquire, weight in parts:
                    part = await acquire()
                    holds.callback(part.release)
                    held.append((await self._lasting(part, holds), weight))
                await self._replace((name, path), await self._store.mix(OPERATOR, name, held))

        await self._changes.run((name, path), work)

    def find(self, name: str, path: Spec) -> Version[T] | None:
        return self._versions.get((name, os.fspath(path)))

    def ids(self) -> set[int]:
        return set().union(*self._ids.values())

    async def pin_id(self, lora_id: int) -> None:
        """Keep an id's latest path on the device, through changes to its files too."""
        keys = self._keys_of(lora_id)
        if not keys:
            raise NotFoundError(f"No adapter has the id {lora_id}; call add_lora first.")
        key = keys[-1]

        async def work() -> None:
            await self._make_ready(key)
            if not self._versions[key].pinned:
                await self._store.pin(self._versions[key])

        await self._changes.run(key, work)

    async def unload_id(self, lora_id: int) -> bool:
        """Unload what only this id stands for. False if it is unknown."""
        keys = self._keys_of(lora_id)
        for key in keys:
            self._ids[key].remove(lora_id)
        unused = [key for key in keys if not self._ids[key]]
        unloads = [self._changes.run(key, partial(self._unload, key)) for key in unused]
        await asyncio.gather(*unloads, return_exceptions=True)  # one may be trimmed meanwhile
        return bool(keys)

    async def _lasting(self, part: Version[T], holds: contextlib.ExitStack) -> Version[T]:
        """A mix keeps the versions that its parts had, so it needs a copy of a user's folder."""
        origin = part.origin
        if not isinstance(origin, Fetched) or origin.source.is_remote or self._keep_files:
            return part
        try:
            copy = await self._store.open_copy(part)
        except UnavailableError as error:
            logger.warning("%s has no copy, so leave it as it is: %s", origin.folder, error)
            return part
        holds.callback(self._store.unname, copy)
        return copy

    def _keys_of(self, lora_id: int) -> list[_Key]:
        return [key for key in self._versions if lora_id in self._ids.get(key, ())]

    async def _make_ready(self, key: _Key) -> None:
        version = self._versions.get(key)
        is_usable = (
            version is not None
            and await self._store.keeper.regain(version, OPERATOR.flow)
            and await self._is_current(key, version)
        )
        if not is_usable:
            await self._replace(key, await self._open(*key))
            self._trim()
        self._checks.checked(key, self._versions[key].origin)

    async def _open(self, name: str, path: str) -> Version[T]:
        parse = partial(parse_source, path, may_be_hub=True)
        source = await self._store.threads.local(OPERATOR.flow, parse)
        if source.kind in (SourceKind.MIX, SourceKind.UPLOAD):
            raise NotFoundError(
                f"The adapter {name!r} has no folder, and was removed or never added. Add it again."
            )
        return await self._store.open(OPERATOR, name, source, keep=self._keep_files, back_up=False)

    async def _is_current(self, key: _Key, version: Version[T]) -> bool:
        origin = version.origin
        if not isinstance(origin, Fetched):
            return True
        try:
            return await self._store.threads.check(OPERATOR.flow, origin.source, origin.is_current)
        except SourceError as error:
            if key not in self._checks:
                raise
            logger.warning("Still serving the loaded version of %r: %s", key[0], error)
            return True

    async def _replace(self, key: _Key, new: Version[T]) -> None:
        """Point a key at a new version, which takes over the pin or else changes nothing."""
        old = self._versions.get(key)
        if old and old.pinned:
            try:
                await self._store.pin(new)
            except ManyloraError:
                self._store.unname(new)
                raise
        self._versions[key] = new
        if old:
            await self._retire(old)

    async def _unload(self, key: _Key) -> None:
        await self._retire(self._forget(key))

    async def _retire(self, version: Version[T]) -> None:
        self._store.unname(version)
        if version.pinned:
            await self._store.unpin(version)

    def _forget(self, key: _Key) -> Version[T]:
        self._checks.forget(key)
        self._ids.pop(key, None)
        return self._versions.pop(key)

    def _trim(self) -> None:
        """Above the limit, drop the least recently used path that can be loaded again."""
        if len(self._versions) <= _MAX_PATHS:
            return
        for key, version in self._versions.items():
            can_reload = isinstance(version.origin, Fetched) and not version.pinned
            if can_reload and not self._changes.is_busy(key):
                self._store.unname(self._forget(key))
                return
