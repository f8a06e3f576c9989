"""A run of traffic workloads against one system. Each result is printed and saved as it comes."""

import asyncio
import gc
import importlib.util
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

from manylora.bench import report
from manylora.bench.client import Timing
from manylora.bench.plan import OURS, VLLM
from manylora.bench.record import Record, Recorder
from manylora.bench.served_files import Files, prepare
from manylora.bench.suites.traffic import WARM_UP, WORKLOADS
from manylora.bench.summary import summarize_stage
from manylora.bench.systems import served
from manylora.bench.workloads import BASE, COLD, MIXED, Dialogue, Workload
from manylora.errors import ConfigError

_CONTEXT = 32768
_HIGHEST_TOKEN = 100_000


@dataclass(frozen=True, kw_only=True)
class TrafficOptions:
    workloads: Sequence[Workload]
    model: str
    scratch: Path
    system: str = OURS
    device: str = "auto"
    dtype: str = "auto"
    baseline: bool = True
    shrink: int = 1
    tenants: bool = False
    temperature: float | None = None
    engine_settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def cases(self) -> list[str]:
        if self.system == OURS:
            return [MIXED, BASE] if self.baseline else [MIXED]
        return [MIXED] if self.system == VLLM else [BASE]


def run(options: TrafficOptions, recorder: Recorder) -> None:
    if options.system != OURS and not importlib.util.find_spec("vllm"):
        raise ConfigError("vllm is not installed. Run `pip install vllm`, or leave out --system.")
    files = prepare(options.model, options.scratch, options.device, options.dtype)
    for workload in options.workloads:
        longest = max(each.length for each in workload.shrunk(options.shrink).conversations)
        if longest > files.max_length:
            raise ConfigError(
                f"{workload.name} has a request of {longest:,} tokens, and {options.model} takes "
                f"{files.max_length:,}. Name other workloads, or raise --shrink."
            )
    recorder.update(
        system=options.system,
        model=options.model,
        dtype=files.dtype,
        card=files.card,
        shrink=options.shrink,
        tenants=options.tenants,
        temperature=options.temperature,
        results=[],
    )

    async def start_and_measure() -> None:
        began = time.perf_counter()
        max_length = min(files.max_length, _CONTEXT)
        async with served.start(
            options.system,
            files,
            max_length,
            options.scratch,
            options.engine_settings,
            options.tenants,
        ) as send:
            seconds = time.perf_counter() - began
            recorder.update(start_seconds=seconds)
            print(f"{options.system} started in {seconds:.1f} s", flush=True)
            await measure(send, files, options, recorder)

    if options.system == OURS:
        uvloop.run(start_and_measure())
    else:
        asyncio.run(start_and_measure())


async def measure(
    send: served.Send, files: Files, options: TrafficOptions, recorder: Recorder
) -> None:
    """Time each case of each workload on a system that has started."""
    asked = {workload.name for workload in options.workloads}
    gc.collect()
    gc.freeze()  # a full collection, with torch imported, would pause every stream
    try:
        for case in options.cases:
            for workload in _in_order(options.workloads, case):
                conversations = workload.shrunk(options.shrink).conversations
                fitting = [each for each in conversations if each.length <= files.max_length]
                if options.temperature is not None:
                    change = {"temperature": options.temperature}
                    fitting = [replace(each, fields={**each.fields, **change}) for each in fitting]
                figures = await _time(send, fitting, case, files.vocab_size)
                result = {"workload": workload.name, "case": case} | figures
                if result["failed"] or workload.name in asked:
                    recorder.add(result, *report.traffic_lines(options.system, result))
    finally:
        gc.unfreeze()


def _in_order(asked: Sequence[Workload], case: str) -> list[Workload]:
    """Return what to run for a case, including what only prepares the system."""
    order = []
    if case == MIXED:  # `cold` loads the adapters for the others
        order += [workload for workload in WORKLOADS if workload.name == COLD]
    others = [workload for workload in asked if workload.name != COLD]
    if others:
        order += [WARM_UP, *others]
    return order


async def _time(
    send: served.Send, conversations: Sequence[Dialogue], case: str, vocab_size: int
) -> Record:
    # Unseeded, or a second pass would find its prompts in the prefix cache.
    rng = np.random.default_rng()
    high = min(vocab_size, _HIGHEST_TOKEN)
    texts = [
        [rng.integers(high // 100, high, count).tolist() for count in each.turns]
        for each in conversations
    ]

    async def converse(conversation: Dialogue, turns: list[list[int]]) -> list[Timing]:
        model = conversation.adapter.name if case == MIXED else served.BASE_NAME
        fields = {
            "max_tokens": conversation.output_tokens,
            "ignore_eos": True,
            **conversation.fields,
        }
        history: list[int] = []
        timings = []
        due = start + conversation.delay
        while (wait := due - time.perf_counter()) > 0:
            await asyncio.sleep(wait)
        for turn in turns:
            timing = await send(model, history + turn, fields, due)
            timings.append(replace(timing, choices=fields.get("n", 1)))
            if timing.error:
                break
            history = history + turn + timing.token_ids
            due = time.perf_counter()
        return timings

    start = time.perf_counter()
    busy = time.thread_time()
    timings = await asyncio.gather(*map(converse, conversations, texts))
    return summarize(timings, time.perf_counter() - start, time.thread_time() - busy)


def summarize(
    conversations: Sequence[Sequence[Timing]], seconds: float, client_seconds: float
) -> Record:
    """Latencies are those of each conversation's last turn. The throughput counts every turn."""
    result = summarize_stage([turns[-1] for turns in conversations], None)
    done = [timing for turns in conversations for timing in turns if not timing.error]
    tokens = sum(timing.tokens for timing in done)
    kept = {name: result[name] for name in ("requests", "failed", "errors", "ttft_ms", "tpot_ms")}
    return kept | {
        "seconds": seconds,
        "output_tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "longest_gap_ms": 1000 * max((timing.longest_gap for timing in done), default=0.0),
        "client_busy": client_seconds / seconds,
    }
