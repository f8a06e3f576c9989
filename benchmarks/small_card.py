"""What a card of 22 GiB holds of Qwen3-8B with no flags, and whether that survives a full load.
Needs a larger GPU.

    python benchmarks/small_card.py [--quantization bitsandbytes]

Another process takes all the rest of the card's memory. The share that the engine may use is scaled
to 22 GiB, too.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from manylora import LLM, LoRARequest, SamplingParams
from manylora.bench.subject import open_subject, write_adapters
from manylora.bench.workloads import AdapterId
from manylora.config.engine import PAGE_TOKENS, EngineConfig

GIB = 2**30
CARD = 22 * GIB
QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
BALLAST = f"""import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - {CARD}, dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()"""


def load(llm, requests, tokens):
    """Full steps of prompts, then every row decoding with logprobs, with more adapters and tokens
    than fit.
    """
    random = np.random.default_rng(0)
    lengths = [min(tokens, 20_000) - 64, *[2000] * (tokens // 2000), *random.integers(4, 48, 300)]
    prompts = [
        {"prompt_token_ids": random.integers(100, 100_000, length).tolist()} for length in lengths
    ]
    settings = {
        "max_tokens": 24,
        "ignore_eos": True,
        "top_p": 0.9,
        "logprobs": 5,
        "repetition_penalty": 1.1,
    }
    params = [
        SamplingParams(**settings, prompt_logprobs=1 if index == 1 else None)
        for index in range(len(prompts))
    ]
    adapters = [requests[index % len(requests)] for index in range(len(prompts))]
    outputs = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    assert all(len(output.outputs[0].token_ids) == 24 for output in outputs)


def main(scratch, quantization):
    (folder := scratch / "base").mkdir()
    (folder / "config.json").write_text(json.dumps(QWEN3_8B))
    share = EngineConfig.gpu_memory_utilization * CARD / torch.cuda.mem_get_info()[1]
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "quantization": quantization}
    subject = open_subject(str(folder), scratch, "cuda", "auto")
    with LLM(str(folder), gpu_memory_utilization=share, **settings) as llm:
        info = llm.llm_engine.info
        count, tokens = (
            info.adapter_memory // subject.adapter_bytes([AdapterId(16, 0)]),
            info.kv_pages * PAGE_TOKENS,
        )
        print(
            f"{quantization or info.dtype}: {tokens:,} tokens and {count} adapters of rank 16",
            flush=True,
        )
        write_adapters(subject, adapters := [AdapterId(16, n) for n in range(count + 2)])
        start = time.monotonic()
        load(
            llm,
            [LoRARequest(a.name, a.number + 1, str(subject.adapter_folder(a))) for a in adapters],
            tokens,
        )
        peak, free = torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[0]
        print(
            f"Loaded for {time.monotonic() - start:.0f} s: PyTorch's peak {peak / GIB:.2f} GiB, "
            f"{free / GIB:.2f} free"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quantization")
    args = parser.parse_args()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", BALLAST], **pipes) as ballast,
        tempfile.TemporaryDirectory() as scratch,
    ):
        ballast.stdout.readline()
        main(Path(scratch), args.quantization)
