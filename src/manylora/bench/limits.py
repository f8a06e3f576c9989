"""What the hardware allows: its measured rates, and the least time that they imply for a batch."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from manylora.bench.subject import Subject
from manylora.bench.workloads import MAX_RUNNING, AdapterId, RequestBatch


class Rates(NamedTuple):
    read_bytes_per_second: float
    matrix_flops: float


def measure_rates(device: str, dtype: str) -> Rates:
    import torch

    from manylora.kernels.onednn import arrange, linear

    on_gpu = device != "cpu"

    def seconds(work: Callable[[], object], calls: int) -> float:
        rounds = []
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(calls):
                work()
            if on_gpu:
                torch.cuda.synchronize(device)
            rounds.append((time.perf_counter() - start) / calls)
        # A GPU slows as it draws power, so its last round counts. A CPU is slowed by its
        # neighbours: its best does.
        return rounds[-1] if on_gpu else min(rounds)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=getattr(torch, dtype))

    block = torch.ones(2**30 if on_gpu else 2**27, device=device)
    read = block.nbytes / seconds(block.sum, 20 if on_gpu else 1)
    rows, width = (8192, 8192) if on_gpu else (1024, 1024)
    x = normal(rows, width)
    weight = arrange(normal(width, width) * 0.02)
    matrix = 2 * rows * width * width / seconds(lambda: linear(x, weight), 80 if on_gpu else 8)
    return Rates(read, matrix)


def _used(subject: Subject, tokens: int, adapters: Iterable[tuple[int, int]]) -> float:
    """The parameters that so many tokens pass through, before the head.

    Each adapter is a rank and its own tokens.
    """
    routed = subject.routed
    own = [
        subject.adapter_parameters(rank) - rank * routed.sides * (1 - routed.touched(n))
        for rank, n in adapters
    ]
    return subject.layer_parameters + routed.parameters * routed.touched(tokens) + sum(own)


def _operations_per_token(subject: Subject, rank: int) -> float:
    """In the layers' products. One in FP8 counts as half."""
    base = _used(subject, 1, [])
    adapter = _used(subject, 1, [(rank, 1)]) - base
    if subject.is_fp8:
        base /= 2
    return 2 * (base + adapter)


def _weight_bytes(subject: Subject, counts: Sequence[int], adapters: Sequence[AdapterId]) -> float:
    """What a step reads that has so many tokens of each request."""
    tokens: Counter[AdapterId] = Counter()
    for adapter, count in zip(adapters, counts, strict=False):
        tokens[adapter] += count
    used = _used(subject, sum(counts), [(adapter.rank, count) for adapter, count in tokens.items()])
    base = _used(subject, sum(counts), [])
    base_bytes = base * subject.layer_itemsize + subject.head_parameters * subject.weight_itemsize
    return base_bytes + (used - base) * subject.itemsize


def least_seconds(subject: Subject, batch: RequestBatch, rates: Rates) -> tuple[float, float]:
    """For the prefill, and for all later steps.

    A pass takes the longer of its reading and its arithmetic.
    """
    prefill = steps = 0.0
    for first in range(0, len(batch.lengths), MAX_RUNNING):
        lengths = batch.lengths[first : first + MAX_RUNNING]
        adapters = batch.adapters[first : first + MAX_RUNNING]
        ranks = [adapter.rank for adapter in adapters] or [0] * len(lengths)
        per_token = [_operations_per_token(subject, rank) for rank in ranks]
        head = 2 * subject.head_parameters * len(lengths)
        prompts = _weight_bytes(subject, lengths, adapters)
        weights = _weight_bytes(subject, [1] * len(lengths), adapters)
        arithmetic = sum(
            n * flops + _mixing(subject, n, batch)
            for n, flops in zip(lengths, per_token, strict=True)
        )
        if batch.image and subject.vision:
            arithmetic += len(lengths) * subject.vision.operations(batch.image)
        prefill += max(
            prompts / rates.read_bytes_per_second, (arithmetic + head) / rates.matrix_flops
        )
        cache = sum(_state_bytes(subject, n + batch.output_tokens / 2) for n in lengths)
        step = max(
            (weights + cache) / rates.read_bytes_per_second,
            (sum(per_token) + head) / rates.matrix_flops,
        )
        steps += step * max(batch.output_tokens - 1, 0)
    return prefill, steps


def _mixing(subject: Subject, tokens: int, batch: RequestBatch) -> float:
    """The operations by which a prompt's tokens reach each other."""
    total = 0.0
    for kind, mixers in subject.mixers.items():
        if kind.recurrent:  # the state is read for the key and for the query, and written
            total += 6 * tokens * mixers.width
        else:
            unseen = 0 if kind.window is None else max(tokens - kind.window, 0)
            # Causal: half.
            total += (tokens**2 - unseen**2) * mixers.width * (2 if batch.output_tokens else 4)
    return total


def _state_bytes(subject: Subject, length: float) -> float:
    """What a step reads of a sequence's cache, and reads and writes of its recurrent state."""
    return sum(
        mixers.kept_bytes * (2 if kind.recurrent else min(length, kind.window or length))
        for kind, mixers in subject.mixers.items()
    )
