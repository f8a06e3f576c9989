"""The host's lists of a step's work. Kernels read them from one buffer, so one CUDA graph serves any mix."""

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from manylora.kernels.interface import Spans

RANK_CHUNK = 16
PARTS = 3
MOST_SPLITS = 8
ITEM = 8
"""Integers in a listed item, padded."""
NARROW_TOKENS = 512
"""Up to here a step is bound by memory and launches, and LoRA runs beside the base product."""

LONG_PROMPT = 4096
LONG_GRAIN = 1024
"""cuDNN plans each length anew, so it takes only multiples of this, from the start of a long prompt."""
WIDE_ROWS, FUSED_ROWS = 64, 128
FUSED_TOKENS = 4096
_FUSED_WASTE = 1.1
"""A fused product pays for whole tiles, so it is for steps that nearly fill them."""
SHRINK_JOBS = 512
"""Shrink splits its inputs until each part has about this many jobs."""

_TOKEN_COLUMNS = 5
_SMALLEST_PIECE = 64
_MOST_PIECES = 64


class Adapters(enum.IntEnum):
    """How much adapter work a step has. With its size, this is all that picks a graph."""

    NONE = 0
    LORA = 1
    EXTRAS = 2
    FUSED = 3
    """Plain LoRA, added inside our own base product."""


class Geometry(NamedTuple):
    """What listing needs to know of the model and the device."""

    paged: bool
    queries: int
    """Tokens in a prefill tile."""
    decode_items: int
    """Enough of them to fill the device."""
    longest_dense: int = 0
    """The most tokens of a long prompt that cuDNN is ready for."""
    fuses: bool = False
    """The model suits the fused product."""
    firsts: int = 0
    """The most spans in a step, if the model narrows to their first tokens."""


def tile_rows(adapters: Adapters, tokens: int, prefill: bool) -> int:
    """Rows in a LoRA tile. While decoding, few rows share an adapter."""
    if adapters == Adapters.FUSED:
        return FUSED_ROWS
    return WIDE_ROWS if tokens > NARROW_TOKENS else 16 if prefill else 4


@dataclass(frozen=True)
class Capacity:
    """How much of each kind of work a buffer has room for."""

    adapters: Adapters
    tokens: int
    decodes: int
    prefills: int
    units: int
    scratch: int
    firsts: "Capacity | None" = None
    """For the spans' first tokens, as a step of their own whose token ids are their places in this one."""

    @cached_property
    def sections(self) -> list[slice]:
        """Counts, the token columns, the three lists, then the buffer of `firsts`, each aligned to 16 bytes."""
        lists = self.decodes, self.prefills, self.units
        sizes = [4, *[self.tokens] * _TOKEN_COLUMNS, *(ITEM * count for count in lists)]
        sizes.append(self.firsts.size if self.firsts else 0)
        starts = np.cumsum([0, *(size + -size % 4 for size in sizes)]).tolist()
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]

    @property
    def size(self) -> int:
        return self.sections[-1].stop

    def holds(self, other: "Capacity") -> bool:
        if other.firsts and not (self.firsts and self.firsts.holds(other.firsts)):
            return False
        return all(mine >= theirs for mine, theirs in zip(self._counts(), other._counts(), strict=True))

    def _counts(self) -> tuple[int, ...]:
        return self.adapters, self.tokens, self.decodes, self.prefills, self.units, self.scratch


