"""What recurrent mixers share on a CPU: finding a span's state, and the causal convolution."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import Spans
from manylora.kernels.native.functions import silu
from manylora.kernels.native.launch import launch
from manylora.kernels.native.record import Record

if TYPE_CHECKING:
    from manylora.kernels.native.builder import Builder
    from manylora.kernels.native.values import Pointer, Value

_TASK_CHANNELS = 512


def list_spans(spans: Spans) -> Record:
    return Record(
        count=len(spans.rows),
        rows=torch.from_numpy(spans.rows.astype(np.int64)),
        starts=torch.from_numpy(spans.starts.astype(np.int64)),
        bounds=torch.from_numpy(spans.bounds.astype(np.int64)),
    )


def list_states(pages: Tensor | None, page_table: Tensor | None) -> Record | None:
    """Describe a tensor with a page for each sequence, or without a table for each span."""
    if pages is None:
        return None
    return Record(
        pages=pages,
        page_stride=pages.stride(0),
        page_table=page_table,
        table_stride=0 if page_table is None else page_table.stride(0),
    )


class SpanState:
    """One span, as a kernel sees it."""

    def __init__(self, spans: Any, index: Value, states: Any) -> None:
        self.start = spans.starts[index]
        self.first_token = spans.bounds[index]
        self.stop_token = spans.bounds[index + 1]
        if states:
            page = index
            if states.page_table:
                page = states.page_table[spans.rows[index] * states.table_stride]
            self.memory: Pointer = states.pages + page * states.page_stride


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Record | None,
    spans: Record,
    activates: bool,
) -> Tensor:
    """Convolve each channel with its [taps, channels] weights, and then apply SiLU if asked.

    `history` keeps each sequence's last inputs, at their positions modulo the taps.
    """
    assert x.stride(1) == 1 and x.shape[1] == weight.shape[1]
    out = x.new_empty(x.shape, dtype=torch.float32)
    launch(
        _convolve,
        x.numel() * len(weight),
        x=x,
        stride=x.stride(0),
        out=out,
        weight=weight.contiguous(),
        bias=bias,
        taps=len(weight),
        channels=x.shape[1],
        history=history,
        spans=spans,
        activates=activates,
    )
    return out


def _convolve(
    b: Builder,
    x: Pointer,
    stride: Value,
    out: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    taps: Value,
    channels: Value,
    history: Any,
    spans: Any,
    activates: bool,
) -> None:
    pieces = channels.ceil_div(_TASK_CHANNELS)
    for task in b.tasks(spans.count * pieces):
        span = SpanState(spans, task // pieces, history)
        first = task % pieces * _TASK_CHANNELS
        count = (channels - first).at_most(_TASK_CHANNELS)
        to_position = span.start - span.first_token

        def remembered(token: Value, span: SpanState = span, first: Value = first) -> Pointer:
            position = token + span.start - span.first_token
            return span.memory + (position % taps * channels + first)

        for token in b.range(span.first_token, span.stop_token):
            target = out + (token * channels + first)
            for lanes in b.vectors(count):
                target[lanes] = 0.0 if bias is None else (bias + first)[lanes]
            for back in b.range(0, taps.at_most(token + to_position + 1)):
                earlier = token - back
                weights = weight + ((taps - 1 - back) * channels + first)
                sources = [(earlier >= span.first_token, x + (earlier * stride + first))]
                if history:
                    sources.append((earlier < span.first_token, remembered(earlier)))
                for is_there, source in sources:
                    with b.when(is_there):
                        for lanes in b.vectors(count):
                            target[lanes] += source[lanes] * weights[lanes]
            if activates:
                for lanes in b.vectors(count):
                    target[lanes] = silu(target[lanes])

        if history:
            oldest = (span.stop_token - taps + 1).at_least(span.first_token)
            for token in b.range(oldest, span.stop_token):
                for lanes in b.vectors(count):
                    remembered(token)[lanes] = (x + (token * stride + first))[lanes]
