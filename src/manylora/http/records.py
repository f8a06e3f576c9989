"""The registry's records as JSON, without what their reader may not know."""

from typing import Annotated, Any, TypeVar
from urllib.parse import parse_qsl

import msgspec

from manylora.errors import RequestError
from manylora.registry.records import AuditEntry, NameRecord, Pointer, split_digest
from manylora.registry.registry import Registry
from manylora.tenancy.caller import Caller

T = TypeVar("T")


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


class _AuditQuery(msgspec.Struct):
    name: str | None = None
    before: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 100


def parse_query(query: str, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(parse_qsl(query)), kind, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"The query cannot be used: {error}.") from None


async def audit_for(registry: Registry, caller: Caller, query: str) -> dict[str, Any]:
    wanted = parse_query(query, _AuditQuery)
    if not (wanted.name or "").isprintable():  # PostgreSQL takes no NUL, even to compare
        raise RequestError(f"{wanted.name!r:.300} is not an adapter's name.", "name")
    entries = await registry.audit(
        caller, name=wanted.name, before=wanted.before, limit=wanted.limit
    )
    return {"object": "list", "data": [_change_for(caller, entry) for entry in entries]}


def _change_for(reader: Caller, entry: AuditEntry) -> dict[str, Any]:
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
