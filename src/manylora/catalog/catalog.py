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
from manylora.catalog.names import name_problem, unknown_name
from manylora.catalog.origins import Fetched
from manylora.catalog.rechecks import Rechecks, Saves
from manylora.catalog.versions import AdapterEngine, HashInEngine, Version, Versions
from manylora.errors import (
    AdapterError,
    ManyloraError,
    NotFoundError,
    RequestError,
    SourceError,
    UnavailableError,
)
from manylora.protocol import AdapterRef, TierChanged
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
R = TypeVar("R")
Hold = Callable[[], Awaitable[Version[T]]]
"""Acquires one part of a mix."""
_Key = tuple[str, str | None]
"""A name, and the path if the request gave one."""

_MAX_PATHS = 16384
_MAX_IDS = 256


class Catalog(Generic[T]):
    """Use it from one event loop.

    `prepare` makes a version's text settings from its small files, on a thread.
    It shows and changes only the names that the current caller may see and change.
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
        """Told the name, the seconds and any error of each load that found something to read."""
        self._base_names = tuple(base_names)
        self._roots = AdapterRoots(sources)
        self._versions = Versions(
            engine, prepare, Fetcher(cache, token), max_adapter_bytes, keep_files
        )
        self._named: dict[_Key, Version[T]] = {}
        self._by_path: OrderedDict[_Key, Version[T]] = OrderedDict()
        self._ids: dict[_Key, deque[int]] = {}
        """vLLM's integer ids are only labels: the latest that each path was given."""
        self._rechecks, self._saves = Rechecks(), Saves()
        self._mixing: set[str] = set()
        self._failures = Failures()
        self._last_turn: dict[_Key, asyncio.Task] = {}
        self._next_check: dict[_Key, asyncio.Task] = {}

    def __contains__(self, name: str) -> bool:
        return (name, None) in self._named and current_caller().sees(name)

    def __len__(self) -> int:
        return len(self.statuses() if current_caller().rights else self._named)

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
        source, within = (
            os.fspath(spec),
            self._roots if confined or current_caller().rights else None,
        )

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
                await self._versions.run(within.check_spec, source)
            return await self._versions.open(name, source, within, fresh=name in self)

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

        `by_path`: it is acquired with the path UPLOAD.
        """
        key = name, UPLOAD if by_path else None
        return await self._install(
            key, partial(self._versions.receive, name, fill), True, pinned, "runtime"
        )

    async def mix(
        self, name: str, source: str, parts: Sequence[tuple[Hold[T], float]]
    ) -> Version[T]:
        """Make a mix that is acquired with `source` as its path."""
        return await self._install(
            (name, source), partial(self._open_mix, name, source, parts), True, None, "runtime"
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
                await self._versions.pin(version, False)
            finally:
                self._versions.unname(version)

        await asyncio.shield(self._take_turn(key, work))

    async def pin(self, name: str, path: Spec | None = None, *, pinned: bool = True) -> None:
        """Keep a name's adapter on the device, through swaps too, or stop doing so."""
        key = _key(name, path)
        current_caller().check_change(name, pinned)

        async def work() -> None:
            if pinned:
                await self._make_ready(key)
            if (version := self._table(key).get(key)) is None:
                raise await self._not_found(name)
            await self._versions.pin(version, pinned)
            self._versions.settle(version)

        await asyncio.shield(self._take_turn(key, work))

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
        key, caller = _key(name, path), current_caller()
        if not caller.sees(name) or (caller.rights and path is not None):
            raise await self._not_found(name)
        if path is not None:
            if refresh:
                self._rechecks.forget(key)
            if self._rechecks.is_due(key):
                await self._check(key)
        elif self._saves.is_due(name):
            self._saves.looking(name, (saved := self._named[key]).origin)
            if saved.origin.remote:  # no request for a loaded adapter waits for a bucket
                self._take_turn((name, saved.source), partial(self._follow_save, saved))
            else:
                await self._follow_save(saved)
        while (version := self._table(key).get(key)) is None or not version.origin.has_files:
            if not await self._check(key):
                raise await self._not_found(name)
        if path is not None:
            self._by_path.move_to_end(key)
        if lora_id is not None and lora_id not in (
            ids := self._ids.setdefault(key, deque(maxlen=_MAX_IDS))
        ):
            ids.append(lora_id)
        return version.retain()

    def ids(self) -> set[int]:
        return set().union(*self._ids.values())

    async def pin_id(self, lora_id: int) -> None:
        if not (keys := self._keys_of(lora_id)):
            raise NotFoundError(f"No adapter has the id {lora_id}; call add_lora first.")
        await self.pin(*keys[-1])

    async def unload_id(self, lora_id: int) -> bool:
        """Unload what only this id stands for. False if it is unknown."""
        for key in (keys := self._keys_of(lora_id)):
            self._ids[key].remove(lora_id)
        unused = [self.unload(*key) for key in keys if not self._ids[key]]
        await asyncio.gather(*unused, return_exceptions=True)  # one may be trimmed before its turn
        return bool(keys)

    def hash_in_engine(self, read_ahead: HashInEngine, max_bytes: int) -> None:
        """Leave hashing the weights to the engine's own read.

        It can keep `max_bytes` until they are loaded.
        """
        self._versions.read_ahead, self._versions.ahead_bytes = read_ahead, max_bytes

    def on_tier(self, event: TierChanged) -> None:
        self._versions.set_tier(event.digest, event.tier)

    def status(self, name: str, path: Spec | None = None) -> Version[T]:
        key = _key(name, path)
        if (version := self._table(key).get(key)) is None or not current_caller().sees(name):
            raise NotFoundError(f"No adapter named {name!r} is loaded.")
        return version

    def statuses(self) -> list[Version[T]]:
        return _visible(self._named.values())

    def resident(self) -> list[Version[T]]:
        """The names whose weights are in memory. Its cost does not grow with the names on disk."""
        versions = self._versions.resident()
        return _visible(each for each in versions if self._named.get((each.name, None)) is each)

    def failures(self) -> Mapping[str, str]:
        """Why each of the latest names that could not be loaded was refused."""
        return self._failures.messages()

    def failure_may_pass(self, name: str) -> bool:
        """Whether it was an outage, and not the adapter, that kept the name from loading."""
        return self._failures.may_pass(name)

    def clear_errors(self, name: str | None = None) -> None:
        """Of one name, or of all."""
        for refused in self.failures():
            if name in (None, refused):
                self._failures.forget(refused)
        for version in self.statuses():
            if name in (None, version.name):
                version.last_error = None

    def fail_downloads(self, error: ManyloraError) -> None:
        """End the wait of every load from S3 or the Hub."""
        self._versions.fail_downloads(error)

    def close(self) -> None:
        self._versions.close()

    def _table(self, key: _Key) -> dict[_Key, Version[T]]:
        return self._named if key[1] is None else self._by_path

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
        if path is None and (problem := name_problem(name, self._base_names)):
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
                self._saves.forget(name)
            self._versions.settle(version)
            return version

        return await asyncio.shield(self._take_turn(key, work))

    async def _acquire_part(self, name: str) -> Version[T]:
        """Never waits for another mix: two that name each other would wait for ever."""
        if name in self._base_names:
            raise RequestError(
                f"{name!r} is the base model, which every mix includes. Leave it out.", "mix"
            )
        version = self._named.get((name, None))
        if (
            name in self._mixing
            and current_caller().sees(name)
            and not (version and version.origin.has_files)
        ):
            raise RequestError(
                f"The mix needs {name!r}, itself a mix that is not loaded yet. Load its parts "
                "first.",
                "mix",
            )
        return await self.acquire(name)

    async def _open_mix(
        self, name: str, source: str, parts: Sequence[tuple[Hold[T], float]]
    ) -> Version[T]:
        held: list[tuple[Version[T], float]] = []
        self._mixing.add(name)
        try:
            for hold, weight in parts:
                held.append((await hold(), weight))
            first = held[0][0]
            for part, _ in held:
                if not self._same_text(first.text, part.text):
                    raise AdapterError(
                        f"The mix {name!r} is refused: {first.name!r} and {part.name!r} differ in "
                        "their tokenizer, chat template or generation settings. Give both "
                        "folders the same files, or none."
                    )
            return await self._versions.mix(name, source, held, first.text)
        finally:
            self._mixing.discard(name)
            for part, _ in held:
                part.release()

    def _take_turn(self, key: _Key, work: Callable[[], Awaitable[R]]) -> asyncio.Task[R]:
        """Changes to one key run in order, each in its own task, so that a caller who leaves cuts
        none short.
        """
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

    async def _check(self, key: _Key) -> bool:
        """Whether it was found.

        Callers share a check that has not begun: one under way may miss what they wrote.
        """

        async def work() -> bool:
            del self._next_check[key]
            await self._make_ready(key)
            return key in self._table(key)

        if key not in self._next_check or self._next_check[key].done():
            self._next_check[key] = self._take_turn(key, work)
        return await asyncio.shield(self._next_check[key])

    async def _make_ready(self, key: _Key) -> None:
        name, path = key
        version = self._table(key).get(key)
        has_files = version and await self._versions.has_files(version)
        if path is not None:
            if version is None and path.startswith((MIX, UPLOAD)):
                raise NotFoundError(
                    f"The adapter {name!r} has no folder, and was removed or never added. Add it "
                    "again."
                )
            if not (version and has_files and await self._is_current(key, version)):
                await self._replace(key, self._versions.open(name, path))
                self._trim_paths()
            self._rechecks.checked(key, self._by_path[key].origin)
        elif version is None:
            await self._load_on_demand(name)
        elif not has_files:
            await self._replace(key, self._versions.reopen(version))

    async def _follow_save(self, version: Version[T]) -> None:
        """Read a checkpoint again if its trainer has added to it."""
        key = version.name, None

        async def work() -> None:
            if self._named.get(key) is version:
                await self._replace(
                    key, self._versions.open(version.name, version.source, self._roots)
                )

        if await self._versions.has_grown(version):
            await asyncio.shield(self._take_turn(key, work))
        else:
            self._saves.unchanged(version.name)

    async def _is_current(self, key: _Key, version: Version[T]) -> bool:
        try:
            return await self._versions.is_current(version)
        except SourceError as error:
            if key not in self._rechecks:
                raise
            logger.warning("Still serving the loaded version of %r: %s", key[0], error)
            return True

    async def _load_on_demand(self, name: str) -> None:
        if not self._roots or name_problem(name, self._base_names):
            return
        missing = None
        for spec in await self._versions.run(self._roots.candidates, name):
            try:
                version = await self._replace(
                    (name, None), self._versions.open(name, spec, self._roots)
                )
                return self._saves.watch(name, version.origin)
            except NotFoundError as error:
                missing = error if isinstance(error, MissingBucketError) else missing
                logger.debug("%s", error)
        if missing:
            failure = UnavailableError(
                f"The model {name!r} cannot be looked for in --adapter-source. {missing}"
            )
            self._note_failure((name, None), failure, asked=False)
            raise failure

    async def _replace(
        self,
        key: _Key,
        opening: Awaitable[Version[T]],
        pinned: bool | None = None,
        asked: bool = False,
    ) -> Version[T]:
        """`asked`: someone gave this path, so that finding nothing there is a failure to note."""
        old, started = self._table(key).get(key), time.monotonic()
        try:
            new = await opening
            await self._move_pin(old, new, bool(old and old.pinned) if pinned is None else pinned)
        except ManyloraError as error:
            if asked or not isinstance(error, NotFoundError):
                self._note_failure(key, error, asked)
                if self.on_load:
                    self.on_load(key[0], time.monotonic() - started, error)
            raise
        self._table(key)[key] = new
        self._failures.forget(key[0])
        if old:
            self._versions.unname(old)
        if self.on_load:
            self.on_load(key[0], new.load_seconds, None)
        adapter = new.adapter
        logger.info(
            "Loaded adapter %r: rank %d, %d bytes, %s",
            key[0],
            adapter.rank,
            adapter.nbytes,
            adapter.ref.digest,
        )
        for warning in adapter.warnings:
            logger.warning("Adapter %r: %s", key[0], warning)
        return new

    async def _move_pin(self, old: Version[T] | None, new: Version[T], pinned: bool) -> None:
        try:
            await self._versions.pin(new, pinned)
        except ManyloraError:
            self._versions.unname(new)
            raise
        if old:
            await self._versions.pin(old, False)

    def _note_failure(self, key: _Key, error: ManyloraError, asked: bool) -> None:
        name, path = key
        if path is None:  # With a path, the caller is a program, which gets the error raised.
            self._failures.note(name, self._named.get(key), error, asked)
        elif version := self._by_path.get(key):
            version.last_error = str(error)

    def _forget(self, key: _Key) -> Version[T]:
        self._rechecks.forget(key)
        if key[1] is None:
            self._saves.forget(key[0])
        self._ids.pop(key, None)
        return self._table(key).pop(key)

    def _trim_paths(self) -> None:
        """A training loop gives a new path at every step, and never unloads the last."""
        if len(self._by_path) > _MAX_PATHS:
            idle = (
                key
                for key, version in self._by_path.items()
                if _can_reload(version) and key not in self._last_turn
            )
            if oldest := next(idle, None):
                self._versions.unname(self._forget(oldest))

    async def _not_found(self, name: str) -> NotFoundError:
        keys = list(self._named)

        def describe() -> str:
            names = [key[0] for key in keys] + self._roots.local_names()
            return unknown_name(name, list(filter(current_caller().sees, names)), self._base_names)

        return NotFoundError(await self._versions.run(describe))


def _visible(versions: Iterable[Version[T]]) -> list[Version[T]]:
    caller = current_caller()
    return (
        [each for each in versions if caller.sees(each.name)] if caller.rights else list(versions)
    )


def _can_reload(version: Version) -> bool:
    return isinstance(version.origin, Fetched) and not version.pinned


def _key(name: str, path: Spec | None) -> _Key:
    return name, None if path is None else os.fspath(path)
