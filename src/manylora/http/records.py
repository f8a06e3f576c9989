"""The registry's records as JSON, without what their reader may not know."""

from typing import Any

from manylora.registry.records import AuditEntry, NameRecord, Pointer, split_digest
from manylora.tenancy.caller import Caller


def history_for(reader: Caller, record: NameRecord) -> dict[str, Any]:
    versions = [
        {
            "digest": version.digest,
            "created_at": version.created_at,
            "author": author_for(reader, version.author),
            "source": None if reader.rights else version.source,
            "size": version.size,
            "stored": version.stored,
            "current": version.digest == record.digest,
        }
        for version in reversed(record.versions)
    ]
    return {
        "author": author_for(reader, record.author),
        "updated_at": record.updated_at,
        "versions": versions,
    }


def change_for(reader: Caller, entry: AuditEntry) -> dict[str, Any]:
    return {
        "id": entry.revision,
        "time": entry.time,
        "author": author_for(reader, entry.author),
        "action": entry.action,
        "name": entry.name,
        "before": pointer_for(reader, entry.before),
        "after": pointer_for(reader, entry.after),
    }


def author_for(reader: Caller, author: str) -> str | None:
    """A tenant is told only which changes are its own."""
    if reader.rights and author != reader.tenant:
        return None
    return author or None


def pointer_for(reader: Caller, pointer: Pointer) -> Pointer:
    """Leave out the names of an alias's targets that the reader may not see."""
    if not isinstance(pointer, dict):
        return pointer
    shown: dict[str, float] = {}
    for target, weight in pointer.items():
        name, digest = split_digest(target)
        if not reader.sees(name):
            target = f"(hidden)@{digest}" if digest else "(hidden)"
        shown[target] = shown.get(target, 0.0) + weight
    return shown