class Work:
    """A step's lists, for a buffer with room for `tokens`. Every item starts with its first token."""

    def __init__(self, spans: Spans, geometry: Geometry, tokens: int) -> None:
        self._spans = spans
        single = (spans.counts == 1) & geometry.paged
        self._decodes = _decodes(spans, np.flatnonzero(single), geometry.decode_items)
        dense = np.zeros_like(spans.counts)
        self.dense: list[tuple[int, int]] = []
        """The first token and the length of each stretch that is left to cuDNN."""
        if tokens >= LONG_PROMPT and geometry.longest_dense:
            long = (spans.starts == 0) & (spans.counts >= LONG_PROMPT)
            dense = np.minimum(spans.counts // LONG_GRAIN * LONG_GRAIN, geometry.longest_dense) * long
            self.dense = list(zip(spans.bounds[:-1][long].tolist(), dense[long].tolist(), strict=True))
        self._prefills = _prefills(spans, np.flatnonzero(~single), dense, geometry.queries)
        self._units = _NO_ITEMS
        self._splits, self._tiles, scratch, adapters = 1, 0, 0, needed_adapters(spans, geometry)
        if adapters:
            groups = [(a.start, a.layout.rank, first) if a else (0, 0, first) for a, first, _ in spans.groups]
            self._starts, ranks, firsts = np.array(groups).T
            bounds = spans.bounds[np.append(firsts, len(spans.counts))]
            self._sizes = np.diff(bounds)
            rows = tile_rows(adapters, tokens, len(self._prefills) > 0)
            self._units, places = _units(bounds[:-1], self._sizes, self._starts, ranks, rows)
            if adapters == Adapters.FUSED:  # the product goes through the first unit of each tile
                self._units = self._units[:, np.argsort(self._units[4], kind="stable")]
                self._tiles = int((self._units[4] == 0).sum())
            self._splits = min(MOST_SPLITS, max(1, SHRINK_JOBS // self._units.shape[1]))
            scratch = places * PARTS * RANK_CHUNK
        decodes, prefills, units = (items.shape[1] for items in (self._decodes, self._prefills, self._units))
        self._firsts: Work | None = None
        if geometry.firsts:
            self._firsts = Work(spans.firsts, geometry._replace(fuses=False, firsts=0), min(tokens, geometry.firsts))
        firsts_need = self._firsts.needs if self._firsts else None
        self.needs: Capacity = Capacity(adapters, tokens, decodes, prefills, units, scratch, firsts_need)

    def write(self, buffer: np.ndarray, room: Capacity, token_ids: np.ndarray, token_types: np.ndarray | None) -> None:
        spans, tokens = self._spans, len(token_ids)
        buffer[:] = 0
        counts, ids, positions, types, rows, adapters, *lists, rest = (buffer[section] for section in room.sections)
        counts[:3] = self.needs.units, self._splits, self._tiles
        ids[:tokens], positions[:tokens] = token_ids, spans.positions
        rows[:tokens], rows[tokens:] = np.repeat(spans.rows, spans.counts), -1
        if token_types is not None:
            types[:tokens] = token_types
        if self.needs.adapters == Adapters.EXTRAS:
            adapters[:tokens] = np.repeat(self._starts, self._sizes)
        for target, items in zip(lists, (self._decodes, self._prefills, self._units), strict=True):
            target.reshape(-1, ITEM)[: items.shape[1], : len(items)] = items.T
        if self._firsts and room.firsts:
            self._firsts.write(rest, room.firsts, spans.bounds[:-1], None)


def needed_adapters(spans: Spans, geometry: Geometry) -> Adapters:
    layouts = [adapter.layout for adapter, _, _ in spans.groups if adapter]
    if any(layout.extras for layout in layouts):
        return Adapters.EXTRAS
    if not any(layout.rank for layout in layouts):
        return Adapters.NONE
    if geometry.fuses and spans.tokens >= FUSED_TOKENS:
        sizes = np.diff(spans.bounds[[0, *(group.stop for group in spans.groups)]])
        if (sizes + -sizes % FUSED_ROWS).sum() <= _FUSED_WASTE * spans.tokens:
            return Adapters.FUSED
    return Adapters.LORA


_NO_ITEMS = np.empty((0, 0), np.int64)


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts [2, 1]: the owners [0, 0, 1], and each item's index among its owner's, [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _decodes(spans: Spans, chosen: np.ndarray, enough: int) -> np.ndarray:
    """Token, pieces, row, position, piece. Long contexts are cut until the device is busy and evenly so."""
    if not len(chosen):
        return _NO_ITEMS
    lengths = spans.starts[chosen] + 1
    piece = max(_SMALLEST_PIECE, lengths.sum() / enough)
    pieces = np.clip(np.rint(lengths / piece).astype(np.int64), 1, _MOST_PIECES)
    owners, index = _spread(pieces)
    span = chosen[owners]
    return np.stack([spans.bounds[span], pieces[owners], spans.rows[span], spans.starts[span], index])


def _prefills(spans: Spans, chosen: np.ndarray, skipped: np.ndarray, queries: int) -> np.ndarray:
    """Token, size, row, position, the sequence's length. The longest contexts go first, to finish together."""
    if not len(chosen):
        return _NO_ITEMS
    owners, index = _spread(-((skipped - spans.counts)[chosen] // queries))
    span, offset = chosen[owners], skipped[chosen][owners] + index * queries
    starts, counts = spans.starts[span], spans.counts[span]
    size = np.minimum(counts - offset, queries)
    tiles = np.stack([spans.bounds[span] + offset, size, spans.rows[span], starts + offset, starts + counts])
    return tiles[:, ::-1]


def _units(
    firsts: np.ndarray, sizes: np.ndarray, adapters: np.ndarray, ranks: np.ndarray, rows: int
) -> tuple[np.ndarray, int]:
    """Token, size, adapter, the tile's place in the scratch, chunk, the tile's chunks; and the places used."""
    group, index = _spread(-(-sizes // rows))
    size = np.minimum(sizes[group] - index * rows, rows)
    chunks = np.maximum(1, -(-ranks[group] // RANK_CHUNK))
    stops = np.cumsum(size * chunks)
    tiles = np.stack([firsts[group] + index * rows, size, adapters[group], stops - size * chunks])
    tile, chunk = _spread(chunks)
    return np.concatenate([tiles[:, tile], [chunk, chunks[tile]]]), int(stops[-1])
