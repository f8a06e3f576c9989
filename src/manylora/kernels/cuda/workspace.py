"""What outlives a step: tile sizes for this model and device, and the tensors whose addresses graphs hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda.work import FUSED_ROWS, PARTS, RANK_CHUNK, SHRINK_JOBS, Geometry
from manylora.kernels.interface import AttentionWeights

SCRATCH = 2**22
"""Elements of LoRA scratch that graphs share. A step that needs more runs outside them."""


def padded(head_size: int) -> int:
    return max(16, next_power_of_2(head_size))


class Card(NamedTuple):
    capability: int
    processors: int
    shared_memory: int


def read_card(device: torch.device) -> Card:
    if device.type != "cuda":  # the interpreter
        return Card(0, 4, 0)
    card: Any = torch.cuda.get_device_properties(device)
    return Card(10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)


class Workspace:
    def __init__(
        self, arena: Tensor, page_table: Tensor | None, attentions: Sequence[AttentionWeights], rows: int
    ) -> None:
        device = arena.device
        self.arena, self.page_table = arena, page_table
        self.side = torch.cuda.Stream(device, priority=-1) if arena.is_cuda else None
        self.card = read_card(device)

        # Attention keeps a few tiles of keys and values in shared memory.
        head_bytes = max(padded(layer.head_size) for layer in attentions) * arena.itemsize
        large_memory = self.card.shared_memory >= 160_000
        self.stages = 3 if head_bytes <= 256 and large_memory else 2
        self.keys = 64 if head_bytes <= (512 if large_memory else 256) else 32 if head_bytes <= 512 else 16
        kv_heads = [layer.kv_heads for layer in attentions]
        self.geometry = Geometry(page_table is not None, self.keys, cdiv(4 * self.card.processors, min(kv_heads)))

        items = self.most_decodes(rows)
        record = max(layer.heads * (padded(layer.head_size) + 16) for layer in attentions)
        self.decode_partials = torch.empty(items * record, device=device)
        self.decode_arrivals = torch.zeros(items * max(kv_heads), dtype=torch.int32, device=device)
        self.shrink_partials = torch.empty(SHRINK_JOBS * PARTS * FUSED_ROWS * RANK_CHUNK, device=device)
        self.shrink_arrivals = torch.zeros(SHRINK_JOBS * PARTS, dtype=torch.int32, device=device)
        self.scratch = arena.new_empty(SCRATCH)

    def most_decodes(self, rows: int) -> int:
        return rows + self.geometry.decode_items if self.geometry.paged else 0
