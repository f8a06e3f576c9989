"""The host's list of LoRA's work. A larger rank is more items, not longer ones."""

from typing import Any, NamedTuple

import numpy as np

from manylora.kernels.cuda.lists import divide_up, spread

PARTS = 4
"""The most modules that one linear layer fuses."""
RANK_ALIGNMENT = 8
"""Ranks are padded to a multiple of this in the scratch, so that kernels read 16 bytes at once."""
_MOST_WASTE = 2
"""Tall tiles pay for their empty rows, so they must be at least half full."""


class LoraTile(NamedTuple):
    """How many tokens, and how many of their adapter's ranks, one item has at most."""

    rows: int
    ranks: int


FEW_ROWS = LoraTile(4, 16)
"""For decoding, when adapters have a few tokens each."""
MANY_ROWS = LoraTile(16, 16)
SHARED = LoraTile(64, 32)
"""For decoding, when a few adapters have all the tokens."""
LARGE = LoraTile(32, 16)
LARGE_MID_RANK = LoraTile(32, 32)
LARGE_HIGH_RANK = LoraTile(64, 128)
FUSED = LoraTile(128, 16)


class LoraItem(NamedTuple):
    """A tile of `size` tokens with one adapter, and one of the `chunks` that make up its rank."""

    token: Any
    size: Any
    adapter: Any
    scratch: Any
    """Where the tile's x A^T begins. It has the shape [size, PARTS, padded_rank]."""
    padded_rank: Any
    chunk: Any
    chunks: Any


class LoraCounts(NamedTuple):
    items: Any
    tiles: Any
    """For the fused product, the list begins with each tile's first chunk."""


class LoraList(NamedTuple):
    items: LoraItem
    counts: LoraCounts
    scratch: int
    """The elements of scratch that the items fill."""


NO_LORA = LoraList(LoraItem(*[()] * len(LoraItem._fields)), LoraCounts(0, 0), 0)


class AdapterRuns(NamedTuple):
    """A step's runs of tokens with one adapter. A run without one has the start and rank 0."""

    starts: np.ndarray
    """Where each adapter starts in the arena."""
    ranks: np.ndarray
    bounds: np.ndarray
    """Each run's first token, and the end of the last."""


def tile_for_ranks(runs: AdapterRuns) -> LoraTile:
    """Choose a large step's tile by the rank of its average token. No graph may do this."""
    sizes = np.diff(runs.bounds)
    num_tokens = sizes.sum()
    rank = sizes @ runs.ranks / num_tokens
    if rank <= 1.25 * LARGE.ranks:
        return LARGE
    rows = LARGE_HIGH_RANK.rows
    is_wasteful = rows * divide_up(sizes, rows).sum() > _MOST_WASTE * num_tokens
    if rank <= 1.25 * LARGE_MID_RANK.ranks or is_wasteful:
        return LARGE_MID_RANK
    return LARGE_HIGH_RANK


def list_lora(runs: AdapterRuns, shape: LoraTile) -> LoraList:
    # Each adapter's tokens are cut into tiles.
    starts, ranks, bounds = runs
    run, index = spread(divide_up(np.diff(bounds), shape.rows))
    token = bounds[run] + index * shape.rows
    size = np.minimum(bounds[run + 1] - token, shape.rows)
    padded_rank = divide_up(ranks[run], RANK_ALIGNMENT) * RANK_ALIGNMENT
    scratch_sizes = size * PARTS * padded_rank
    scratch_stops = np.cumsum(scratch_sizes)

    # Each tile has an item for each chunk of its rank.
    chunks = np.maximum(1, divide_up(padded_rank, shape.ranks))
    tile, chunk = spread(chunks)
    if shape == FUSED:
        order = np.argsort(chunk, kind="stable")
        tile = tile[order]
        chunk = chunk[order]
    items = LoraItem(
        token=token[tile],
        size=size[tile],
        adapter=starts[run[tile]],
        scratch=(scratch_stops - scratch_sizes)[tile],
        padded_rank=padded_rank[tile],
        chunk=chunk,
        chunks=chunks[tile],
    )
    return LoraList(items, LoraCounts(items=len(tile), tiles=len(token)), int(scratch_stops[-1]))
