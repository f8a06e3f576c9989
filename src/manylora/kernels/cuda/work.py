"""The host's lists of a step's work.

Kernels read the lists from one buffer of integers, so one CUDA graph serves any mix of requests
and adapters. `Work` makes the lists, and `Capacity` says where each lies in the buffer.
"""

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from manylora.kernels.cuda import lora_items as lora
from manylora.kernels.cuda.lists import ITEM, divide_up, put_items, spread
from manylora.kernels.cuda.lora_items import LoraTile
from manylora.kernels.interface import Spans

SMALL_STEP = 512
"""Up to this many tokens, a step is bound by memory and by launches."""
CROWD = 32
"""A decoding step of this many tokens may have so many for each adapter that it is CROWDED."""
SHARED_CROWD = 128
"""And one of this many may be SHARED."""
_SHARED_ROWS = 48
"""Its adapters have this many tokens each, on average."""

FUSED_TOKENS = 4096
"""The smallest step that uses the fused product."""
_FUSED_WASTE = 1.1
"""The fused product pays for whole tiles, so it takes only steps that nearly fill them."""

GRAIN = 1024
"""cuDNN plans each shape anew, so it takes queries only in multiples of this."""
OPENINGS = range(4 * GRAIN, 16 * GRAIN + 1, GRAIN)
"""The lengths of a sequence's start that cuDNN takes. Shorter ones would not repay its launches."""
PREFIXES = range(8 * GRAIN, 32 * GRAIN + 1, 2 * GRAIN)
"""The numbers of earlier keys that cuDNN takes for later queries. Fewer would not repay a copy."""

_SMALLEST_KV_SPLIT = 64
_MOST_KV_SPLITS = 64
_ALIGNMENT = 4
"""Each section of the buffer starts at a multiple of this many integers, which is 16 bytes."""


class LoraMode(enum.IntEnum):
    """The adapters' work in a step. With the step's size and its `StepKind`, it picks a graph."""

    NONE = 0
    LORA = 1
    EXPERTS = 2
    """Plain LoRA, on routed experts too."""
    EXTRAS = 3
    """More than plain LoRA: DoRA, biases, norms, embeddings or replaced weights."""
    FUSED = 4
    """Plain LoRA, added inside our own base product."""


EXPERT_MODES = LoraMode.EXPERTS, LoraMode.EXTRAS


class StepKind(enum.Enum):
    PREFILL = enum.auto()
    """Some span has several tokens, or there is no KV cache."""
    DECODE = enum.auto()
    """Every span is one token."""
    CROWDED = enum.auto()
    """Every span is one token, and adapters have more of them than a small tile holds."""
    SHARED = enum.auto()
    """Every span is one token, and a few adapters have them all."""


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
    """A tile of `size` queries in a sequence of `length` tokens. cuDNN takes the first `seen`."""

    token: Any
    row: Any
    position: Any
    size: Any
    length: Any
    seen: Any


class ChunkItem(NamedTuple):
    """`size` tokens for a recurrent layer, at `offset` in their span: a chunk, or all of it."""

    token: Any
    row: Any
    position: Any
    size: Any
    offset: Any


class Sections(NamedTuple):
    """The parts of a step's buffer: their sizes, or the parts themselves."""

    token_ids: Any
    positions: Any
    rotary_positions: Any
    last_keys: Any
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
    """The share of one span's attention that cuDNN takes."""

    token: int
    row: int
    opening: int
    """The tokens at the start of the sequence, which it takes whole."""
    blocks: list[tuple[int, int]]
    """For each later block of GRAIN queries: its first token, and the keys that all of it sees."""


class Geometry(NamedTuple):
    """What the lists depend on, of the model and the device."""

    paged: bool
    """Whether there is a KV cache. Without one, each span is a whole sequence."""
    queries: int
    """The tokens in a tile of prefill attention."""
    decode_items: int
    """The items of decoding attention that fill the device."""
    chunk: int = 0
    """The tokens in a chunk of a recurrent layer, or 0 if the model has none."""
    longest_cudnn: tuple[int, int] = (0, 0)
    """The most queries and the most keys that cuDNN is ready for."""
    fuses: bool = False
    """Whether the model suits the fused product."""
    has_wide_tiles: bool = False
    """Whether the device and the dtype have room for LoRA's tiles of more than 16 ranks."""
    tiles_by_rank: bool = False
    """Whether the step is large and outside graphs, so that its ranks may choose its tile."""
    max_narrowed: int = 0
    """The most spans in a step, if the model narrows to one token of each. Otherwise 0."""


def lora_tile(mode: LoraMode, tokens: int, kind: StepKind) -> LoraTile:
    """Each tile of LoRA reads its adapter anew, and pays for its empty rows."""
    if mode == LoraMode.FUSED:
        return lora.FUSED
    if tokens > SMALL_STEP:
        return lora.LARGE
    if kind == StepKind.DECODE:
        return lora.FEW_ROWS
    if kind == StepKind.SHARED:
        return lora.SHARED
    return lora.MANY_ROWS


