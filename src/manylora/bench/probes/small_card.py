"""What a card of 22 GiB holds of Qwen3-8B with no flags, and whether that survives a full load.

It needs a larger GPU. Another process takes all the rest of the card's memory, and the share that
the engine may use is scaled to 22 GiB too.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from manylora.api.inputs import TokensPrompt
from manylora.bench.pictures import Vision, random_picture
from manylora.bench.processes import SystemFailedError
from manylora.bench.record import Recorder
from manylora.bench.subject import open_subject, write_adapters
from manylora.bench.systems.engines import lora_request
from manylora.bench.workloads import AdapterId
from manylora.config.engine import PAGE_TOKENS, EngineConfig
from manylora.errors import ConfigError
from manylora.frontend.params import LoRARequest, SamplingParams

if TYPE_CHECKING:
    from manylora.api.llm import LLM

SUMMARY = "what a card of 22 GiB holds"

GIB = 2**30
CARD = 22 * GIB
BALLAST = f"""import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - {CARD}, dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()"""
_OUTPUT_TOKENS = 24
_IMAGES = 16


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quantization", help="as for `manylora serve`")
    parser.add_argument(
        "--images", action="store_true", help="run Qwen3.5-9B's shape, with the largest images"
    )


def run(args: argparse.Namespace, scratch: Path, recorder: Recorder) -> None:
    command = [sys.executable, "-c", BALLAST]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ballast:
        assert ballast.stdout is not None
        if not ballast.stdout.readline():
            raise ConfigError("This probe needs a GPU with more than 22 GiB free.")
        _measure(scratch, args.quantization, args.images, recorder)


def _measure(scratch: Path, quantization: str | None, images: bool, recorder: Recorder) -> None:
    import torch

    from manylora.api.llm import LLM

    model = "qwen3.5-9b-vision" if images else "qwen3-8b"
    _, card_bytes = torch.cuda.mem_get_info()
    share = EngineConfig.gpu_memory_utilization * CARD / card_bytes
    subject = open_subject(model, scratch, "cuda", "auto", images)
    with LLM(
        str(subject.folder),
        gpu_memory_utilization=share,
        load_format="dummy",
        skip_tokenizer_init=True,
        quantization=quantization,
    ) as llm:
        info = llm.llm_engine.info
        if images and not info.images:
            recorder.add({"image_tokens": 0}, "No room for the tower, so only text is served")
            subject = open_subject(model, scratch, "cuda", "auto")
        weights = quantization or info.dtype
        num_adapters = info.adapter_memory // subject.adapter_bytes([AdapterId(16, 0)])
        cache_tokens = info.kv_pages * PAGE_TOKENS
        recorder.add(
            {"weights": weights, "cache_tokens": cache_tokens, "adapters": num_adapters},
            f"{weights}: {cache_tokens:,} tokens and {num_adapters} adapters of rank 16",
        )

        adapters = [AdapterId(16, number) for number in range(num_adapters + 2)]
        write_adapters(subject, adapters)
        requests = [lora_request(subject, adapter) for adapter in adapters]
        start = time.monotonic()
        _overload(llm, requests, cache_tokens)
        if subject.vision and info.images:
            largest = min(info.images.max_tokens, info.max_model_len - 64)
            _overload_with_images(llm, requests, subject.vision, largest)
            recorder.add({"image_tokens": largest}, f"Images of up to {largest:,} tokens")
        seconds = time.monotonic() - start
        peak = torch.cuda.max_memory_reserved()
        free, _ = torch.cuda.mem_get_info()
        recorder.add(
            {"seconds": seconds, "peak_bytes": peak, "free_bytes": free},
            f"Loaded for {seconds:.0f} s: PyTorch's peak {peak / GIB:.2f} GiB, "
            f"{free / GIB:.2f} free",
        )


def _overload_with_images(
    llm: "LLM", adapters: list[LoRARequest], vision: Vision, tokens: int
) -> None:
    rng = np.random.default_rng(0)
    size = (32 * vision.cell, tokens // 32 * vision.cell)
    prompts = [
        TokensPrompt(
            prompt_token_ids=list(vision.placeholder),
            multi_modal_data={"image": random_picture(rng, size)},
        )
        for _ in range(_IMAGES)
    ]
    requests = [adapters[index % len(adapters)] for index in range(_IMAGES)]
    params = SamplingParams(max_tokens=_OUTPUT_TOKENS, ignore_eos=True)
    llm.generate(prompts, params, lora_request=requests, use_tqdm=False)


def _overload(llm: "LLM", adapters: list[LoRARequest], cache_tokens: int) -> None:
    """Send more adapters and tokens than fit: full steps of prompts, then every row decoding."""
    rng = np.random.default_rng(0)
    lengths = [min(cache_tokens, 20_000) - 64]
    lengths += [2000] * (cache_tokens // 2000)
    lengths += rng.integers(4, 48, 300).tolist()
    prompts = []
    params = []
    requests = []
    for index, length in enumerate(lengths):
        prompts.append(TokensPrompt(prompt_token_ids=rng.integers(100, 100_000, length).tolist()))
        params.append(
            SamplingParams(
                max_tokens=_OUTPUT_TOKENS,
                ignore_eos=True,
                top_p=0.9,
                logprobs=5,
                repetition_penalty=1.1,
                prompt_logprobs=1 if index == 1 else None,
            )
        )
        requests.append(adapters[index % len(adapters)])
    outputs = llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
    if any(len(output.outputs[0].token_ids) != _OUTPUT_TOKENS for output in outputs):
        raise SystemFailedError("The engine returned fewer tokens than were asked for.")
