"""The gaps between 16 streams' tokens while prompts of 30,000 tokens arrive, on Llama-3.1-8B's
shape with adapters.

Usage: python benchmarks/stream_gaps.py
"""

import asyncio
import tempfile
import time
from pathlib import Path

import numpy as np

from manylora import AsyncEngineArgs, AsyncLLM, LoRARequest, RequestOutputKind, SamplingParams
from manylora.bench.subject import open_subject, write_adapters
from manylora.bench.workloads import AdapterId

STREAMS, LONG, PROMPTS = 16, 30_000, 2


async def measure(engine, adapters):
    rng, arrivals = np.random.default_rng(0), [[] for _ in range(STREAMS)]

    async def ask(name, length, tokens, adapter, times):
        prompt = {"prompt_token_ids": rng.integers(5, 30_000, length).tolist()}
        params = SamplingParams(
            max_tokens=tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        async for _ in engine.generate(prompt, params, name, lora_request=adapter):
            times.append(time.perf_counter())

    async def first_token(name):
        start = time.perf_counter()
        await ask(name, LONG, 1, adapters[0], [])
        return f"{(time.perf_counter() - start) * 1e3:.0f}"

    await first_token("warm-up")
    print("Alone, ms to the first token:", await first_token("alone"))
    streams = [
        asyncio.create_task(ask(str(n), 256, 2000, adapters[n % 4], arrivals[n]))
        for n in range(STREAMS)
    ]
    while not all(arrivals):
        await asyncio.sleep(0.01)
    start = time.perf_counter()
    print("Beside streams:", ", ".join([await first_token(f"long-{n}") for n in range(PROMPTS)]))
    await asyncio.sleep(0.2)
    for stream in streams:
        stream.cancel()
    gaps = (
        np.concatenate(
            [np.diff([moment for moment in times if moment > start - 0.1]) for times in arrivals]
        )
        * 1e3
    )
    median, p90, largest = np.percentile(gaps, [50, 90, 100])
    print(
        f"Gap between a stream's tokens, ms: median {median:.0f}, p90 {p90:.0f}, largest "
        f"{largest:.0f}"
    )


def main():
    with tempfile.TemporaryDirectory() as scratch:
        subject, ids = (
            open_subject("llama-3.1-8b", Path(scratch), "cuda", "bfloat16"),
            [AdapterId(16, n) for n in range(4)],
        )
        write_adapters(subject, ids)
        sizes = {"kv_cache_memory_bytes": 6 * 2**30, "adapter_memory": 2**29}
        longer = {"hf_overrides": {"max_position_embeddings": 32768}}
        args = AsyncEngineArgs(
            str(subject.folder), load_format="dummy", skip_tokenizer_init=True, **sizes, **longer
        )
        engine = AsyncLLM.from_engine_args(args)
        try:
            adapters = [
                LoRARequest(each.name, each.number + 1, str(subject.adapter_folder(each)))
                for each in ids
            ]
            asyncio.run(measure(engine, adapters))
        finally:
            engine.shutdown()


if __name__ == "__main__":
    main()
