"""What a logprob is made of, without writing the whole distribution: one program reads each row
twice.
"""

import triton
import triton.language as tl
from torch import Tensor

from manylora.kernels.cuda.launch import Launch, launch

_COLUMNS = 8192


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["tokens"])
def _logprob_stats(out, logits, tokens, width, COLUMNS: tl.constexpr):
    index = tl.program_id(0)
    row, lane = logits + index.to(tl.int64) * width, tl.arange(0, COLUMNS)
    own = tl.load(row + tl.maximum(tl.load(tokens + index), 0))
    peaks, above = tl.full((COLUMNS,), -float("inf"), tl.float32), tl.zeros((COLUMNS,), tl.int32)
    for start in range(0, width, COLUMNS):
        x = tl.load(row + start + lane, start + lane < width, -float("inf"))
        peaks, above = tl.maximum(peaks, x), above + (x > own).to(tl.int32)
    peak, masses = tl.max(peaks), tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, width, COLUMNS):
        masses += tl.exp(tl.load(row + start + lane, start + lane < width, -float("inf")) - peak)
    tl.store(out + 4 * index, own)
    tl.store(out + 4 * index + 1, (tl.sum(above) + 1).to(tl.float32))
    tl.store(out + 4 * index + 2, peak)
    tl.store(out + 4 * index + 3, tl.log(tl.sum(masses)))


def logprob_stats(logits: Tensor, tokens: Tensor, launch: Launch = launch) -> Tensor:
    """For each row: its token's logit and rank, its largest logit, and log(sum(exp(x - that)))."""
    out = logits.new_empty(len(logits), 4)
    launch(
        _logprob_stats,
        grid=(len(logits),),
        out=out,
        logits=logits,
        tokens=tokens,
        width=logits.shape[1],
        COLUMNS=_COLUMNS,
        num_warps=16,
    )
    return out