@dataclass(frozen=True)
class Capacity:
    """How much of each kind of work a step's buffer can hold."""

    mode: LoraMode
    tokens: int
    lora_tile: LoraTile
    decodes: int
    prefills: int
    chunks: int
    prompts: int
    lora_items: int
    scratch: int
    narrowed: "Capacity | None" = None
    """The inner step of one token for each span. Its token ids are their indices in this step."""
    expert_rank: int = 0
    """The largest rank on experts, if the step runs outside graphs. It allows a faster kernel."""

    @cached_property
    def _slices(self) -> list[slice]:
        sizes = Sections(
            token_ids=self.tokens,
            positions=self.tokens,
            rotary_positions=self.tokens,
            last_keys=self.tokens,
            token_types=self.tokens,
            rows=self.tokens,
            adapters=self.tokens,
            expert_adapters=self.tokens if self.mode in EXPERT_MODES else 0,
            decodes=ITEM * self.decodes,
            prefills=ITEM * self.prefills,
            chunks=ITEM * self.chunks,
            prompts=ITEM * self.prompts,
            lora_counts=ITEM,
            lora_items=ITEM * self.lora_items,
            narrowed=self.narrowed.size if self.narrowed else 0,
        )
        slices = []
        start = 0
        for size in sizes:
            slices.append(slice(start, start + size))
            start += divide_up(size, _ALIGNMENT) * _ALIGNMENT
        return slices

    @property
    def size(self) -> int:
        """The integers in the buffer."""
        return self._slices[-1].stop

    def split(self, buffer: Any) -> Sections:
        """Views of the sections of a buffer, which may be an array or a tensor."""
        return Sections(*(buffer[part] for part in self._slices))

    def clear(self, buffer: np.ndarray) -> Sections:
        """Make the buffer a step with no work, whose tokens are all padding."""
        buffer[:] = 0
        sections = self.split(buffer)
        sections.rows[:] = -1
        if self.narrowed:
            self.narrowed.clear(sections.narrowed)
        return sections

    def holds(self, other: "Capacity") -> bool:
        """Whether a step that needs `other` can run in this buffer."""
        if other.narrowed and not (self.narrowed and self.narrowed.holds(other.narrowed)):
            return False
        return (
            self.mode >= other.mode
            and self.tokens >= other.tokens
            and self.decodes >= other.decodes
            and self.prefills >= other.prefills
            and self.chunks >= other.chunks
            and self.prompts >= other.prompts
            and self.lora_items >= other.lora_items
            and self.scratch >= other.scratch
        )


class Work:
    """The lists of one step, for a buffer that holds `tokens`. `needs` is the room they take."""

    def __init__(self, spans: Spans, geometry: Geometry, tokens: int) -> None:
        self._spans = spans
        self._paged = geometry.paged
        is_decoding = (spans.counts == 1) & geometry.paged
        decoding = np.flatnonzero(is_decoding)
        prefilling = np.flatnonzero(~is_decoding)

        self.cudnn: list[Prefix] = []
        if tokens >= 2 * GRAIN and spans.last_keys is None:  # cuDNN's mask is only causal
            self.cudnn = _list_prefixes(spans, *geometry.longest_cudnn)
        self._decodes = _list_decodes(spans, decoding, geometry.decode_items)
        self._prefills = _list_prefills(spans, prefilling, self.cudnn, geometry.queries)
        recurring = prefilling if geometry.chunk else prefilling[:0]
        self._chunks = _list_chunks(spans, recurring, geometry.chunk)
        self._prompts = _list_chunks(spans, recurring, spans.tokens)

        mode = lora_mode(spans, geometry)
        tile = lora_tile(mode, tokens, step_kind(spans, geometry))
        self._lora = lora.NO_LORA
        if mode != LoraMode.NONE:
            runs = _adapter_runs(spans)
            if geometry.tiles_by_rank and mode != LoraMode.FUSED:
                tile = lora.tile_for_ranks(runs)
            self._lora = lora.list_lora(runs, tile)
        expert_ranks = [adapter.layout.expert_rank for adapter, _, _ in spans.groups if adapter]

        self._narrowed: Work | None = None
        if geometry.max_narrowed:
            inner_geometry = geometry._replace(fuses=False, tiles_by_rank=False, max_narrowed=0)
            self._narrowed = Work(spans.firsts, inner_geometry, min(tokens, geometry.max_narrowed))

        self.needs: Capacity = Capacity(
            mode=mode,
            tokens=tokens,
            lora_tile=tile,
            decodes=len(self._decodes.token),
            prefills=len(self._prefills.token),
            chunks=len(self._chunks.token),
            prompts=len(self._prompts.token),
            lora_items=self._lora.counts.items,
            scratch=self._lora.scratch,
            narrowed=self._narrowed.needs if self._narrowed else None,
            expert_rank=max(expert_ranks, default=0),
        )

    def write(
        self,
        buffer: np.ndarray,
        capacity: Capacity,
        ids: np.ndarray,
        token_types: np.ndarray | None,
    ) -> None:
        """Fill a buffer of that capacity, which must hold `needs`."""
        spans = self._spans
        tokens = len(ids)
        sections = capacity.clear(buffer)
        sections.token_ids[:tokens] = ids
        sections.positions[:tokens] = spans.positions
        sections.rotary_positions[:tokens] = spans.rotary_positions
        if spans.last_keys is not None:
            sections.last_keys[:tokens] = spans.last_keys
        sections.rows[:tokens] = np.repeat(spans.rows, spans.counts)
        if token_types is not None:
            sections.token_types[:tokens] = token_types
        if self.needs.mode in EXPERT_MODES:
            self._write_adapters(sections, tokens)
        put_items(sections.decodes, self._decodes)
        put_items(sections.prefills, self._prefills)
        put_items(sections.chunks, self._chunks)
        put_items(sections.prompts, self._prompts)
        put_items(sections.lora_items, self._lora.items)
        put_items(sections.lora_counts, self._lora.counts)
        if self._narrowed and capacity.narrowed:
            # Generation reads each span's last token, and pooling its first.
            kept = spans.bounds[1:] - 1 if self._paged else spans.bounds[:-1]
            self._narrowed.write(sections.narrowed, capacity.narrowed, kept, None)

    def _write_adapters(self, sections: Sections, tokens: int) -> None:
        """Give each token its adapter's start in the arena, for the kernels that have no list."""
        groups = _adapter_runs(self._spans)
        sizes = np.diff(groups.bounds)
        if self.needs.mode == LoraMode.EXTRAS:
            sections.adapters[:tokens] = np.repeat(groups.starts, sizes)
        changes_experts = [
            adapter is not None and adapter.layout.expert_rank > 0
            for adapter, _, _ in self._spans.groups
        ]
        sections.expert_adapters[:tokens] = np.repeat(groups.starts * changes_experts, sizes)


