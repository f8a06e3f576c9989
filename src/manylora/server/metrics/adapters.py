"""The metrics that name adapters.

However many adapters there are, the number of series is bounded.
"""

import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client.core import Metric

from manylora.api.async_llm import AsyncLLM
from manylora.catalog.version import Version
from manylora.frontend.outputs import RequestMetrics
from manylora.server.metrics.series import Histogram, Labels, family, histograms
from manylora.tenancy.caller import Caller

MAX_NAMED_SERIES = 128
"""Versions whose traffic has series of its own. The others' is summed under OTHERS."""
MAX_RESIDENT_SERIES = 1024
OTHERS = "(others)"

_SERIES_PER_NAME = 4
"""A trainer makes a version every few seconds, and must not use up the other names' series."""
_IDLE_SECONDS = 600
_SECONDS = (0.025, 0.1, 0.25, 1, 2.5, 10, 60)
_TYPICAL_ADAPTER_BYTES = 64 * 2**20
_LEVELS = {"device": "gpu", "host": "cpu"}


@dataclass(slots=True)
class _Series:
    key: Labels
    used_at: float = 0.0
    requests: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    load_failures: int = 0
    latency: Histogram = field(default_factory=lambda: Histogram(_SECONDS))
    first_token: Histogram = field(default_factory=lambda: Histogram(_SECONDS))


class AdapterMetrics:
    def __init__(self) -> None:
        self._series: OrderedDict[tuple[str, str], _Series] = OrderedDict()
        """By name and digest. A load that was refused has no digest."""
        self._others = _Series({"adapter_name": OTHERS, "digest": ""})
        self._load_seconds = Histogram((0.005, 0.01, *_SECONDS, 300))

    def forget(self, name: str) -> None:
        for key in self._keys_of(name):
            del self._series[key]

    def on_load(self, name: str, seconds: float, error: Exception | None) -> None:
        if error is None:
            self._load_seconds.observe(seconds)
        else:
            self._series_of(name, "").load_failures += 1

    def on_finish(self, metrics: RequestMetrics) -> None:
        name = metrics.adapter_name
        if name is None:
            return
        prompt_tokens = metrics.prompt_tokens if metrics.choice == 0 else 0
        series = self._series_of(name, metrics.adapter_digest or "")
        series.requests += 1
        series.errors += metrics.finish_reason == "error"
        series.prompt_tokens += prompt_tokens
        series.generation_tokens += metrics.output_tokens
        if metrics.finish_reason in ("stop", "length") and metrics.finished_time:
            series.latency.observe(metrics.finished_time - metrics.arrival_time)
            if metrics.max_tokens and metrics.first_token_time:
                series.first_token.observe(metrics.first_token_time - metrics.arrival_time)

    def collect(self, engine: AsyncLLM, key: Labels, caller: Caller) -> list[Metric]:
        return [*_residency(engine, key, caller), *self._traffic(key, caller)]

    def _keys_of(self, name: str) -> list[tuple[str, str]]:
        return [key for key in self._series if key[0] == name]

    def _series_of(self, name: str, digest: str) -> _Series:
        now = time.monotonic()
        key = (name, digest)
        if key not in self._series:
            if name == OTHERS or not self._make_room(name, now):
                return self._others
            self._series[key] = _Series({"adapter_name": name, "digest": digest})
        self._series.move_to_end(key)
        self._series[key].used_at = now
        return self._series[key]

    def _make_room(self, name: str, now: float) -> bool:
        """Drop the series of the name's least used version, or an idle one, if need be."""
        own = self._keys_of(name)
        if len(own) >= _SERIES_PER_NAME:
            del self._series[own[0]]
        if len(self._series) < MAX_NAMED_SERIES:
            return True
        oldest = next(iter(self._series))
        if now - self._series[oldest].used_at >= _IDLE_SECONDS:
            del self._series[oldest]
        elif own:
            del self._series[own[0]]
        return len(self._series) < MAX_NAMED_SERIES

    def _traffic(self, key: Labels, caller: Caller) -> Iterator[Metric]:
        every = [series for (name, _), series in self._series.items() if caller.sees(name)]
        every += [] if caller.rights else [self._others]
        for name, summary in (
            ("requests", "Sequences that have ended."),
            ("errors", "Sequences that have failed."),
            ("prompt_tokens", "Prompt tokens of ended sequences."),
            ("generation_tokens", "Generated tokens of ended sequences."),
            ("load_failures", "Loads that were refused."),
        ):
            yield family(
                f"manylora:adapter_{name}_total",
                summary,
                [(each.key, getattr(each, name)) for each in every],
            )
        latencies = [(each.key, each.latency) for each in every]
        yield histograms(
            "manylora:adapter_request_latency_seconds", "From arrival to the end.", latencies
        )
        firsts = [(each.key, each.first_token) for each in every]
        yield histograms(
            "manylora:adapter_time_to_first_token_seconds",
            "From arrival to the first token.",
            firsts,
        )
        yield histograms(
            "vllm:lora_adapter_load_seconds",
            "To fetch, read and check one.",
            [(key, self._load_seconds)],
        )


