"""Results as lines of text, and the ratios between them."""

import math
from collections.abc import Iterator

from manylora.bench.limits import Rates
from manylora.bench.plan import OURS, VLLM, VLLM_DUAL
from manylora.bench.record import Record
from manylora.bench.workloads import BASE, BESIDE_IDLE, MIXED, ONE

_FIGURES = {
    "tokens_per_second": "{} tokens/s",
    "pairs_per_second": "{} pairs/s",
    "prefill_ms": "prefill {} ms",
    "step_ms": "step {} ms",
}
_LATENCIES = {
    "ttft_ms": "TTFT {} ms",
    "tpot_ms": "TPOT {} ms",
    "request_tokens_per_second": "each {} tokens/s",
}
_NOTABLE_LAG_MS = 20
_BUSY_CLIENT = 0.9


def number(value: float) -> str:
    """Format a figure with at least three digits."""
    if abs(value) < 10:
        return f"{value:.2f}"
    if abs(value) < 100:
        return f"{value:.1f}"
    return f"{value:,.0f}"


def size(nbytes: int) -> str:
    return f"{number(nbytes / 2**30)} GiB" if nbytes >= 2**30 else f"{number(nbytes / 2**20)} MiB"


def distribution_text(times: Record) -> str:
    """Word what `summary.distribution` made of some milliseconds."""
    parts = [f"{name} {number(times[name])}" for name in ("p50", "p90", "p99", "max")]
    return f"{', '.join(parts)} ms, of {times['count']}"


def rates_line(dtype: str, rates: Rates) -> str:
    read = number(rates.read_bytes_per_second / 1e9)
    matrix = number(rates.matrix_flops / 1e9)
    return f"this machine reads {read} GB/s and multiplies {dtype} at {matrix} GFLOP/s"


def result_line(result: Record) -> str:
    parts = []
    for name, template in _FIGURES.items():
        if name in result:
            value = result[name]
            limit = result["limit"][name]
            share = limit / value if name.endswith("_ms") else value / limit
            parts.append(
                f"{template.format(number(value))} ({share:.0%} of the limit, {number(limit)})"
            )
    if "loads" in result:
        parts.append(f"gaps normally: {_gaps(result['gap_ms'])}")
        parts.append(f"gaps during {result['loads']} loads: {_gaps(result['loading_gap_ms'])}")
    elif "gap_ms" in result:
        parts.append(f"gaps: {_gaps(result['gap_ms'])}")
    if "adapter_bytes" in result:
        parts.append(f"adapters take {size(result['adapter_bytes'])}")
    if "batch_size" in result:
        parts.append(f"batches of {result['batch_size']}")
    if result.get("extrapolated"):
        parts.append("extrapolated from a few steps")
    return f"{result['workload']}, {result['system']}, {result['case']}: {'; '.join(parts)}"


def _gaps(times: Record) -> str:
    return ", ".join(f"{name} {number(times[name])}" for name in ("p50", "p99", "max")) + " ms"


def speed(result: Record) -> float:
    """The workload's main figure, as a rate."""
    return (
        result.get("tokens_per_second")
        or result.get("pairs_per_second")
        or 1000 / result["prefill_ms"]
    )


def best_results(record: Record) -> dict[tuple[str, str, str], Record]:
    """By workload, system and case. vLLM has the better of its results with and without its second
    stream.
    """
    best: dict[tuple[str, str, str], Record] = {}
    for result in record["results"]:
        key = (
            result["workload"],
            VLLM if result["system"] == VLLM_DUAL else result["system"],
            result["case"],
        )
        if key not in best or ("gap_ms" not in result and speed(result) > speed(best[key])):
            best[key] = result
    return best


def comparisons(record: Record) -> list[str]:
    best = best_results(record)
    lines = []
    for (workload, system, case), result in best.items():
        if "loads" in result:
            ratio = result["loading_gap_ms"]["p99"] / result["gap_ms"]["p99"]
            lines.append(
                f"{workload}, {case}: the p99 gap is {ratio:.2f} x normal during "
                f"{result['loads']} loads"
            )
        elif "gap_ms" not in result and system == OURS and case in (MIXED, BESIDE_IDLE):
            ratios = [
                f"{speed(result) / speed(other):.3f} x {name}"
                for name, other in _rivals(best, workload, case)
            ]
            lines += [f"{workload}, {case}: speed is {'; '.join(ratios)}"] if ratios else []
    return lines


def _rivals(
    best: dict[tuple[str, str, str], Record], workload: str, case: str
) -> Iterator[tuple[str, Record]]:
    for (other_workload, system, other_case), other in best.items():
        if system != OURS:
            if other_workload == workload and other_case in (case, ONE):
                yield f"{other['system']} with {other_case}", other
        elif other_workload == workload and other_case in (BASE, MIXED) and other_case != case:
            yield f"ours with {other_case}" + (" alone" if other_case == MIXED else ""), other
        elif (workload, other_workload, other_case) == ("churn", "many", MIXED):
            yield "ours on many", other


def rate_name(rate: float | None) -> str:
    return "unlimited" if rate in (None, math.inf) else f"{rate:g} requests/s"


def stage_lines(result: Record) -> list[str]:
    """One stage of an online sweep: the whole, each rank, and the adapter that waited longest."""
    lines = [f"{rate_name(result['rate'])}, {result['case']}: {_load_figures(result)}"]
    ranks = result.get("ranks", {})
    if len(ranks) > 1:
        lines += [f"  rank {rank}: {_load_figures(figures)}" for rank, figures in ranks.items()]
    adapters = {name: own for name, own in result.get("adapters", {}).items() if own["ttft_ms"]}
    if len(adapters) > 1:
        slowest = max(adapters, key=lambda name: adapters[name]["ttft_ms"]["p99"])
        lines.append(f"  slowest adapter, {slowest}: {_load_figures(adapters[slowest])}")
    lines += _failures(result)
    lag = result["client_lag_ms"]
    if result["rate"] and lag > _NOTABLE_LAG_MS:
        lines.append(
            f"  This client sent requests up to {number(lag)} ms late, and TTFT includes that."
        )
    return lines


def traffic_lines(system: str, result: Record) -> list[str]:
    parts = [
        f"{result['seconds']:.2f} s",
        f"{number(result['tokens_per_second'])} tokens/s",
        *_latencies(result),
    ]
    parts.append(f"longest gap {number(result['longest_gap_ms'])} ms")
    lines = [
        f"{result['workload']}, {system}, {result['case']}: {'; '.join(parts)}",
        *_failures(result),
    ]
    if system == OURS and result["client_busy"] > _BUSY_CLIENT:
        lines.append(
            f"  This client was busy {result['client_busy']:.0%} of the time, so it may be the "
            "limit."
        )
    return lines


def _failures(result: Record) -> list[str]:
    return [f"  {count} FAILED: {error}" for error, count in result["errors"].items()]


def _load_figures(figures: Record) -> str:
    parts = [
        f"{figures['requests'] - figures['failed']} answered",
        f"{number(figures['tokens_per_second'])} tokens/s",
    ]
    return "; ".join([*parts, *_latencies(figures)])


def _latencies(figures: Record) -> list[str]:
    return [
        template.format(f"p50 {number(values['p50'])}, p99 {number(values['p99'])}")
        for name, template in _LATENCIES.items()
        if (values := figures.get(name))
    ]
