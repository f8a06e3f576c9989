"""The names that --adapter-source serves. Each follows its folder or prefix."""

import asyncio
import contextlib
import logging
import time
from asyncio import sleep
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from manylora.catalog.failures import Failures
from manylora.catalog.keyed_queue import KeyedQueue
from manylora.catalog.rechecks import REMOTE_SECONDS, watch_folder
from manylora.catalog.version import Version
from manylora.catalog.versions import VersionStore
from manylora.errors import ErrorText, ManyloraError, NotFoundError, Place, UnavailableError
from manylora.sources.roots import AdapterRoots, Links, may_follow
from manylora.sources.s3 import MissingBucketError
from manylora.sources.saves import SaveState
from manylora.sources.spec import Source, parse_source
from manylora.tenancy.caller import OPERATOR, Caller

logger = logging.getLogger(__name__)

T = TypeVar("T")

QUIET_SECONDS = 2.0
"""Files count as saved once none has been written for this long."""
MAX_SAVE_SECONDS = 10.0
"""How long a request waits for a save to end."""
FOLDER_SECONDS = 1.0
"""A folder is looked at this often while it has requests, since a look costs each a little."""
FRESH_SECONDS = 30.0
"""For so long after a write, every request looks, since the trainer may add to the checkpoint."""
_STALLED_SECONDS = 0.25
"""A request for a loaded adapter waits no longer for a look at its folder."""


@dataclass(eq=False, slots=True, kw_only=True)
class Followed(Generic[T]):
    version: Version[T]
    source: Source
    links: Links
    state: SaveState | None
    """How the files were when they were last loaded, refused or missed."""
    next_look: float = 0.0
    looking: asyncio.Task[bool] | None = None


