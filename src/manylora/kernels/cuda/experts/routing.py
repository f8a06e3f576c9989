"""Which experts each token takes, and the lists of work that follow from that.

The host never learns either. A pair is a token with one of its experts, numbered token * TOP +
choice. `counts` has the length of each expert's list of pairs, and `pairs` has the lists, `tokens`
apart. A tile is a few neighbours in one list.
"""

import triton
import triton.language as tl

from manylora.kernels.cuda import overlap
from manylora.kernels.cuda.values import load_product


@overlap.waits
@triton.jit
def route(
    chosen, shares, partials,
    EXPERTS: tl.constexpr, TOP: tl.constexpr, NORMALISE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """A token's TOP largest logits, and their softmax, which with NORMALISE is over them alone."""
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    real = expert < EXPERTS
    overlap.follow()
    logits = tl.where(real, load_product(partials, token * EXPERTS + expert, real), -float("inf"))
    # Even a token that has overflowed must choose distinct experts. Its shares are then NaN.
    left = tl.where(real, tl.where(logits > -1e38, logits, -1e38), -float("inf"))
    place = tl.full((PADDED,), TOP, tl.int32)
    for choice in tl.static_range(TOP):
        best = expert == tl.argmax(left, 0)
        place, left = tl.where(best, choice, place), tl.where(best, -float("inf"), left)
    odds = tl.exp(logits - tl.max(logits))
    total = tl.sum(tl.where(place < TOP, odds, odds * (1 - NORMALISE)))
    tl.store(chosen + token * TOP + place, expert, place < TOP)
    tl.store(shares + token * TOP + place, odds / total, place < TOP)


@overlap.waits
@triton.jit(do_not_specialize=["tokens"])
def list_pairs(
    counts, pairs, chosen, rows, tokens, TOP: tl.constexpr, PADDED: tl.constexpr, STEP: tl.constexpr
):
    """One expert's pairs in the tokens' order, which keeps each adapter's together.

    Padding takes no expert.
    """
    expert, choice = tl.program_id(0), tl.arange(0, PADDED)[None, :]
    count = tl.zeros((), tl.int32)
    overlap.follow()
    for start in range(0, tokens, STEP):
        token = start + tl.arange(0, STEP)
        pair = token[:, None] * TOP + choice
        taken = tl.load(chosen + pair, (token < tokens)[:, None] & (choice < TOP), -1) == expert
        real = tl.load(rows + token, token < tokens, -1) >= 0
        own = tl.where(real, tl.max(tl.where(taken, pair, -1), 1), -1)
        found = (own >= 0).to(tl.int32)
        tl.store(pairs + expert * tokens + count + tl.cumsum(found, 0) - 1, own, own >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)


@triton.jit
def find_tile(counts, tile, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    """A tile's expert, and where it starts in that list.

    Past the last tile, the expert is EXPERTS or more.
    """
    every = tl.arange(0, PADDED)
    ends = tl.cumsum(tl.cdiv(tl.load(counts + every, every < EXPERTS, 0), ROWS), 0)
    earlier = ends <= tile
    return tl.sum(earlier.to(tl.int32)), (tile - tl.max(tl.where(earlier, ends, 0))) * ROWS


@triton.jit
def load_tile(counts, pairs, tokens, expert, first, ROWS: tl.constexpr):
    """The tile's pairs, and which of its rows have one.

    The others name pair 0, which is safe to read.
    """
    place = first + tl.arange(0, ROWS)
    pair = tl.load(pairs + expert * tokens + place, place < tokens, 0)
    real = place < tl.load(counts + expert)
    return tl.where(real, pair, 0).to(tl.int64), real
