"""Names are for people, and point to versions.

A request resolves its name once and holds that version to the end.
"""

import asyncio
import logging
import operator
import os
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Generic, TypeVar

from manylora.catalog.failures import Failures
from manylora.catalog.keyed_queue import KeyedQueue
from manylora.catalog.names import name_problem, unknown_name
from manylora.catalog.origins import Fetched
from manylora.catalog.rechecks import PathChecks, SaveChecks
from manylora.catalog.version import Version
from manylora.catalog.versions import AdapterEngine, HashInEngine, VersionStore
from manylora.errors import (
    AdapterError,
    ErrorText,
    ManyloraError,
    Name,
    NotFoundError,
    RequestError,
    SourceError,
    UnavailableError,
)
from manylora.protocol import Adapter, AdapterRef, TierChanged
from manylora.sources import DiskCache
from manylora.sources.fetch import Fetcher, Spec
from manylora.sources.identity import MAX_BYTES
from manylora.sources.mix import MIX, parse_mix
from manylora.sources.roots import AdapterRoots
from manylora.sources.s3 import MissingBucketError
from manylora.sources.upload import UPLOAD, Upload
from manylora.tenancy.caller import current_caller

logger = logging.getLogger(__name__)

T = TypeVar("T")
AcquirePart = Callable[[], Awaitable[Version[T]]]
"""Acquires one part of a mix."""
_Key = tuple[str, str | None]
"""A name, and the path if the request gave one."""

_MAX_PATHS = 16384
"""A training loop gives a new path at every step and never unloads one, so old ones are dropped."""
_MAX_IDS = 256
"""A script may give each request for one path a new id, so only the latest are remembered."""


