"""The gaps between 16 streams' tokens while prompts of 30,000 tokens arrive.

It needs a GPU, and runs Llama-3.1-8B's shape with adapters.
"""

import argparse
import asyncio
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from manylora.api.inputs import TokensPrompt
from manylora.bench.record import Recorder
from manylora.bench.report import distribution_text
from manylora.bench.subject import open_subject, resolve_device, write_adapters
from manylora.bench.summary import distribution
from manylora.bench.systems.engines import lora_request
from manylora.bench.workloads import AdapterId
from manylora.frontend.params import LoRARequest, RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from manylora.api.async_llm import AsyncLLM

SUMMARY = "how long streams stall while long prompts arrive"

_STREAMS = 16
_LONG_PROMPTS = 2
_LONG_PROMPT_TOKENS = 30_000


def add_flags(parser: argparse.ArgumentParser) -> None:
    """This probe has no flags of its own."""


def run(args: argparse.Namespace, scratch: Path, recorder: Recorder) -> None:
    from manylora.api.async_llm import AsyncLLM
    from manylora.config.args import AsyncEngineArgs

    subject = open_subject("llama-3.1-8b", scratch, resolve_device("cuda"), "bfloat16")
    adapters = [AdapterId(16, number) for number in range(4)]
    write_adapters(subject, adapters)
    engine_args = AsyncEngineArgs(
        str(subject.folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        kv_cache_memory_bytes=6 * 2**30,
        adapter_memory=2**29,
        hf_overrides={"max_position_embeddings": 32768},
    )
    with AsyncLLM.from_engine_args(engine_args) as engine:
        requests = [lora_request(subject, adapter) for adapter in adapters]
        asyncio.run(measure(engine, requests, recorder))


async def measure(engine: "AsyncLLM", adapters: list[LoRARequest], recorder: Recorder) -> None:
    rng = np.random.default_rng(0)

    async def ask(
        name: str, length: int, tokens: int, adapter: LoRARequest, arrivals: list[float]
    ) -> None:
        prompt = TokensPrompt(prompt_token_ids=rng.integers(5, 30_000, length).tolist())
        params = SamplingParams(
            max_tokens=tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        async for _ in engine.generate(prompt, params, name, lora_request=adapter):
            arrivals.append(time.perf_counter())

    async def first_token_ms(name: str) -> float:
        start = time.perf_counter()
        await ask(name, _LONG_PROMPT_TOKENS, 1, adapters[0], [])
        return 1000 * (time.perf_counter() - start)

    await first_token_ms("warm-up")
    alone = await first_token_ms("alone")

    arrivals: list[list[float]] = [[] for _ in range(_STREAMS)]
    streams = [
        asyncio.create_task(ask(str(index), 256, 2000, adapters[index % len(adapters)], own))
        for index, own in enumerate(arrivals)
    ]
    while not all(arrivals):
        await asyncio.sleep(0.01)
    since = time.perf_counter() - 0.1  # so that the first stalled gap has its start
    beside = [await first_token_ms(f"long-{number}") for number in range(_LONG_PROMPTS)]
    await asyncio.sleep(0.2)
    for stream in streams:
        stream.cancel()

    gaps = [np.diff([moment for moment in own if moment > since]) for own in arrivals]
    gap_ms = distribution(1000 * np.concatenate(gaps))
    recorder.add(
        {"ttft_alone_ms": alone, "ttft_beside_ms": beside, "gap_ms": gap_ms},
        f"Alone, ms to the first token: {alone:.0f}",
        "Beside streams: " + ", ".join(f"{ms:.0f}" for ms in beside),
        f"Gap between a stream's tokens: {distribution_text(gap_ms)}",
    )