def _residency(engine: AsyncLLM, key: Labels, caller: Caller) -> list[Metric]:
    names = engine.catalog.view(caller)
    resident = names.resident()
    on_cpu = engine.info.device == "cpu"
    ready = [status for status in resident if status.tier == "device" or on_cpu]
    coming = [status for status in resident if status.tier != "device" and not on_cpu]
    room = _estimate_room(engine.info.adapter_memory, resident, len(ready))
    lists = {
        "max_lora": str(room),
        "running_lora_adapters": ",".join([status.name for status in ready]),
        "waiting_lora_adapters": ",".join([status.name for status in coming if status.requests]),
    }
    named = [
        ({"adapter_name": status.name}, status) for status in (ready + coming)[:MAX_RESIDENT_SERIES]
    ]
    by_digest = [(name | {"digest": each.adapter.ref.digest}, each) for name, each in named]
    places = [
        (
            key
            | name
            | {
                "level": _LEVELS[s.tier],
                "pinned": str(s.pinned).lower(),
                "rank": str(s.adapter.rank),
            },
            1,
        )
        for name, s in named
    ]
    gauges: list[tuple[str, str, list[tuple[Labels, float]]]] = [
        (
            "vllm:lora_requests_info",
            "Resident adapters, idle ones too; the value is the time.",
            [(lists, time.time())],
        ),
        ("vllm:lora_adapter_loaded", "Where an adapter's weights are.", [*places]),
        ("vllm:num_gpu_loaded_lora_adapters", "Adapters on the device.", [(key, len(ready))]),
        ("vllm:max_gpu_lora_adapters", "How many of their mean size would fit.", [(key, room)]),
        (
            "manylora:adapter_bytes",
            "A resident adapter's size.",
            [(labels, version.adapter.nbytes) for labels, version in by_digest],
        ),
        (
            "manylora:adapter_last_load_seconds",
            "How long it took to load.",
            [(labels, version.load_seconds) for labels, version in by_digest],
        ),
        (
            "manylora:adapter_memory_bytes",
            "Device memory that adapters use.",
            [(key, engine.stats.adapter_bytes)],
        ),
        (
            "manylora:adapter_memory_budget_bytes",
            "Device memory for adapters.",
            [(key, engine.info.adapter_memory)],
        ),
        ("manylora:adapters", "Adapters known by name, in any tier.", [(key, len(names))]),
    ]
    return [family(*gauge) for gauge in gauges]


def _estimate_room(budget: int, resident: list[Version], ready: int) -> int:
    mean = _TYPICAL_ADAPTER_BYTES
    if resident:
        mean = sum(status.adapter.nbytes for status in resident) // len(resident)
    return max(budget // max(mean, 1), ready, 1)
