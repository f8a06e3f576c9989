"""Mamba-2 on a CPU, by the recurrence itself: a head's state stays in the cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor

from manylora.kernels.cpu import CpuKernels
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.group_norm import group_norm
from manylora.kernels.mixers.mamba import MambaWeights
from manylora.kernels.mixers.recurrent_cpu import SpanState, list_spans, list_states
from manylora.kernels.native.launch import launch

if TYPE_CHECKING:
    from manylora.kernels.native.builder import Builder
    from manylora.kernels.native.values import Pointer, Value


class CpuMamba:
    def __init__(self, step: CpuKernels) -> None:
        self._spans = step.spans
        self._listed = list_spans(step.spans)

    def scan(self, x: LinearOutput, convolved: Tensor, weights: MambaWeights) -> Tensor:
        product = x.total()
        width = weights.heads * weights.head_size
        time = F.softplus(product[:, -weights.heads :] + weights.time_bias)
        time = time.clamp_(*weights.time_limits).contiguous()
        out = time.new_empty((len(time), width))
        state = weights.state
        if state is None:
            state = time.new_empty((len(self._spans.rows), width, weights.state_size))
        launch(
            _scan,
            out.numel() * weights.state_size,
            convolved=convolved.float().contiguous(),
            times=time,
            decays=(time * weights.rates).exp_(),
            skip=weights.skip.contiguous(),
            out=out,
            states=list_states(state, weights.page_table),
            spans=self._listed,
            heads=weights.heads,
            groups=weights.groups,
            head_size=weights.head_size,
            state_size=weights.state_size,
        )
        return out.mul_(F.silu(product[:, :width].float())).to(convolved.dtype)

    def norm(self, y: Tensor, weights: MambaWeights, mean_squares: Tensor | None) -> Tensor:
        return group_norm(y, weights.groups, weights.norm, self._spans, mean_squares)


def _scan(
    b: Builder,
    convolved: Pointer,
    times: Pointer,
    decays: Pointer,
    skip: Pointer,
    out: Pointer,
    states: Any,
    spans: Any,
    heads: Value,
    groups: Value,
    head_size: Value,
    state_size: Value,
) -> None:
    width = heads * head_size
    shared_width = groups * state_size
    for task in b.tasks(spans.count * heads):
        head = task % heads
        span = SpanState(spans, task // heads, states)
        state = span.memory + head * head_size * state_size
        with b.when(span.start.equals(0)):
            for lanes in b.vectors(head_size * state_size):
                state[lanes] = 0.0

        for token in b.range(span.first_token, span.stop_token):
            own = convolved + token * (width + 2 * shared_width)
            to_write = own + (width + head // (heads // groups) * state_size)
            to_read = to_write + shared_width
            time = times[token * heads + head]
            decay = decays[token * heads + head]
            for index in b.range(0, head_size):
                value = own[head * head_size + index]
                row = state + index * state_size
                total = b.accumulator()
                for lanes in b.vectors(state_size):
                    updated = row[lanes] * decay + to_write[lanes] * (value * time)
                    row[lanes] = updated
                    total += updated * to_read[lanes]
                out[token * width + head * head_size + index] = total.sum() + skip[head] * value
