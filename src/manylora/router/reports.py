"""What a replica says about itself: its gauges, and its list of models.

Readers raise ValueError with the cause.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from prometheus_client.parser import text_string_to_metric_families

_RUNNING = "vllm:num_requests_running"
_WAITING = "vllm:num_requests_waiting"
_ACTIVE = "vllm:lora_requests_info"
_LOADED = "vllm:lora_adapter_loaded"
_LOADED_COUNT = "vllm:num_gpu_loaded_lora_adapters"
_STARTED = "process_start_time_seconds"
# The full parser is too slow for every line of every scrape, so it only gets the labels that
# matter.
_SAMPLE = re.compile(
    rf"\n({_RUNNING}|{_WAITING}|{_ACTIVE}|{_LOADED}|{_LOADED_COUNT}|{_STARTED})(\{{.*\}}|)[ "
    r"\t]+(\S+)"
)
_TENANT_TOKENS = re.compile(
    r'\nmanylora:tenant_(?:prompt|generation)_tokens_total\{tenant="(.*)"\} (\S+)'
)
_ESCAPED = re.compile(r"\\(.)")


class Gauges(NamedTuple):
    running: float
    waiting: float
    started: float | None
    active: list[str] | None
    """From lora_requests_info. vLLM lists the adapters in use there; manylora, all on the device.
    """
    slots: int | None
    resident: list[str] | None
    """From the residency gauges, where a replica has them."""


class ListedAdapter(msgspec.Struct, frozen=True):
    """One adapter of one replica."""

    id: str
    source: str | None = None
    digest: str | None = None
    alias: dict[str, float] | None = None
    origin: str | None = None
    """startup, runtime or source. vLLM does not say."""
    last_error: str | None = None
    rank: int | None = None
    warnings: tuple[str, ...] = ()
    pinned: bool = False
    retryable: bool = False
    """An outage kept it from loading, which says nothing about the next try."""

    @property
    def usable(self) -> bool:
        return bool(self.digest or self.alias) or self.last_error is None

    @property
    def explicit(self) -> bool:
        """Whether it was given to the replica, rather than found on demand."""
        return self.usable and self.origin != "source"


@dataclass(frozen=True)
class ReplicaListing:
    bases: frozenset[str] = frozenset()
    adapters: Mapping[str, ListedAdapter] = field(default_factory=dict)
    on_demand: bool = False
    """Names that it does not list may work too."""
    cards: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Its /v1/models, by id."""
    native: bool = False
    """Whether it is a manylora replica."""
    tenants: bool = False
    """Whether it has --tenants."""
    partial: bool = False
    """Whether it took the router's key for a tenant's."""
    registry_id: str | None = None
    """None if it has no registry, and empty until its first write."""
    takes_changes: bool = True

    def has_working(self, name: str) -> bool:
        return name in self.adapters and self.adapters[name].usable

    @cached_property
    def errors(self) -> dict[str, str]:
        return {name: entry.last_error for name, entry in self.adapters.items() if entry.last_error}

    @cached_property
    def warned(self) -> list[str]:
        return [name for name, entry in self.adapters.items() if entry.warnings]


class _Models(msgspec.Struct):
    data: list[dict[str, Any]]


class _AdapterList(msgspec.Struct):
    base_models: list[str]
    data: list[ListedAdapter]
    on_demand: bool = False
    tenants: bool = False
    tenant: str | None = None
    registry: str | None = None
    runtime_loading: bool = True


def read_gauges(text: str, *, native: bool) -> Gauges:
    series: dict[str, list[tuple[float, str]]] = {}
    for name, labels, value in _SAMPLE.findall("\n" + text):
        if not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} is {value}")
        series.setdefault(name, []).append((float(value), labels))
    missing = [name for name in (_RUNNING, _WAITING) if name not in series]
    if missing:
        raise ValueError(f"there is no {' and no '.join(missing)}")
    active = slots = resident = None
    if _ACTIVE in series:
        # vLLM never drops an old series; the value is the time of the update.
        (newest,) = _labels([max(series[_ACTIVE], key=lambda sample: sample[0])[1]])
        active = [
            name.strip()
            for name in newest.get("running_lora_adapters", "").split(",")
            if name.strip()
        ]
        slots = int(newest["max_lora"]) if newest.get("max_lora", "").isdecimal() else None
    if native:
        resident = active
    elif _LOADED in series or _LOADED_COUNT in series:
        loaded = _labels(
            labels for value, labels in series.get(_LOADED, ()) if value and 'level="gpu"' in labels
        )
        resident = [labels["adapter_name"] for labels in loaded if "adapter_name" in labels]
    running, waiting = (sum(value for value, _ in series[name]) for name in (_RUNNING, _WAITING))
    return Gauges(
        running,
        waiting,
        series[_STARTED][0][0] if _STARTED in series else None,
        active,
        slots,
        resident,
    )


def read_tenant_tokens(text: str) -> Counter[str]:
    """Return the tokens that each tenant has used since a manylora replica started."""
    tokens: Counter[str] = Counter()
    for tenant, value in _TENANT_TOKENS.findall(text):
        tokens[_ESCAPED.sub(r"\1", tenant)] += int(float(value))
    return tokens


def read_listing(models: bytes, adapters: bytes | None) -> ReplicaListing:
    """From the bodies of /v1/models and, if the replica has it, /v1/adapters."""
    try:
        listed = msgspec.json.decode(models, type=_Models).data
        detail = None if adapters is None else msgspec.json.decode(adapters, type=_AdapterList)
    except msgspec.MsgspecError as error:
        raise ValueError(str(error)) from None
    cards = {card["id"]: card for card in listed if isinstance(card.get("id"), str)}
    if detail is not None:
        # A failed swap may be listed beside the version that still serves.
        entries = {entry.id: entry for entry in sorted(detail.data, key=lambda entry: entry.usable)}
        bases = frozenset(detail.base_models)
        if detail.tenants:  # requests may still name the base by the path that is kept from tenants
            bases |= {cards[name].get("root", name) for name in bases if name in cards}
        return ReplicaListing(
            bases,
            entries,
            detail.on_demand,
            cards,
            native=True,
            tenants=detail.tenants,
            partial=detail.tenant is not None,
            registry_id=detail.registry,
            takes_changes=detail.runtime_loading,
        )
    entries = {
        name: ListedAdapter(name, card.get("root"))
        for name, card in cards.items()
        if card.get("parent")
    }
    return ReplicaListing(frozenset(cards.keys() - entries.keys()), entries, cards=cards)


def _labels(texts: Iterable[str]) -> list[dict[str, str]]:
    families = text_string_to_metric_families("".join(f"m{text} 0\n" for text in texts))
    return [sample.labels for family in families for sample in family.samples]
