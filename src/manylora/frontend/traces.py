"""The spans of a request's time in the engine, under vLLM's names where it has them.

They are written afterwards, from times that the front end keeps anyway. The engine takes no part.
"""

import time
from collections.abc import Awaitable, Callable, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from manylora.catalog.version import Version
from manylora.errors import ManyloraError, NotFoundError
from manylora.frontend.job import Job
from manylora.frontend.outputs import RequestMetrics
from manylora.frontend.params import SamplingParams
from manylora.frontend.request import PromptRequest

if TYPE_CHECKING:
    from manylora.signals.tracer import Tracer, TraceSpan

_MAX_SEQUENCES = 32
"""A call may have thousands, whose spans would hold up the loop and overrun the SDK's queue."""


async def trace_load(
    tracer: "Tracer", headers: Mapping[str, str], acquire: Callable[[], Awaitable[Version]]
) -> Version:
    """Acquire a version, and write a span if the request had to wait for it to be read."""
    start = time.time()
    try:
        version = await acquire()
    except NotFoundError:
        raise
    except ManyloraError as error:
        tracer.start("load_adapter", headers, start).end(time.time(), {}, type(error).__name__)
        raise
    if version.loaded_at >= start:
        attributes = {
            "manylora.adapter": version.name,
            "manylora.digest": version.digest,
            "manylora.adapter_bytes": version.adapter.nbytes,
        }
        tracer.start("load_adapter", headers, start).end(time.time(), attributes)
    return version


def trace_job(tracer: "Tracer", job: Job, base_name: str) -> None:
    """Write a span for each sequence of a job that has ended."""
    for request, metrics in islice(job.sequences(), _MAX_SEQUENCES):
        span = tracer.start("llm_request", request.model.trace_headers, metrics.arrival_time)
        if not span.is_sampled:
            continue
        assert metrics.finished_time
        attributes = _describe(request, metrics)
        attributes["gen_ai.request.id"] = job.request_id
        attributes["gen_ai.response.model"] = metrics.adapter_name or base_name
        for name, seconds in _add_phases(span, metrics, request.model.version).items():
            attributes[f"gen_ai.latency.{name}"] = seconds
        error = None
        if job.error and metrics.finish_reason in ("error", "abort"):
            error = type(job.error).__name__
        span.end(metrics.finished_time, attributes, error)


def _describe(request: PromptRequest, metrics: RequestMetrics) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "manylora.tenant": metrics.tenant,
        "manylora.adapter": metrics.adapter_name,
        "manylora.digest": metrics.adapter_digest,
        "gen_ai.usage.prompt_tokens": metrics.prompt_tokens,
        "gen_ai.usage.cached_tokens": metrics.cached_tokens,
        "gen_ai.usage.completion_tokens": metrics.output_tokens,
        "gen_ai.response.finish_reasons": [metrics.finish_reason],
    }
    if isinstance(request.params, SamplingParams):
        attributes["gen_ai.request.max_tokens"] = metrics.max_tokens
        attributes["gen_ai.request.n"] = metrics.n
        attributes["gen_ai.request.temperature"] = float(request.params.temperature)
        attributes["gen_ai.request.top_p"] = float(request.params.top_p)
    return attributes


def _add_phases(
    span: "TraceSpan", metrics: RequestMetrics, version: Version | None
) -> dict[str, float]:
    """Add a child for each phase that the sequence reached, and return its latencies."""
    arrival = metrics.arrival_time
    end = metrics.finished_time or arrival
    first_token = metrics.first_token_time
    has_started = bool(metrics.time_in_queue or first_token)
    scheduled = min(arrival + metrics.time_in_queue, first_token or end) if has_started else end
    latencies = {"e2e": end - arrival, "time_in_queue": scheduled - arrival}

    span.add_child("queue", arrival, scheduled)
    # The front end may hear of the adapter's arrival after the engine has begun with it.
    if version and arrival <= version.weights.placed_at <= (first_token or end):
        span.add_child("place_adapter", arrival, min(version.weights.placed_at, scheduled))
    if has_started:
        span.add_child("prefill", scheduled, first_token or end)
        latencies["time_in_model_inference"] = end - scheduled
    if first_token:
        latencies["time_to_first_token"] = first_token - arrival
        latencies["time_in_model_prefill"] = first_token - scheduled
    if first_token and metrics.max_tokens:
        span.add_child("decode", first_token, end)
        latencies["time_in_model_decode"] = end - first_token
    return latencies
