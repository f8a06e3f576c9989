"""How an adapter lies in the arena: a table with one entry a site, then its tensors at their true size.

An entry's offsets count blocks from the adapter's own start, so an adapter can move, and one number names it to
a kernel. Offset 0 is the table itself and so means "absent". The arena begins with an empty table: no adapter.
"""

import contextlib
import dataclasses
import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

BLOCK = 128
"""Elements of the model's dtype in a block."""
_BYTES_PER_THREAD = 2**23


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
    # For experts, A and B have COUNT and SIZE rows. INDEX has each expert's rank, and its first row in each.


ENTRY = len(Field)
Entry = Mapping[Field, Tensor | int]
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


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The host's copy of what it needs to know about a packed adapter."""

    table: np.ndarray
    key: bytes
    """Equal for adapters whose tensors lie alike."""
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


def blank_memory(nbytes: int) -> mmap.mmap:
    """Zeros that are quick to fill and to free. Freeing a large `bytes` would hold the GIL, and so the step."""
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        if nbytes >= 2**23:
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def in_shares(work: Callable[[slice], object], count: int, nbytes: int, threads: int) -> None:
    """Do `work` on even shares of `count` items, on several threads if their `nbytes` repay starting them."""
    threads = min(threads, nbytes // _BYTES_PER_THREAD)
    if threads < 2:
        work(slice(0, count))
        return
    shares = [slice(count * index // threads, count * (index + 1) // threads) for index in range(threads)]
    with ThreadPoolExecutor(threads, "adapter-copy") as pool:
        list(pool.map(work, shares))


def pack(
    entries: Mapping[int, Entry], attachments: Mapping[str, Tensor], sites: int, dtype: torch.dtype, threads: int = 1
) -> tuple[Tensor, np.ndarray, dict[str, tuple[int, tuple[int, ...]]]]:
    """Lay an adapter out in one host buffer. Returns it, its table, and where the attachments are."""
    table = np.zeros((sites, ENTRY), np.int32)
    end = table_blocks(sites, dtype)
    placed = [(0, torch.from_numpy(table), torch.int32)]
    starts: dict[tuple[int, torch.dtype], int] = {}

    def place(tensor: Tensor, item: torch.dtype) -> int:
        nonlocal end
        if (id(tensor), item) not in starts:  # sites may share a tensor
            starts[id(tensor), item] = end
            placed.append((end, tensor, item))
            end += _blocks(tensor.numel(), item, dtype)
        return starts[id(tensor), item]

    # Field by field, so that the A of parts that share an input lie end to end.
    for field, site in sorted((field, site) for site, entry in entries.items() for field in entry):
        value = entries[site][field]
        table[site, field] = value if isinstance(value, int) else place(value, _OWN_DTYPE.get(field, dtype))
    attached = {name: (place(tensor, torch.float32), tuple(tensor.shape)) for name, tensor in attachments.items()}
    buffer = torch.frombuffer(blank_memory(end * BLOCK * dtype.itemsize), dtype=dtype)
    copies = [(_view(buffer, block, tensor.shape, item), tensor) for block, tensor, item in placed]

    @torch.inference_mode()
    def copy(share: slice) -> None:
        for target, source in copies[share]:
            target.copy_(source)

    in_shares(copy, len(copies), buffer.nbytes, threads)
    return buffer, table, attached


@dataclass(frozen=True)
class Resident:
    """An adapter in the arena."""

    arena: Tensor
    start: int
    """Its first block."""
    layout: Layout
    nbytes: int = 0
    views: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, compare=False, repr=False)
    """Where kernels keep views of it from step to step."""

    def entry(self, site: int) -> list[int]:
        return self.layout.table[site].tolist()

    def tensor(self, site: int, field: Field, *shape: int) -> Tensor | None:
        offset = int(self.layout.table[site, field])
        dtype = _OWN_DTYPE.get(field, self.arena.dtype)
        return _view(self.arena, self.start + offset, shape, dtype) if offset else None

    def attachment(self, name: str) -> Tensor:
        offset, shape = self.layout.attachments[name]
        return _view(self.arena, self.start + offset, shape, torch.float32)
