"""What outlives a step: tile sizes for this model and device, and the tensors whose addresses
graphs hold.
"""

from collections.abc import Sequence
from statistics import median_low
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda.work import (
    FUSED_ROWS,
    PARTS,
    RANK_CHUNK,
    SHRINK_JOBS,
    SMALL_STEP,
    Geometry,
)
from manylora.kernels.interface import AttentionWeights

SCRATCH = 2**22
"""Elements of LoRA scratch that graphs share. A step that needs more runs outside them."""
_SIDE_BY_SIDE = 1536
"""Up to this many tokens, LoRA gains more by running beside the base product than it loses by
writing its own term.
"""


def padded(head_size: int) -> int:
    return max(16, next_power_of_2(head_size))


class DeviceInfo(NamedTuple):
    capability: int
    processors: int
    shared_memory: int

    @property
    def has_large_memory(self) -> bool:
        return self.shared_memory >= 160_000

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def overlaps(self) -> bool:
        """Kernels start early; see `overlap`.

        Later cards could too, but tiles are tuned for this one.
        """
        return self.capability == 90


def read_device_info(device: torch.device) -> DeviceInfo:
    if device.type != "cuda":  # the interpreter
        return DeviceInfo(0, 4, 0)
    device_info: Any = torch.cuda.get_device_properties(device)
    return DeviceInfo(
        10 * device_info.major + device_info.minor,
        device_info.multi_processor_count,
        device_info.shared_memory_per_block_optin,
    )


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    """The most for a thread, where a limit lets two programs share a multiprocessor."""


class Tiles(NamedTuple):
    """How attention is cut for one size of head.

    A few tiles of keys and values must fit in shared memory.
    """

    prefill: Tile
    short_prefill: Tile
    """For small steps, which large tiles would not spread over the whole GPU."""
    decode: Tile
    long_decode: Tile
    """For few sequences. Their steps take long only if their contexts are long."""


def choose_tiles(head_size: int, itemsize: int, device_info: DeviceInfo) -> Tiles:
    if (head_size, itemsize, device_info.capability) == (128, 2, 90):
        return Tiles(
            Tile(128, 64, 8, 2, registers=128),
            Tile(64, 64, 4, 3),
            Tile(16, 64, 4, 2),
            Tile(16, 128, 4, 2),
        )
    head_bytes, large = head_size * itemsize, device_info.has_large_memory
    if head_bytes <= 256:
        prefill, decode = (
            (Tile(64, 64, 4, 3), Tile(16, 32, 2, 3))
            if large
            else (Tile(64, 64, 4, 2), Tile(16, 64, 4, 2))
        )
        return Tiles(prefill, prefill, decode, decode)
    if head_bytes <= 512:
        prefill = Tile(64, 32, 4, 3) if large else Tile(32, 32, 4, 2)
    elif head_bytes <= 1024:
        prefill = Tile(32, 32, 4, 2) if large else Tile(16, 16, 4, 2)
    else:
        prefill = Tile(16, 16, 4, 1)
    decode = prefill._replace(queries=16)
    return Tiles(prefill, prefill, decode, decode)


class Workspace:
    def __init__(
        self,
        arena: Tensor,
        attentions: Sequence[AttentionWeights],
        rows: int,
        paged: bool,
        recurrent: bool = False,
    ) -> None:
        device = arena.device
        self.arena, self.device_info = arena, read_device_info(device)
        self.rounds_early = False
        """Norms and activations also give their output in FP8, for the product that follows."""
        self.side = torch.cuda.Stream(device, priority=-1) if arena.is_cuda else None
        self.side_by_side = _SIDE_BY_SIDE
        sizes, kv_heads = (
            {layer.head_size for layer in attentions},
            [layer.kv_heads for layer in attentions] or [1],
        )
        self.tiles = {
            size: choose_tiles(padded(size), arena.itemsize, self.device_info) for size in sizes
        }
        self.geometry = Geometry(
            paged=paged,
            queries=max((tiles.prefill.queries for tiles in self.tiles.values()), default=64),
            decode_items=cdiv(4 * self.device_info.processors, median_low(kv_heads)),
            chunk=0 if not recurrent else 64 if arena.itemsize == 2 else 16,
        )

        items = self.most_decodes(rows)
        record = max(
            (layer.heads * (padded(layer.head_size) + 16) for layer in attentions), default=0
        )
        self.decode_partials = torch.empty(items * record, device=device)
        self.decode_arrivals = torch.zeros(items * max(kv_heads), dtype=torch.int32, device=device)
        self.shrink_partials = torch.empty(
            SHRINK_JOBS * PARTS * FUSED_ROWS * RANK_CHUNK, device=device
        )
        self.shrink_arrivals = torch.zeros(SHRINK_JOBS * PARTS, dtype=torch.int32, device=device)
        self.scratch = arena.new_empty(SCRATCH)

    def fit(self, step_tokens: int) -> None:
        """Side by side, a token takes twice the memory, so such steps must be well short of the
        largest.
        """
        self.side_by_side = min(max(step_tokens // 4, SMALL_STEP), _SIDE_BY_SIDE)

    def most_decodes(self, rows: int) -> int:
        return rows + self.geometry.decode_items if self.geometry.paged else 0