class Catalog(Generic[T]):
    """The adapters that are served by name, and those that Python callers give by path.

    It shows and changes only the names that the current caller may see and change. Use it from one
    event loop. `prepare` makes a version's text settings from its small files, on a thread.
    """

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
        keep_files: bool = False,
        same_text: Callable[[T, T], bool] = operator.eq,
    ) -> None:
        self._same_text = same_text
        self.on_load: Callable[[str, float, ManyloraError | None], None] | None = None
        """Gets the name, the seconds and any error of each load that found something to read."""
        self._base_names = tuple(base_names)
        self._roots = AdapterRoots(sources)
        self._store = VersionStore(
            engine, prepare, Fetcher(cache, token), max_adapter_bytes, keep_files
        )
        self._named: dict[_Key, Version[T]] = {}
        self._by_path: OrderedDict[_Key, Version[T]] = OrderedDict()
        self._ids: dict[_Key, deque[int]] = {}
        """The latest of vLLM's integer ids that each path was given. They are only labels."""
        self._path_checks = PathChecks()
        self._save_checks = SaveChecks()
        self._loading_mixes: set[str] = set()
        self._failures = Failures()
        self._changes = KeyedQueue()
        self._next_refresh: dict[_Key, asyncio.Task] = {}

    def __contains__(self, name: str) -> bool:
        return (name, None) in self._named and current_caller().sees(name)

    def __len__(self) -> int:
        if current_caller().rights:
            return len(self.statuses())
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
    ) -> Version[T]:
        """Point a name at what `spec` holds now, or at a mix.

        If that or its pin fails, the name keeps what it had.
        """
        source = os.fspath(spec)
        within = self._roots if confined or current_caller().rights else None

        async def open_spec() -> Version[T]:
            if source.startswith(MIX):
                parts = [
                    (partial(self._acquire_part, part), weight)
                    for part, weight in parse_mix(source)
                ]
                return await self._open_mix(name, source, parts)
            if source == UPLOAD:
                raise RequestError(
                    f"Upload the files of {name!r} with PUT /v1/adapters/NAME.", "lora_path"
                )
            if within:
                await self._store.threads.local(within.check_spec, source)
            return await self._store.open(name, source, within, fresh=name in self)

        return await self._install((name, None), open_spec, inplace, pinned, via)

    async def upload(
        self,
        name: str,
        fill: Callable[[Upload], None],
        *,
        pinned: bool | None = None,
        by_path: bool = False,
    ) -> Version[T]:
        """Point a name at the files that `fill` writes, on a thread.

        With `by_path`, the version is acquired with UPLOAD as its path.
        """
        key = _key(name, UPLOAD if by_path else None)
        opening = partial(self._store.receive, name, fill)
        return await self._install(key, opening, inplace=True, pinned=pinned, via="runtime")

    async def mix(
        self, name: str, source: str, parts: Sequence[tuple[AcquirePart[T], float]]
    ) -> Version[T]:
        """Make a mix that is acquired with `source` as its path."""
        opening = partial(self._open_mix, name, source, parts)
        return await self._install(
            (name, source), opening, inplace=True, pinned=None, via="runtime"
        )

    async def unload(self, name: str, path: Spec | None = None) -> None:
        """Forget a name at once. Its memory is freed when the last request that holds it ends."""
        key = _key(name, path)
        current_caller().check_change(name)

        async def work() -> None:
            if key not in self._table(key):
                raise NotFoundError(
                    f"No adapter named {name[:256]!r} is loaded, so there is nothing to unload."
                )
            version = self._forget(key)
            try:
                await self._store.pin(version, False)
            finally:
                self._store.unname(version)

        await self._changes.run(key, work)

    async def pin(self, name: str, path: Spec | None = None, *, pinned: bool = True) -> None:
        """Keep a name's adapter on the device, through swaps too, or stop doing so."""
        key = _key(name, path)
        current_caller().check_change(name, pinned)

        async def work() -> None:
            if pinned:
                await self._make_ready(key)
            version = self._find(key)
            if version is None:
                raise await self._not_found(name)
            await self._store.pin(version, pinned)
            self._store.free_if_idle(version)

        await self._changes.run(key, work)

    async def acquire(
        self,
        name: str,
        path: Spec | None = None,
        *,
        refresh: bool = False,
        lora_id: int | None = None,
    ) -> Version[T]:
        """Hold the version that a request will use, loading it if need be.

        The caller must `release` it. With a path, the name is only a label, and the version is what
        lies there now: a folder is looked at each time, the Hub and S3 every half minute or on
        `refresh`.
        """
        key = _key(name, path)
        caller = current_caller()
        if not caller.sees(name) or (caller.rights and path is not None):
            raise await self._not_found(name)

        if path is not None:
            if refresh:
                self._path_checks.forget(key)
            if self._path_checks.is_due(key):
                await self._refresh(key)
        elif self._save_checks.is_due(name):
            await self._check_save(self._named[key])

        version = self._find(key)
        while version is None or not version.origin.has_files:
            if not await self._refresh(key):
                raise await self._not_found(name)
            version = self._find(key)

        if path is not None:
            self._by_path.move_to_end(key)
        if lora_id is not None:
            ids = self._ids.setdefault(key, deque(maxlen=_MAX_IDS))
            if lora_id not in ids:
                ids.append(lora_id)
        return version.retain()

    def ids(self) -> set[int]:
        return set().union(*self._ids.values())

    async def pin_id(self, lora_id: int) -> None:
        keys = self._keys_of(lora_id)
        if not keys:
            raise NotFoundError(f"No adapter has the id {lora_id}; call add_lora first.")
        await self.pin(*keys[-1])

    async def unload_id(self, lora_id: int) -> bool:
        """Unload what only this id stands for. False if it is unknown."""
        keys = self._keys_of(lora_id)
        for key in keys:
            self._ids[key].remove(lora_id)
        unused = [self.unload(*key) for key in keys if not self._ids[key]]
        await asyncio.gather(*unused, return_exceptions=True)  # one may be trimmed meanwhile
        return bool(keys)

    def hash_in_engine(self, read_ahead: HashInEngine, max_bytes: int) -> None:
        """Leave hashing the weights to the engine's own read.

        The engine can keep `max_bytes` of what it has read until the load.
        """
        self._store.read_ahead = read_ahead
        self._store.read_ahead_bytes = max_bytes

    def on_tier(self, event: TierChanged) -> None:
        self._store.set_tier(event.digest, event.tier)

    def status(self, name: str, path: Spec | None = None) -> Version[T]:
        version = self._find(_key(name, path))
        if version is None or not current_caller().sees(name):
            raise NotFoundError(f"No adapter named {name!r} is loaded.")
        return version

    def statuses(self) -> list[Version[T]]:
        return _visible(self._named.values())

    def resident(self) -> list[Version[T]]:
        """The names whose weights are in memory. Its cost does not grow with the names on disk."""
        versions = self._store.resident()
        return _visible(each for each in versions if self._named.get((each.name, None)) is each)

    def failures(self) -> Mapping[str, str]:
        """Why each of the latest names that could not be loaded was refused."""
        return self._failures.messages()

    def failure_may_pass(self, name: str) -> bool:
        """Whether it was an outage, and not the adapter, that kept the name from loading."""
        return self._failures.may_pass(name)

    def clear_errors(self, name: str | None = None) -> None:
        """Forget the errors of one name, or of all names."""
        for refused in self.failures():
            if name in (None, refused):
                self._failures.forget(refused)
        for version in self.statuses():
            if name in (None, version.name):
                version.last_error = None

    def fail_downloads(self, error: ManyloraError) -> None:
        """End the wait of every load from S3 or the Hub."""
        self._store.threads.fail_downloads(error)

    def close(self) -> None:
        self._store.close()

    def _table(self, key: _Key) -> dict[_Key, Version[T]]:
        return self._named if key[1] is None else self._by_path

    def _find(self, key: _Key) -> Version[T] | None:
        return self._table(key).get(key)

    def _keys_of(self, lora_id: int) -> list[_Key]:
        return [key for key in self._by_path if lora_id in self._ids.get(key, ())]

    async def _install(
        self,
        key: _Key,
        opening: Callable[[], Awaitable[Version[T]]],
        inplace: bool,
        pinned: bool | None,
        via: str,
    ) -> Version[T]:
        name, path = key
        current_caller().check_change(name, pinned)
        if path is None:
            problem = name_problem(name, self._base_names)
            if problem:
                raise RequestError(problem, "lora_name")

        async def work() -> Version[T]:
            if key in self._named and not inplace:
                raise RequestError(
                    f"The lora adapter {name!r} has already been loaded. Set load_inplace to "
                    "replace it.",
                    "lora_name",
                )
            version = await self._replace(key, opening(), pinned, asked=True)
            version.via = via
            if path is None:
                self._save_checks.forget(name)
            self._store.free_if_idle(version)
            return version

        return await self._changes.run(key, work)

    async def _acquire_part(self, name: str) -> Version[T]:
        """Hold one part of a mix.

        This never waits for another mix, since two that name each other would wait for ever.
        """
        if name in self._base_names:
            raise RequestError(
                f"{name!r} is the base model, which every mix includes. Leave it out.", "mix"
            )
        version = self._named.get((name, None))
        is_ready = version is not None and version.origin.has_files
        if name in self._loading_mixes and current_caller().sees(name) and not is_ready:
            raise RequestError(
                f"The mix needs {name!r}, itself a mix that is not loaded yet. Load its parts "
                "first.",
                "mix",
            )
        return await self.acquire(name)

    async def _open_mix(
        self, name: str, source: str, parts: Sequence[tuple[AcquirePart[T], float]]
    ) -> Version[T]:
        held: list[tuple[Version[T], float]] = []
        self._loading_mixes.add(name)
        try:
            for acquire, weight in parts:
                held.append((await acquire(), weight))
            first = held[0][0]
            for part, _ in held:
                if not self._same_text(first.text, part.text):
                    raise AdapterError(
                        ErrorText(
                            f"The mix {name!r} is refused: ",
                            Name(first.name),
                            " and ",
                            Name(part.name),
                            " differ in their tokenizer, chat template or generation settings. "
                            "Give both folders the same files, or none.",
                        )
                    )
            return await self._store.mix(name, source, held, first.text)
        finally:
            self._loading_mixes.discard(name)
            for part, _ in held:
                part.release()

    async def _refresh(self, key: _Key) -> bool:
        """Bring a key up to date with its source, and return whether it was found.

        A caller joins a refresh only if it has not begun, since one that is under way may miss
        files that the caller has just written.
        """

        async def work() -> bool:
            del self._next_refresh[key]
            await self._make_ready(key)
            return key in self._table(key)

        if key not in self._next_refresh or self._next_refresh[key].done():
            self._next_refresh[key] = self._changes.submit(key, work)
        return await asyncio.shield(self._next_refresh[key])

    async def _make_ready(self, key: _Key) -> None:
        name, path = key
        version = self._find(key)
        if path is not None:
            await self._make_path_ready(name, path, version)
        elif version is None:
            await self._load_on_demand(name)
        elif not await self._store.regain_files(version):
            await self._replace(key, self._store.reopen(version))

    async def _make_path_ready(self, name: str, path: str, version: Version[T] | None) -> None:
        key = _key(name, path)
        if version is None and path.startswith((MIX, UPLOAD)):
            raise NotFoundError(
                f"The adapter {name!r} has no folder, and was removed or never added. Add it again."
            )
        is_usable = (
            version is not None
            and await self._store.regain_files(version)
            and await self._is_current(key, version)
        )
        if not is_usable:
            await self._replace(key, self._store.open(name, path))
            self._trim_paths()
        self._path_checks.checked(key, self._by_path[key].origin)

    async def _check_save(self, version: Version[T]) -> None:
        self._save_checks.schedule_next(version.name, version.origin)
        if version.origin.remote:
            # No request for a loaded adapter waits for a bucket, so this runs under another key.
            other_key = _key(version.name, version.source)
            self._changes.submit(other_key, partial(self._reload_if_grown, version))
        else:
            await self._reload_if_grown(version)

    async def _reload_if_grown(self, version: Version[T]) -> None:
        """Read a checkpoint again if its trainer has added to it."""
        key = _key(version.name, None)

        async def work() -> None:
            if self._named.get(key) is version:
                opening = self._store.open(version.name, version.source, self._roots)
                await self._replace(key, opening)

        if await self._store.has_grown(version):
            await self._changes.run(key, work)
        else:
            self._save_checks.unchanged(version.name)

    async def _is_current(self, key: _Key, version: Version[T]) -> bool:
        try:
            return await self._store.is_current(version)
        except SourceError as error:
            if key not in self._path_checks:
                raise
            logger.warning("Still serving the loaded version of %r: %s", key[0], error)
            return True

    async def _load_on_demand(self, name: str) -> None:
        """Load a name from the first adapter source that has it, if any does."""
        if not self._roots or name_problem(name, self._base_names):
            return
        key = _key(name, None)
        missing_bucket = None
        for spec in await self._store.threads.local(self._roots.candidates, name):
            try:
                version = await self._replace(key, self._store.open(name, spec, self._roots))
            except NotFoundError as error:
                if isinstance(error, MissingBucketError):
                    missing_bucket = error
                logger.debug("%s", error)
            else:
                self._save_checks.watch(name, version.origin)
                return
        if missing_bucket:
            failure = UnavailableError(
                ErrorText(
                    f"The model {name!r} cannot be looked for in --adapter-source. ",
                    missing_bucket.message,
                )
            )
            self._note_failure(key, failure, asked=False)
            raise failure

    async def _replace(
        self,
        key: _Key,
        opening: Awaitable[Version[T]],
        pinned: bool | None = None,
        asked: bool = False,
    ) -> Version[T]:
        """Point a key at the version that `opening` loads. With `pinned` None it keeps its pin.

        `asked` says that someone gave this path, so that finding nothing there is a failure.
        """
        name = key[0]
        old = self._find(key)
        started = time.monotonic()
        try:
            new = await opening
            if pinned is None:
                pinned = old is not None and old.pinned
            await self._move_pin(old, new, pinned)
        except ManyloraError as error:
            if asked or not isinstance(error, NotFoundError):
                self._note_failure(key, error, asked)
                if self.on_load:
                    self.on_load(name, time.monotonic() - started, error)
            raise
        self._table(key)[key] = new
        self._failures.forget(name)
        if old:
            self._store.unname(old)
        if self.on_load:
            self.on_load(name, new.load_seconds, None)
        _log_loaded(name, new.adapter)
        return new

    async def _move_pin(self, old: Version[T] | None, new: Version[T], pinned: bool) -> None:
        try:
            await self._store.pin(new, pinned)
        except ManyloraError:
            self._store.unname(new)
            raise
        if old:
            await self._store.pin(old, False)

    def _note_failure(self, key: _Key, error: ManyloraError, asked: bool) -> None:
        name, path = key
        version = self._find(key)
        if path is None:
            self._failures.note(name, version, error, asked)
        elif version:  # with a path, the caller is a program, which gets the error raised
            version.last_error = error.message

    def _forget(self, key: _Key) -> Version[T]:
        self._path_checks.forget(key)
        if key[1] is None:
            self._save_checks.forget(key[0])
        self._ids.pop(key, None)
        return self._table(key).pop(key)

    def _trim_paths(self) -> None:
        """Above the limit, drop the least recently used path that can be loaded again."""
        if len(self._by_path) <= _MAX_PATHS:
            return
        for key, version in self._by_path.items():
            can_reload = isinstance(version.origin, Fetched) and not version.pinned
            if can_reload and not self._changes.is_busy(key):
                self._store.unname(self._forget(key))
                return

    async def _not_found(self, name: str) -> NotFoundError:
        keys = list(self._named)

        def describe() -> str:
            names = [key[0] for key in keys] + self._roots.local_names()
            caller = current_caller()
            asked = Name(name, given_by=caller.tenant)
            return unknown_name(asked, list(filter(caller.sees, names)), self._base_names)

        return NotFoundError(await self._store.threads.local(describe))


def _visible(versions: Iterable[Version[T]]) -> list[Version[T]]:
    caller = current_caller()
    if caller.rights:
        return [version for version in versions if caller.sees(version.name)]
    return list(versions)


def _log_loaded(name: str, adapter: Adapter) -> None:
    digest = adapter.ref.digest
    logger.info(
        "Loaded adapter %r: rank %d, %d bytes, %s", name, adapter.rank, adapter.nbytes, digest
    )
    for warning in adapter.warnings:
        logger.warning("Adapter %r: %s", name, warning)


def _key(name: str, path: Spec | None) -> _Key:
    if path is None:
        return name, None
    return name, os.fspath(path)
