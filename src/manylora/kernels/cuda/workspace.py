"""What outlives a step: the device's properties, and the tensors that graphs hold."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from manylora.kernels.cuda.lora_items import FEW_ROWS
from manylora.kernels.cuda.progress import StepProgress
from manylora.kernels.cuda.side_streams import SideStreams
from manylora.kernels.cuda.work import SMALL_STEP

SCRATCH = 2**22
"""Elements of LoRA scratch that graphs share. A step that needs more runs outside them."""
SHRINK_PARTIALS = 2**14
"""Floats for each multiprocessor, for the partial sums of shrink's splits."""
_SIDE_BY_SIDE = 1536
"""Up to this many tokens, LoRA gains more beside the base product than its own partial costs."""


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


class Workspace:
    """What the steps of one model on one device share. `rows` is the most sequences in a step.

    With `paged`, sequences keep state between steps. Without, each span is a whole sequence.
    """

    def __init__(self, arena: Tensor, rows: int, paged: bool, most_verified: int = 0) -> None:
        device = arena.device
        self.arena = arena
        self.rows = rows
        self.paged = paged
        self.most_verified = most_verified
        """The most tokens in a step that verifies drafts."""
        self.device_info = read_device_info(device)
        self.rounds_early = False
        """Whether norms and activations also write their output in FP8, for the next product."""
        self.streams = SideStreams(device)
        self.side_by_side = _SIDE_BY_SIDE
        """The most tokens in a step in which LoRA runs beside the base product."""
        self.progress = StepProgress(device)

        self.has_wide_tiles = arena.itemsize == 2 and self.device_info.has_large_memory

        # Split kernels write partial results, and count arrivals so that the last one merges them.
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
