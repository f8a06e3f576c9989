"""Says what each name should be. Whoever follows it makes that so.

All names are in memory. A change is worked out there, and written only if no other change has come
first; otherwise it is worked out again.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from manylora.errors import RequestError, UnavailableError
from manylora.registry import edits
from manylora.registry.collector import Collector
from manylora.registry.edits import Edit, Held
from manylora.registry.files import FileStore, FolderStore
from manylora.registry.index import NameIndex, Resolved
from manylora.registry.quota import UploadQuotas
from manylora.registry.records import AliasTarget, AuditEntry, NameRecord, VersionRecord
from manylora.signals.logs import log_fields
from manylora.sources.cache import DiskCache
from manylora.tenancy.caller import OPERATOR, Caller

if TYPE_CHECKING:
    from manylora.registry.database import Database
    from manylora.registry.rows import Rows, Snapshot

logger = logging.getLogger(__name__)

R = TypeVar("R")

_POLL_SECONDS = 0.1
"""How often a shared database is asked for changes. That reads one row."""
_ANSWER_SECONDS = 8
"""A database that is silent for this long counts as away."""


class Registry:
    """Use it from one event loop. Without `rows`, its names end with the process."""

    def __init__(
        self, files: FileStore, rows: "Rows | None" = None, local_folder: Path | None = None
    ) -> None:
        self.files = files
        self.local_folder = local_folder
        """A place on this machine for what the database cannot take yet."""
        self.id = ""
        self.revision = 0
        self.index = NameIndex()
        self.collector = Collector(files, self._is_named, self._delete_files)
        self.upload_quotas = UploadQuotas()
        self._rows = rows
        self._subscribers: list[Callable[[Collection[str]], None]] = []
        self._lock = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "manylora-registry")
        self._tasks: list[asyncio.Task[None]] = []
        self._outage: UnavailableError | None = None
        self._num_outages = 0

        snapshot = rows.read_since(self.id, self.revision) if rows else None
        if snapshot:
            self._adopt(snapshot)
        self._first_revision = self.revision
        self._changed_here: set[str] = set()

    @classmethod
    def transient(cls, cache: DiskCache, rows: "Rows | None" = None) -> "Registry":
        """Make a registry whose files go when the disk cache is closed."""
        return cls(FolderStore(cache.private_path("files"), cache, is_durable=False), rows)

    @property
    def database(self) -> "Database | None":
        return self._rows.database if self._rows else None

    @property
    def is_shared(self) -> bool:
        return bool(self._rows and self._rows.database.is_shared)

    @property
    def is_away(self) -> bool:
        """Whether the last call to the database failed."""
        return self._outage is not None

    async def start(self) -> None:
        """Follow other processes' changes, and clear away what a crash has left."""
        self._tasks.append(asyncio.create_task(self._follow()))
        self._tasks.append(asyncio.create_task(self.collector.sweep_forever(self.is_shared)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.collector.close()
        self._thread.shutdown(wait=False, cancel_futures=True)
        self.files.drafts.close()
        if self._rows:
            self._rows.database.close()

    def get(self, name: str) -> NameRecord | None:
        record = self.index.record(name)
        return record if record.is_served else None

    def records(self) -> Iterator[NameRecord]:
        return (record for record in self.index if record.is_served)

    def version(self, name: str, digest: str) -> VersionRecord | None:
        """Find a kept version by its digest or the start of it, even if its name is unloaded."""
        return self.index.record(name).version(digest)

    def resolve(self, model: str, session: str = "") -> Resolved | None:
        return self.index.resolve(model, session)

    def subscribe(self, callback: Callable[[Collection[str]], None]) -> None:
        """Have `callback` told which names have changed, whichever process changed them."""
        self._subscribers.append(callback)

    async def catch_up(self) -> None:
        """Take in every change that has been made so far."""
        await self._exclusively(self._catch_up)

    async def create(self) -> None:
        """Make an embedded registry, which must be this process's before files are put in it."""
        if self._rows and not self._rows.database.exists:
            await self._exclusively(partial(self._call, self._rows.database.create))
            await self.catch_up()

    def check_free(self, name: str, source: str) -> None:
        """Refuse a load without load_inplace, if it would replace what its caller cannot expect.

        A script that loads its adapters after each start finds them there already, and so may
        the same script on another replica.
        """
        record = self.get(name)
        if record is None:
            return
        is_from_before = record.revision <= self._first_revision
        is_same = record.current is not None and record.current.source == source
        if name in self._changed_here or not (is_from_before or is_same):
            raise already_loaded(name)

    async def put(
        self,
        caller: Caller,
        name: str,
        version: VersionRecord,
        *,
        inplace: bool = True,
        pinned: bool | None = None,
        held: Iterable[Held] = (),
        module: str | None = None,
    ) -> None:
        """Point a name at a version. With `pinned` None it keeps its pin.

        `held` has a mix's parts, and `module` is the entry of --lora-modules that asks for this.
        """
        caller.check_change(name, pinned)
        version = replace(version, author=caller.tenant, created_at=time.time())

        def edit() -> Edit:
            if not inplace:
                self.check_free(name, version.source)
            return edits.stamped(
                edits.point(self.index, name, version, held), caller, pinned, module
            )

        if module is None:
            await self.change(caller, edit)
        else:
            await self._change_at_start(edit)
        self._changed_here.add(name)

    async def alias(
        self,
        caller: Caller,
        name: str,
        targets: Sequence[AliasTarget],
        *,
        inplace: bool = False,
        pinned: bool | None = None,
        held: Iterable[Held] = (),
    ) -> None:
        """Point a name at other names or versions.

        It needs `inplace` only to turn an adapter's name into an alias of other adapters.
        """
        caller.check_change(name, pinned)

        def edit() -> Edit:
            names_others = any(target.name != name for target in targets)
            if self.index.record(name).digest and names_others and not inplace:
                raise already_loaded(name)
            return edits.stamped(edits.alias(self.index, name, targets, held), caller, pinned)

        await self.change(caller, edit)
        self._changed_here.add(name)

    async def remove(self, caller: Caller, name: str) -> None:
        """Unload a name, and drop those of its versions that no alias or mix needs."""
        caller.check_change(name)
        await self.change(caller, lambda: edits.stamped(edits.remove(self.index, name), caller))
        self._changed_here.discard(name)

    async def drop_module(self, name: str) -> None:
        """Note that a name has left --lora-modules, and unload it unless it was changed since."""
        await self._change_at_start(lambda: edits.drop_module(self.index, name))

    async def mark_stored(self, name: str, digest: str) -> None:
        """Note that a version's files have been copied in."""
        await self.change(OPERATOR, lambda: edits.mark_stored(self.index, name, digest))

    def claim_name(self, name: str) -> None:
        """Note that this process has set this name, so that replacing it needs load_inplace."""
        self._changed_here.add(name)

    async def audit(
        self, caller: Caller, *, name: str | None = None, before: int | None = None, limit: int
    ) -> list[AuditEntry]:
        """List the changes to the names that the caller sees, the newest first."""
        if self._rows is None:
            return []
        visible = (entry for entry in self._rows.audit(name, before) if caller.sees(entry.name))
        return await asyncio.to_thread(list, itertools.islice(visible, limit))

    async def change(self, caller: Caller, edit: Callable[[], Edit | None]) -> None:
        """Make the edit that `edit` works out from the index. It may be called again."""

        async def attempt_until_first() -> None:
            if self.is_shared:
                await self._catch_up()  # so that no change is refused for what has changed since
            while not await self._attempt(caller, edit()):
                await self._catch_up()

        await self.create()
        await self._exclusively(attempt_until_first)

    async def _change_at_start(self, edit: Callable[[], Edit]) -> None:
        def edit_if_new() -> Edit | None:
            change = edit()
            return None if edits.repeats(self.index, change) else change

        try:
            await self.change(OPERATOR, edit_if_new)
        except UnavailableError as error:
            if self.is_shared:
                raise
            # A read-only home or a full disk must not stop a start. The next applies it again.
            change = edit()
            logger.debug("The entry of %r is not recorded: %s", change.record.name, error)
            self._apply([change.record, *change.others])

    async def _attempt(self, caller: Caller, edit: Edit | None) -> bool:
        """Make a change. Return False if another process has made one meanwhile."""
        if edit is None:
            return True
        name = edit.record.name
        entry = AuditEntry(
            revision=self.revision + 1,
            time=time.time(),
            author=caller.tenant,
            action=edit.action,
            name=name,
            before=self.index.record(name).pointer,
            after=edit.record.pointer,
        )
        changed = self.index.trimmed([replace(edit.record, revision=entry.revision), *edit.others])
        edits.check_quotas(self.index, caller, changed)
        old = [self.index.record(each) for each in changed]
        if self._rows:
            new_files = _stored_files(changed.values()) - _stored_files(old)
            deadline = time.monotonic() + _ANSWER_SECONDS
            check = partial(self._check_before_commit, new_files, deadline)
            if not await self._call(self._rows.write, self.id, entry, changed.values(), check):
                return False
        self.revision = entry.revision
        self._apply(changed.values())
        _log_change(entry)
        for digest, _ in _stored_files(old):
            self.collector.collect(digest)
        return True

    def _check_before_commit(self, files: Iterable[tuple[str, int]], deadline: float) -> None:
        # Another process may have dropped a version with the same digest, and its files with it.
        if self.is_shared and not all(self.files.has(digest, size) for digest, size in files):
            raise UnavailableError("The adapter's files were deleted as they were stored. Retry.")
        if time.monotonic() > deadline:  # the caller has been told that it failed
            raise _silence()

    async def _exclusively(self, work: Callable[[], Any]) -> None:
        """Run work on the database in turn. A caller who leaves does not cut it short."""
        num_outages = self._num_outages

        async def run() -> None:
            async with self._lock:
                # Those who have waited behind a failure do not each wait for their own.
                if self._outage and self._num_outages > num_outages:
                    raise UnavailableError(self._outage.message)
                await work()

        task = asyncio.create_task(run())
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.shield(task)

    async def _call(self, work: Callable[..., R], *arguments: Any) -> R:
        try:
            result = await _in_time(asyncio.wrap_future(self._thread.submit(work, *arguments)))
        except UnavailableError as error:
            if self._outage is None:
                logger.warning("Adapters are still served, but cannot be changed. %s", error)
            self._outage = error
            self._num_outages += 1
            raise
        if self._outage:
            logger.info("The registry answers again.")
            self._outage = None
        return result

    async def _catch_up(self) -> None:
        if self._rows and self._rows.database.exists:
            snapshot = await self._call(self._rows.read_since, self.id, self.revision)
            if snapshot:
                self._adopt(snapshot)

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            # A change that failed by a lost connection may have been made after all.
            if self.is_shared or self._outage:
                with contextlib.suppress(UnavailableError):
                    await self.catch_up()

    def _adopt(self, snapshot: "Snapshot") -> None:
        records = snapshot.records
        if snapshot.is_whole and self.id:
            gone = {record.name for record in self.index} - {record.name for record in records}
            records = [*records, *map(NameRecord, gone)]
        self.id = snapshot.id
        self.revision = snapshot.revision
        self._apply(records)

    def _apply(self, records: Collection[NameRecord]) -> None:
        for record in records:
            self.index.apply(record)
        for callback in self._subscribers:
            callback([record.name for record in records])

    def _is_named(self, digest: str) -> bool:
        return self.index.has_digest(digest)

    def _delete_files(self, digest: str) -> None:
        if self._rows:
            self._rows.if_unnamed(digest, partial(self.files.delete, digest))
        else:
            self.files.delete(digest)


def already_loaded(name: str) -> RequestError:
    return RequestError(
        f"The lora adapter {name!r} has already been loaded. Set load_inplace to replace it.",
        "lora_name",
    )


def _log_change(entry: AuditEntry) -> None:
    fields = log_fields(
        "change",
        action=entry.action,
        tenant=entry.author or None,
        adapter=entry.name,
        digest=entry.after if isinstance(entry.after, str) else None,
        alias=entry.after if isinstance(entry.after, dict) else None,
        before=entry.before,
        revision=entry.revision,
    )
    author = f" by {entry.author!r}" if entry.author else ""
    logger.info("Recorded the %s of %r%s", entry.action, entry.name, author, extra=fields)


def _stored_files(records: Iterable[NameRecord]) -> set[tuple[str, int]]:
    versions = (version for record in records for version in record.versions)
    return {(version.digest, version.size) for version in versions if version.stored}


async def _in_time(call: asyncio.Future[R]) -> R:
    try:
        return await asyncio.wait_for(call, _ANSWER_SECONDS)
    except TimeoutError:
        raise _silence() from None


def _silence() -> UnavailableError:
    return UnavailableError(f"The registry has not answered for {_ANSWER_SECONDS} s. Retry.")
