"""Shows how far the routing of `moe-mixed` spreads, and each kernel's time in a step.

    python benchmarks/expert_model.py profile SCRATCH

SCRATCH keeps the adapters, and may be the benchmark's own. A third argument names another shape,
such as tiny-moe. `load` in place of `profile` is the same as `manylora bench probe expert-load`.
"""

import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch

from manylora import LLM, SamplingParams, cli
from manylora.bench.plan import OURS, Session, WorkloadCase
from manylora.bench.subject import open_subject, write_adapters
from manylora.bench.suites.offline import MOE_MIXED
from manylora.bench.systems.engines import lora_request, our_settings
from manylora.bench.workloads import MIXED
from manylora.layers import Router

BATCH = MOE_MIXED.batch
STEPS = 16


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


def main(command, scratch, shape=MOE_MIXED.model):
    if command == "load":
        return cli.main(["bench", "probe", "expert-load", shape, "--scratch", scratch])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    subject = open_subject(shape, Path(scratch), device, "auto")
    write_adapters(subject, BATCH.loaded)
    settings = our_settings(Session(OURS, subject, [WorkloadCase(MOE_MIXED, MIXED, BATCH)]))
    profile(subject, settings | {"max_num_seqs": 64, "max_num_batched_tokens": 16384})
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
