"""The host's lists of a step's work.

Kernels read them from one buffer, so one CUDA graph serves any mix.
"""

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from manylora.kernels.interface import Spans

RANK_CHUNK = 16
PARTS = 4
MOST_SPLITS = 8
ITEM = 8
"""Integers in a listed item, padded."""
SMALL_STEP = 512
"""Up to this many tokens a step is bound by memory and launches."""

GRAIN = 1024
"""cuDNN plans each shape anew, so it takes only multiples of this many queries, and of twice as
many earlier keys.
"""
OPENINGS, PREFIXES = (
    range(4 * GRAIN, 16 * GRAIN + 1, GRAIN),
    range(8 * GRAIN, 32 * GRAIN + 1, 2 * GRAIN),
)
"""The lengths that it takes. Shorter ones would not repay its copies and launches."""
CROWD = 64
LARGE_ROWS, FUSED_ROWS = 32, 128
FUSED_TOKENS = 4096
_FUSED_WASTE = 1.1
"""A fused product pays for whole tiles, so it is for steps that nearly fill them."""
SHRINK_JOBS = 512
"""Shrink splits its inputs until each part has about this many jobs."""

_LISTS = "decodes", "prefills", "chunks", "prompts", "lora_items"
_FEW_TOKENS = 32
"""With more, the jobs of a finely split shrink crowd out the base product that runs beside it."""
_SMALLEST_SPLIT = 64
_MOST_KV_SPLITS = 64


class LoraMode(enum.IntEnum):
    """How much adapter work a step has.

    With its size and its `StepKind`, this is all that picks a graph.
    """

    NONE = 0
    LORA = 1
    EXPERTS = 2
    """Plain LoRA, on routed experts too."""
    EXTRAS = 3
    FUSED = 4
    """Plain LoRA, added inside our own base product."""


EXPERT_MODES = LoraMode.EXPERTS, LoraMode.EXTRAS


class StepKind(enum.Enum):
    PREFILL = enum.auto()
    DECODE = enum.auto()
    CROWDED = enum.auto()
    """Over CROWD single tokens, of which many share each adapter."""


# The kinds of item. On the host a field is a column of the list; in a kernel, it is one item's
# value.


class DecodeItem(NamedTuple):
    """One of the `splits` of a single token's context."""

    token: Any
    row: Any
    position: Any
    split: Any
    splits: Any


class PrefillItem(NamedTuple):
    """A tile of `size` queries, in a sequence of `length` tokens, of which the first `seen` are
    left to cuDNN.
    """

    token: Any
    row: Any
    position: Any
    size: Any
    length: Any
    seen: Any


class ChunkItem(NamedTuple):
    """For recurrent layers: `size` tokens, `offset` from the start of their span.

    Whole spans are listed so too.
    """

    token: Any
    row: Any
    position: Any
    size: Any
    offset: Any


class LoraItem(NamedTuple):
    """A tile of `size` tokens with one adapter, and one of the `chunks` of 16 that make up its
    rank.
    """

    token: Any
    size: Any
    adapter: Any
    scratch_row: Any
    chunk: Any
    chunks: Any


class LoraCounts(NamedTuple):
    items: Any
    splits: Any
    """How many ways shrink divides its inputs."""
    tiles: Any
    """For the fused product, whose list begins with each tile's first chunk."""


class Sections(NamedTuple):
    """The parts of a step's buffer: their sizes, or the parts themselves."""

    token_ids: Any
    positions: Any
    token_types: Any
    rows: Any
    adapters: Any
    expert_adapters: Any
    decodes: Any
    prefills: Any
    chunks: Any
    prompts: Any
    lora_counts: Any
    lora_items: Any
    narrowed: Any


class Prefix(NamedTuple):
    """A span's share for cuDNN."""

    token: int
    row: int
    opening: int
    """The tokens at the start of a sequence that it takes whole."""
    blocks: list[tuple[int, int]]
    """For GRAIN queries at a time after those: their first token, and the keys that all of them
    see.
    """


