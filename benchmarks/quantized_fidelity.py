"""What each kind of quantization does to a real model's logprobs.

    python benchmarks/quantized_fidelity.py [--model MODEL] [--device cuda]

The reference is the engine's own float32 result. The text is the opening paragraphs of some
modules' documentation in Python's standard library, and the gap is the mean absolute difference of
its tokens' logprobs.
"""

import argparse
import contextlib
import difflib
import heapq
import pickle
import random
import smtplib
import statistics
import tempfile
import timeit
from unittest import mock

import numpy as np

from manylora import LLM, SamplingParams
from manylora.kernels.cpu.panels import Panels
from manylora.kernels.formats.rounding import to_fp8

MODULES = (heapq, pickle, random, smtplib, timeit, tempfile, difflib, statistics)
SIZES = {
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**28,
    "adapter_memory": 2**20,
}
SETTINGS = {
    "the default dtype": {},
    "FP8 weights": {"quantization": "fp8"},
    "FP8 cache": {"kv_cache_dtype": "fp8"},
    "both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "NF4 weights": {"quantization": "bitsandbytes"},
    "int8 weights": {"quantization": "int8"},
    "int4 weights": {"quantization": "int4"},
}


def with_fp8_inputs(weight, x, bias=None, matmul=Panels.matmul):
    return matmul(weight, to_fp8(x).values() if weight.kind == "e4m3" else x, bias)


def score(model, **settings):
    """Each token's logprob, and the likeliest token in its place."""
    texts = [" ".join(module.__doc__.split())[:900] for module in MODULES]
    with LLM(model, **SIZES, **settings) as llm:
        outputs = llm.generate(
            texts, SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False
        )
    places = [
        pair
        for out in outputs
        for pair in zip(out.prompt_token_ids[1:], out.prompt_logprobs[1:], strict=True)
    ]
    tops = [min(found, key=lambda token: found[token].rank) for _, found in places]
    return np.array([found[token].logprob for token, found in places]), np.array(tops)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--round-inputs",
        action="store_true",
        help="on a CPU, round FP8's activations as a GPU does",
    )
    args = parser.parse_args()
    exact, exact_tops = score(args.model, device=args.device, dtype="float32")
    print(f"{len(exact)} tokens, loss {-exact.mean():.3f}")
    for name, settings in SETTINGS.items():
        rounds = args.round_inputs and settings.get("quantization") == "fp8"
        with (
            mock.patch.object(Panels, "matmul", with_fp8_inputs)
            if rounds
            else contextlib.nullcontext()
        ):
            logprobs, tops = score(args.model, device=args.device, **settings)
        gap, same = np.abs(logprobs - exact).mean(), (tops == exact_tops).mean()
        print(
            f"{name:18} gap {gap:.3f}, same top token {same:.0%}, loss {-logprobs.mean():.3f}",
            flush=True,
        )
