"""LoRA on the language model's head, for every row's own adapter in two launches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.cuda.launch import Launch, launch
from manylora.kernels.cuda.lists import ITEM, put_items
from manylora.kernels.cuda.lora.launcher import LoraLauncher
from manylora.kernels.cuda.lora_items import MANY_ROWS, AdapterRuns, list_lora
from manylora.kernels.cuda.work import Capacity, LoraMode
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import Group, LinearWeights
from manylora.kernels.table import Field


def add_lora(
    workspace: Workspace,
    logits: Tensor,
    x: Tensor,
    weights: LinearWeights,
    groups: Sequence[Group],
    launch: Launch = launch,
) -> None:
    """Add x A^T B to the logits. The groups cover all rows, and one without an adapter is left."""
    starts = []
    ranks = []
    for adapter, _, _ in groups:
        starts.append(adapter.start if adapter else 0)
        ranks.append(adapter.layout.table[weights.site, Field.RANK] if adapter else 0)
    bounds = [*(group.first for group in groups), len(x)]
    listed = list_lora(AdapterRuns(np.array(starts), np.array(ranks), np.array(bounds)), MANY_ROWS)

    size = ITEM * (1 + listed.counts.items)
    staged = torch.zeros(size, dtype=torch.int32, pin_memory=x.is_cuda)
    put_items(staged.numpy()[:ITEM], listed.counts)
    put_items(staged.numpy()[ITEM:], listed.items)
    buffer = staged.to(x.device, non_blocking=True)

    capacity = Capacity(
        mode=LoraMode.LORA,
        tokens=len(x),
        lora_tile=MANY_ROWS,
        mixer_items=(),
        lora_items=listed.counts.items,
        scratch=listed.scratch,
    )
    lora = LoraLauncher(workspace, capacity, buffer[:ITEM], buffer[ITEM:], launch)
    scratch = lora.new_scratch()
    lora.shrink(x.contiguous(), scratch, weights)
    lora.expand(logits, scratch, weights, add=True)
