"""The host's lists of a step's work.

Kernels read the lists from one buffer of integers, so one CUDA graph serves any mix of requests
and adapters. `Work` makes the lists, and `Capacity` says where each lies in the buffer.
"""

import enum
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import ge
from typing import Any, NamedTuple, Protocol

import numpy as np

from manylora.kernels.cuda import lora_items as lora
from manylora.kernels.cuda.lists import ITEM, divide_up, put_items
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
_MOST_MIXED_TOKENS = 384
"""A larger step that has a prompt is seldom full of single tokens."""

FUSED_TOKENS = 4096
"""The smallest step that uses the fused product."""
_FUSED_WASTE = 1.1
"""The fused product pays for whole tiles, so it takes only steps that nearly fill them."""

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
    VERIFY = enum.auto()
    """Every span is one token and its drafts."""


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
    mixers: Any
    lora_counts: Any
    lora_items: Any
    narrowed: Any


class MixerWork(NamedTuple):
    """What one kind of mixer does in a step."""

    lists: tuple[tuple, ...]
    """Each list is a named tuple of columns. A kernel reads an item as one value of each."""
    host_plan: Any = None
    """Work that the host launches by its own plan. A step that has any runs outside graphs."""


class ListsWork(Protocol):
    def list_work(self, spans: Spans, tokens: int) -> MixerWork:
        """List the work for these spans, in a step that is padded to `tokens`."""


class Geometry(NamedTuple):
    """What the lists depend on, of the model and the device."""

    paged: bool
    """Whether there is a KV cache. Without one, each span is a whole sequence."""
    mixers: tuple[ListsWork, ...] = ()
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
    if tokens > SMALL_STEP or (kind == StepKind.PREFILL and tokens > _MOST_MIXED_TOKENS):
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
    mixer_items: tuple[tuple[int, ...], ...]
    """For each kind of mixer, the items in each of its lists."""
    lora_items: int
    scratch: int
    narrowed: "Capacity | None" = None
    """The inner step of one token for each span. Its token ids are their indices in this step."""
    expert_rank: int = 0
    """The largest rank on experts, if the step runs outside graphs. It allows a faster kernel."""
    verifies: bool = False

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
            mixers=ITEM * sum(chain(*self.mixer_items)),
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

    def mixer_lists(self, section: Any) -> list[list[Any]]:
        """Views of each mixer's lists, in the section of a buffer that holds them all."""
        by_mixer = []
        start = 0
        for counts in self.mixer_items:
            lists = []
            for count in counts:
                lists.append(section[start : start + ITEM * count])
                start += ITEM * count
            by_mixer.append(lists)
        return by_mixer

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
            and all(map(ge, chain(*self.mixer_items), chain(*other.mixer_items)))
            and self.lora_items >= other.lora_items
            and self.scratch >= other.scratch
        )


class Work:
    """The lists of one step, for a buffer that holds `tokens`. `needs` is the room they take."""

    def __init__(self, spans: Spans, geometry: Geometry, tokens: int) -> None:
        self._spans = spans
        self._paged = geometry.paged
        self._mixers = [mixer.list_work(spans, tokens) for mixer in geometry.mixers]
        self.host_plans = [work.host_plan for work in self._mixers]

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
            mixer_items=tuple(_count_items(work) for work in self._mixers),
            lora_items=self._lora.counts.items,
            scratch=self._lora.scratch,
            narrowed=self._narrowed.needs if self._narrowed else None,
            expert_rank=max(expert_ranks, default=0),
            verifies=spans.verifies,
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
        for work, lists in zip(self._mixers, capacity.mixer_lists(sections.mixers), strict=True):
            for columns, section in zip(work.lists, lists, strict=True):
                put_items(section, columns)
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
    if spans.verifies:
        return StepKind.VERIFY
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


def _count_items(work: MixerWork) -> tuple[int, ...]:
    return tuple(len(columns[0]) for columns in work.lists)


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
