"""The workloads of `manylora bench offline`: greedy requests that all arrive at once."""

from collections.abc import Sequence

import numpy as np

from manylora.bench.workloads import AdapterId, Dialogue, Workload, zipf

_LLAMA = "llama-3.1-8b"
_QWEN = "qwen3-8b"
_MOE = "qwen3-30b-a3b"
_FP8_MOE = "qwen3.5-35b-a3b-fp8"
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _adapters(rank: int, count: int, first: int = 0) -> tuple[AdapterId, ...]:
    return tuple(AdapterId(rank, number) for number in range(first, first + count))


def _requests(
    adapters: Sequence[AdapterId], prompt_tokens: int, output_tokens: int
) -> tuple[Dialogue, ...]:
    return tuple(Dialogue(adapter, (prompt_tokens,), output_tokens) for adapter in adapters)


def _long(adapters: Sequence[AdapterId]) -> tuple[Dialogue, ...]:
    return _requests(adapters, prompt_tokens=512, output_tokens=128)


def _short(adapters: Sequence[AdapterId]) -> tuple[Dialogue, ...]:
    return _requests(adapters, prompt_tokens=128, output_tokens=192)


def _pairs(adapters: Sequence[AdapterId], shortest: int, longest: int) -> tuple[Dialogue, ...]:
    lengths = np.random.default_rng(0).integers(shortest, longest + 1, len(adapters)).tolist()
    return tuple(
        Dialogue(adapter, (length,), output_tokens=0)
        for adapter, length in zip(adapters, lengths, strict=True)
    )


_SOLO = _requests(_adapters(16, 1), 512, 128)
_MIXED = _requests(_adapters(16, 32) * 2, 512, 128)
_RANKS = _requests((_adapters(128, 1) + _adapters(8, 31)) * 2, 512, 128)
_ZIPF_ADAPTERS = [AdapterId(8, number) for number in zipf(np.random.default_rng(0), 256, 1024)]
_MANY = _requests(_ZIPF_ADAPTERS, 256, 128)
_SHARED = _short(_adapters(32, 1) * 256)
_ON_HEAD = tuple(adapter._replace(on_head=True) for adapter in _adapters(16, 32))

GPU_WORKLOADS = (
    Workload("solo", "1 request, rank 16", _LLAMA, _SOLO),
    Workload("mixed", "64 requests, 32 adapters of rank 16", _LLAMA, _MIXED),
    Workload("ranks", "64 requests, 31 of rank 8 and 1 of 128", _LLAMA, _RANKS),
    Workload(
        "long",
        "a prompt of 10,000 tokens, rank 8",
        _LLAMA,
        _requests(_adapters(8, 1), 10_000, 1),
        others=_adapters(128, 1),
        repeats=5,
    ),
    Workload("many", "1,024 requests, 256 adapters, Zipf", _LLAMA, _MANY, repeats=1),
    Workload("churn", "as many, with room for 64 adapters", _LLAMA, _MANY, repeats=1, resident=64),
    Workload(
        "rerank", "1,024 pairs, 8 adapters", "bert-base", _pairs(_adapters(16, 8) * 128, 32, 512)
    ),
    Workload(
        "loading",
        "64 streams while others load",
        _LLAMA,
        _requests(_adapters(16, 32) * 2, 512, 384),
        others=_adapters(16, 16, first=32),
        repeats=2,
        streamed=True,
    ),
)
RANK_WORKLOADS = (
    Workload("rank-16", "64 requests, 32 adapters of rank 16", _QWEN, _MIXED),
    Workload("rank-64", "64 requests, 32 of rank 64", _QWEN, _long(_adapters(64, 32) * 2)),
    Workload("rank-256", "64 requests, 8 of rank 256", _QWEN, _long(_adapters(256, 8) * 8)),
    Workload("solo-256", "1 request, rank 256", _QWEN, _long(_adapters(256, 1))),
    Workload("head", "as rank-16, with LoRA on lm_head too", _QWEN, _long(_ON_HEAD * 2)),
    Workload("shared", "256 requests, one adapter of rank 32", _QWEN, _SHARED),
    Workload("crowd", "256 requests, 32 of rank 16", _QWEN, _short(_adapters(16, 32) * 8)),
    Workload("distinct", "256 requests, 256 of rank 8", _QWEN, _short(_adapters(8, 256))),
    Workload("small-shared", "as shared, on a small model", "qwen3-0.6b", _SHARED),
    Workload("small-solo", "as solo, on a small model", "qwen3-0.6b", _SOLO),
)
"""What an adapter costs away from rank 16. They run only when named."""
_ON_EXPERTS = _long(_adapters(16, 8) * 8)
MOE_MIXED = Workload("moe-mixed", "64 requests, 8 adapters on every expert", _MOE, _ON_EXPERTS)
_PICTURE = (1024, 768)
_PICTURES = _requests(_adapters(16, 32) * 2, 800, 128)
LARGE_WORKLOADS = (
    Workload("qwen3.5-mixed", "as mixed, with recurrent layers", "qwen3.5-9b", _MIXED),
    Workload(
        "images",
        "64 images of 1024 by 768, 32 adapters, towers included",
        "qwen3.5-9b-vision",
        _PICTURES,
        image=_PICTURE,
    ),
    Workload(
        "image-gaps",
        "the same as streams, each waiting for later ones' images",
        "qwen3.5-9b-vision",
        _PICTURES,
        repeats=2,
        streamed=True,
        image=_PICTURE,
    ),
    Workload("gemma4-mixed", "as mixed, with windows and heads of 512", "gemma-4-31b", _MIXED),
    Workload("gemma4-solo", "as solo, with layers that share a cache", "gemma-4-e4b", _SOLO),
    Workload(
        "70b-solo",
        "1 request after 10,000 tokens, in FP8",
        "llama-3.1-70b-fp8",
        _requests(_adapters(16, 1), 10_000, 64),
    ),
    Workload("moe-solo", "1 request, rank 16 on every expert", _MOE, _SOLO),
    MOE_MIXED,
    Workload("fp8-moe-solo", "as moe-solo, in FP8", _FP8_MOE, _SOLO),
    Workload("fp8-moe-mixed", "as moe-mixed, in FP8", _FP8_MOE, _ON_EXPERTS),
    Workload("glm-mixed", "as moe-mixed, with latent attention", "glm-4.7-flash", _ON_EXPERTS),
    Workload("nemotron-mixed", "as moe-mixed, with Mamba-2", "nemotron-3-nano", _ON_EXPERTS),
    Workload("qwen4-mixed", "as moe-mixed, with four streams", "qwen4-35b-a3b-fp8", _ON_EXPERTS),
)
"""Other families' shapes. Some need most of a large card, so they run only when named."""
CPU_WORKLOADS = (
    Workload("cpu-solo", "1 stream, rank 16", _SMOL, _requests(_adapters(16, 1), 64, 32)),
    Workload("cpu-mixed", "16 streams, 8 adapters", _SMOL, _requests(_adapters(16, 8) * 2, 64, 32)),
    Workload("cpu-prompt", "a prompt of 512 tokens", _SMOL, _requests(_adapters(16, 1), 512, 1)),
    Workload(
        "cpu-rerank",
        "128 text pairs, 8 adapters",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        _pairs(_adapters(16, 8) * 16, 20, 250),
        text=True,
    ),
)
WORKLOADS = (*GPU_WORKLOADS, *RANK_WORKLOADS, *LARGE_WORKLOADS, *CPU_WORKLOADS)
