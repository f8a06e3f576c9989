"""The fleet's usage. The router keeps a copy of each separate registry's, which outlives it."""

import asyncio
import contextlib
import datetime
from collections.abc import Iterable
from urllib.parse import urlencode

import msgspec

from manylora.errors import Detail, ErrorText, UnavailableError
from manylora.http.usage import UsageQuery
from manylora.registry.usage import UsageLog
from manylora.registry.usage_records import UsageFilter, UsageRow
from manylora.router.replica import Refused, Replica, Unavailable

_NOTHING = UsageFilter(since=datetime.date.max.isoformat())
_ANSWER_SECONDS = 30
_FLUSH_SECONDS = 2


class _Bill(msgspec.Struct):
    registry: str
    data: list[UsageRow]


class FleetUsage:
    def __init__(self) -> None:
        self.log = UsageLog()
        """It also counts for the replicas that keep no usage."""

    async def read(self, replicas: Iterable[Replica], query: UsageQuery) -> list[UsageRow]:
        """A bill that may lack a replica's latest usage is given only if `partial` asks for it."""
        problems = await asyncio.gather(*(self._try_copy(each, query.wanted) for each in replicas))
        unread = list(filter(None, problems))
        if unread and not query.partial:
            raise UnavailableError(
                ErrorText(
                    f"The usage of {len(unread)} replica(s) cannot be read",
                    Detail(f" ({unread[0]})"),
                    ". Retry, or add partial=true for what the router has copied so far.",
                )
            )
        return await self.log.read(query.wanted)

    async def keep_copying(self, replica: Replica, seconds: float) -> None:
        """Copy all of a replica's usage when it comes up, and from then on the last two days'."""
        copied: set[UsageRow] | None = None
        while True:
            await asyncio.sleep(seconds)
            if not replica.up or not self._is_separate(replica):
                copied = None
                continue
            wanted = UsageFilter() if copied is None else _lately()
            try:
                bill = await _read_bill(replica, wanted)
                await self.log.copy(bill.registry, list(set(bill.data) - (copied or set())))
            except (Refused, Unavailable, UnavailableError) as error:
                replica.warn("usage", f"its usage cannot be copied: {error}")
            else:
                replica.warn("usage", None)
                copied = set(bill.data)

    async def copy_last(self, replica: Replica) -> None:
        """Copy what a replica that is leaving has counted."""
        if self._is_separate(replica):
            await self._try_copy(replica, _lately())

    def _is_separate(self, replica: Replica) -> bool:
        registry_id = replica.listing.registry_id
        is_shared = bool(registry_id) and registry_id == self.log.registry_id
        return registry_id is not None and not is_shared

    async def _try_copy(self, replica: Replica, wanted: UsageFilter) -> str | None:
        """Return the problem, if there is one."""
        if not replica.listing.bases:
            return f"{replica.url} has not been up"
        if replica.is_plain:
            return None
        if not self._is_separate(replica):
            # It writes to the router's database, and any read makes it do that now.
            with contextlib.suppress(Refused, Unavailable, TimeoutError):
                await asyncio.wait_for(_read_bill(replica, _NOTHING), _FLUSH_SECONDS)
            return None
        if "health" in replica.problems:
            return f"{replica.url} is down"
        try:
            bill = await _read_bill(replica, wanted)
        except (Refused, Unavailable) as error:
            return f"{replica.url}: {error}"
        await self.log.copy(bill.registry, bill.data)
        return None


def _lately() -> UsageFilter:
    yesterday = datetime.datetime.now(datetime.UTC).date() - datetime.timedelta(days=1)
    return UsageFilter(since=yesterday.isoformat())


async def _read_bill(replica: Replica, wanted: UsageFilter) -> _Bill:
    given = {
        name: value for name, value in msgspec.structs.asdict(wanted).items() if value is not None
    }
    answer = await replica.get(f"/v1/usage?{urlencode(given)}", _ANSWER_SECONDS)
    answer.check()
    try:
        return msgspec.json.decode(answer.body, type=_Bill)
    except msgspec.DecodeError as error:
        raise Refused(f"its answer is unreadable ({error})") from None