class Geometry(NamedTuple):
    """What listing needs to know of the model and the device."""

    paged: bool
    queries: int
    """Tokens in a prefill tile."""
    decode_items: int
    """Enough of them to fill the device."""
    chunk: int = 0
    """Tokens in a chunk, if the model has recurrent layers."""
    longest_cudnn: tuple[int, int] = (0, 0)
    """The most queries and keys that cuDNN is ready for."""
    fuses: bool = False
    """The model suits the fused product."""
    max_narrowed: int = 0
    """The most spans in a step, if the model narrows to one token of each."""


def tile_rows(mode: LoraMode, tokens: int, kind: StepKind) -> int:
    """Rows in a LoRA tile. Each tile reads its adapter anew, and pays for the rows that it leaves
    empty.
    """
    if mode == LoraMode.FUSED:
        return FUSED_ROWS
    return LARGE_ROWS if tokens > SMALL_STEP else 4 if kind == StepKind.DECODE else 16


@dataclass(frozen=True)
class Capacity:
    """How much of each kind of work a step's buffer can hold."""

    mode: LoraMode
    tokens: int
    tile_rows: int
    decodes: int
    prefills: int
    chunks: int
    prompts: int
    lora_items: int
    scratch: int
    narrowed: "Capacity | None" = None
    """For the one token that is read of each span: a step whose token ids are their places in this
    one.
    """
    expert_rank: int = 0
    """The largest on experts, in a step that runs outside graphs.

    It allows a quicker way, and limits no graph.
    """

    @cached_property
    def _slices(self) -> list[slice]:
        per_token = dict.fromkeys(
            ("token_ids", "positions", "token_types", "rows", "adapters"), self.tokens
        )
        per_token["expert_adapters"] = self.tokens if self.mode in EXPERT_MODES else 0
        lists = {name: ITEM * getattr(self, name) for name in _LISTS}
        sizes = Sections(
            **per_token,
            **lists,
            lora_counts=ITEM,
            narrowed=self.narrowed.size if self.narrowed else 0,
        )
        # Aligned to 16 bytes.
        starts = np.cumsum([0, *(size + -size % 4 for size in sizes)]).tolist()
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]

    @property
    def size(self) -> int:
        return self._slices[-1].stop

    def split(self, buffer: Any) -> Sections:
        return Sections(*(buffer[part] for part in self._slices))

    def clear(self, buffer: np.ndarray) -> Sections:
        """Make the buffer a step with no work, whose tokens are all padding."""
        buffer[:] = 0
        sections = self.split(buffer)
        sections.rows[:] = -1
        _put(sections.lora_counts, LoraCounts(items=0, splits=1, tiles=0))
        if self.narrowed:
            self.narrowed.clear(sections.narrowed)
        return sections

    def holds(self, other: "Capacity") -> bool:
        if other.narrowed and not (self.narrowed and self.narrowed.holds(other.narrowed)):
            return False
        counts = "mode", "tokens", "scratch", *_LISTS
        return all(getattr(self, name) >= getattr(other, name) for name in counts)


