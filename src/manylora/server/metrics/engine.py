"""GET /metrics: the engine's load and latency under vLLM's names, then each adapter's series."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import HistogramMetricFamily, Metric

from manylora.api.async_llm import AsyncLLM
from manylora.config.engine import PAGE_TOKENS
from manylora.frontend.outputs import RequestMetrics
from manylora.server.metrics.adapters import AdapterMetrics
from manylora.server.metrics.series import Histogram, Labels, family, histograms
from manylora.server.metrics.tenants import TenantMetrics
from manylora.server.metrics.traffic import Traffic
from manylora.tenancy.caller import Caller

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SCRAPE_SHARE = 0.02
_BURST_SECONDS = 60
_STEP_SECONDS = (
    0.001,
    0.0025,
    0.005,
    0.0075,
    0.01,
    0.025,
    0.05,
    0.075,
    0.1,
    0.15,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    40,
)
_SECONDS = (
    0.005,
    0.01,
    0.02,
    0.04,
    0.06,
    0.1,
    0.25,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
    20,
    40,
    80,
    160,
    640,
    2560,
)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))

_HISTOGRAMS = {
    "time_to_first_token_seconds": (_SECONDS, "From arrival to the first token."),
    "inter_token_latency_seconds": (_STEP_SECONDS, "Between one token and the next."),
    "request_time_per_output_token_seconds": (
        _STEP_SECONDS,
        "A sequence's mean time between tokens.",
    ),
    "e2e_request_latency_seconds": (_SECONDS, "From arrival to the end."),
    "request_queue_time_seconds": (_SECONDS, "Waiting to be scheduled."),
    "request_inference_time_seconds": (_SECONDS, "From being scheduled to the end."),
    "request_prefill_time_seconds": (_SECONDS, "From being scheduled to the first token."),
    "request_decode_time_seconds": (_SECONDS, "From the first token to the last."),
    "request_prompt_tokens": (_TOKENS, "Tokens in a prompt."),
    "request_generation_tokens": (_TOKENS, "Tokens generated for a sequence."),
    "request_params_n": (_TOKENS[:8], "The n that was asked for."),
    "request_params_max_tokens": (_TOKENS, "The max_tokens that was asked for."),
}


class _Collector(NamedTuple):
    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


@dataclass
class _Details:
    text: bytes = b""
    paid_until: float = -math.inf


class Metrics:
    """Observes an engine: pass it as `observer` when the engine is built."""

    def __init__(self) -> None:
        self.started_at = time.time()
        self.adapters = AdapterMetrics()
        self.traffic = Traffic()
        self._tenants = TenantMetrics()
        self._histograms = {name: Histogram(bounds) for name, (bounds, _) in _HISTOGRAMS.items()}
        self._finished = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self._cached_tokens = 0
        self._details: dict[str, _Details] = defaultdict(_Details)  # by who may see them

    def on_step(self, token_gaps: list[float]) -> None:
        for gap, times in Counter(token_gaps).items():
            self._histograms["inter_token_latency_seconds"].observe(gap, times)

    def forget(self, name: str) -> None:
        """Start afresh for the next adapter that has this name."""
        self.adapters.forget(name)
        self.traffic.forget(name)

    def on_finish(self, metrics: RequestMetrics) -> None:
        self._finished[metrics.finish_reason or "abort"] += 1
        self.adapters.on_finish(metrics)
        self.traffic.on_finish(metrics)
        self._tenants.on_finish(metrics)
        if metrics.choice == 0:
            self._cached_tokens += metrics.cached_tokens
        if metrics.finish_reason in ("stop", "length"):
            for name, value in _measures(metrics).items():
                self._histograms[name].observe(value)

    def render(self, engine: AsyncLLM, model_name: str, caller: Caller) -> bytes:
        """Gateways scrape every 50 ms.

        The load is always fresh; the rest is reused if it takes over 2% of a core.
        """
        key = {"model_name": model_name, "engine": "0"}
        details = self._details[caller.tenant]
        now = time.monotonic()
        if now >= details.paid_until:
            start = time.thread_time()
            times = [
                histograms(f"vllm:{n}", _HISTOGRAMS[n][1], [(key, each)])
                for n, each in self._histograms.items()
            ]
            named = [*self.adapters.collect(engine, key, caller), *self._tenants.collect(caller)]
            details.text = generate_latest(_Collector(times + named))
            rest = min((time.thread_time() - start) / _SCRAPE_SHARE, 1)
            details.paid_until = max(details.paid_until, now - _BURST_SECONDS) + rest
        return generate_latest(_Collector(self._load(engine, key))) + details.text

    def _load(self, engine: AsyncLLM, key: Labels) -> Iterator[Metric]:
        stats = engine.stats
        # A stalled engine does not report the requests that have come since.
        waiting = engine.num_waiting if engine.stalled_seconds else stats.waiting
        values = (
            ("num_requests_running", stats.running, "Sequences in the engine's batch."),
            ("num_requests_waiting", waiting, "Sequences waiting for room or for their adapter."),
            ("kv_cache_usage_perc", stats.kv_usage, "The fraction of the KV cache in use."),
            ("prompt_tokens_total", engine.prompt_tokens_total, "Prompt tokens received."),
            (
                "prompt_tokens_cached_total",
                self._cached_tokens,
                "Prompt tokens that were not computed again.",
            ),
            ("generation_tokens_total", engine.generation_tokens_total, "Tokens generated."),
            (
                "prefix_cache_queries_total",
                stats.prefix_queries,
                "Tokens looked up in the prefix cache.",
            ),
            ("prefix_cache_hits_total", stats.prefix_hits, "Tokens found in the prefix cache."),
            (
                "spec_decode_num_draft_tokens_total",
                stats.drafted,
                "Tokens guessed by speculative decoding.",
            ),
            (
                "spec_decode_num_accepted_tokens_total",
                stats.accepted,
                "Guessed tokens that were right.",
            ),
            (
                "num_preemptions_total",
                stats.preemptions,
                "Sequences put back in the queue for lack of KV cache.",
            ),
        )
        for name, value, summary in values:
            yield family(f"vllm:{name}", summary, [(key, value)])
        yield family(
            "process_start_time_seconds", "When the server started.", [(key, self.started_at)]
        )
        yield family(
            "manylora:engine_stalled_seconds",
            "How long the engine has had work and made no progress.",
            [(key, engine.stalled_seconds)],
        )
        is_up = not engine.catalog.registry.is_away
        yield family("manylora:registry_up", "Whether its last call worked.", [(key, int(is_up))])
        cache = {
            "block_size": str(PAGE_TOKENS),
            "num_gpu_blocks": str(engine.info.kv_pages),
            "engine": "0",
        }
        cache["kv_cache_size_tokens"] = str(engine.info.kv_pages * PAGE_TOKENS)
        cache["enable_prefix_caching"] = str(engine.args.enable_prefix_caching)
        yield family("vllm:cache_config_info", "The KV cache's settings, as labels.", [(cache, 1)])
        reasons = [
            (key | {"finished_reason": reason}, count) for reason, count in self._finished.items()
        ]
        yield family("vllm:request_success_total", "Sequences that have ended.", reasons)
        steps = HistogramMetricFamily(
            "vllm:iteration_tokens_total", "Tokens in a step.", labels=list(key)
        )
        steps.add_metric(list(key.values()), [("+Inf", stats.steps)], stats.step_tokens)
        yield steps


def _measures(metrics: RequestMetrics) -> dict[str, float]:
    whole = (metrics.finished_time or metrics.arrival_time) - metrics.arrival_time
    measures = {
        "e2e_request_latency_seconds": whole,
        "request_queue_time_seconds": metrics.time_in_queue,
        "request_inference_time_seconds": max(whole - metrics.time_in_queue, 0),
        "request_prompt_tokens": metrics.prompt_tokens,
    }
    if metrics.max_tokens and metrics.first_token_time and metrics.last_token_time:
        first = metrics.first_token_time - metrics.arrival_time
        decoding = metrics.last_token_time - metrics.first_token_time
        measures |= {
            "time_to_first_token_seconds": first,
            "request_prefill_time_seconds": max(first - metrics.time_in_queue, 0),
            "request_decode_time_seconds": decoding,
            "request_generation_tokens": metrics.output_tokens,
            "request_params_n": metrics.n,
            "request_params_max_tokens": metrics.max_tokens,
        }
        if metrics.output_tokens > 1:
            measures["request_time_per_output_token_seconds"] = decoding / (
                metrics.output_tokens - 1
            )
    return measures
