"""Changes a served name: the engine accepts the new version, and only then does the registry.

If either refuses, the name keeps what it had. The caller's rights are checked before.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Generic, TypeVar

from msgspec.structs import replace

from manylora.catalog.keeper import SETTLED_SECONDS
from manylora.catalog.origins import Fetched, Stored
from manylora.catalog.rechecks import watch_folder
from manylora.catalog.served import ServedNames
from manylora.catalog.version import Version
from manylora.catalog.versions import leaves_of
from manylora.errors import ForbiddenError, ManyloraError, RequestError, UnavailableError
from manylora.registry.edits import Held
from manylora.registry.records import AliasTarget, MixPart, VersionRecord
from manylora.registry.registry import already_loaded
from manylora.registry.uploads import receiving
from manylora.sources.mix import parse_mix
from manylora.sources.spec import Source, SourceKind, parse_source
from manylora.sources.upload import Upload
from manylora.tenancy.caller import Caller

T = TypeVar("T")
R = TypeVar("R")


class NameChange(Generic[T]):
    """One change to one name. It runs in the name's turn, and its caller cannot cut it short.

    With `pinned` None the name keeps its pin. `module` is its entry in --lora-modules, if that is
    what asks for the change.
    """

    def __init__(
        self,
        names: ServedNames[T],
        caller: Caller,
        name: str,
        *,
        inplace: bool = True,
        pinned: bool | None = None,
        module: str | None = None,
    ) -> None:
        self._names = names
        self._store = names.store
        self._registry = names.registry
        self._caller = caller
        self._name = name
        self._inplace = inplace
        self._pinned = pinned
        self._module = module
        self._has_gone: Callable[[], bool] | None = None

    async def load(self, spec: str, *, confined: bool) -> Version[T]:
        """Point the name at what `spec` holds now, or at a mix."""

        def check_free() -> None:
            if not self._inplace:
                self._registry.check_free(self._name, spec)
                if self._name in self._names.sources.followed:
                    raise already_loaded(self._name)

        return await self._run(partial(self._load, spec, confined), check_free)

    async def upload(self, fill: Callable[[Upload], None]) -> Version[T]:
        """Point the name at the files that `fill` writes, on a thread."""
        return await self._run(partial(self._upload, fill))

    async def alias(self, targets: Sequence[AliasTarget]) -> None:
        await self._run(partial(self._alias, targets))

    async def unload(self) -> None:
        """Forget the name at once. Its memory is freed when the last request that holds it ends."""

        async def work() -> None:
            if self._name in self._names.sources.followed and not self._registry.get(self._name):
                self._names.sources.forget(self._name)
                self._names.failures.forget(self._name)
            else:
                await self._registry.remove(self._caller, self._name)
                await self._names.settle_pins(self._name)

        await self._names.changes.run(self._name, work)

    async def _run(
        self, change: Callable[[], Awaitable[R]], check: Callable[[], None] | None = None
    ) -> R:
        async def work() -> R:
            if check:
                check()
            try:
                return await change()
            except ManyloraError as error:
                self._names.failures.note(
                    self._name,
                    error,
                    is_change=True,
                    reader=self._caller.tenant,
                    has_gone=self._has_gone,
                )
                raise

        return await self._names.changes.run(self._name, work)

    async def _load(self, spec: str, confined: bool) -> Version[T]:
        roots = self._names.roots
        confined = bool(self._caller.rights) or (confined and roots.confines(self._caller))
        source = await self._on_thread(partial(parse_source, spec, may_be_hub=not confined))
        if source.kind is SourceKind.UPLOAD:
            raise RequestError(
                f"Upload the files of {self._name!r} with PUT /v1/adapters/NAME.", "lora_path"
            )
        if source.kind is SourceKind.MIX:
            return await self._mix(source)

        check_files = None
        if confined:
            await self._on_thread(partial(roots.check_spec, self._caller, spec))
            check_files = partial(roots.check_files, self._caller)
        is_swap = self._inplace and self._module is None and bool(self._registry.get(self._name))
        try:
            version = await self._store.open(
                self._caller, self._name, source, check=check_files, fresh=is_swap
            )
        except ManyloraError:
            self._has_gone = await self._on_thread(
                partial(watch_folder, self._store.fetcher, source)
            )
            raise
        last_changed_at = self._registry.index.record(self._name).updated_at
        async with self._accepting(version):
            record = _record_of(version, spec)
            if self._names.keep_files:
                await self._store_files(version)
            await self._put(replace(record, stored=isinstance(version.origin, Stored)))
        if time.time() - last_changed_at > SETTLED_SECONDS:  # so it is no trainer's next step
            self._store.keeper.copy_soon(version)
        return version

    async def _upload(self, fill: Callable[[Upload], None]) -> Version[T]:
        arrival = receiving(self._registry, self._caller, self._name, fill, self._store.max_bytes)
        async with arrival as received:
            version = await self._store.open_received(self._caller, received)
            async with self._accepting(version):
                await received.synced
                await self._put(replace(received.version, rank=version.adapter.rank))
        return version

    async def _mix(self, source: Source) -> Version[T]:
        with contextlib.ExitStack() as holds:
            parts = []
            for model, weight in parse_mix(source.text):
                part = await self._acquire(model, "mix")
                holds.callback(part.release)
                self._check_not_lent(part)
                parts.append((part, weight))
            held = await self._secure(leaf for part, _ in parts for leaf in leaves_of(part))
            version = await self._store.mix(self._caller, self._name, parts)
        async with self._accepting(version):
            flat = version.adapter.ref.parts
            recorded = tuple(MixPart(ref.name, ref.digest, weight) for ref, weight in flat)
            await self._put(replace(_record_of(version, source.text), parts=recorded), held)
        return version

    async def _alias(self, targets: Sequence[AliasTarget]) -> None:
        """Each target is loaded first, so that an alias never starts out unable to answer."""
        names_others = any(target.name != self._name for target in targets)
        if self._name in self._names.sources.followed and names_others and not self._inplace:
            raise already_loaded(self._name)
        async with contextlib.AsyncExitStack() as holds:
            resolved = []
            fixed = []
            for target in targets:
                version = await self._acquire(target.model, "alias")
                holds.callback(version.release)
                await holds.enter_async_context(self._trying_pin(version))
                if target.digest:
                    self._check_not_lent(version)
                    fixed.append(version)
                    target = replace(target, name=version.name, digest=version.digest)
                resolved.append(target)
            held = await self._secure(fixed)
            await self._registry.alias(
                self._caller,
                self._name,
                resolved,
                inplace=self._inplace,
                pinned=self._pinned,
                held=held,
            )
            await self._names.settle_pins(self._name)

    async def _acquire(self, model: str, field: str) -> Version[T]:
        """Hold one part of a mix, or one target of an alias."""
        if model in self._names.base_names:
            why = "which every mix includes" if field == "mix" else "which no alias can stand for"
            raise RequestError(f"{model!r} is the base model, {why}. Leave it out.", field)
        record = self._registry.get(model)
        if field == "mix" and record and len(record.targets) > 1:
            raise RequestError(
                f"{model!r} is an alias of several adapters. Mix one, as NAME@DIGEST.", field
            )
        return await self._names.acquire(self._caller, model)

    def _check_not_lent(self, version: Version[T]) -> None:
        if self._names.is_lent(version):
            raise ForbiddenError(
                "This key may use that alias, but not keep the versions behind it. Follow it "
                "without a digest, or ask the server's operator."
            )

    async def _secure(self, versions: Iterable[Version[T]]) -> list[Held]:
        """Copy in the files of versions that a mix or an alias will need from now on."""
        held = []
        for version in dict.fromkeys(versions):
            record = self._registry.version(version.name, version.digest)
            record = record or self._new_record(version)
            if not record.parts:
                await self._store_files(version)
                record = replace(record, stored=isinstance(version.origin, Stored))
            held.append((version.name, record))
        return held

    def _new_record(self, version: Version[T]) -> VersionRecord:
        """Describe a version that came from a source."""
        record = _record_of(version, "")
        return replace(
            record, source=record.location, author=self._caller.tenant, created_at=version.loaded_at
        )

    async def _store_files(self, version: Version[T]) -> None:
        try:
            await self._store.keeper.store(version)
        except UnavailableError:
            # A start reads --lora-modules again, and a transient registry has no next start.
            if self._module is None and (self._names.keep_files or self._registry.files.is_durable):
                raise

    @contextlib.asynccontextmanager
    async def _accepting(self, version: Version[T]) -> AsyncIterator[None]:
        """Check a new version, and hold it while the block writes it to the registry."""
        version.retain()
        try:
            with self._names.follower.adopting(version):
                async with self._trying_pin(version):
                    yield
                    await self._names.settle_pins(self._name)
        finally:
            version.release()
        self._names.failures.loaded(version, is_change=True)

    @contextlib.asynccontextmanager
    async def _trying_pin(self, version: Version[T]) -> AsyncIterator[None]:
        """Find out whether a pin fits, before the registry is told of it."""
        pinned = self._pinned
        if pinned is None:
            pinned = self._registry.index.record(self._name).pinned
        if pinned:
            await self._store.pin(version)
        try:
            yield
        finally:
            if pinned:
                await self._store.unpin(version)

    async def _put(self, record: VersionRecord, held: Sequence[Held] = ()) -> None:
        await self._registry.put(
            self._caller,
            self._name,
            record,
            inplace=self._inplace,
            pinned=self._pinned,
            held=held,
            module=self._module,
        )

    async def _on_thread(self, work: Callable[[], R]) -> R:
        return await self._store.threads.local(self._caller.flow, work)


def _record_of(version: Version, source: str) -> VersionRecord:
    origin = version.origin
    location = origin.location if isinstance(origin, Fetched) else ""
    return VersionRecord(
        version.digest, source, location, size=origin.size, rank=version.adapter.rank
    )