class Work:
    """A step's lists, for a buffer that holds `tokens`."""

    def __init__(self, spans: Spans, geometry: Geometry, tokens: int) -> None:
        self._spans, self._read = (
            spans,
            spans.bounds[1:] - 1 if geometry.paged else spans.bounds[:-1],
        )
        single = (spans.counts == 1) & geometry.paged
        self.cudnn = _prefixes(spans, *geometry.longest_cudnn) if tokens >= 2 * GRAIN else []
        self._decodes = _decodes(spans, np.flatnonzero(single), geometry.decode_items)
        self._prefills = _prefills(spans, np.flatnonzero(~single), self.cudnn, geometry.queries)
        recurring = np.flatnonzero(~single & (geometry.chunk > 0))
        self._chunks, self._prompts = (
            _chunks(spans, recurring, geometry.chunk),
            _chunks(spans, recurring, spans.tokens),
        )
        lists = [
            len(each.token) for each in (self._decodes, self._prefills, self._chunks, self._prompts)
        ]
        decodes, prefills, chunks, prompts = lists
        mode = lora_mode(spans, geometry)
        rows = tile_rows(mode, tokens, step_kind(spans, geometry))
        self._lora, self._counts, scratch = _lora(spans, mode, rows)
        self._narrowed: Work | None = None
        if geometry.max_narrowed:
            self._narrowed = Work(
                spans.firsts,
                geometry._replace(fuses=False, max_narrowed=0),
                min(tokens, geometry.max_narrowed),
            )
        firsts = self._narrowed.needs if self._narrowed else None
        expert_rank = max(
            (adapter.layout.expert_rank for adapter, _, _ in spans.groups if adapter), default=0
        )
        self.needs: Capacity = Capacity(
            mode,
            tokens,
            rows,
            decodes,
            prefills,
            chunks,
            prompts,
            self._counts.items,
            scratch,
            firsts,
            expert_rank,
        )

    def write(
        self,
        buffer: np.ndarray,
        capacity: Capacity,
        ids: np.ndarray,
        token_types: np.ndarray | None,
    ) -> None:
        spans, tokens, sections = self._spans, len(ids), capacity.clear(buffer)
        sections.token_ids[:tokens] = ids
        sections.positions[:tokens] = spans.positions
        sections.rows[:tokens] = np.repeat(spans.rows, spans.counts)
        if token_types is not None:
            sections.token_types[:tokens] = token_types
        if self.needs.mode == LoraMode.EXTRAS:
            adapters, _, bounds = _groups(spans)
            sections.adapters[:tokens] = np.repeat(adapters, np.diff(bounds))
        if self.needs.mode in EXPERT_MODES:
            starts = [
                adapter.start if adapter and adapter.layout.expert_rank else 0
                for adapter, _, _ in spans.groups
            ]
            sections.expert_adapters[:tokens] = np.repeat(starts, np.diff(_groups(spans)[2]))
        _put(sections.decodes, self._decodes)
        _put(sections.prefills, self._prefills)
        _put(sections.chunks, self._chunks)
        _put(sections.prompts, self._prompts)
        _put(sections.lora_items, self._lora)
        _put(sections.lora_counts, self._counts)
        if self._narrowed and capacity.narrowed:
            self._narrowed.write(sections.narrowed, capacity.narrowed, self._read, None)


def lora_mode(spans: Spans, geometry: Geometry) -> LoraMode:
    layouts = [adapter.layout for adapter, _, _ in spans.groups if adapter]
    if any(layout.extras for layout in layouts):
        return LoraMode.EXTRAS
    if any(layout.expert_rank for layout in layouts):
        return LoraMode.EXPERTS
    if not any(layout.rank for layout in layouts):
        return LoraMode.NONE
    if geometry.fuses and spans.tokens >= FUSED_TOKENS:
        sizes = np.diff(_groups(spans)[2])
        if (sizes + -sizes % FUSED_ROWS).sum() <= _FUSED_WASTE * spans.tokens:
            return LoraMode.FUSED
    return LoraMode.LORA


def step_kind(spans: Spans, geometry: Geometry) -> StepKind:
    if spans.tokens > len(spans.counts) or not geometry.paged:
        return StepKind.PREFILL
    crowded = (
        spans.tokens > max(CROWD, 4 * len(spans.groups))
        and lora_mode(spans, geometry) == LoraMode.LORA
    )
    return StepKind.CROWDED if crowded else StepKind.DECODE


