"""What the router tells the console: its own view of the fleet, and the sum of the replicas'."""

import asyncio
import hashlib
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from manylora.errors import NotFoundError
from manylora.http.console import (
    AdapterDetail,
    AdapterRow,
    ConsoleStatus,
    NameQuery,
    Search,
    TrafficCounts,
    may_change,
    rights_of,
)
from manylora.http.records import history_for, parse_query, pointer_for
from manylora.router.fleet import Fleet
from manylora.router.replica import Replica, Unavailable
from manylora.router.reports import ListedAdapter
from manylora.router.status import replica_row
from manylora.tenancy.caller import Caller

T = TypeVar("T")

_ANSWER_SECONDS = 2.0
"""Under the console's own patience, so that a silent replica does not make the router look so."""
_NAMES_AT_ONCE = 200
"""A search lets streams go on after so many names."""


class FleetConsole:
    """Answers one call. Replicas are asked with `headers`, so they word things for the caller."""

    def __init__(self, fleet: Fleet, caller: Caller, headers: dict[str, str], relays: bool) -> None:
        self._fleet = fleet
        self._caller = caller
        self._headers = headers
        self._relays = relays
        self._replicas = [replica for _, replica in sorted(fleet.replicas.items())]
        self._up = [replica for replica in self._replicas if replica.up]

    async def status(self) -> ConsoleStatus:
        reports = await self._ask("/v1/console/status", ConsoleStatus)
        status = ConsoleStatus(key=rights_of(self._caller), takes_changes=self._takes_changes())
        for replica in self._replicas:
            for name in filter(replica.listing.cards.__contains__, sorted(replica.listing.bases)):
                status.base_model = status.base_model or name
        for report in reports.values():
            status.base_model = report.base_model
            status.task = report.task
            status.takes_images |= report.takes_images
            status.is_paused |= report.is_paused
            status.stalled_seconds = max(status.stalled_seconds, report.stalled_seconds)
            status.adapter_bytes += report.adapter_bytes
            status.adapter_budget += report.adapter_budget
            status.traffic.add(report.traffic)
        epochs = " ".join(report.epoch for report in reports.values())
        status.epoch = hashlib.sha256(epochs.encode()).hexdigest()

        rows = [_replica_row(replica, reports.get(replica)) for replica in self._replicas]
        status.running = int(sum(row["running"] or 0 for row in rows))
        status.waiting = int(sum(row["waiting"] or 0 for row in rows))
        status.fleet = {
            "relays": self._relays,
            "size": len(self._replicas),
            "up": len(self._up),
            "reporting": len(reports),
        }
        if not self._caller.rights:
            status.fleet["replicas"] = rows
            if self._fleet.events["hit"] + self._fleet.events["miss"]:
                status.fleet["hit_rate"] = self._fleet.hit_rate
        return status

    async def search(self, query: str) -> dict[str, Any]:
        """Names that are down come first, then those with problems, then the most widely held."""
        search: Search[str] = Search(parse_query(query, NameQuery))
        names = dict.fromkeys(record.name for record in self._fleet.registry.records())
        names.update(self._fleet.directory.adapters)
        troubled = set(self._fleet.conflicts())
        warned: set[str] = set()
        for replica in self._up:
            troubled.update(replica.listing.errors)
            warned.update(replica.listing.warned)
        if self._caller.rights:
            # The errors of served names may be from other tenants' changes.
            troubled = {name for name in troubled if not self._is_served(name)}

        for number, name in enumerate(names, 1):
            if search.matches(name) and self._is_listed(name):
                holders = sum(name in replica.resident for replica in self._up)
                rank = (not self._is_down(name), name not in troubled, name not in warned, -holders)
                search.add(name, rank, name)
            if number % _NAMES_AT_ONCE == 0:
                await asyncio.sleep(0)
        return {"count": search.count, "data": [self._row(name) for name in search.best()]}

    async def adapter(self, query: str) -> AdapterDetail:
        name = parse_query(query, NameQuery).name
        reports: dict[Replica, AdapterDetail] = {}
        if self._caller.sees(name):
            path = f"/v1/console/adapter?{urlencode({'name': name})}"
            reports = await self._ask(path, AdapterDetail)
        if not reports and not self._is_listed(name):
            raise NotFoundError(f"No adapter named {name[:256]!r} is loaded.")

        detail = AdapterDetail(**msgspec.structs.asdict(self._row(name)))
        detail.may_change = self._takes_changes() and may_change(self._caller, name)
        detail.warnings = []
        for report in reports.values():
            _merge_report(detail, report)
        if self._caller.rights:
            errors = [error for report in reports.values() for error in report.errors]
            detail.errors = list(dict.fromkeys(errors))
        record = self._fleet.registry.get(name)
        if record:
            detail.versions = history_for(self._caller, record)["versions"]
        return detail

    async def _ask(self, path: str, kind: type[T]) -> dict[Replica, T]:
        """Leave out the replicas that do not answer, as vLLM and earlier releases cannot."""
        answers: dict[Replica, T] = {}

        async def ask(replica: Replica) -> None:
            try:
                answer = await replica.get(path, _ANSWER_SECONDS, self._headers)
                if answer.status == 200:
                    answers[replica] = msgspec.json.decode(answer.body, type=kind)
            except (Unavailable, msgspec.DecodeError):
                return

        await asyncio.gather(*(ask(replica) for replica in self._up if replica.listing.native))
        return {replica: answers[replica] for replica in self._up if replica in answers}

    def _takes_changes(self) -> bool:
        return self._relays and any(replica.listing.takes_changes for replica in self._up)

    def _entries(self, name: str) -> list[ListedAdapter]:
        listings = [replica.listing.adapters for replica in self._up]
        return [adapters[name] for adapters in listings if name in adapters]

    def _is_served(self, name: str) -> bool:
        return name in self._fleet.directory.working or bool(self._fleet.registry.get(name))

    def _is_listed(self, name: str) -> bool:
        """Of the names that were refused, a tenant is shown only those that a source has."""
        if not self._caller.sees(name):
            return False
        if self._is_served(name):
            return True
        return any(entry.origin or not self._caller.rights for entry in self._entries(name))

    def _is_down(self, name: str) -> bool:
        for replica in self._up:  # the usual case, which is much quicker to see
            if replica.listing.has_working(name) and name not in replica.owed:
                return False
        serves = self._fleet.availability.serves(name)
        return self._is_served(name) and not any(map(serves, self._up))

    def _row(self, name: str) -> AdapterRow:
        row = AdapterRow(id=name, is_down=self._is_down(name))
        for entry in self._entries(name):
            row.digest = row.digest or entry.digest
            row.pinned |= entry.pinned
            row.rank = row.rank or entry.rank
            row.warnings = row.warnings or list(entry.warnings)
        record = self._fleet.registry.get(name)
        if record:
            row.digest = record.digest
            row.pinned = record.pinned
            row.rank = record.current.rank if record.current else None
            pointer = pointer_for(self._caller, record.pointer)
            if isinstance(pointer, dict):
                row.alias = pointer
        holders = [replica.url for replica in self._up if name in replica.resident]
        if holders:
            row.tier = "device"
        elif self._is_served(name):
            row.tier = "on demand"

        if not self._caller.rights:
            row.replicas = holders
            row.errors = self._problems(name)
            return row
        # A listing's messages are worded for the operator.
        if row.warnings:
            row.warnings = ["It has warnings. Open it to read them."]
        if not self._is_served(name):
            row.errors = ["It could not be loaded. Open it to read why."]
        return row

    def _problems(self, name: str) -> list[str]:
        refusers: dict[str, list[str]] = {}
        for replica in self._up:
            if name in replica.listing.errors:
                refusers.setdefault(replica.listing.errors[name], []).append(replica.url)
        problems = [f"{', '.join(urls)}: {error}" for error, urls in refusers.items()]
        if name in self._fleet.directory.disputed:
            for digest, urls in self._fleet.conflicts().get(name, {}).items():
                problems.append(f"Replicas disagree: {digest[:12]} is on {', '.join(urls)}.")
        return problems


def _replica_row(replica: Replica, report: ConsoleStatus | None) -> dict[str, Any]:
    row = replica_row(replica)
    if report:
        row["running"] = report.running
        row["waiting"] = report.waiting
        row["stalled_seconds"] = report.stalled_seconds
        row["is_paused"] = report.is_paused
    return row


def _merge_report(detail: AdapterDetail, report: AdapterDetail) -> None:
    """Add what only a replica knows. One that has not loaded the adapter knows little of it."""
    detail.digest = detail.digest or report.digest
    if report.digest == detail.digest:
        detail.source = detail.source or report.source
        detail.rank = detail.rank or report.rank
        detail.bytes = detail.bytes or report.bytes
        detail.targets = detail.targets or report.targets
        detail.warnings = detail.warnings or report.warnings
    for name, versions in report.traffic.items():
        sums = detail.traffic.setdefault(name, {})
        for digest, counts in versions.items():
            sums.setdefault(digest, TrafficCounts()).add(counts)
