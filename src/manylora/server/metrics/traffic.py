"""The traffic and latency of each name and version: everyone's, and each tenant's own."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from manylora.frontend.outputs import RequestMetrics
from manylora.http.console import TrafficCounts
from manylora.tenancy.caller import Caller

_MAX_NAMES = 200_000
"""About 120 MB. Past it, the name that has been idle for longest is forgotten."""
_MAX_VERSIONS = 32
"""A trainer makes a version every few seconds, but an alias can name only 16."""


@dataclass(slots=True)
class NameTraffic:
    requests: int = 0
    tokens: int = 0
    versions: dict[str, TrafficCounts] = field(default_factory=dict)
    """By digest, with the one that was used last at the end."""


class Traffic:
    """Counts each sequence for its tenant, and for the operator, whose key here is None."""

    def __init__(self) -> None:
        self._totals: dict[str | None, TrafficCounts] = defaultdict(TrafficCounts)
        self._names: OrderedDict[tuple[str | None, str], NameTraffic] = OrderedDict()

    def on_finish(self, metrics: RequestMetrics) -> None:
        counts = _counts_of(metrics)
        readers = [None, metrics.tenant] if metrics.tenant else [None]
        for reader in readers:
            self._totals[reader].add(counts)
            if metrics.adapter_name is not None:
                self._add((reader, metrics.adapter_name), metrics.adapter_digest or "", counts)

    def total(self, caller: Caller) -> TrafficCounts:
        return self._totals[_reader(caller)]

    def of(self, caller: Caller, name: str) -> NameTraffic:
        return self._names.get((_reader(caller), name)) or NameTraffic()

    def forget(self, name: str) -> None:
        for reader in self._totals:
            self._names.pop((reader, name), None)

    def _add(self, key: tuple[str | None, str], digest: str, counts: TrafficCounts) -> None:
        traffic = self._names.pop(key, None) or NameTraffic()
        self._names[key] = traffic
        if len(self._names) > _MAX_NAMES:
            self._names.popitem(last=False)
        traffic.requests += 1
        traffic.tokens += counts.prompt_tokens + counts.generation_tokens
        version = traffic.versions.pop(digest, None) or TrafficCounts()
        traffic.versions[digest] = version
        version.add(counts)
        if len(traffic.versions) > _MAX_VERSIONS:
            del traffic.versions[next(iter(traffic.versions))]


def _reader(caller: Caller) -> str | None:
    return caller.tenant if caller.rights else None


def _counts_of(metrics: RequestMetrics) -> TrafficCounts:
    counts = TrafficCounts(requests=1, generation_tokens=metrics.output_tokens)
    if metrics.choice == 0:
        counts.prompt_tokens = metrics.prompt_tokens
    if metrics.finish_reason == "error":
        counts.errors = 1
    if metrics.finish_reason in ("stop", "length") and metrics.finished_time:
        counts.latency_count = 1
        counts.latency_seconds = metrics.finished_time - metrics.arrival_time
        if metrics.max_tokens and metrics.first_token_time:
            counts.first_token_count = 1
            counts.first_token_seconds = metrics.first_token_time - metrics.arrival_time
    return counts