def _put(section: np.ndarray, columns: tuple) -> None:
    if not len(section):
        return
    items = np.array(columns).reshape(len(columns), -1).T
    section.reshape(-1, ITEM)[: len(items), : len(columns)] = items


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts [2, 1]: the owners [0, 0, 1], and each item's index among its owner's, [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _decodes(spans: Spans, chosen: np.ndarray, enough: int) -> DecodeItem:
    """Long contexts are split until the device is busy, and evenly so."""
    lengths = spans.starts[chosen] + 1
    keys_per_split = max(_SMALLEST_SPLIT, lengths.sum() / enough)
    splits = np.clip(np.rint(lengths / keys_per_split).astype(np.int64), 1, _MOST_KV_SPLITS)
    if splits.sum() > enough:  # a few items too many would run after the others, on an idle device
        fewer = np.clip((lengths / keys_per_split).astype(np.int64), 1, _MOST_KV_SPLITS)
        splits = (
            fewer
            if fewer.sum() <= enough and (lengths / fewer).max() <= 1.5 * keys_per_split
            else splits
        )
    # The longest go first, to finish together.
    order = np.argsort(-lengths // splits, kind="stable")
    owners, split = _spread(splits := splits[order])
    span = chosen[order][owners]
    return DecodeItem(
        spans.bounds[span], spans.rows[span], spans.starts[span], split, splits[owners]
    )


def _prefixes(spans: Spans, most_queries: int, most_keys: int) -> list[Prefix]:
    prefixes = []
    for span in np.flatnonzero(spans.counts >= GRAIN):
        token, start, count = (
            int(each[span]) for each in (spans.bounds, spans.starts, spans.counts)
        )
        opening = 0 if start else _longest(OPENINGS, min(count, most_queries))
        offsets = range(opening, count - GRAIN + 1, GRAIN)
        blocks = [
            (token + at, keys)
            for at in offsets
            if (keys := _longest(PREFIXES, min(start + at, most_keys)))
        ]
        if opening or blocks:
            prefixes.append(Prefix(token, int(spans.rows[span]), opening, blocks))
    return prefixes


def _longest(lengths: range, most: int) -> int:
    return max((length for length in lengths if length <= most), default=0)


def _prefills(
    spans: Spans, chosen: np.ndarray, prefixes: list[Prefix], queries: int
) -> PrefillItem:
    if not len(chosen):
        return PrefillItem(*[chosen] * len(PrefillItem._fields))
    owners, tile = _spread(-(-spans.counts[chosen] // queries))
    # The longest contexts go first, to finish together.
    span, tile = chosen[owners][::-1], tile[::-1]
    offset, starts, counts = tile * queries, spans.starts[span], spans.counts[span]
    token, seen = spans.bounds[span] + offset, np.zeros_like(offset)
    for prefix in prefixes:
        seen[(prefix.token <= token) & (token < prefix.token + prefix.opening)] = prefix.opening
        for first, keys in prefix.blocks:
            seen[(first <= token) & (token < first + GRAIN)] = keys
    size = np.minimum(counts - offset, queries)
    return PrefillItem(token, spans.rows[span], starts + offset, size, starts + counts, seen)


def _chunks(spans: Spans, chosen: np.ndarray, tokens: int) -> ChunkItem:
    if not len(chosen):
        return ChunkItem(*[chosen] * len(ChunkItem._fields))
    owners, index = _spread(-(-spans.counts[chosen] // tokens))
    span, offset = chosen[owners], index * tokens
    size = np.minimum(spans.counts[span] - offset, tokens)
    return ChunkItem(
        spans.bounds[span] + offset, spans.rows[span], spans.starts[span] + offset, size, offset
    )


def _groups(spans: Spans) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each adapter's start in the arena, its rank, and the bounds of its tokens."""
    groups = [
        (a.start, a.layout.rank, first) if a else (0, 0, first) for a, first, _ in spans.groups
    ]
    adapters, ranks, firsts = np.array(groups).T
    return adapters, ranks, spans.bounds[np.append(firsts, len(spans.counts))]


def _lora(spans: Spans, mode: LoraMode, rows: int) -> tuple[LoraItem, LoraCounts, int]:
    """The items, their counts, and the elements of scratch that they fill."""
    if not mode:
        return LoraItem(*[()] * len(LoraItem._fields)), LoraCounts(0, 1, 0), 0
    adapters, ranks, bounds = _groups(spans)
    group, index = _spread(-(-np.diff(bounds) // rows))
    token = bounds[group] + index * rows
    size = np.minimum(bounds[group + 1] - token, rows)
    chunks = np.maximum(1, -(-ranks[group] // RANK_CHUNK))
    stops = np.cumsum(size * chunks)
    tile, chunk = _spread(chunks)
    if mode == LoraMode.FUSED:
        order = np.argsort(chunk, kind="stable")
        tile, chunk = tile[order], chunk[order]
    items = LoraItem(
        token[tile],
        size[tile],
        adapters[group[tile]],
        (stops - size * chunks)[tile],
        chunk,
        chunks[tile],
    )
    splits = min(
        MOST_SPLITS if spans.tokens <= _FEW_TOKENS else MOST_SPLITS // 2,
        max(1, SHRINK_JOBS // len(tile)),
    )
    return items, LoraCounts(len(tile), splits, len(token)), int(stops[-1]) * PARTS * RANK_CHUNK
