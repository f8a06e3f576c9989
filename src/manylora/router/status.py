"""What the router says about the fleet: merged models, placement, and metrics."""

from collections.abc import Iterator
from heapq import nlargest
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from manylora.router.fleet import Fleet
from manylora.router.replica import Replica
from manylora.tenancy.caller import Caller

_ROWS = 200
_CARD: dict[str, Any] = {
    "object": "model",
    "owned_by": "manylora",
    "max_model_len": None,
    "permission": [],
}


def merged_models(fleet: Fleet, caller: Caller) -> dict[str, Any]:
    """Every model that some replica can serve now, base models first."""
    cards: dict[str, Any] = {}
    for replica in fleet.replicas.values():
        if replica.up:
            cards |= {
                name: card
                for name, card in replica.listing.cards.items()
                if name not in replica.owed and fleet.availability.name_in(name) == name
            }
    # A listing may be older than the last change.
    parent = next((name for name in cards if name in fleet.directory.bases), None)
    for record in fleet.registry.records() if parent else ():
        if fleet.availability.is_registered(record.name):
            cards[record.name] = cards.get(record.name, _CARD) | {
                "id": record.name,
                "created": int(record.updated_at),
                "root": record.current.source if record.current else record.name,
                "parent": parent,
            }
    if caller.rights:
        shown = [name for name in cards if name in fleet.directory.bases or caller.sees(name)]
        cards = {name: {**cards[name], "root": name} for name in shown}
    return dict(sorted(cards.items(), key=lambda item: item[0] not in fleet.directory.bases))


def overview(fleet: Fleet, wanted: str = "") -> dict[str, Any]:
    """The replicas, and the adapters whose names contain `wanted`: those with problems, then the
    most widely held.
    """
    holders: dict[str, list[str]] = {}
    errors: dict[str, dict[str, list[str]]] = {}
    for replica in fleet.replicas.values():
        for name in replica.resident:
            holders.setdefault(name, []).append(replica.url)
        for name, error in replica.listing.errors.items() if replica.up else ():
            errors.setdefault(name, {}).setdefault(error, []).append(replica.url)
    conflicts = fleet.conflicts()
    registered = {record.name for record in fleet.registry.records()}
    names = sorted(
        name
        for name in fleet.directory.adapters.keys() | holders.keys() | registered
        if wanted.lower() in name.lower()
    )
    troubled = [name for name in names if name in conflicts or name in errors]
    others = [name for name in names if name not in conflicts and name not in errors]
    # By name, so that rows keep their places as the traffic moves.
    shown = troubled[: 5 * _ROWS] + sorted(
        nlargest(_ROWS, others, key=lambda name: len(holders.get(name, ())))
    )
    refused = errors.keys() - fleet.directory.working.keys()
    return {
        "hit_rate": fleet.hit_rate if fleet.events["hit"] + fleet.events["miss"] else None,
        "replicas": [replica_row(replica) for _, replica in sorted(fleet.replicas.items())],
        "adapter_count": len(names),
        "adapters": [
            {
                "id": name,
                "set": [] if name in refused else fleet.replica_set(name),
                "refused": name in refused,
                "errors": errors.get(name, {}),
                "resident": holders.get(name, []),
                "conflict": conflicts.get(name),
            }
            for name in shown
        ],
    }


def replica_row(replica: Replica) -> dict[str, Any]:
    return {
        "url": replica.url,
        "up": replica.up,
        "in_flight": replica.in_flight,
        "running": replica.gauges and replica.gauges.running,
        "waiting": replica.gauges and replica.gauges.waiting,
        "requests": replica.requests.total(),
        "resident": len(replica.resident),
        "residency": "reported" if replica.reports_residency else "estimated",
        "behind": len(replica.owed),
        "warnings": list(replica.problems.values()),
    }


class FleetCollector(Collector):
    """No label holds an adapter's name, so the number of series follows the replicas alone."""

    def __init__(self, fleet: Fleet, shows_addresses: bool) -> None:
        self._fleet = fleet
        self._shows_addresses = shows_addresses

    def collect(self) -> Iterator[Metric]:
        fleet = self._fleet
        replicas = self._fleet.replicas.values()
        labels = {
            replica: replica.url if self._shows_addresses else str(number)
            for number, replica in enumerate(replicas)
        }
        requests = CounterMetricFamily(
            "manylora:router_requests", "Requests answered.", labels=["replica", "reason"]
        )
        for replica in replicas:
            for reason, count in replica.requests.items():
                requests.add_metric([labels[replica], reason], count)
        yield requests
        for name, event, summary in (
            ("adapter_hits", "hit", "Adapter requests sent to a replica that held the adapter."),
            ("adapter_misses", "miss", "Adapter requests sent to a replica that had to load it."),
            ("retries", "retry", "Requests sent on to another replica."),
            ("shed", "shed", "Requests refused because every replica's queue was full."),
        ):
            yield CounterMetricFamily(f"manylora:router_{name}", summary, fleet.events[event])
        yield GaugeMetricFamily(
            "manylora:router_hit_rate", "Share of hits in recent adapter requests.", fleet.hit_rate
        )
        is_up = not fleet.registry.is_away
        yield GaugeMetricFamily("manylora:registry_up", "Whether its last call worked.", int(is_up))
        conflicts = len(fleet.conflicts())
        yield GaugeMetricFamily(
            "manylora:router_digest_conflicts", "Names with differing digests.", conflicts
        )
        for name, summary, values in (
            ("up", "Whether it gets requests.", [r.up for r in replicas]),
            (
                "metrics_readable",
                "Whether its metrics can be used.",
                [r.gauges is not None for r in replicas],
            ),
            ("in_flight", "Requests from this router.", [r.in_flight for r in replicas]),
            ("resident_adapters", "Adapters on its device.", [len(r.resident) for r in replicas]),
            (
                "changes_behind",
                "Names that it gets no requests for, until it is in line.",
                [len(r.owed) for r in replicas],
            ),
        ):
            gauge = GaugeMetricFamily(
                f"manylora:router_replica_{name}", summary, labels=["replica"]
            )
            for replica, value in zip(replicas, values, strict=True):
                gauge.add_metric([labels[replica]], float(value))
            yield gauge
