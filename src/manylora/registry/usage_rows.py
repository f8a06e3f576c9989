"""Usage in SQL. Every call blocks."""

from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from manylora.registry.database import Database
from manylora.registry.schema import usage
from manylora.registry.usage_records import UsageFilter, UsageRow, UsageTotal

_LINE = (usage.c.day, usage.c.tenant, usage.c.adapter, usage.c.digest)
_COUNTS = (
    usage.c.requests,
    usage.c.prompt_tokens,
    usage.c.cached_tokens,
    usage.c.completion_tokens,
)


def write_totals(database: Database, totals: Sequence[UsageTotal]) -> None:
    """A total only grows, so one that comes late or twice changes nothing."""
    insert = database.upsert(usage)
    statement = insert.on_conflict_do_update(
        index_elements=list(usage.primary_key),
        set_={column.name: insert.excluded[column.name] for column in _COUNTS},
        where=insert.excluded.requests > usage.c.requests,
    )
    # PostgreSQL refuses one key twice in a statement, and two writers must lock in one order.
    latest = {}
    for total in sorted(totals, key=msgspec.structs.astuple):
        key = (total.day, total.tenant, total.adapter, total.digest, total.writer)
        latest[key] = msgspec.structs.asdict(total)
    with database.transaction(write=True) as connection:
        connection.execute(statement, [latest[key] for key in sorted(latest)])


def read_rows(database: Database, wanted: UsageFilter) -> list[UsageRow]:
    if not database.exists:
        return []
    sums = [sa.cast(sa.func.sum(column), sa.BigInteger) for column in _COUNTS]
    query = sa.select(*_LINE, *sums).group_by(*_LINE).order_by(*_LINE)
    if wanted.tenant is not None:
        query = query.where(usage.c.tenant == wanted.tenant)
    if wanted.adapter is not None:
        query = query.where(usage.c.adapter == wanted.adapter)
    if wanted.digest is not None:
        query = query.where(usage.c.digest.startswith(wanted.digest, autoescape=True))
    if wanted.since is not None:
        query = query.where(usage.c.day >= wanted.since)
    if wanted.until is not None:
        query = query.where(usage.c.day <= wanted.until)
    with database.transaction() as connection:
        return [UsageRow(*row) for row in connection.execute(query)]
