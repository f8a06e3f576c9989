"""What each kind of quantization does to a real model's logprobs.

    python benchmarks/quantized_fidelity.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--device cuda]

The reference is the engine's own float32 result. The text is the opening paragraphs of some modules' documentation in
Python's standard library, and the gap is the mean absolute difference of its tokens' logprobs.
"""

import argparse
import importlib

import numpy as np

from manylora import LLM, SamplingParams

MODULES = ("heapq", "pickle", "random", "smtplib", "timeit", "tempfile", "difflib", "statistics")
SETTINGS = {
    "the default dtype": {},
    "FP8 weights": {"quantization": "fp8"},
    "FP8 cache": {"kv_cache_dtype": "fp8"},
    "both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "NF4 weights": {"quantization": "bitsandbytes"},
}


def score(model, **settings):
    """Each token's logprob, and the likeliest token in its place."""
    texts = [" ".join(importlib.import_module(name).__doc__.split())[:900] for name in MODULES]
    with LLM(model, max_model_len=1024, kv_cache_memory_bytes=2**28, max_num_seqs=8, **settings) as llm:
        outputs = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False)
    places = [pair for out in outputs for pair in zip(out.prompt_token_ids[1:], out.prompt_logprobs[1:], strict=True)]
    tops = [min(found, key=lambda token: found[token].rank) for _, found in places]
    return np.array([found[token].logprob for token, found in places]), np.array(tops)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    exact, exact_tops = score(args.model, device=args.device, dtype="float32")
    print(f"{len(exact)} tokens, loss {-exact.mean():.3f}")
    for name, settings in SETTINGS.items():
        logprobs, tops = score(args.model, device=args.device, **settings)
        gap, same = np.abs(logprobs - exact).mean(), (tops == exact_tops).mean()
        print(f"{name:18} gap {gap:.3f}, same top token {same:.0%}, loss {-logprobs.mean():.3f}", flush=True)
