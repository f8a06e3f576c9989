"""GET /v1/usage, as the server and the router both answer it."""

import asyncio
import csv
import datetime
import io
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import parse_qsl

import msgspec
from starlette.responses import Response

from manylora.errors import ForbiddenError, RequestError
from manylora.registry.usage_records import UsageFilter, UsageRow
from manylora.tenancy.caller import Caller

_PARAMETERS = (*UsageFilter.__struct_fields__, "format", "partial", "top")
_TOP_NAMES = 200
_OTHERS = "(others)"
_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
_FORMULA_START = re.compile(r"""(?:^|(?<=;))(?=[ "]*[-=+@\t\r'])""")
"""A spreadsheet runs a cell that starts so, and in some languages starts one at each semicolon.

The apostrophe is the mark that keeps it from doing that.
"""


@dataclass(frozen=True, kw_only=True)
class UsageQuery:
    wanted: UsageFilter
    as_csv: bool
    partial: bool
    """Whether a router may answer although it cannot reach every replica."""
    top: str | None
    """The field by whose largest names the rows are summed."""


def read_query(caller: Caller, query: str, headers: Mapping[str, str]) -> UsageQuery:
    """A parameter that is not understood is refused, since the bill would be another's."""
    given: dict[str, str] = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name not in _PARAMETERS:
            raise RequestError(
                f"There is no parameter {name[:100]!r}; use {', '.join(_PARAMETERS)}.", name[:100]
            )
        if name in given or not value.isprintable():
            raise RequestError(f"Give {name} once, as printable text.", name)
        given[name] = value

    accepted = "csv" if "text/csv" in headers.get("accept", "") else "json"
    as_csv = _choice(given.pop("format", accepted), "format", ("json", "csv")) == "csv"
    partial = _choice(given.pop("partial", "false"), "partial", ("true", "false")) == "true"
    top = None
    if "top" in given:
        top = _choice(given.pop("top"), "top", ("adapter", "tenant"))
    for name in given.keys() & {"since", "until"}:
        given[name] = _day(given[name], name)
    if "digest" in given:
        given["digest"] = given["digest"].lower()
    if caller.rights and given.setdefault("tenant", caller.tenant) != caller.tenant:
        raise ForbiddenError("This key may read only its own usage. Leave `tenant` out.")
    return UsageQuery(wanted=UsageFilter(**given), as_csv=as_csv, partial=partial, top=top)


async def usage_response(rows: Sequence[UsageRow], query: UsageQuery, registry_id: str) -> Response:
    """`registry_id` lets a router tell which replicas count in one registry."""
    if query.top:
        rows = await asyncio.to_thread(sum_by_top_names, rows, query.top)
    if query.as_csv:
        headers = {"content-disposition": 'attachment; filename="usage.csv"'}
        return Response(await asyncio.to_thread(_csv, rows), headers=headers, media_type="text/csv")
    content = {"object": "list", "registry": registry_id, "data": rows}
    return Response(msgspec.json.encode(content), media_type="application/json")


def sum_by_top_names(rows: Sequence[UsageRow], field: str) -> list[UsageRow]:
    """Return a row a day for each of the names with the most tokens, and one for all others."""
    tokens: Counter[str] = Counter()
    for row in rows:
        tokens[getattr(row, field)] += row.prompt_tokens + row.completion_tokens
    top = dict(tokens.most_common(_TOP_NAMES))
    sums: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in rows:
        name = getattr(row, field)
        counts = sums[row.day, name if name in top else _OTHERS]
        for count in _COUNTS:
            counts[count] += getattr(row, count)
    return [
        msgspec.structs.replace(UsageRow(day, "", "", ""), **{field: name}, **counts)
        for (day, name), counts in sums.items()
    ]


def _choice(text: str, name: str, choices: Sequence[str]) -> str:
    if text.lower() not in choices:
        raise RequestError(f"{name} is {text[:100]!r}; use {' or '.join(choices)}.", name)
    return text.lower()


def _day(text: str, name: str) -> str:
    try:
        return datetime.date.fromisoformat(text.strip()).isoformat()
    except ValueError:
        raise RequestError(f"{name} is {text[:100]!r}; write a day as YYYY-MM-DD.", name) from None


def _csv(rows: Sequence[UsageRow]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(UsageRow.__struct_fields__)
    for row in rows:
        writer.writerow(map(_as_text, msgspec.structs.astuple(row)))
    return text.getvalue()


def _as_text(cell: str | int) -> str | int:
    if isinstance(cell, str):
        return _FORMULA_START.sub("'", cell)
    return cell
