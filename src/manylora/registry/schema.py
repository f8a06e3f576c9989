"""The registry's tables. They are a stored format: each change needs a script in `migrations/`."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
)

REVISION = "0001"
"""The last script in `migrations/versions`."""

metadata = MetaData()

head = Table(
    "manylora_head",
    metadata,
    Column("id", Text, primary_key=True),
    Column("revision", BigInteger, nullable=False),
    Column("base_names", JSON, nullable=False),
)
"""One row, which every change locks. Its revision is that of the last change."""

names = Table(
    "manylora_names",
    metadata,
    Column("name", Text, primary_key=True),
    Column("digest", Text),
    Column("targets", JSON(none_as_null=True)),
    Column("pinned", Boolean, nullable=False),
    Column("origin", Text, nullable=False),
    Column("module", Text, nullable=False),
    Column("author", Text, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("revision", BigInteger, nullable=False),
)

versions = Table(
    "manylora_versions",
    metadata,
    Column("name", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("source", Text, nullable=False),
    Column("location", Text, nullable=False),
    Column("stored", Boolean, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("rank", Integer),
    Column("author", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("parts", JSON(none_as_null=True)),
    Index("manylora_versions_by_digest", "digest"),
)

audit = Table(
    "manylora_audit",
    metadata,
    Column("revision", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("time", Double, nullable=False),
    Column("author", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("before", JSON(none_as_null=True)),
    Column("after", JSON(none_as_null=True)),
    Column("other_names", JSON(none_as_null=True)),
    Index("manylora_audit_by_name", "name", "revision"),
)
"""Every change. Followers read it too, so it lists the other names whose rows a change wrote."""

usage = Table(
    "manylora_usage",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("day", Text, primary_key=True),
    Column("adapter", Text, primary_key=True),
    Column("digest", Text, primary_key=True),
    Column("writer", Text, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
)
"""Each writer's running totals. A writer is a process on one day, or another registry."""
