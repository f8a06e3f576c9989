"""Copies one name between registries that share no database, such as a router's and a replica's.

The later change to a name wins. A copy has whole records, so a mix or an alias arrives with the
very versions that it was made of.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection
from functools import partial

import msgspec
from msgspec.structs import replace

from manylora.errors import RequestError
from manylora.registry import edits
from manylora.registry.edits import Edit
from manylora.registry.index import NameIndex
from manylora.registry.records import UNLOADED, Action, NameRecord, VersionRecord
from manylora.registry.registry import Registry
from manylora.registry.uploads import receiving
from manylora.sources.archive import Archive
from manylora.sources.upload import UPLOAD, Upload
from manylora.tenancy.caller import OPERATOR, Caller

_ROW_SECONDS = 600
"""How long files that have arrived wait for the copy that names them."""
_LOOK_SECONDS = 0.1
_AUDIT_ROWS = 1000


class NameCopy(msgspec.Struct, frozen=True):
    record: NameRecord
    held: tuple[tuple[str, VersionRecord], ...] = ()
    """The versions of other names that its alias or its mixes need."""

    def stored_sizes(self) -> dict[str, int]:
        """By digest, the sizes of the files that go with it."""
        versions = [*self.record.versions, *(version for _, version in self.held)]
        return {version.digest: version.size for version in versions if version.stored}

    def without_files(self, digests: Collection[str]) -> "NameCopy":
        def unstored(version: VersionRecord) -> VersionRecord:
            return replace(version, stored=False) if version.digest in digests else version

        record = replace(self.record, versions=tuple(map(unstored, self.record.versions)))
        return NameCopy(record, tuple((name, unstored(version)) for name, version in self.held))


class Offer(msgspec.Struct, frozen=True):
    copy: NameCopy
    force: bool = False
    """Take it even if it is not the later."""


class OfferResult(msgspec.Struct, frozen=True):
    copy: NameCopy
    """What the receiver has now."""
    missing: list[str] = []
    """The digests whose files must be sent before the offer can be taken."""


def changed_at(record: NameRecord) -> float:
    """Return when a name was last changed, or 0. Each server's --lora-modules are its own."""
    return 0.0 if record.origin == "startup" else record.updated_at


def copy_of(index: NameIndex, name: str) -> NameCopy:
    record = index.record(name)
    held: dict[tuple[str, str], VersionRecord] = {}
    pending = list(record.references())
    while pending:
        other, digest = pending.pop()
        version = index.record(other).version(digest)
        if version and other != name and (other, digest) not in held:
            held[other, digest] = version
            pending += [(part.name, part.digest) for part in version.parts]
    return NameCopy(record, tuple((other, version) for (other, _), version in held.items()))


def has_news(index: NameIndex, offer: Offer) -> bool:
    return _edit(index, offer) is not None


async def take(registry: Registry, offer: Offer) -> OfferResult:
    """Make the registry agree with an offer, if that is the later and its files are here."""
    name = offer.copy.record.name
    if not offer.force:
        offer = await _later_unload(registry, offer.copy.record) or offer
    missing = []
    if has_news(registry.index, offer):
        with contextlib.ExitStack() as holds:
            for digest, size in offer.copy.stored_sizes().items():
                await registry.collector.hold(digest)
                holds.callback(registry.collector.release, digest)
                if not await asyncio.to_thread(registry.files.has, digest, size):
                    missing.append(digest)
            if not missing:
                author = Caller(tenant=offer.copy.record.author, rights=None)
                await registry.change(author, partial(_edit, registry.index, offer))
    return OfferResult(copy_of(registry.index, name), missing)


async def take_files(
    registry: Registry, digest: str, fill: Callable[[Upload], None], max_bytes: int
) -> None:
    """Store the files that an offer was missing."""
    async with receiving(registry, OPERATOR, digest, fill, max_bytes) as received:
        if received.ref.digest != digest:
            raise RequestError(f"These files have the digest {received.ref.digest}, not {digest}.")
        await received.synced
        await registry.collector.hold(digest)
    _release_once_named(registry, digest, time.monotonic() + _ROW_SECONDS)


async def open_files(registry: Registry, digest: str, size: int) -> Archive:
    """Open the stored files of a digest. Raises NotFoundError if there are none."""

    def open_archive() -> Archive:
        folder = registry.files.fetch(digest, size)
        try:
            return Archive(folder)
        finally:
            registry.files.release(folder)

    await registry.collector.hold(digest)
    try:
        return await asyncio.to_thread(open_archive)
    finally:
        registry.collector.release(digest)


async def _later_unload(registry: Registry, theirs: NameRecord) -> Offer | None:
    """An unload leaves no record, so only the audit trail shows that an offer would undo one."""
    is_change = theirs.is_served and changed_at(theirs)
    if not is_change or not registry.index.record(theirs.name).is_empty:
        return None
    trail = await registry.audit(OPERATOR, name=theirs.name, limit=_AUDIT_ROWS)
    later = [row for row in trail if row.time > theirs.updated_at]
    # A server that never had their version may only have started without a --lora-modules entry.
    had_theirs = any(row.before == theirs.pointer for row in later)
    if not had_theirs or later[0].after is not None:
        return None
    unloaded = NameRecord(theirs.name, author=later[0].author, updated_at=later[0].time)
    return Offer(NameCopy(unloaded))


def _release_once_named(registry: Registry, digest: str, deadline: float) -> None:
    if registry.index.has_digest(digest) or time.monotonic() > deadline:
        registry.collector.release(digest)
    else:
        loop = asyncio.get_running_loop()
        loop.call_later(_LOOK_SECONDS, _release_once_named, registry, digest, deadline)


def _edit(index: NameIndex, offer: Offer) -> Edit | None:
    theirs = offer.copy.record
    own = index.record(theirs.name)
    if not offer.force and changed_at(theirs) <= changed_at(own):
        return _saved_files(index, theirs)

    versions = []
    for version in own.versions:
        if not theirs.version(version.digest) and index.is_referenced(own.name, version.digest):
            versions.append(version)
    for version in theirs.versions:
        same = own.version(version.digest)
        versions.append(replace(version, stored=True) if same and same.stored else version)
    record = replace(theirs, versions=tuple(versions), module=own.module, revision=own.revision)
    if not record.is_served and changed_at(record):
        record = replace(record, origin=UNLOADED)
    if record == own:
        return None
    others = edits.holding(index, offer.copy.held)
    return Edit(_action(own, record), record, list(others.values()))


def _saved_files(index: NameIndex, theirs: NameRecord) -> Edit | None:
    """A replica saves the files of a load by path when they go, and the others then need them."""
    own = index.record(theirs.name)
    if not changed_at(own):
        return None
    saved = [
        (own.name, each) for each in theirs.versions if each.stored and own.version(each.digest)
    ]
    record = edits.holding(index, saved).get(own.name)
    return Edit("save", record) if record else None


def _action(before: NameRecord, after: NameRecord) -> Action:
    if after.targets:
        return "alias"
    current = after.current
    if current is None:
        return "unload"
    earlier = before.version(current.digest)
    if earlier and earlier.created_at == current.created_at:
        return "rollback"
    if current.parts:
        return "mix"
    return "upload" if current.source == UPLOAD else "load"
