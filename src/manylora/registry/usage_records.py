"""Usage as plain data. Days are UTC, as YYYY-MM-DD. The base has no adapter and no digest."""

import msgspec


class UsageRow(msgspec.Struct, frozen=True, gc=False):
    """One line of a bill."""

    day: str
    tenant: str
    adapter: str
    digest: str
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """These are among the prompt's tokens."""
    completion_tokens: int = 0

    def total_of(self, writer: str) -> "UsageTotal":
        return UsageTotal(**msgspec.structs.asdict(self), writer=writer)


class UsageTotal(UsageRow, frozen=True, gc=False):
    """One writer's part of a line so far. Spools hold these, so they are a stored format."""

    writer: str = ""


class UsageFilter(msgspec.Struct, frozen=True, kw_only=True):
    tenant: str | None = None
    adapter: str | None = None
    digest: str | None = None
    """The start of one is enough."""
    since: str | None = None
    until: str | None = None
    """This day is included."""
