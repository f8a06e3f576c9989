"""The gated delta rule on a CPU, by the recurrence itself: a head's state stays in the cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor

from manylora.kernels.cpu import CpuKernels
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.convolution import CONVOLUTION, ConvolutionWeights
from manylora.kernels.mixers.delta import DeltaWeights
from manylora.kernels.mixers.recurrent_cpu import SpanState, list_spans, list_states
from manylora.kernels.native.launch import launch

if TYPE_CHECKING:
    from manylora.kernels.native.builder import Builder
    from manylora.kernels.native.values import Pointer, Value


class CpuDelta:
    def __init__(self, step: CpuKernels) -> None:
        self._step = step
        self._spans = list_spans(step.spans)

    def recur(self, x: LinearOutput, weights: DeltaWeights) -> Tensor:
        heads = weights.heads
        keys = weights.key_heads * weights.key_size
        values = heads * weights.value_size
        product = x.total().float()
        gate, write, time = product[:, 2 * keys + values :].split([values, heads, heads], 1)
        convolution = ConvolutionWeights(
            taps=weights.convolution,
            bias=None,
            gated=False,
            history=weights.history,
            page_table=weights.page_table,
        )
        mixed = self._step.mixer(CONVOLUTION).convolve(LinearOutput(product), convolution)

        out = mixed.new_empty((len(mixed), heads, weights.value_size))
        state = weights.state
        if state is None:
            shape = (len(self._step.spans.rows), heads, weights.value_size, weights.key_size)
            state = mixed.new_empty(shape)
        launch(
            _recur,
            out.numel() * weights.key_size,
            mixed=mixed,
            writes=write.sigmoid().contiguous(),
            decays=(weights.rates * F.softplus(time + weights.time_bias)).exp_().contiguous(),
            out=out,
            states=list_states(state, weights.page_table),
            spans=self._spans,
            heads=heads,
            key_heads=weights.key_heads,
            key_size=weights.key_size,
            value_size=weights.value_size,
        )
        normed, _ = self._step.norm(LinearOutput(out), None, weights.norm, keep=False)
        gate = gate.sigmoid() if weights.sigmoid_gate else F.silu(gate)
        return normed.flatten(1).mul_(gate).to(x.base.dtype)


def _recur(
    b: Builder,
    mixed: Pointer,
    writes: Pointer,
    decays: Pointer,
    out: Pointer,
    states: Any,
    spans: Any,
    heads: Value,
    key_heads: Value,
    key_size: Value,
    value_size: Value,
) -> None:
    def dot(left: Pointer, right: Pointer) -> Value:
        total = b.accumulator()
        for lanes in b.vectors(key_size):
            total += left[lanes] * right[lanes]
        return total.sum()

    keys = key_heads * key_size
    for task in b.tasks(spans.count * heads):
        head = task % heads
        span = SpanState(spans, task // heads, states)
        state = span.memory + head * value_size * key_size
        with b.when(span.start.equals(0)):
            for lanes in b.vectors(value_size * key_size):
                state[lanes] = 0.0

        for token in b.range(span.first_token, span.stop_token):
            own = mixed + token * (2 * keys + heads * value_size)
            query = own + head // (heads // key_heads) * key_size
            key = query + keys
            value = own + (2 * keys + head * value_size)
            to_unit_key = 1.0 / (dot(key, key) + 1e-6).sqrt()
            query_scale = 1.0 / ((dot(query, query) + 1e-6) * key_size.to_float()).sqrt()
            overlap = dot(query, key)
            decay = decays[token * heads + head]
            write = writes[token * heads + head] * to_unit_key
            for index in b.range(0, value_size):
                row = state + index * key_size
                by_key = b.accumulator()
                by_query = b.accumulator()
                for lanes in b.vectors(key_size):
                    by_key += row[lanes] * key[lanes]
                    by_query += row[lanes] * query[lanes]
                written = write * (value[index] - by_key.sum() * decay * to_unit_key)
                for lanes in b.vectors(key_size):
                    row[lanes] = row[lanes] * decay + key[lanes] * written
                # The new row's product with the query, from the old row's.
                result = by_query.sum() * decay + written * overlap
                out[(token * heads + head) * value_size + index] = result * query_scale
