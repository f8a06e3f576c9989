"""The gated delta rule in PyTorch: single tokens by the recurrence itself, longer spans a chunk at
a time.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.kernels.cpu import CpuKernels
from manylora.kernels.interface import LinearOutput, Spans
from manylora.kernels.mixers.delta import DeltaWeights

_CHUNK = 64


class CpuDelta:
    def __init__(self, step: CpuKernels) -> None:
        self._step = step

    def recur(self, x: LinearOutput, weights: DeltaWeights) -> Tensor:
        out, gate = _recur(x.total(), self._step.spans, weights)
        normed, _ = self._step.norm(LinearOutput(out), None, weights.norm, keep=False)
        gate = gate.sigmoid() if weights.sigmoid_gate else F.silu(gate)
        return (normed * gate).flatten(1).to(x.base.dtype)


def _recur(x: Tensor, spans: Spans, weights: DeltaWeights) -> tuple[Tensor, Tensor]:
    """Each head's output before its norm, and its gate: both [tokens, heads, value_size]."""
    heads = weights.heads
    keys = weights.key_heads * weights.key_size
    values = weights.heads * weights.value_size
    inputs, gate, write, time = x.float().split([2 * keys + values, values, heads, heads], 1)
    bounds = spans.bounds.tolist()
    pages = (
        [None] * len(spans.rows)
        if weights.page_table is None
        else weights.page_table[spans.rows, 0].tolist()
    )
    parts = list(zip(map(slice, bounds, bounds[1:]), spans.starts.tolist(), pages, strict=True))
    mixed = F.silu(
        torch.cat(
            [_convolve(inputs[tokens], start, page, weights) for tokens, start, page in parts]
        )
    )
    query, key = _unit(mixed[:, : 2 * keys].unflatten(1, (2 * weights.key_heads, -1))).chunk(2, 1)
    query, key = (each.repeat_interleave(heads // weights.key_heads, 1) for each in (query, key))
    columns = (
        query * weights.key_size**-0.5,
        key,
        mixed[:, 2 * keys :].unflatten(1, (heads, -1)),
        write.sigmoid()[:, :, None],
        (weights.rates * F.softplus(time + weights.time_bias))[:, :, None],
    )
    out = gate.new_empty(len(x), heads, weights.value_size)
    for tokens, start, page in parts:
        state = (
            out.new_empty(heads, weights.value_size, weights.key_size)
            if weights.state is None
            else weights.state[page]
        )
        if not start:
            state.zero_()
        for first in range(tokens.start, tokens.stop, _CHUNK):
            chunk = slice(first, min(first + _CHUNK, tokens.stop))
            advance = _step if chunk.stop - first == 1 else _chunk
            out[chunk] = advance(
                state, *(column[chunk].transpose(0, 1) for column in columns)
            ).transpose(0, 1)
    return out, gate.view_as(out)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _convolve(inputs: Tensor, start: int, page: int | None, weights: DeltaWeights) -> Tensor:
    taps = len(weights.convolution)
    padded = F.pad(inputs, (0, 0, taps - 1, 0))
    if weights.history is not None:
        history = weights.history[page]
        known = min(start, taps - 1)
        stop = start + len(inputs)
        padded[taps - 1 - known : taps - 1] = history[torch.arange(start - known, start) % taps]
        history[torch.arange(stop - taps + 1, stop) % taps] = padded[len(inputs) :]
    out = padded[: len(inputs)] * weights.convolution[0]
    for tap in range(1, taps):
        out.addcmul_(padded[tap : tap + len(inputs)], weights.convolution[tap])
    return out


def _step(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, write: Tensor, log_decay: Tensor
) -> Tensor:
    state *= log_decay.exp()
    state.baddbmm_((write * (value - key @ state.mT)).mT, key)
    return query @ state.mT


def _chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, write: Tensor, log_decay: Tensor
) -> Tensor:
    """Each token's write depends on the earlier ones' linearly, so one triangular system gives them
    all.
    """
    since_start = log_decay.cumsum(1)
    between = (since_start - since_start.mT).clamp(max=0).exp().tril()
    surprise = write * (value - since_start.exp() * (key @ state.mT))
    written = torch.linalg.solve_triangular(
        write * (key @ key.mT) * between, surprise, upper=False, unitriangular=True
    )
    out = since_start.exp() * (query @ state.mT) + (query @ key.mT * between) @ written
    state *= since_start[:, -1:].exp()
    state.baddbmm_((written * between[:, -1, :, None]).mT, key)
    return out
