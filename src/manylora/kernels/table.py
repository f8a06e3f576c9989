"""How an adapter lies in the arena: a table with one entry a site, then its tensors at their true
size.

An entry's offsets count blocks from the adapter's own start, so an adapter can move, and one number
names it to a kernel. Offset 0 is the table itself and so means "absent". The arena begins with an
empty table: no adapter.
"""

import contextlib
import dataclasses
import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

BLOCK = 128
"""Elements of the model's dtype in a block."""
_RUN_BYTES = 4 * 2**20


class Field(IntEnum):
    RANK = 0
    A = 1  # [rank, inputs]; for an embedding, [size, rank]
    B = 2  # [rank, outputs]
    SCALE = 3  # float32; multiplies the base product, or replaces a norm's weight
    BIAS = 4  # float32
    ROWS = 5  # replacement rows of an embedding or a head
    INDEX = 6  # int32; an embedding's token -> row of ROWS or -1, a head's row of ROWS -> output
    COUNT = 7  # rows in ROWS
    SIZE = 8  # tokens of an embedding, outputs of a head
    # For experts, A and B have COUNT and SIZE rows. INDEX has each expert's rank, and its first row
    # in each.


class Deferred(NamedTuple):
    """A tensor that is made only when its turn comes to be written."""

    shape: tuple[int, ...]
    make: Callable[[], Tensor]


_ALONE = contextlib.nullcontext()
ENTRY = len(Field)
Entry = Mapping[Field, Tensor | Deferred | int]
_OWN_DTYPE = {Field.SCALE: torch.float32, Field.BIAS: torch.float32, Field.INDEX: torch.int32}


def _blocks(count: int, item: torch.dtype, dtype: torch.dtype) -> int:
    return math.ceil(count * item.itemsize / (BLOCK * dtype.itemsize))


def table_blocks(sites: int, dtype: torch.dtype) -> int:
    return _blocks(sites * ENTRY, torch.int32, dtype)


