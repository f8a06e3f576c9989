"""What each change does to the records. These functions read the index, and change nothing."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from manylora.errors import ErrorText, Name, NotFoundError, QuotaError, RequestError
from manylora.registry.index import KEPT_VERSIONS, NameIndex
from manylora.registry.records import Action, AliasTarget, NameRecord, VersionRecord, split_digest
from manylora.sources.upload import UPLOAD
from manylora.tenancy.caller import Caller

Held = tuple[str, VersionRecord]
"""A name's version that an alias or a mix is about to need."""


class Edit(NamedTuple):
    action: Action
    record: NameRecord
    """The new record of the name that is changed."""
    others: Sequence[NameRecord] = ()


def point(index: NameIndex, name: str, version: VersionRecord, held: Iterable[Held] = ()) -> Edit:
    """Make a version the name's newest, and point the name at it."""
    _check_hides_no_version(index, name)
    records = holding(index, held)
    record = records.pop(name, None) or index.record(name)
    same = record.version(version.digest)
    action: Action = "load"
    if version.parts:
        action = "mix"
    elif version.source == UPLOAD:
        action = "upload"
    if same and same.stored and not version.stored:
        version = replace(version, stored=True, author=same.author)
    return Edit(action, _pointing_at(record, version), list(records.values()))


def alias(
    index: NameIndex, name: str, targets: Sequence[AliasTarget], held: Iterable[Held] = ()
) -> Edit:
    """Point a name at other names or versions.

    A name whose only target is one of its own versions goes back to that, and is no alias.
    """
    _check_hides_no_version(index, name)
    if index.leads_to(targets, name):
        raise RequestError(
            f"The alias {name!r} would follow itself. Give that target a digest.", "alias"
        )
    records = holding(index, held)
    weights: dict[tuple[str, str | None], float] = {}
    for target in targets:
        key = (target.name, None) if not target.digest else _whole(index, records, target)
        weights[key] = weights.get(key, 0.0) + target.weight
    whole = tuple(AliasTarget(*key, weight) for key, weight in weights.items())

    record = records.pop(name, None) or index.record(name)
    others = list(records.values())
    if len(whole) == 1 and whole[0].name == name:
        version = record.version(whole[0].digest or "")
        assert version
        return Edit("rollback", _pointing_at(record, version), others)
    return Edit("alias", replace(record, digest=None, targets=whole), others)


def remove(index: NameIndex, name: str) -> Edit:
    record = index.record(name)
    if not record.is_served:
        raise NotFoundError(
            f"No adapter named {name[:256]!r} is loaded, so there is nothing to unload."
        )
    return Edit("unload", replace(record, digest=None, targets=(), pinned=False))


def drop_module(index: NameIndex, name: str) -> Edit:
    record = replace(index.record(name), module="")
    if record.origin == "startup":
        return Edit("unload", replace(record, digest=None, pinned=False))
    return Edit("unlist", record)


def repeats(index: NameIndex, edit: Edit) -> bool:
    """Whether an edit changes nothing but times."""

    def without_times(record: NameRecord) -> NameRecord:
        versions = tuple(replace(version, created_at=0.0) for version in record.versions)
        return replace(record, updated_at=0.0, versions=versions)

    old = index.record(edit.record.name)
    return not edit.others and without_times(old) == without_times(edit.record)


def mark_stored(index: NameIndex, name: str, digest: str) -> Edit | None:
    """Note that the registry now has a copy of a version's files."""
    version = index.record(name).version(digest)
    if version is None or version.stored:
        return None
    return Edit("save", holding(index, [(name, replace(version, stored=True))])[name])


def stamped(
    edit: Edit, caller: Caller, pinned: bool | None = None, module: str | None = None
) -> Edit:
    """Add who made a change, when, and whether it came from --lora-modules."""
    record = replace(edit.record, author=caller.tenant, updated_at=time.time(), origin="runtime")
    if pinned is not None:
        record = replace(record, pinned=pinned)
    if module is not None:
        record = replace(record, origin="startup", module=module)
    return edit._replace(record=record)


def growth(index: NameIndex, author: str, changed: Mapping[str, NameRecord]) -> tuple[int, int]:
    """Return how many more names and stored bytes an author has after a change."""
    before = NameIndex(map(index.record, changed))
    after = NameIndex(changed.values())
    more_adapters = after.adapters[author] - before.adapters[author]
    return more_adapters, after.stored_bytes[author] - before.stored_bytes[author]


def check_quotas(index: NameIndex, caller: Caller, changed: Mapping[str, NameRecord]) -> None:
    """Refuse a change that takes its author over a quota, or further over it."""
    if caller.rights is None:
        return
    tenant = caller.tenant
    more_adapters, more_bytes = growth(index, tenant, changed)
    limit = caller.rights.max_adapters
    if limit is not None and more_adapters > 0 and index.adapters[tenant] + more_adapters > limit:
        raise QuotaError(
            f"This key's tenant may have {limit:,} adapters, and has {index.adapters[tenant]:,}. "
            "Unload one, or ask the server's operator to raise max_adapters."
        )
    if more_bytes > 0:
        check_stored_bytes(caller, index.stored_bytes[tenant] + more_bytes)


def check_stored_bytes(caller: Caller, total: int) -> None:
    limit = caller.rights.max_stored_bytes if caller.rights else None
    if limit is not None and total > limit:
        raise QuotaError(
            f"This key's tenant may store {limit:,} bytes, and this would make {total:,}, with "
            f"the last {KEPT_VERSIONS} versions of each name. Unload an adapter, or ask the "
            "server's operator to raise max_stored_bytes."
        )


def _pointing_at(record: NameRecord, version: VersionRecord) -> NameRecord:
    older = [each for each in record.versions if each.digest != version.digest]
    return replace(record, digest=version.digest, targets=(), versions=(*older, version))


def holding(index: NameIndex, held: Iterable[Held]) -> dict[str, NameRecord]:
    """Return the records that change when they get these versions, or copies of their files."""
    records: dict[str, NameRecord] = {}
    for name, version in held:
        record = records.get(name) or index.record(name)
        same = record.version(version.digest)
        if same is None:
            records[name] = replace(record, versions=(version, *record.versions))
        elif version.stored and not same.stored:
            stored = replace(same, stored=True)
            versions = [stored if each is same else each for each in record.versions]
            records[name] = replace(record, versions=tuple(versions))
    return records


def _whole(
    index: NameIndex, records: Mapping[str, NameRecord], target: AliasTarget
) -> tuple[str, str]:
    """Return the name that has a target's version, and the whole of its digest."""
    assert target.digest
    record = records.get(target.name) or index.record(target.name)
    version = record.version(target.digest)
    if version is None:
        raise NotFoundError(
            ErrorText("The adapter ", Name(target.name), f" has no version {target.digest}.")
        )
    return target.name, version.digest


def _check_hides_no_version(index: NameIndex, name: str) -> None:
    other, digest = split_digest(name)
    if digest and index.record(other).versions and not index.record(name).is_served:
        raise RequestError(
            f"{name!r} is how a request asks for a version of {other!r}. Choose another name.",
            "lora_name",
        )
