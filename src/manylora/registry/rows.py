"""Reads and writes the registry's records as rows. Every call blocks."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from manylora.errors import ConfigError
from manylora.registry import schema
from manylora.registry.database import Database
from manylora.registry.records import AliasTarget, AuditEntry, MixPart, NameRecord, VersionRecord

_MAX_CHANGES = 2000
"""A follower that is further behind reads everything again."""
_PAGE_ROWS = 500

_VERSION_COLUMNS = [schema.versions.c[field] for field in VersionRecord.__struct_fields__]
_AUDIT_COLUMNS = [schema.audit.c[field] for field in AuditEntry.__struct_fields__]


class Snapshot(NamedTuple):
    """The records of some names, or of all, as they were at one revision."""

    id: str
    revision: int
    records: list[NameRecord]
    is_whole: bool


class Rows:
    def __init__(self, database: Database) -> None:
        self.database = database

    def claim(self, base_names: Sequence[str]) -> None:
        """Refuse a registry that is another base's. A new one becomes this base's."""
        with self.database.transaction() as connection:
            stored = connection.scalar(sa.select(schema.head.c.base_names))
        if not stored:
            with self.database.transaction(write=True) as connection:
                stored = _lock_head(connection).base_names or list(base_names)
                connection.execute(schema.head.update().values(base_names=stored))
        if set(stored).isdisjoint(base_names):
            raise ConfigError(
                f"The registry in {self.database} has the adapters of another base, {stored[0]}. "
                "Give this one its own --registry. If it is the same base in another place, add "
                "the old name to --served-model-name."
            )

    def read_id(self) -> str:
        with self.database.transaction() as connection:
            return connection.execute(sa.select(schema.head.c.id)).scalar_one()

    def read_since(self, known_id: str, revision: int) -> Snapshot | None:
        """Return what has changed after this revision, if anything has."""
        if not self.database.exists:
            return None
        with self.database.transaction() as connection:
            head = connection.execute(sa.select(schema.head.c.id, schema.head.c.revision)).one()
            num_changes = head.revision - revision
            # The id or an earlier revision shows that the database was replaced, or restored.
            if head.id != known_id or not 0 <= num_changes <= _MAX_CHANGES:
                return Snapshot(head.id, head.revision, _read(connection, None), is_whole=True)
            if not num_changes:
                return None
            names = _changed_names(connection, revision)
            records = {name: NameRecord(name) for name in names}
            for start in range(0, len(names), _PAGE_ROWS):
                page = _read(connection, names[start : start + _PAGE_ROWS])
                records.update((record.name, record) for record in page)
            return Snapshot(head.id, head.revision, list(records.values()), is_whole=False)

    def write(
        self,
        known_id: str,
        entry: AuditEntry,
        records: Collection[NameRecord],
        check: Callable[[], None],
    ) -> bool:
        """Write a change, unless another has come first. `check` may call it off by raising."""
        with self.database.transaction(write=True) as connection:
            head = _lock_head(connection)
            if head.id != known_id or head.revision != entry.revision - 1:
                return False
            for record in records:
                _write(connection, record)
            other_names = [record.name for record in records if record.name != entry.name]
            row = msgspec.structs.asdict(entry) | {"other_names": other_names or None}
            connection.execute(schema.audit.insert(), row)
            connection.execute(schema.head.update(), {"revision": entry.revision})
            check()
        return True

    def if_unnamed(self, digest: str, action: Callable[[], None]) -> None:
        """Run `action` if no version has this digest, while no change can give it to one."""
        with self.database.transaction(write=True) as connection:
            _lock_head(connection)
            if not connection.scalar(
                sa.select(sa.exists().where(schema.versions.c.digest == digest))
            ):
                action()

    def audit(self, name: str | None, before: int | None) -> Iterator[AuditEntry]:
        """Yield the changes before a revision, the newest first."""
        revision = schema.audit.c.revision
        query = sa.select(*_AUDIT_COLUMNS).order_by(revision.desc()).limit(_PAGE_ROWS)
        if name is not None:
            query = query.where(schema.audit.c.name == name)
        while self.database.exists:
            page = query if before is None else query.where(revision < before)
            with self.database.transaction() as connection:
                rows = connection.execute(page).mappings().all()
            for row in rows:
                yield AuditEntry(**row)
            if len(rows) < _PAGE_ROWS:
                return
            before = rows[-1]["revision"]


def _lock_head(connection: sa.Connection) -> Any:
    return connection.execute(sa.select(schema.head).with_for_update()).one()


def _changed_names(connection: sa.Connection, after: int) -> list[str]:
    audit = schema.audit.c
    query = sa.select(audit.name, audit.other_names).where(audit.revision > after)
    names = set()
    for name, other_names in connection.execute(query):
        names.update([name, *(other_names or ())])
    return list(names)


def _read(connection: sa.Connection, names: Sequence[str] | None) -> list[NameRecord]:
    """Read the records of these names, or of all."""
    name_query = sa.select(schema.names).order_by(schema.names.c.revision)
    version_query = sa.select(schema.versions.c.name, *_VERSION_COLUMNS).order_by(
        schema.versions.c.name, schema.versions.c.position
    )
    if names is not None:
        name_query = name_query.where(schema.names.c.name.in_(names))
        version_query = version_query.where(schema.versions.c.name.in_(names))

    # Of half a million versions, most have the same few sources and authors, so those are interned.
    versions = defaultdict(list)
    for row in _rows_of(connection, version_query):
        name, digest, source, location, stored, size, rank, author, created_at, parts = row
        parts = msgspec.convert(parts, tuple[MixPart, ...]) if parts else ()
        source = sys.intern(source)
        author = sys.intern(author)
        versions[name].append(
            VersionRecord(digest, source, location, stored, size, rank, author, created_at, parts)
        )
    records = []
    for name, digest, targets, *fields in _rows_of(connection, name_query):
        targets = msgspec.convert(targets, tuple[AliasTarget, ...]) if targets else ()
        fields.append(tuple(versions.pop(name, ())))
        records.append(NameRecord(name, digest, targets, *fields))
    return records


def _rows_of(connection: sa.Connection, query: sa.Select) -> Iterator[Any]:
    """Fetch rows by the page, which is much quicker than one by one."""
    return itertools.chain.from_iterable(connection.execute(query).partitions(_PAGE_ROWS))


def _write(connection: sa.Connection, record: NameRecord) -> None:
    for table in schema.names, schema.versions:
        connection.execute(table.delete().where(table.c.name == record.name))
    if record.is_empty:
        return
    row = msgspec.to_builtins(record)
    versions = row.pop("versions")
    connection.execute(schema.names.insert(), row | {"targets": row["targets"] or None})
    for position, version in enumerate(versions):
        version.update(name=record.name, position=position, parts=version["parts"] or None)
    if versions:
        connection.execute(schema.versions.insert(), versions)
