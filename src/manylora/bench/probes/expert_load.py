"""The time to load an adapter of the `moe-mixed` workload, and what a stream feels of it."""

import argparse
import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from manylora.api.inputs import TokensPrompt
from manylora.bench.plan import OURS, Session, WorkloadCase
from manylora.bench.record import Recorder
from manylora.bench.report import distribution_text
from manylora.bench.subject import Subject, open_subject, resolve_device, write_adapters
from manylora.bench.suites.offline import MOE_MIXED
from manylora.bench.summary import distribution
from manylora.bench.systems.engines import lora_request, our_settings
from manylora.bench.workloads import MIXED, AdapterId
from manylora.frontend.params import SamplingParams

if TYPE_CHECKING:
    from manylora.api.async_llm import AsyncLLM

SUMMARY = "how long an adapter on every expert takes to load"

_ADAPTERS = MOE_MIXED.batch.loaded[:2]
_PROMPT = [1, 2, 3]
_TABLE_BYTES = 2**22
"""Room for tables and padding, which are most of a tiny adapter."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default=MOE_MIXED.model,
        help="a shape, such as tiny-moe (default: %(default)s)",
    )


def run(args: argparse.Namespace, scratch: Path, recorder: Recorder) -> None:
    time_loads(args.model, _ADAPTERS, scratch, recorder)


def time_loads(
    model: str, adapters: Sequence[AdapterId], scratch: Path, recorder: Recorder
) -> None:
    """Load the adapters one by one, while a stream runs on the base."""
    from manylora.api.async_llm import AsyncLLM
    from manylora.config.args import AsyncEngineArgs

    subject = open_subject(model, scratch, resolve_device("auto"), "auto")
    write_adapters(subject, adapters)
    settings = our_settings(
        Session(OURS, subject, [WorkloadCase(MOE_MIXED, MIXED, MOE_MIXED.batch)])
    )
    settings["adapter_memory"] = 2 * subject.adapter_bytes(adapters) + _TABLE_BYTES
    settings |= {"max_num_seqs": 2, "max_num_batched_tokens": 16}  # few graphs to capture
    with AsyncLLM.from_engine_args(AsyncEngineArgs(**settings)) as engine:
        asyncio.run(_measure(engine, subject, adapters, recorder))


async def _measure(
    engine: "AsyncLLM", subject: Subject, adapters: Sequence[AdapterId], recorder: Recorder
) -> None:
    prompt = TokensPrompt(prompt_token_ids=_PROMPT)
    arrivals = []

    async def stream() -> None:
        params = _greedy(engine.max_model_len - len(_PROMPT))
        async for _ in engine.generate(prompt, params, "stream"):
            arrivals.append(time.perf_counter())

    streaming = asyncio.create_task(stream())
    await asyncio.sleep(1)
    for adapter in (None, *adapters):
        first = len(arrivals)
        start = time.perf_counter()
        if adapter is None:
            await asyncio.sleep(1)
            seconds = None
            title = "No load"
        else:
            request = lora_request(subject, adapter)
            async for _ in engine.generate(prompt, _greedy(1), adapter.name, lora_request=request):
                pass
            seconds = time.perf_counter() - start
            title = f"{adapter.name}: {seconds:.2f} s from the file to the first token"
        gap_ms = distribution(1000 * np.diff(arrivals[first:]))
        recorder.add(
            {"adapter": adapter and adapter.name, "load_seconds": seconds, "gap_ms": gap_ms},
            f"{title}. The stream's gaps: {distribution_text(gap_ms)}",
        )
    streaming.cancel()


def _greedy(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
