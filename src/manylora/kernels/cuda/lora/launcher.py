"""Launches LoRA's two products: shrink (x A^T into scratch) and expand (scratch B)."""

from typing import NamedTuple

from torch import Tensor
from triton import cdiv

from manylora.kernels.cuda.launch import Launch
from manylora.kernels.cuda.lora import products
from manylora.kernels.cuda.work import CROWD, MOST_SPLITS, PARTS, Capacity, LoraMode, Sections
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import Activation, LinearWeights


class _Tuning(NamedTuple):
    width: int
    """The bytes of a row that shrink reads at a time, or the columns that expand writes."""
    warps: int
    stages: int
    programs: int
    """The most programs for each multiprocessor. Each one loops over items."""


# Beside the base product, the kernels must fit in the shared memory that it leaves.
_SHRINK_BESIDE = _Tuning(width=256, warps=2, stages=5, programs=8)
_EXPAND_FEW_TOKENS = _Tuning(width=128, warps=2, stages=4, programs=3)
_EXPAND_BESIDE = _Tuning(width=128, warps=2, stages=4, programs=4)

_SHRINK_ALONE = _Tuning(width=256, warps=2, stages=4, programs=16)
_SHRINK_FUSED = _Tuning(width=128, warps=4, stages=3, programs=16)
_EXPAND_ALONE = _Tuning(width=64, warps=4, stages=3, programs=16)


class LoraLauncher:
    def __init__(
        self, workspace: Workspace, capacity: Capacity, sections: Sections, launch: Launch
    ) -> None:
        self._workspace = workspace
        self._capacity = capacity
        self._launch = launch
        self.runs_beside = capacity.tokens <= workspace.side_by_side
        """Whether the step is small enough for LoRA to run beside the base product."""
        self.work_arguments = {
            "arena": workspace.arena,
            "counts": sections.lora_counts,
            "items": sections.lora_items,
        }
        """How a kernel finds the step's items and their adapters."""
        self._shrinking, self._expanding = _choose_tunings(capacity, self.runs_beside)

    def new_scratch(self) -> Tensor:
        """Room for the output of shrink. Small steps share one tensor, which graphs can hold."""
        shared = self._workspace.scratch
        if self.runs_beside and self._capacity.scratch <= len(shared):
            return shared
        return shared.new_empty(self._capacity.scratch)

    def shrink(self, x: Tensor, scratch: Tensor, weights: LinearWeights) -> None:
        tuning = self._shrinking
        parts = len(weights.widths)
        self._launch(
            products.shrink,
            grid=self._grid(tuning, jobs_per_item=parts * MOST_SPLITS),
            x=x,
            **self.work_arguments,
            scratch=scratch,
            partials=self._workspace.shrink_partials,
            arrivals=self._workspace.shrink_arrivals,
            site=weights.site,
            parts=parts,
            inputs=x.shape[1],
            ROWS=self._capacity.tile_rows,
            STEP=tuning.width // x.itemsize,
            num_warps=tuning.warps,
            num_stages=tuning.stages,
        )

    def expand(self, y: Tensor, scratch: Tensor, weights: LinearWeights, add: bool) -> None:
        """Write the adapters' part into y, or with `add`, add it to what y holds."""
        tuning = self._expanding
        blocks = sum(cdiv(width, tuning.width) for width in weights.widths)
        widths = weights.widths + (0,) * (PARTS - len(weights.widths))
        self._launch(
            products.expand,
            grid=self._grid(tuning, jobs_per_item=blocks),
            y=y,
            **self.work_arguments,
            scratch=scratch,
            site=weights.site,
            width0=widths[0],
            width1=widths[1],
            width2=widths[2],
            width3=widths[3],
            ROWS=self._capacity.tile_rows,
            COLUMNS=tuning.width,
            STAGES=tuning.stages,
            ADD=add,
            EXTRAS=self._capacity.mode == LoraMode.EXTRAS,
            num_warps=tuning.warps,
            num_stages=1,
        )

    def expand_and_activate(
        self,
        out: Tensor,
        y: Tensor,
        scratch: Tensor,
        weights: LinearWeights,
        activation: Activation,
        gated: bool,
    ) -> None:
        """Write the activation of y plus the adapters' part into `out`."""
        tuning = self._expanding
        width = out.shape[1]
        self._launch(
            products.expand_and_activate,
            grid=self._grid(tuning, jobs_per_item=cdiv(width, tuning.width)),
            out=out,
            y=y,
            **self.work_arguments,
            scratch=scratch,
            site=weights.site,
            width=width,
            KIND=activation,
            GATED=gated,
            TWO_PARTS=len(weights.widths) == 2,
            ROWS=self._capacity.tile_rows,
            COLUMNS=tuning.width,
            STAGES=tuning.stages,
            num_warps=tuning.warps,
            num_stages=1,
        )

    def _grid(self, tuning: _Tuning, jobs_per_item: int) -> tuple[int]:
        most_jobs = self._capacity.lora_items * jobs_per_item
        most_programs = tuning.programs * self._workspace.device_info.processors
        return (min(most_jobs, most_programs),)


def _choose_tunings(capacity: Capacity, runs_beside: bool) -> tuple[_Tuning, _Tuning]:
    """The tuning of shrink and that of expand."""
    if capacity.mode == LoraMode.FUSED:
        return _SHRINK_FUSED, _EXPAND_ALONE
    if capacity.tokens <= CROWD:
        return _SHRINK_BESIDE, _EXPAND_FEW_TOKENS
    if runs_beside:
        return _SHRINK_BESIDE, _EXPAND_BESIDE
    return _SHRINK_ALONE, _EXPAND_ALONE
