"""The method: passes of one case on one worker, reduced to figures."""

from dataclasses import replace
from statistics import median

import numpy as np

from manylora.bench.limits import Rates, least_seconds
from manylora.bench.plan import PEFT
from manylora.bench.processes import SystemFailedError
from manylora.bench.record import Record
from manylora.bench.worker import SystemProcess
from manylora.bench.workloads import MAX_RUNNING, RequestBatch

_SHORT_OUTPUT = 5
_SHORT_REQUESTS = 64


def time_batch(
    worker: SystemProcess, batch: RequestBatch, rates: Rates, repeats: int, short_warmup: bool
) -> Record:
    subject = worker.session.subject
    # On a GPU, PEFT takes minutes for a pass over a mixed batch: a few steps are timed and stand
    # for the rest.
    extrapolated = (
        worker.session.system == PEFT
        and subject.device != "cpu"
        and batch.output_tokens > _SHORT_OUTPUT
    )
    timed = replace(batch, output_tokens=_SHORT_OUTPUT) if extrapolated else batch
    worker.call("prepare", batch)
    warmup = worker.call("time", _shortened(timed) if short_warmup else timed)
    passes = [worker.call("time", timed) for _ in range(repeats)]
    whole = median(passes)
    prefill = None
    if timed.output_tokens == 1:
        prefill = whole
    elif timed.output_tokens and (len(batch.lengths) <= MAX_RUNNING or extrapolated):
        prefill = median(
            worker.call("time", replace(batch, output_tokens=1)) for _ in range(repeats)
        )
        whole = prefill + (whole - prefill) * (batch.output_tokens - 1) / (timed.output_tokens - 1)
    least_prefill, least_steps = least_seconds(subject, batch, rates)
    figures = _figures(batch, whole, prefill)
    limits = _figures(
        batch, least_prefill + least_steps, None if prefill is None else least_prefill
    )
    details = {"warmup_seconds": warmup, "pass_seconds": passes, "extrapolated": extrapolated}
    return figures | {"limit": limits} | details | worker.call("notes")


def _figures(batch: RequestBatch, whole: float, prefill: float | None) -> Record:
    if not batch.output_tokens:
        return {"pairs_per_second": len(batch.lengths) / whole}
    if batch.output_tokens == 1:
        return {"prefill_ms": 1000 * whole}
    figures = {"tokens_per_second": len(batch.lengths) * batch.output_tokens / whole}
    if prefill is not None and len(batch.lengths) <= MAX_RUNNING:
        figures |= {
            "prefill_ms": 1000 * prefill,
            "step_ms": 1000 * (whole - prefill) / (batch.output_tokens - 1),
        }
    return figures


def _shortened(batch: RequestBatch) -> RequestBatch:
    """A few tokens of a few requests, and of one for each adapter, so that all are loaded."""
    one_each = {adapter: index for index, adapter in enumerate(batch.adapters)}
    kept = sorted({*range(min(_SHORT_REQUESTS, len(batch.lengths))), *one_each.values()})
    return replace(
        batch,
        lengths=tuple(batch.lengths[index] for index in kept),
        adapters=tuple(batch.adapters[index] for index in kept) if batch.adapters else (),
        output_tokens=min(batch.output_tokens, _SHORT_OUTPUT),
    )


def time_gaps(worker: SystemProcess, batch: RequestBatch, repeats: int) -> Record:
    """Passes with and without loading take turns, and the gaps of each kind are pooled."""
    worker.call("gaps", _shortened(batch), False)
    passes = [
        worker.call("gaps", batch, loading) for _ in range(repeats) for loading in (False, True)
    ]
    figures: Record = {"loads": sum(loads for _, loads in passes)}
    for name, own in (("gap_ms", passes[::2]), ("loading_gap_ms", passes[1::2])):
        gaps = 1000 * np.concatenate([gaps for gaps, _ in own])
        if not len(gaps):
            raise SystemFailedError(
                "The streams were never all running at once. Allow more output tokens."
            )
        figures[name] = _gap_figures(gaps)
    return figures


def time_image_gaps(worker: SystemProcess, batch: RequestBatch, repeats: int) -> Record:
    """Every gap counts: the first streams run while the images of later ones are taken in."""
    worker.call("all_gaps", _shortened(batch))
    gaps = np.concatenate([worker.call("all_gaps", batch) for _ in range(repeats)])
    if not len(gaps):
        raise SystemFailedError("No stream had two tokens. Allow more output tokens.")
    return {"gap_ms": _gap_figures(1000 * gaps)}


def _gap_figures(gaps: np.ndarray) -> Record:
    return {
        "p50": np.median(gaps),
        "p99": np.percentile(gaps, 99),
        "max": gaps.max(),
        "count": len(gaps),
    }
