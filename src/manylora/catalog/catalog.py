"""Names are for people, and point to versions. A request resolves its name once and holds that version to the end."""

import asyncio
import contextlib
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from manylora.catalog.ids import Ids
from manylora.catalog.names import name_problem, unknown_name
from manylora.catalog.versions import AdapterEngine, Version, Versions
from manylora.errors import ManyloraError, NotFoundError, RequestError, SourceError
from manylora.protocol import Adapter, AdapterRef, Tier, TierChanged
from manylora.sources import DiskCache
from manylora.sources.fetch import Fetcher, Spec
from manylora.sources.identity import MAX_BYTES
from manylora.sources.roots import AdapterRoots

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")
_Key = tuple[str, str | None]
"""A name, and the path if the request gave one."""

_MAX_FAILURES = 256
_MAX_PATHS = 16384
_REMOTE_CHECK_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True, slots=True)
class AdapterStatus:
    name: str
    source: str
    via: str
    """How its name came to be loaded: at "startup", at "runtime", or from a "source" on first use."""
    adapter: Adapter
    tier: Tier
    pinned: bool
    requests: int
    """How many hold it now."""
    loaded_at: float
    load_seconds: float
    last_error: str | None


class Catalog(Generic[T]):
    """Use it from one event loop. `prepare` makes a version's text settings from its small files, on a thread."""

    def __init__(
        self,
        engine: AdapterEngine,
        prepare: Callable[[AdapterRef, Mapping[str, bytes]], T],
        *,
        base_names: Sequence[str],
        sources: Iterable[Spec] = (),
        max_adapter_bytes: int = MAX_BYTES,
        cache: DiskCache | None = None,
        token: str | bool | None = None,
    ) -> None:
        self.on_load: Callable[[str, float, ManyloraError | None], None] | None = None
        """Told the name, the seconds and any error of each load that found something to read."""
        self._base_names = tuple(base_names)
        self._roots = AdapterRoots(sources)
        self._versions = Versions(engine, prepare, Fetcher(cache, token), max_adapter_bytes)
        self._named: dict[_Key, Version[T]] = {}
        self._by_path: OrderedDict[_Key, Version[T]] = OrderedDict()
        self._via: dict[_Key, str] = {}
        self._ids: Ids[_Key] = Ids()
        self._trusted_until: dict[_Key, float] = {}
        self._failures: dict[str, str] = {}
        self._last_turn: dict[_Key, asyncio.Task] = {}
        self._next_check: dict[_Key, asyncio.Task] = {}

    def __contains__(self, name: str) -> bool:
        return (name, None) in self._named

    def __len__(self) -> int:
        return len(self._named)

    async def load(
        self,
        name: str,
        spec: Spec,
        *,
        inplace: bool = False,
        confined: bool = False,
        pinned: bool | None = None,
        via: str = "startup",
    ) -> AdapterStatus:
        """Point a name at what `spec` holds now. If that or its pin fails, the name keeps what it had."""
        if problem := name_problem(name, self._base_names):
            raise RequestError(problem, "lora_name")
        key, source = (name, None), os.fspath(spec)
        within = self._roots if confined else None

        async def work() -> AdapterStatus:
            if key in self._named and not inplace:
                raise RequestError(
                    f"The lora adapter {name!r} has already been loaded. Set load_inplace to replace it.", "lora_name"
                )
            if within:
                await asyncio.to_thread(within.check_spec, source)
            version = await self._replace(key, self._versions.open(name, source, within), pinned)
            self._via[key] = via
            self._versions.settle(version)
            return self._status(version)

        return await asyncio.shield(self._take_turn(key, work))

    async def unload(self, name: str, path: Spec | None = None) -> None:
        """Forget a name at once. Its memory is freed when the last request that holds it ends."""
        key = _key(name, path)

        async def work() -> None:
            if key not in self._table(key):
                raise await self._not_found(name)
            version = self._forget(key)
            try:
                await self._versions.pin(version, False)
            finally:
                self._versions.unname(version)

        await asyncio.shield(self._take_turn(key, work))

    async def pin(self, name: str, path: Spec | None = None, *, pinned: bool = True) -> None:
        """Keep a name's adapter on the device, through swaps too, or stop doing so."""
        key = _key(name, path)

        async def work() -> None:
            if pinned:
                await self._make_ready(key)
            if (version := self._table(key).get(key)) is None:
                raise await self._not_found(name)
            await self._versions.pin(version, pinned)
            self._versions.settle(version)

        await asyncio.shield(self._take_turn(key, work))

    async def acquire(
        self, name: str, path: Spec | None = None, *, refresh: bool = False, lora_id: int | None = None
    ) -> Version[T]:
        """Hold the version that a request will use, loading it if need be. The caller must `release` it.

        With a path, the name is only a label, and the version is what lies there now: a folder is looked at each
        time, the Hub and S3 every half minute or on `refresh`.
        """
        key = _key(name, path)
        if path is not None:
            if refresh:
                self._trusted_until.pop(key, None)
            if time.monotonic() >= self._trusted_until.get(key, 0.0):
                await self._check(key)
        while (version := self._table(key).get(key)) is None or not version.has_files:
            await self._check(key)
        if path is not None:
            self._by_path.move_to_end(key)
        if lora_id is not None:
            self._ids.note(lora_id, key)
            self._trim_ids()
        return version.retain()

    def ids(self) -> set[int]:
        return set(self._ids.keys)

    async def pin_id(self, lora_id: int) -> None:
        if lora_id not in self._ids.keys:
            raise NotFoundError(f"No adapter has the id {lora_id}; call add_lora first.")
        await self.pin(*next(reversed(self._ids.keys[lora_id])))

    async def unload_id(self, lora_id: int) -> bool:
        """Unload what only this id stands for. False if it is unknown."""
        known = lora_id in self._ids.keys
        for key in self._ids.remove(lora_id):
            with contextlib.suppress(NotFoundError):  # trimmed meanwhile
                await self.unload(*key)
        return known

    def on_tier(self, event: TierChanged) -> None:
        self._versions.set_tier(event.digest, event.tier)

    def status(self, name: str, path: Spec | None = None) -> AdapterStatus:
        key = _key(name, path)
        if (version := self._table(key).get(key)) is None:
            raise NotFoundError(f"No adapter named {name!r} is loaded.")
        return self._status(version)

    def statuses(self) -> list[AdapterStatus]:
        return [self._status(version) for version in self._named.values()]

    def resident(self) -> list[AdapterStatus]:
        """The names whose weights are in memory. Its cost does not grow with the names on disk."""
        versions = self._versions.resident()
        return [self._status(each) for each in versions if self._named.get((each.adapter.ref.name, None)) is each]

    def failures(self) -> Mapping[str, str]:
        """Why each of the latest names that could not be loaded was refused."""
        return dict(self._failures)

    def close(self) -> None:
        self._versions.close()

    def _table(self, key: _Key) -> dict[_Key, Version[T]]:
        return self._named if key[1] is None else self._by_path

    def _status(self, version: Version[T]) -> AdapterStatus:
        return AdapterStatus(
            name=version.adapter.ref.name,
            source=version.source,
            via=self._via.get((version.adapter.ref.name, None), "source"),
            adapter=version.adapter,
            tier=self._versions.tier(version),
            pinned=version.pinned,
            requests=version.holds,
            loaded_at=version.loaded_at,
            load_seconds=version.load_seconds,
            last_error=version.last_error,
        )

    def _take_turn(self, key: _Key, work: Callable[[], Awaitable[R]]) -> asyncio.Task[R]:
        """Changes to one key run in order, each in its own task, so that a caller who leaves cuts none short."""
        previous = self._last_turn.get(key)

        async def run() -> R:
            if previous:
                await asyncio.wait([previous])
            return await work()

        def finish(task: asyncio.Task) -> None:
            if self._last_turn.get(key) is task:
                del self._last_turn[key]
            if not task.cancelled():
                task.exception()  # Marks it as seen, in case every caller has left.

        task = self._last_turn[key] = asyncio.create_task(run())
        task.add_done_callback(finish)
        return task

    async def _check(self, key: _Key) -> None:
        """Callers share a check that has not begun. One under way may have missed a write that they made."""

        async def work() -> None:
            del self._next_check[key]
            await self._make_ready(key)

        if key not in self._next_check or self._next_check[key].done():
            self._next_check[key] = self._take_turn(key, work)
        await asyncio.shield(self._next_check[key])

    async def _make_ready(self, key: _Key) -> None:
        name, path = key
        version = self._table(key).get(key)
        has_files = version and (version.has_files or await self._versions.regain_files(version))
        if path is not None:
            if not (version and has_files and await self._is_current(key, version)):
                await self._replace(key, self._versions.open(name, path))
                self._trim_paths()
            if self._by_path[key].remote:
                self._trusted_until[key] = time.monotonic() + _REMOTE_CHECK_SECONDS
        elif version is None:
            await self._load_on_demand(name)
        elif not has_files:
            await self._replace(key, self._versions.reopen(version))

    async def _is_current(self, key: _Key, version: Version[T]) -> bool:
        try:
            return await self._versions.is_current(version)
        except SourceError as error:
            if key not in self._trusted_until:
                raise
            logger.warning("Still serving the loaded version of %r: %s", key[0], error)
            return True

    async def _load_on_demand(self, name: str) -> None:
        if self._roots and not name_problem(name, self._base_names):
            for spec in await asyncio.to_thread(self._roots.candidates, name):
                try:
                    await self._replace((name, None), self._versions.open(name, spec, self._roots))
                    return
                except NotFoundError as error:
                    logger.debug("%s", error)
        raise await self._not_found(name)

    async def _replace(self, key: _Key, opening: Awaitable[Version[T]], pinned: bool | None = None) -> Version[T]:
        old, started = self._table(key).get(key), time.monotonic()
        try:
            new = await opening
            await self._move_pin(old, new, bool(old and old.pinned) if pinned is None else pinned)
        except ManyloraError as error:
            self._note_failure(key, error)
            if self.on_load and not isinstance(error, NotFoundError):
                self.on_load(key[0], time.monotonic() - started, error)
            raise
        self._table(key)[key] = new
        self._failures.pop(key[0], None)
        if old:
            self._versions.unname(old)
        if self.on_load:
            self.on_load(key[0], new.load_seconds, None)
        adapter = new.adapter
        logger.info(
            "Loaded adapter %r: rank %d, %d bytes, %s", key[0], adapter.rank, adapter.nbytes, adapter.ref.digest
        )
        return new

    async def _move_pin(self, old: Version[T] | None, new: Version[T], pinned: bool) -> None:
        try:
            await self._versions.pin(new, pinned)
        except ManyloraError:
            self._versions.unname(new)
            raise
        if old:
            await self._versions.pin(old, False)

    def _note_failure(self, key: _Key, error: ManyloraError) -> None:
        name, path = key
        if version := self._table(key).get(key):
            version.last_error = str(error)
        elif path is None and not isinstance(error, NotFoundError):
            self._failures.pop(name, None)
            self._failures[name] = str(error)
            if len(self._failures) > _MAX_FAILURES:
                del self._failures[next(iter(self._failures))]

    def _forget(self, key: _Key) -> Version[T]:
        self._trusted_until.pop(key, None)
        self._via.pop(key, None)
        self._ids.forget(key)
        return self._table(key).pop(key)

    def _trim_paths(self) -> None:
        """A training loop gives a new path at every step, and never unloads the last."""
        if len(self._by_path) > _MAX_PATHS:
            idle = (key for key, version in self._by_path.items() if not version.pinned and key not in self._last_turn)
            if oldest := next(idle, None):
                self._versions.unname(self._forget(oldest))

    def _trim_ids(self) -> None:
        """Another gives one path a new id at every step."""
        if len(self._ids.keys) > _MAX_PATHS:
            for lora_id, keys in self._ids.keys.items():
                if not any(self._table(key)[key].pinned for key in keys):
                    self._ids.remove(lora_id)
                    return

    async def _not_found(self, name: str) -> NotFoundError:
        keys = list(self._named)

        def describe() -> str:
            return unknown_name(name, [key[0] for key in keys] + self._roots.local_names(), self._base_names)

        return NotFoundError(await asyncio.to_thread(describe))


def _key(name: str, path: Spec | None) -> _Key:
    return name, None if path is None else os.fspath(path)