def _view(buffer: Tensor, block: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    start = block * BLOCK
    return (
        buffer[start : start + _blocks(math.prod(shape), dtype, buffer.dtype) * BLOCK]
        .view(dtype)[: math.prod(shape)]
        .view(*shape)
    )


Stage = Literal["text", "tower", "projector"]
"""What a layer runs over: a step's tokens, the patches of images, or the features made of those."""


class StageChanges(NamedTuple):
    """The `rank` and `extras` of a `Layout`, for the layers of one stage."""

    rank: int = 0
    extras: bool = False


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The host's copy of what it needs to know about a packed adapter."""

    table: np.ndarray
    rank: int
    """The largest rank inside the backbone's linear layers."""
    extras: bool
    """It does more than plain LoRA inside the backbone."""
    attachments: Mapping[str, tuple[int, tuple[int, ...]]]
    """Float32 tensors that belong to no site: their block and shape."""
    settings: Any
    """Whatever the pooler keeps about the adapter."""
    expert_rank: int = 0
    """The largest on routed experts."""
    vision: Mapping[Stage, StageChanges] = dataclasses.field(default_factory=dict)
    """What it does to the tower and the projector. The fields above leave those out."""
    vision_digest: bytes = b""
    """A hash of its changes to those two. Empty if it leaves them alone."""


def blank_memory(nbytes: int) -> mmap.mmap:
    """Zeros that are quick to fill and to free.

    Freeing a large `bytes` would hold the GIL, and so the step.
    """
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        if nbytes >= 2**23:
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class Run(NamedTuple):
    """A few megabytes of a packed adapter's tensors, which can be written on their own."""

    start: int
    stop: int
    """Both in bytes."""
    tensors: list[tuple[int, Tensor | Deferred, torch.dtype]]
    """Each with its first byte, and the dtype that it is given."""

    @torch.inference_mode()
    def write(self, memory: memoryview, turn: AbstractContextManager[Any] = _ALONE) -> None:
        """Fill the start of `memory`, padding included.

        Each small call of PyTorch hands the GIL to another thread, which made six threads slower
        than one. So threads that write side by side make those calls in their `turn`.
        """
        sources = [
            source.make() if isinstance(source, Deferred) else source
            for _, source, _ in self.tensors
        ]
        conversions = []
        copies = []
        with turn:
            for source, target in zip(sources, self._targets(memory), strict=True):
                if not source.is_contiguous() and source.dtype != target.dtype:
                    # Converting while transposing takes twice as long as one after the other.
                    converted = torch.empty_like(source, dtype=target.dtype)
                    conversions.append((converted, source))
                    source = converted
                # PyTorch's special path for transposing a matrix is three times slower than this.
                copies.append((target[None], source[None]))
        _copy_all(conversions)
        _copy_all(copies)

    def _targets(self, memory: memoryview) -> Iterator[Tensor]:
        """Yield each tensor's place in `memory`, and clear the padding after it."""
        ends = [start for start, _, _ in self.tensors[1:]] + [self.stop]
        for (start, source, dtype), end in zip(self.tensors, ends, strict=True):
            own = memory[start - self.start : end - self.start]
            size = math.prod(source.shape) * dtype.itemsize
            own[size:] = bytes(len(own) - size)
            if size:
                yield torch.frombuffer(own[:size], dtype=dtype).view(source.shape)
            else:
                yield torch.empty(source.shape, dtype=dtype)


def _copy_all(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copy the second of each pair into the first, in one call."""
    if pairs:
        targets, sources = zip(*pairs, strict=True)
        torch._foreach_copy_(targets, sources)


class Packing:
    """Where each tensor of an adapter goes. Nothing has been copied yet."""

    def __init__(
        self,
        entries: Mapping[int, Entry],
        attachments: Mapping[str, Tensor],
        sites: int,
        dtype: torch.dtype,
    ) -> None:
        self.dtype = dtype
        self.table = np.zeros((sites, ENTRY), np.int32)
        self.runs: list[Run] = []
        self.nbytes = 0
        self._blocks: dict[tuple[int, torch.dtype], int] = {}
        self._place(torch.from_numpy(self.table), torch.int32)
        # Field by field, so that the A of parts that share an input lie end to end.
        for field, site in sorted(
            (field, site) for site, entry in entries.items() for field in entry
        ):
            value = entries[site][field]
            item = _OWN_DTYPE.get(field, dtype)
            self.table[site, field] = value if isinstance(value, int) else self._place(value, item)
        self.attachments = {
            name: (self._place(tensor, torch.float32), tuple(tensor.shape))
            for name, tensor in attachments.items()
        }

    def write(self) -> Tensor:
        memory = memoryview(blank_memory(self.nbytes))
        for run in self.runs:
            run.write(memory[run.start :])
        return torch.frombuffer(memory, dtype=self.dtype)

    def _place(self, tensor: Tensor | Deferred, item: torch.dtype) -> int:
        """Its first block. Sites may share a tensor."""
        if (id(tensor), item) not in self._blocks:
            start = self.nbytes
            block_bytes = BLOCK * self.dtype.itemsize
            self._blocks[id(tensor), item] = start // block_bytes
            self.nbytes += _blocks(math.prod(tensor.shape), item, self.dtype) * block_bytes
            has_room = self.runs and self.nbytes - self.runs[-1].start <= _RUN_BYTES
            run = self.runs.pop() if has_room else Run(start, start, [])
            run.tensors.append((start, tensor, item))
            self.runs.append(run._replace(stop=self.nbytes))
        return self._blocks[id(tensor), item]


def pack(
    entries: Mapping[int, Entry], attachments: Mapping[str, Tensor], sites: int, dtype: torch.dtype
) -> tuple[Tensor, np.ndarray, dict[str, tuple[int, tuple[int, ...]]]]:
    """Lay an adapter out in one host buffer.

    Returns it, its table, and where the attachments are.
    """
    packing = Packing(entries, attachments, sites, dtype)
    return packing.write(), packing.table, packing.attachments


@dataclass(frozen=True)
class Resident:
    """An adapter in the arena."""

    arena: Tensor
    start: int
    """Its first block."""
    layout: Layout
    nbytes: int = 0
    views: dict[Any, Any] = dataclasses.field(
        default_factory=dict, init=False, compare=False, repr=False
    )
    """Where kernels keep views of it from step to step."""

    def in_stage(self, stage: Stage) -> "Resident | None":
        """The adapter as the kernels of a tower or a projector see it, if it changes that."""
        changes = self.layout.vision.get(stage)
        if changes is None:
            return None
        layout = dataclasses.replace(
            self.layout, rank=changes.rank, extras=changes.extras, expert_rank=0
        )
        return dataclasses.replace(self, layout=layout)

    def entry(self, site: int) -> list[int]:
        return self.layout.table[site].tolist()

    def tensor(self, site: int, field: Field, *shape: int) -> Tensor | None:
        offset = int(self.layout.table[site, field])
        dtype = _OWN_DTYPE.get(field, self.arena.dtype)
        return _view(self.arena, self.start + offset, shape, dtype) if offset else None

    def attachment(self, name: str) -> Tensor:
        offset, shape = self.layout.attachments[name]
        return _view(self.arena, self.start + offset, shape, torch.float32)
