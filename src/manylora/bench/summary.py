"""The timings of streamed requests, reduced to figures."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from manylora.bench.client import Timing
from manylora.bench.record import Record


def summarize_stage(timings: Sequence[Timing], ranks: Mapping[str, int] | None) -> Record:
    """The whole stage and, given `ranks`, each adapter and each rank.

    Every throughput is over the stage's time.
    """
    ends = [timing.last for timing in timings if not timing.error]
    seconds = max(ends) - min(timing.arrival for timing in timings) if ends else 0.0
    result = _summarize(timings, seconds) | {"seconds": seconds}
    result["client_lag_ms"] = 1000 * float(
        np.percentile([timing.sent - timing.arrival for timing in timings], 99)
    )
    result["errors"] = dict(
        Counter(timing.error for timing in timings if timing.error).most_common(5)
    )
    if ranks is not None:
        by_adapter = defaultdict(list)
        by_rank = defaultdict(list)
        for timing in timings:
            by_adapter[timing.model].append(timing)
            by_rank[ranks.get(timing.model, math.inf)].append(timing)
        result["adapters"] = {
            name: {"rank": ranks.get(name)} | _summarize(own, seconds)
            for name, own in sorted(by_adapter.items())
        }
        result["ranks"] = {
            str(rank) if rank < math.inf else "unknown": _summarize(own, seconds)
            for rank, own in sorted(by_rank.items())
        }
    return result


def _summarize(timings: Sequence[Timing], seconds: float) -> Record:
    done = [timing for timing in timings if not timing.error]
    streamed = [
        timing for timing in done if timing.tokens > timing.choices and timing.last > timing.first
    ]
    tokens = sum(timing.tokens for timing in done)
    return {
        "requests": len(timings),
        "failed": len(timings) - len(done),
        "output_tokens": tokens,
        "tokens_per_second": tokens / seconds if done else 0.0,
        "requests_per_second": len(done) / seconds if done else 0.0,
        "ttft_ms": _percentiles([1000 * (t.first - t.arrival) for t in done]),
        "tpot_ms": _percentiles(
            [1000 * (t.last - t.first) / (t.tokens / t.choices - 1) for t in streamed]
        ),
        "request_tokens_per_second": _percentiles(
            [t.tokens / (t.last - t.arrival) for t in done], slow_end=1
        ),
    }


def _percentiles(values: Sequence[float], slow_end: int = 99) -> Record | None:
    """p99 is always the slow end: for a rate, what 99% of requests reach."""
    if not values:
        return None
    p50, p99 = np.percentile(values, [50, slow_end]).tolist()
    return {"p50": p50, "p99": p99}


def distribution(values: Sequence[float] | np.ndarray) -> Record:
    """Return the usual percentiles of some times, in their own unit."""
    p50, p90, p99, longest = np.percentile(values, [50, 90, 99, 100]).tolist()
    return {"p50": p50, "p90": p90, "p99": p99, "max": longest, "count": len(values)}
