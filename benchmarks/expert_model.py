"""Looks inside the `moe-mixed` workload of `manylora bench`.

    python benchmarks/expert_model.py profile SCRATCH   # how far routing spreads, and each kernel's time in a step
    python benchmarks/expert_model.py load SCRATCH      # the time to load an adapter, and what a stream feels of it

SCRATCH keeps the adapters, and may be the benchmark's own. A third argument names another shape,
such as tiny-moe.
"""

import asyncio
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch

from manylora import LLM, AsyncEngineArgs, AsyncLLM, SamplingParams
from manylora.bench.plan import OURS, Case, Session
from manylora.bench.subject import open_subject, write_adapters
from manylora.bench.systems.engines import lora_request, our_settings
from manylora.bench.workloads import MIXED, WORKLOADS
from manylora.layers import Router

WORKLOAD = next(workload for workload in WORKLOADS if workload.name == "moe-mixed")
BATCH, STEPS = WORKLOAD.batch, 16


def greedy(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


def record_routing():
    """Each router's choices in the last step that had a token of every request.

    Graphs repeat the copy.
    """
    seen, choose = {}, Router.choose

    def recording(router, x, batch):
        routing = choose(router, x, batch)
        if router not in seen:
            seen[router] = routing.experts.new_zeros(len(BATCH.lengths), routing.experts.shape[1])
        if len(x) == len(BATCH.lengths):
            seen[router].copy_(routing.experts)
        return routing

    Router.choose = recording
    return seen


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def kernel_milliseconds(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
    return Counter(
        {event.key[:60]: event.device_time_total / 1000 for event in profiler.key_averages()}
    )


def profile(subject, settings):
    seen, rng = record_routing(), np.random.default_rng(0)
    prompts = [
        {"prompt_token_ids": rng.integers(subject.vocab_size, size=n).tolist()}
        for n in BATCH.lengths
    ]
    with LLM(settings.pop("model"), **settings) as llm:
        for requests in None, [lora_request(subject, adapter) for adapter in BATCH.adapters]:

            def run(tokens, requests=requests):
                llm.generate(prompts, greedy(tokens), lora_request=requests, use_tqdm=False)

            first, prefill_seconds, whole_seconds = (
                seconds(partial(run, n)) for n in (1, 1, 1 + STEPS)
            )
            used = [len(chosen.unique()) for chosen in seen.values()]
            even = subject.routed.touched(len(prompts)) * subject.routed.experts
            print(
                f"\n{'Adapters' if requests else 'No adapter'}: a step uses {np.mean(used):.1f} "
                "experts a layer,"
            )
            print(
                f"from {min(used)} to {max(used)}. Even routing would use {even:.1f} of "
                f"{subject.routed.experts}."
            )
            step = 1000 * (whole_seconds - prefill_seconds) / STEPS
            print(
                f"First pass {first:.1f} s. Prefill {1000 * prefill_seconds:.0f} ms, step "
                f"{step:.2f} ms.",
                flush=True,
            )
            if subject.device != "cpu":
                prefill, whole = (kernel_milliseconds(partial(run, n)) for n in (1, 1 + STEPS))
                print("prefill ms  step ms  kernel")
                for name, total in whole.most_common(18):
                    print(f"{prefill[name]:10.1f} {(total - prefill[name]) / STEPS:8.3f}  {name}")


async def load(subject, settings):
    engine, arrivals = AsyncLLM.from_engine_args(AsyncEngineArgs(**settings)), []
    prompt = {"prompt_token_ids": [1, 2, 3]}

    async def stream():
        async for _ in engine.generate(prompt, greedy(settings["max_model_len"] - 3), "stream"):
            arrivals.append(time.perf_counter())

    streaming = asyncio.create_task(stream())
    await asyncio.sleep(1)
    for adapter in None, *BATCH.loaded[:2]:
        start, first = time.perf_counter(), len(arrivals)
        if adapter:
            async for _ in engine.generate(
                prompt, greedy(1), adapter.name, lora_request=lora_request(subject, adapter)
            ):
                pass
        else:
            await asyncio.sleep(1)
        seconds, gaps = time.perf_counter() - start, 1000 * np.diff(arrivals[first:])
        what = f"{seconds:.2f} s from the file to the first token" if adapter else "No load"
        print(
            f"{what}. The stream's gaps: median {np.median(gaps):.1f} ms, longest "
            f"{gaps.max():.1f} ms."
        )
    streaming.cancel()
    engine.shutdown()


def main(command, scratch, shape=WORKLOAD.model):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    subject = open_subject(shape, Path(scratch), device, "auto")
    write_adapters(subject, BATCH.loaded if command == "profile" else BATCH.loaded[:2])
    settings = our_settings(Session(OURS, subject, [Case(WORKLOAD, MIXED, BATCH)])) | {
        "max_num_seqs": 64,
        "max_num_batched_tokens": 16384,
    }
    if command == "profile":
        profile(subject, settings)
    else:
        asyncio.run(
            load(subject, settings | {"max_num_seqs": 2, "max_num_batched_tokens": 16})
        )  # few graphs to capture


if __name__ == "__main__":
    main(*sys.argv[1:])
