"""Ruling out tokens by a bit mask. The logits are only written, and only where a bit is clear."""

import triton
import triton.language as tl
from torch import Tensor

from manylora.kernels.cuda.launch import Launch, launch

_COLUMNS = 4096


@triton.jit(do_not_specialize=["width", "words"])
def _mask(logits, rows, masks, width, words, COLUMNS: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    row = logits + tl.load(rows + index).to(tl.int64) * width
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    word = tl.load(masks + index * words + n // 32, n // 32 < words, 0)
    tl.store(row + n, -float("inf"), (n < width) & (((word >> (n % 32)) & 1) == 0))


def mask(logits: Tensor, rows: Tensor, masks: Tensor, launch: Launch = launch) -> None:
    """In each of those rows, set the logits whose bit in its mask is clear to minus infinity."""
    width = logits.shape[1]
    launch(
        _mask,
        grid=(len(rows), triton.cdiv(width, _COLUMNS)),
        logits=logits,
        rows=rows,
        masks=masks,
        width=width,
        words=masks.shape[1],
        COLUMNS=_COLUMNS,
    )
