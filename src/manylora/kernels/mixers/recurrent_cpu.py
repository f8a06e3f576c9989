"""How the CPU's kernels of recurrent mixers find their spans, and each span's state."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import Spans
from manylora.kernels.native.record import Record

if TYPE_CHECKING:
    from manylora.kernels.native.values import Pointer, Value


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
