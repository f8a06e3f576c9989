"""Mamba-2 in PyTorch: single tokens by the recurrence itself, longer spans a chunk at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.kernels.cpu import CpuKernels
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.group_norm import group_norm
from manylora.kernels.mixers.mamba import MambaWeights

_CHUNK = 64


class CpuMamba:
    def __init__(self, step: CpuKernels) -> None:
        self._spans = step.spans

    def scan(self, x: LinearOutput, convolved: Tensor, weights: MambaWeights) -> Tensor:
        spans = self._spans
        product = x.total()
        width = weights.heads * weights.head_size
        shared_width = weights.groups * weights.state_size
        values, b, c = convolved.float().split([width, shared_width, shared_width], 1)
        time = F.softplus(product[:, -weights.heads :] + weights.time_bias)
        time.clamp_(*weights.time_limits)

        # Heads come first, in their groups, so that a group's B and C broadcast over its heads.
        values = _by_group(values, weights.groups, weights.head_size)
        written = values * _by_group(time, weights.groups, 1)
        log_decays = _by_group(time * weights.rates, weights.groups, 1)
        b = _by_group(b, weights.groups, weights.state_size)
        c = _by_group(c, weights.groups, weights.state_size)

        out = values * weights.skip.view(weights.groups, -1, 1, 1)
        bounds = spans.bounds.tolist()
        for span in range(len(spans.counts)):
            state = self._state(span, weights)
            for first in range(bounds[span], bounds[span + 1], _CHUNK):
                stop = min(first + _CHUNK, bounds[span + 1])
                advance = _step if stop - first == 1 else _chunk
                inputs = (each[:, :, first:stop] for each in (written, b, c, log_decays))
                out[:, :, first:stop] += advance(state, *inputs)
        out = out.permute(2, 0, 1, 3).flatten(1) * F.silu(product[:, :width].float())
        return out.to(convolved.dtype)

    def norm(self, y: Tensor, weights: MambaWeights, mean_squares: Tensor | None) -> Tensor:
        return group_norm(y, weights.groups, weights.norm, self._spans, mean_squares)

    def _state(self, span: int, weights: MambaWeights) -> Tensor:
        """[groups, heads in a group, head_size, state_size]"""
        if weights.state is None or weights.page_table is None:
            state = torch.empty(weights.heads, weights.head_size, weights.state_size)
        else:
            state = weights.state[int(weights.page_table[self._spans.rows[span], 0])]
        if self._spans.starts[span] == 0:
            state.zero_()
        return state.unflatten(0, (weights.groups, -1))


def _by_group(x: Tensor, groups: int, size: int) -> Tensor:
    """[groups, heads in a group, tokens, size]"""
    return x.unflatten(1, (groups, -1, size)).permute(1, 2, 0, 3)


def _step(state: Tensor, written: Tensor, b: Tensor, c: Tensor, log_decays: Tensor) -> Tensor:
    state.mul_(log_decays.exp()).addcmul_(written.mT, b)
    return _read(state, c)


def _chunk(state: Tensor, written: Tensor, b: Tensor, c: Tensor, log_decays: Tensor) -> Tensor:
    since_start = log_decays.cumsum(2)
    between = (since_start - since_start.mT).clamp(max=0).exp().tril()
    out = since_start.exp() * _read(state, c) + (c @ b.mT * between) @ written
    state *= since_start[:, :, -1:].exp()
    state += (written * between[:, :, -1, :, None]).mT @ b
    return out


def _read(state: Tensor, c: Tensor) -> Tensor:
    """S C, as one product for each group."""
    by_group = state.flatten(1, 2) @ c[:, 0].mT
    return by_group.unflatten(1, state.shape[1:3]).mT