def lora_mode(spans: Spans, geometry: Geometry) -> LoraMode:
    layouts = [adapter.layout for adapter, _, _ in spans.groups if adapter]
    if any(layout.extras for layout in layouts):
        return LoraMode.EXTRAS
    if any(layout.expert_rank for layout in layouts):
        return LoraMode.EXPERTS
    if not any(layout.rank for layout in layouts):
        return LoraMode.NONE
    if geometry.fuses and spans.tokens >= FUSED_TOKENS:
        sizes = np.diff(_adapter_runs(spans).bounds)
        tiled_tokens = lora.FUSED.rows * divide_up(sizes, lora.FUSED.rows).sum()
        if tiled_tokens <= _FUSED_WASTE * spans.tokens:
            return LoraMode.FUSED
    return LoraMode.LORA


def step_kind(spans: Spans, geometry: Geometry) -> StepKind:
    if spans.tokens > len(spans.counts) or not geometry.paged:
        return StepKind.PREFILL
    if lora_mode(spans, geometry) != LoraMode.LORA:
        return StepKind.DECODE
    tokens_each = spans.tokens / len(spans.groups)
    if geometry.has_wide_tiles and spans.tokens >= SHARED_CROWD and tokens_each >= _SHARED_ROWS:
        return StepKind.SHARED
    if spans.tokens >= CROWD and tokens_each > lora.FEW_ROWS.rows:
        return StepKind.CROWDED
    return StepKind.DECODE


def _list_decodes(spans: Spans, chosen: np.ndarray, enough: int) -> DecodeItem:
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


def _list_prefixes(spans: Spans, most_queries: int, most_keys: int) -> list[Prefix]:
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


def _list_prefills(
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


def _list_chunks(spans: Spans, chosen: np.ndarray, tokens: int) -> ChunkItem:
    if not len(chosen):
        return ChunkItem(*[chosen] * len(ChunkItem._fields))
    owners, index = spread(divide_up(spans.counts[chosen], tokens))
    span = chosen[owners]
    offset = index * tokens
    return ChunkItem(
        token=spans.bounds[span] + offset,
        row=spans.rows[span],
        position=spans.starts[span] + offset,
        size=np.minimum(spans.counts[span] - offset, tokens),
        offset=offset,
    )


def _adapter_runs(spans: Spans) -> lora.AdapterRuns:
    groups = []
    for adapter, first_span, _ in spans.groups:
        if adapter:
            groups.append((adapter.start, adapter.layout.rank, first_span))
        else:
            groups.append((0, 0, first_span))
    starts, ranks, first_spans = np.array(groups).T
    bounds = spans.bounds[np.append(first_spans, len(spans.counts))]
    return lora.AdapterRuns(starts, ranks, bounds)
