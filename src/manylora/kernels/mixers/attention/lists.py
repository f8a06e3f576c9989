"""The host's lists of attention's work."""

from typing import Any, NamedTuple

import numpy as np

from manylora.kernels.cuda.lists import divide_up, spread
from manylora.kernels.interface import Spans

GRAIN = 1024
"""cuDNN plans each shape anew, so it takes queries only in multiples of this."""
OPENINGS = range(4 * GRAIN, 16 * GRAIN + 1, GRAIN)
"""The lengths of a sequence's start that cuDNN takes. Shorter ones would not repay its launches."""
PREFIXES = range(8 * GRAIN, 32 * GRAIN + 1, 2 * GRAIN)
"""The numbers of earlier keys that cuDNN takes for later queries. Fewer would not repay a copy."""

_SMALLEST_KV_SPLIT = 64
_MOST_KV_SPLITS = 64


class DecodeItem(NamedTuple):
    """One of the `splits` of a single token's context."""

    token: Any
    row: Any
    position: Any
    split: Any
    splits: Any


class PrefillItem(NamedTuple):
    """A tile of `size` queries in a sequence of `length` tokens. cuDNN takes the first `seen`."""

    token: Any
    row: Any
    position: Any
    size: Any
    length: Any
    seen: Any


class VerifyItem(NamedTuple):
    """One of the `splits` of the context of `size` neighbouring tokens."""

    token: Any
    row: Any
    position: Any
    size: Any
    split: Any
    splits: Any


class MergeItem(NamedTuple):
    """The token at `offset` in the `splits` items that begin at `first`."""

    token: Any
    offset: Any
    first: Any
    splits: Any


class Prefix(NamedTuple):
    """The share of one span's attention that cuDNN takes."""

    token: int
    row: int
    opening: int
    """The tokens at the start of the sequence, which it takes whole."""
    blocks: list[tuple[int, int]]
    """For each later block of GRAIN queries: its first token, and the keys that all of it sees."""


def list_decodes(spans: Spans, chosen: np.ndarray, enough: int) -> DecodeItem:
    lengths = spans.starts[chosen] + 1
    splits = _count_kv_splits(lengths, enough)
    order = np.argsort(-lengths // splits, kind="stable")  # longest first, to finish together
    splits = splits[order]
    owners, split = spread(splits)
    span = chosen[order][owners]
    return DecodeItem(
        token=spans.bounds[span],
        row=spans.rows[span],
        position=spans.starts[span],
        split=split,
        splits=splits[owners],
    )


def list_merges(decodes: DecodeItem) -> MergeItem:
    first = np.flatnonzero(decodes.split == 0)
    return MergeItem(decodes.token[first], np.zeros_like(first), first, decodes.splits[first])


def list_verifies(
    spans: Spans, tokens: int, enough: int, before: float = np.inf
) -> tuple[VerifyItem, MergeItem]:
    """List the tiles of that many tokens which begin `before` a position."""
    tiles = list_prefills(spans, np.arange(len(spans.counts)), [], tokens)
    is_listed = tiles.position < before
    tiles = PrefillItem(*(column[is_listed] for column in tiles))
    splits = _count_kv_splits(tiles.position + tiles.size, enough)
    owners, split = spread(splits)
    verifies = VerifyItem(
        token=tiles.token[owners],
        row=tiles.row[owners],
        position=tiles.position[owners],
        size=tiles.size[owners],
        split=split,
        splits=splits[owners],
    )
    tile, offset = spread(tiles.size)
    first_items = np.cumsum(splits) - splits
    return verifies, MergeItem(tiles.token[tile] + offset, offset, first_items[tile], splits[tile])


def _count_kv_splits(lengths: np.ndarray, enough: int) -> np.ndarray:
    """Split long contexts evenly, until there are about `enough` items to keep the device busy."""
    keys_per_split = max(_SMALLEST_KV_SPLIT, lengths.sum() / enough)
    exact = lengths / keys_per_split
    nearest = np.clip(np.rint(exact).astype(np.int64), 1, _MOST_KV_SPLITS)
    if nearest.sum() <= enough:
        return nearest
    # A few items too many would run after the others, on an idle device.
    fewer = np.clip(exact.astype(np.int64), 1, _MOST_KV_SPLITS)
    if fewer.sum() <= enough and (lengths / fewer).max() <= 1.5 * keys_per_split:
        return fewer
    return nearest


def list_prefixes(spans: Spans, most_queries: int, most_keys: int) -> list[Prefix]:
    prefixes = []
    for span in np.flatnonzero(spans.counts >= GRAIN):
        token = int(spans.bounds[span])
        start = int(spans.starts[span])
        count = int(spans.counts[span])
        opening = 0 if start else _longest(OPENINGS, min(count, most_queries))
        blocks = []
        for offset in range(opening, count - GRAIN + 1, GRAIN):
            keys = _longest(PREFIXES, min(start + offset, most_keys))
            if keys:
                blocks.append((token + offset, keys))
        if opening or blocks:
            prefixes.append(Prefix(token, int(spans.rows[span]), opening, blocks))
    return prefixes


def _longest(lengths: range, most: int) -> int:
    return max((length for length in lengths if length <= most), default=0)


def list_prefills(
    spans: Spans, chosen: np.ndarray, prefixes: list[Prefix], queries: int
) -> PrefillItem:
    if not len(chosen):
        return PrefillItem(*[chosen] * len(PrefillItem._fields))
    owners, tile = spread(divide_up(spans.counts[chosen], queries))
    # In reverse, the longest contexts go first, so that all finish together.
    span = chosen[owners][::-1]
    offset = tile[::-1] * queries
    token = spans.bounds[span] + offset
    seen = np.zeros_like(offset)
    for prefix in prefixes:
        seen[(prefix.token <= token) & (token < prefix.token + prefix.opening)] = prefix.opening
        for first, keys in prefix.blocks:
            seen[(first <= token) & (token < first + GRAIN)] = keys
    starts = spans.starts[span]
    counts = spans.counts[span]
    return PrefillItem(
        token=token,
        row=spans.rows[span],
        position=starts + offset,
        size=np.minimum(counts - offset, queries),
        length=starts + counts,
        seen=seen,
    )
