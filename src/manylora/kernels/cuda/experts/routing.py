"""Which experts each token takes, and the lists of work that follow from that.

The host never learns either. A pair is a token with one of its experts, numbered token * TOP +
choice. `counts` has the length of each expert's list of pairs, and `pairs` has the lists, `tokens`
apart. A tile is a few neighbours in one list.
"""

import triton
import triton.language as tl

from manylora.kernels.cuda import overlap
from manylora.kernels.cuda.values import load_product


@triton.jit
def _places(merits, TOP: tl.constexpr):
    """Each value's place in descending order, or TOP if it is not among the first TOP."""
    index = tl.arange(0, merits.shape[0])
    place = tl.full(merits.shape, TOP, tl.int32)
    for choice in tl.static_range(TOP):
        best = index == tl.argmax(merits, 0)
        place = tl.where(best, choice, place)
        merits = tl.where(best, -float("inf"), merits)
    return place


@triton.jit
def _in_best_groups(
    merits,
    SIZE: tl.constexpr, PADDED_GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    BEST_TWO: tl.constexpr,
):  # fmt: skip
    """Whether each expert is in one of the best groups of SIZE neighbours."""
    expert = tl.arange(0, merits.shape[0])[None, :]
    is_member = expert // SIZE == tl.arange(0, PADDED_GROUPS)[:, None]
    members = tl.where(is_member, merits[None, :], -float("inf"))
    group_merits = tl.max(members, 1)
    if BEST_TWO:
        is_best = expert == tl.argmax(members, 1)[:, None]
        group_merits += tl.max(tl.where(is_best, -float("inf"), members), 1)
    is_kept = _places(group_merits, TOP_GROUPS) < TOP_GROUPS
    return tl.max((is_member & is_kept[:, None]).to(tl.int32), 0) > 0


@overlap.waits
@triton.jit
def route(
    chosen, shares, partials, bias, scale, eps,
    EXPERTS: tl.constexpr, TOP: tl.constexpr, NORMALISE: tl.constexpr, SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    PADDED: tl.constexpr, PADDED_GROUPS: tl.constexpr,
):  # fmt: skip
    """A token's TOP experts and their shares, by a `RoutingRule`."""
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, PADDED)
    real = expert < EXPERTS
    overlap.follow()
    logits = tl.where(real, load_product(partials, token * EXPERTS + expert, real), -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        odds = tl.exp(logits - tl.max(logits))
        scores = odds / tl.sum(odds)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + expert, real, 0.0)
    # Even a token that has overflowed must choose distinct experts. Its shares are then NaN.
    merits = tl.where(real, tl.where(merits > -1e30, merits, -1e30), -float("inf"))
    if TOP_GROUPS < GROUPS:
        is_eligible = _in_best_groups(merits, EXPERTS // GROUPS, PADDED_GROUPS, TOP_GROUPS, SIGMOID)
        merits = tl.where(is_eligible, merits, -float("inf"))
    place = _places(merits, TOP)
    if NORMALISE:
        scores /= tl.sum(tl.where(place < TOP, scores, 0.0)) + eps
    tl.store(chosen + token * TOP + place, expert, place < TOP)
    tl.store(shares + token * TOP + place, scores * scale, place < TOP)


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
