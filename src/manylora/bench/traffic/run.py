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
from manylora.bench.online import summarize_stage
from manylora.bench.plan import OURS, VLLM
from manylora.bench.record import Record, save
from manylora.bench.traffic import systems
from manylora.bench.traffic.files import Files, prepare
from manylora.bench.traffic.workloads import (
    ADAPTERS,
    COLD,
    WARM_UP,
    WORKLOADS,
    Conversation,
    Workload,
)
from manylora.bench.workloads import BASE, MIXED
from manylora.errors import ConfigError

_CONTEXT = 32768
_HIGHEST_TOKEN = 100_000


@dataclass(frozen=True, kw_only=True)
class Options:
    workloads: Sequence[Workload]
    model: str
    scratch: Path
    output: Path
    system: str = OURS
    device: str = "auto"
    dtype: str = "auto"
    baseline: bool = True
    shrink: int = 1
    engine_settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def cases(self) -> list[str]:
        if self.system == OURS:
            return [MIXED, BASE] if self.baseline else [MIXED]
        return [MIXED] if self.system == VLLM else [BASE]


def run(options: Options, record: Record) -> None:
    if options.system != OURS and not importlib.util.find_spec("vllm"):
        raise ConfigError("vllm is not installed. Run `pip install vllm`, or leave out --system.")
    files = prepare(options.model, options.scratch, options.device, options.dtype)
    for workload in options.workloads:
        if (
            longest := max(each.length for each in workload.shrunk(options.shrink).conversations)
        ) > files.max_length:
            raise ConfigError(
                f"{workload.name} has a request of {longest:,} tokens, and {options.model} takes "
                f"{files.max_length:,}. Name other workloads, or raise --shrink."
            )
    record |= {
        "system": options.system,
        "model": options.model,
        "dtype": files.dtype,
        "card": files.card,
    }
    record |= {"shrink": options.shrink, "results": []}
    save(record, options.output)

    async def start_and_measure() -> None:
        began, logs = time.perf_counter(), options.scratch / "logs"
        max_length = min(files.max_length, _CONTEXT)
        async with systems.start(
            options.system, files, max_length, logs, options.engine_settings
        ) as send:
            record["start_seconds"] = seconds = time.perf_counter() - began
            print(f"{options.system} started in {seconds:.1f} s", flush=True)
            await measure(send, files, options, record)

    (uvloop.run if options.system == OURS else asyncio.run)(start_and_measure())


async def measure(send: systems.Send, files: Files, options: Options, record: Record) -> None:
    """Everything that uses the device, once the system has started."""
    [cold] = [workload for workload in WORKLOADS if workload.name == COLD]
    others = [workload for workload in options.workloads if workload is not cold]
    gc.collect()
    gc.freeze()  # a full collection, with torch imported, would pause every stream
    try:
        for case in options.cases:
            # `cold` also loads the adapters for the others, so it runs whether or not it is
            # reported.
            for workload in [*[cold] * (case == MIXED), *[WARM_UP] * bool(others), *others]:
                conversations = workload.shrunk(options.shrink).conversations
                fitting = [each for each in conversations if each.length <= files.max_length]
                result = {"workload": workload.name, "case": case} | await _time(
                    send, fitting, case, files.vocab_size
                )
                if result["failed"] or any(workload is asked for asked in options.workloads):
                    record["results"].append(result)
                    save(record, options.output)
                    print(*report.traffic_lines(options.system, result), sep="\n", flush=True)
    finally:
        gc.unfreeze()


async def _time(
    send: systems.Send, conversations: Sequence[Conversation], case: str, vocab_size: int
) -> Record:
    # Unseeded, or a second pass would find its prompts in the prefix cache.
    rng = np.random.default_rng()
    high = min(vocab_size, _HIGHEST_TOKEN)
    texts = [
        [rng.integers(high // 100, high, count).tolist() for count in each.turns]
        for each in conversations
    ]

    async def converse(conversation: Conversation, turns: list[list[int]]) -> list[Timing]:
        model = ADAPTERS[conversation.adapter].name if case == MIXED else systems.BASE_NAME
        fields = {
            "max_tokens": conversation.output_tokens,
            "ignore_eos": True,
            **conversation.fields,
        }
        history, timings, due = list[int](), [], start + conversation.delay
        while (wait := due - time.perf_counter()) > 0:
            await asyncio.sleep(wait)
        for turn in turns:
            timing = await send(model, history + turn, fields, due)
            timings.append(replace(timing, choices=fields.get("n", 1)))
            if timing.error:
                break
            history, due = history + turn + timing.token_ids, time.perf_counter()
        return timings

    start, busy = time.perf_counter(), time.thread_time()
    timings = await asyncio.gather(*map(converse, conversations, texts))
    return summarize(timings, time.perf_counter() - start, time.thread_time() - busy)


def summarize(
    conversations: Sequence[Sequence[Timing]], seconds: float, client_seconds: float
) -> Record:
    """Latencies are those of each conversation's last turn. The throughput counts every turn."""
    result = summarize_stage([turns[-1] for turns in conversations], None)
    done = [timing for turns in conversations for timing in turns if not timing.error]
    tokens = sum(timing.tokens for timing in done)
    return {
        name: result[name] for name in ("requests", "failed", "errors", "ttft_ms", "tpot_ms")
    } | {
        "seconds": seconds,
        "output_tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "longest_gap_ms": 1000 * max((timing.longest_gap for timing in done), default=0.0),
        "client_busy": client_seconds / seconds,
    }