class SourceNames(Generic[T]):
    """A name whose folder has gone, or has an adapter that is refused, keeps what it had."""

    def __init__(
        self, store: VersionStore[T], roots: AdapterRoots, failures: Failures, keep_files: bool
    ) -> None:
        self.followed: dict[str, Followed[T]] = {}
        self._store = store
        self._roots = roots
        self._failures = failures
        self._keep_files = keep_files
        self._changes = KeyedQueue()

    async def acquire(self, caller: Caller, name: str) -> Version[T] | None:
        """Hold a name's version, loading it if need be. None if no source has it for the caller."""
        followed = self.followed.get(name)
        if followed is None:
            if caller.rights and not await self._may_load(caller, name):
                return None
        elif time.monotonic() >= followed.next_look and await self._should_wait(name, followed):
            await self._refresh(caller, name)

        followed = self.followed.get(name)
        while followed is None or not followed.version.origin.has_files:
            if not await self._refresh(caller, name):
                return None
            followed = self.followed.get(name)
        if not may_follow(caller, followed.links):
            return None
        return followed.version.retain()

    def forget(self, name: str) -> None:
        followed = self.followed.pop(name, None)
        if followed:
            self._store.unname(followed.version)

    async def _may_load(self, caller: Caller, name: str) -> bool:
        """Keep a tenant from having another's adapter read, and so from hearing of its faults."""

        def check() -> bool:
            specs = self._roots.candidates(name)
            return all(may_follow(caller, self._roots.links(name, spec)) for spec in specs)

        return await self._store.threads.local(caller.flow, check)

    async def _should_wait(self, name: str, followed: Followed[T]) -> bool:
        """Look at a loaded name's files. Return whether the request should wait for new ones."""
        if followed.looking is None:
            followed.looking = asyncio.create_task(self._look(name, followed))
        looking = followed.looking
        if followed.source.is_remote:  # no request for a loaded adapter waits for a bucket
            return False
        await asyncio.wait([looking], timeout=_STALLED_SECONDS)
        return looking.done() and looking.result()

    async def _look(self, name: str, followed: Followed[T]) -> bool:
        try:
            state = await self._state_of(OPERATOR, followed.source)
        except ManyloraError as error:
            logger.warning("Still serving the loaded version of %r: %s", name, error)
            state = followed.state
        finally:
            followed.looking = None
        if _is_same(state, followed.state):
            followed.next_look = time.monotonic() + _seconds_to_look(followed.source, state)
            return False
        if followed.source.is_remote:
            followed.next_look = time.monotonic() + FOLDER_SECONDS
        if not self._changes.is_busy(name):
            self._changes.submit(name, partial(self._make_ready, OPERATOR, name))
        if state is None or state.weights is None:
            return False
        # Files that join the same weights show that the loaded version is a half-saved one.
        is_unfinished = followed.state is not None and state.weights == followed.state.weights
        return is_unfinished or _age(state) >= QUIET_SECONDS

    async def _refresh(self, caller: Caller, name: str) -> bool:
        return await self._changes.refresh(name, partial(self._make_ready, caller, name))

    async def _make_ready(self, caller: Caller, name: str) -> bool:
        """Bring a name up to date with its source, and return whether it has a version."""
        followed = self.followed.get(name)
        if followed is None:
            return await self._load(caller, name)
        version = followed.version
        was_evicted = not version.origin.has_files
        if not await self._store.keeper.regain(version, caller.flow):
            self.forget(name)
            return await self._load(caller, name)
        if was_evicted and followed.source.is_remote:
            return True

        # It can serve what it has, so a failure is only noted.
        with contextlib.suppress(ManyloraError):
            state = await self._state_of(caller, followed.source)
            if not _is_same(state, followed.state) and not await self._load(caller, name):
                followed.state = state
        return True

    async def _load(self, caller: Caller, name: str) -> bool:
        """Load a name from the first source that has it, and return whether any does."""
        missing_bucket = None
        for spec in await self._store.threads.local(caller.flow, self._roots.candidates, name):
            try:
                await self._load_from(caller, name, parse_source(spec, may_be_hub=False))
                return True
            except MissingBucketError as error:
                missing_bucket = error
            except NotFoundError as error:
                logger.debug("%s", error)
        if missing_bucket:
            prefix = f"The model {name!r} cannot be looked for in --adapter-source. "
            failure = UnavailableError(ErrorText(prefix, missing_bucket.message))
            self._failures.note(name, failure)
            raise failure
        return False

    async def _load_from(self, caller: Caller, name: str, source: Source) -> None:
        links: Links = ()
        state = None
        try:
            state = await self._wait_for_quiet(caller, name, source)
            links = await self._store.threads.local(
                caller.flow, self._roots.links, name, source.text
            )
            check = partial(self._roots.check_files, OPERATOR)
            version = await self._store.open(
                caller, name, source, check=check, keep=self._keep_files
            )
        except NotFoundError:
            raise
        except ManyloraError as error:
            if name in self.followed and not isinstance(error, UnavailableError):
                self.followed[name].state = state  # so that these files are not read again
            watch = partial(watch_folder, self._store.fetcher, source)
            has_gone = await self._store.threads.local(caller.flow, watch)
            reader = OPERATOR.tenant if links else None
            self._failures.note(name, error, reader=reader, has_gone=has_gone)
            raise
        self.forget(name)
        next_look = time.monotonic() + _seconds_to_look(source, state)
        self.followed[name] = Followed(
            version=version, source=source, links=links, state=state, next_look=next_look
        )
        self._failures.loaded(version, is_change=True)

    async def _wait_for_quiet(self, caller: Caller, name: str, source: Source) -> SaveState:
        deadline = time.monotonic() + MAX_SAVE_SECONDS
        state = await self._state_of(caller, source)
        while state and _age(state) < QUIET_SECONDS:
            if time.monotonic() > deadline:
                raise UnavailableError(f"The adapter {name!r} is still being saved. Retry.")
            # The files' clock may be ahead of ours, so an unchanged state is enough.
            await sleep(QUIET_SECONDS - max(_age(state), 0.0))
            earlier = state
            state = await self._state_of(caller, source)
            if state == earlier:
                break
        if state is None:
            raise NotFoundError(ErrorText("There is nothing at ", Place(source.text), "."))
        return state

    async def _state_of(self, caller: Caller, source: Source) -> SaveState | None:
        look = partial(self._store.fetcher.save_state, source.place)
        return await self._store.threads.check(caller.flow, source, look)


def _is_same(state: SaveState | None, other: SaveState | None) -> bool:
    if state is None or other is None:
        return state is other
    return state.files == other.files


def _age(state: SaveState) -> float:
    return time.time() - state.written_at


def _seconds_to_look(source: Source, state: SaveState | None) -> float:
    age = _age(state) if state else FRESH_SECONDS
    if source.is_remote:  # each listing of a bucket is billed, so the intervals grow
        return min(max(FOLDER_SECONDS, age / 2), REMOTE_SECONDS)
    return 0.0 if age < FRESH_SECONDS else FOLDER_SECONDS
