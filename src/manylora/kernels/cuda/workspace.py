"""What outlives a step: the device's properties, tile sizes, and the tensors that graphs hold."""

from collections.abc import Sequence
from statistics import median_low
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda.lora_items import FEW_ROWS
from manylora.kernels.cuda.progress import StepProgress
from manylora.kernels.cuda.work import SMALL_STEP, Geometry
from manylora.kernels.interface import AttentionWeights

SCRATCH = 2**22
"""Elements of LoRA scratch that graphs share. A step that needs more runs outside them."""
SHRINK_PARTIALS = 2**14
"""Floats for each multiprocessor, for the partial sums of shrink's splits."""
_SIDE_BY_SIDE = 1536
"""Up to this many tokens, LoRA gains more beside the base product than its own partial costs."""
_DECODE_WAVES = 4
"""Contexts are split until each multiprocessor has about this many programs of decoding."""
_STATISTICS = 16
"""Floats after each head's partial result, which hold its softmax's statistics and align it."""


def padded(head_size: int) -> int:
    """The size of a head inside kernels: a power of two that the matrix units can take."""
    return max(16, next_power_of_2(head_size))


class DeviceInfo(NamedTuple):
    capability: int
    """The compute capability times ten: 80 for an A100, 89 for Ada, 90 for Hopper."""
    processors: int
    shared_memory: int
    """The most bytes for one program."""

    @property
    def has_large_memory(self) -> bool:
        return self.shared_memory >= 160_000

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def overlaps(self) -> bool:
        """Whether a kernel starts while the one before it finishes; see the module `overlap`.

        Cards after Hopper could do so too, but the tiles are tuned for Hopper.
        """
        return self.capability == 90


def read_device_info(device: torch.device) -> DeviceInfo:
    if device.type != "cuda":  # the interpreter
        return DeviceInfo(capability=0, processors=4, shared_memory=0)
    properties: Any = torch.cuda.get_device_properties(device)
    return DeviceInfo(
        capability=10 * properties.major + properties.minor,
        processors=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,
    )


class Tile(NamedTuple):
    """The queries and keys that a program of attention takes at a time, and its launch options."""

    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    """A thread's most registers, where a limit lets two programs share a multiprocessor."""


class Tiles(NamedTuple):
    """Attention's tiles for one size of head. A few of them must fit in shared memory."""

    prefill: Tile
    short_prefill: Tile
    """The tile for small steps, which large tiles would not spread over the whole GPU."""
    decode: Tile
    long_decode: Tile
    """The tile for few sequences, whose steps take long only if their contexts are long."""


def choose_tiles(head_size: int, itemsize: int, device_info: DeviceInfo) -> Tiles:
    if head_size == 128 and itemsize == 2 and device_info.capability == 90:
        return Tiles(
            prefill=Tile(128, 64, 8, 2, registers=128),
            short_prefill=Tile(64, 64, 4, 3),
            decode=Tile(16, 64, 4, 2),
            long_decode=Tile(16, 128, 4, 2),
        )
    head_bytes = head_size * itemsize
    large = device_info.has_large_memory
    if head_bytes <= 256:
        prefill = Tile(64, 64, 4, 3) if large else Tile(64, 64, 4, 2)
        decode = Tile(16, 32, 2, 3) if large else Tile(16, 64, 4, 2)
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
    """What the steps of one model on one device share. `rows` is the most sequences in a step.

    With `paged`, there is a KV cache. With `recurrent`, the model has gated delta layers.
    """

    def __init__(
        self,
        arena: Tensor,
        attentions: Sequence[AttentionWeights],
        rows: int,
        paged: bool,
        recurrent: bool = False,
    ) -> None:
        device = arena.device
        self.arena = arena
        self.device_info = read_device_info(device)
        self.rounds_early = False
        """Whether norms and activations also write their output in FP8, for the next product."""
        self.side = torch.cuda.Stream(device, priority=-1) if arena.is_cuda else None
        """The stream on which LoRA runs beside the base product."""
        self.side_by_side = _SIDE_BY_SIDE
        """The most tokens in a step in which it does."""
        self.progress = StepProgress(device)

        self.tiles = {}
        for head_size in {layer.head_size for layer in attentions}:
            self.tiles[head_size] = choose_tiles(
                padded(head_size), arena.itemsize, self.device_info
            )
        kv_heads = [layer.kv_heads for layer in attentions] or [1]
        chunk = 0
        if recurrent:
            chunk = 64 if arena.itemsize == 2 else 16
        self.geometry = Geometry(
            paged=paged,
            queries=max((tiles.prefill.queries for tiles in self.tiles.values()), default=64),
            decode_items=cdiv(_DECODE_WAVES * self.device_info.processors, median_low(kv_heads)),
            chunk=chunk,
            has_wide_tiles=arena.itemsize == 2 and self.device_info.has_large_memory,
        )

        # Split kernels write partial results, and count arrivals so that the last one merges them.
        items = self.most_decodes(rows)
        sizes = [layer.heads * (padded(layer.head_size) + _STATISTICS) for layer in attentions]
        self.decode_partials = torch.empty(items * max(sizes, default=0), device=device)
        self.decode_arrivals = torch.zeros(items * max(kv_heads), dtype=torch.int32, device=device)
        floats = SHRINK_PARTIALS * self.device_info.processors
        most_jobs = floats // (FEW_ROWS.rows * FEW_ROWS.ranks)
        self.shrink_partials = torch.empty(floats, device=device)
        self.shrink_arrivals = torch.zeros(most_jobs, dtype=torch.int32, device=device)
        self.scratch = arena.new_empty(SCRATCH)

    def fit(self, step_tokens: int) -> None:
        """Keep steps with LoRA beside the base product well short of the largest step.

        A token takes twice the memory in them.
        """
        self.side_by_side = min(max(step_tokens // 4, SMALL_STEP), _SIDE_BY_SIDE)

    def most_decodes(self, rows: int) -> int:
        """The most items of decoding for that many sequences."""
        if not self.geometry.paged:
            return 0
        return rows + self.geometry.decode_items
