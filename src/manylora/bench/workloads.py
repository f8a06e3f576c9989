"""The named workloads, and the cases that each is measured in."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

MAX_RUNNING = 256
BASE, ONE, MIXED, BESIDE_IDLE = "no adapter", "one adapter", "adapters", "adapters, others loaded"


class AdapterId(NamedTuple):
    rank: int
    number: int

    @property
    def name(self) -> str:
        return f"r{self.rank}-{self.number}"


@dataclass(frozen=True)
class Batch:
    """Requests that are submitted at once."""

    lengths: tuple[int, ...]
    adapters: tuple[AdapterId, ...]
    """One for each request, or none at all."""
    output_tokens: int
    """0 for a reranker."""
    others: tuple[AdapterId, ...] = ()
    """Loaded, but used by no request."""
    text: bool = False
    """Pairs of texts, whose tokenizing is timed too."""

    @property
    def loaded(self) -> tuple[AdapterId, ...]:
        return tuple(sorted({*self.adapters, *self.others}))


@dataclass(frozen=True)
class Workload:
    name: str
    summary: str
    model: str
    batch: Batch
    repeats: int = 3
    resident: int | None = None
    """How many of its adapters the device may hold."""
    streamed: bool = False
    """The gaps between tokens are timed, with and without `batch.others` being loaded over and
    over.
    """

    def cases(self, baseline: bool) -> dict[str, Batch]:
        batch = self.batch
        if self.streamed:
            cases = {BASE: replace(batch, adapters=()), MIXED: batch}
        else:
            plain = replace(batch, others=())
            cases = {BASE: replace(plain, adapters=())}
            if not batch.output_tokens:
                cases[ONE] = replace(plain, adapters=batch.adapters[:1] * len(batch.lengths))
            cases[MIXED] = plain
            if batch.others:
                cases[BESIDE_IDLE] = batch
        return {name: case for name, case in cases.items() if baseline or name != BASE}

    def limited(
        self, requests: int | None, prompt_tokens: int | None, output_tokens: int | None
    ) -> "Workload":
        """The same workload with at most so many requests and tokens."""
        batch = self.batch
        batch = replace(
            batch,
            lengths=tuple(
                min(length, prompt_tokens or length) for length in batch.lengths[:requests]
            ),
            adapters=batch.adapters[:requests],
            output_tokens=min(batch.output_tokens, output_tokens or batch.output_tokens),
        )
        resident = self.resident and max(
            1, self.resident * len(batch.lengths) // len(self.batch.lengths)
        )
        return replace(self, batch=batch, resident=resident)


def zipf(rng: np.random.Generator, choices: int, draws: int, exponent: float = 1.0) -> list[int]:
    weights = np.arange(1.0, choices + 1) ** -exponent
    return rng.choice(choices, draws, p=weights / weights.sum()).tolist()


def _adapters(rank: int, count: int, first: int = 0) -> tuple[AdapterId, ...]:
    return tuple(AdapterId(rank, number) for number in range(first, first + count))


def _uniform(low: int, high: int, count: int) -> tuple[int, ...]:
    return tuple(np.random.default_rng(0).integers(low, high + 1, count).tolist())


_LLAMA, _SMOL = "llama-3.1-8b", "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOE = "qwen3-30b-a3b"
_MIXED = Batch((512,) * 64, _adapters(16, 32) * 2, 128)
_MANY = Batch(
    (256,) * 1024,
    tuple(AdapterId(8, number) for number in zipf(np.random.default_rng(0), 256, 1024)),
    128,
)

GPU_WORKLOADS = (
    Workload("solo", "1 request, rank 16", _LLAMA, Batch((512,), _adapters(16, 1), 128)),
    Workload("mixed", "64 requests, 32 adapters of rank 16", _LLAMA, _MIXED),
    Workload(
        "ranks",
        "64 requests, 31 of rank 8 and 1 of 128",
        _LLAMA,
        replace(_MIXED, adapters=(_adapters(128, 1) + _adapters(8, 31)) * 2),
    ),
    Workload(
        "long",
        "a prompt of 10,000 tokens, rank 8",
        _LLAMA,
        Batch((10_000,), _adapters(8, 1), 1, others=_adapters(128, 1)),
        repeats=5,
    ),
    Workload("many", "1,024 requests, 256 adapters, Zipf", _LLAMA, _MANY, repeats=1),
    Workload("churn", "as many, with room for 64 adapters", _LLAMA, _MANY, repeats=1, resident=64),
    Workload(
        "rerank",
        "1,024 pairs, 8 adapters",
        "bert-base",
        Batch(_uniform(32, 512, 1024), _adapters(16, 8) * 128, 0),
    ),
    Workload(
        "loading",
        "64 streams while others load",
        _LLAMA,
        replace(_MIXED, output_tokens=384, others=_adapters(16, 16, first=32)),
        repeats=2,
        streamed=True,
    ),
)
LARGE_WORKLOADS = (
    Workload("qwen3.5-mixed", "as mixed, with recurrent layers", "qwen3.5-9b", _MIXED),
    Workload("gemma4-mixed", "as mixed, with windows and heads of 512", "gemma-4-31b", _MIXED),
    Workload(
        "moe-solo", "1 request, rank 16 on every expert", _MOE, Batch((512,), _adapters(16, 1), 128)
    ),
    Workload(
        "moe-mixed",
        "64 requests, 8 adapters on every expert",
        _MOE,
        replace(_MIXED, adapters=_adapters(16, 8) * 8),
    ),
)
"""Other families' shapes. Some need most of a large card, so they run only when named."""
CPU_WORKLOADS = (
    Workload("cpu-solo", "1 stream, rank 16", _SMOL, Batch((64,), _adapters(16, 1), 32)),
    Workload(
        "cpu-mixed", "16 streams, 8 adapters", _SMOL, Batch((64,) * 16, _adapters(16, 8) * 2, 32)
    ),
    Workload(
        "cpu-rerank",
        "128 text pairs, 8 adapters",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        Batch(_uniform(20, 250, 128), _adapters(16, 8) * 16, 0, text=True),
    ),
)
WORKLOADS = (*GPU_WORKLOADS, *LARGE_WORKLOADS, *CPU_WORKLOADS)
