"""Launches LoRA's two products: shrink (x A^T into scratch) and expand (scratch B)."""

from typing import NamedTuple

from torch import Tensor
from triton import cdiv

from manylora.kernels.cuda import lora_items
from manylora.kernels.cuda.launch import Launch
from manylora.kernels.cuda.lora import products
from manylora.kernels.cuda.work import Capacity, LoraMode
from manylora.kernels.cuda.workspace import SHRINK_PARTIALS, Workspace
from manylora.kernels.interface import Activation, LinearWeights


class _Shrink(NamedTuple):
    step_bytes: int
    """How much of a row it reads at a time."""
    warps: int
    stages: int
    programs: int
    """The most programs for each multiprocessor. Each one loops over items."""
    split_jobs: int
    """The inputs are split until each multiprocessor has this many jobs."""
    splits: int = 4
    """The most ways in which they are split."""
    registers: int | None = None
    """A thread's most registers, where more would keep programs off a multiprocessor."""


class _Expand(NamedTuple):
    columns: int
    warps: int
    stages: int
    programs: int
    loop_ranks: int
    """How many ranks it takes at a time, where an adapter has more than RANKS."""
    registers: int | None = None
    """As for shrink."""


class Tuning(NamedTuple):
    shrink: _Shrink
    expand: _Expand
    activate: _Expand | None = None
    """For expand with an activation, where that needs other settings."""


FEW_TOKENS = 64
"""Up to this many, the base product is bound by memory, and leaves LoRA the most room."""
FEWEST_TOKENS = 32
"""With more, the jobs of a finely split shrink crowd out the base product."""
_MOST_HELD_RANKS = 64
"""Expand keeps this many in shared memory. More would keep programs off a multiprocessor."""

# Beside the base product, the kernels must fit in the shared memory that it leaves.
_SHRINK_BESIDE = _Shrink(step_bytes=256, warps=2, stages=5, programs=8, split_jobs=8)
_EXPAND_BESIDE = _Expand(columns=128, warps=2, stages=4, programs=4, loop_ranks=16)
_BY_MOST_TOKENS = {
    # One token has to fill the GPU, so its jobs are narrow and read many ranks at once.
    1: Tuning(
        _SHRINK_BESIDE._replace(splits=8),
        _EXPAND_BESIDE._replace(columns=64, programs=3, loop_ranks=64),
    ),
    FEWEST_TOKENS: Tuning(
        _SHRINK_BESIDE._replace(splits=8),
        _EXPAND_BESIDE._replace(stages=3, loop_ranks=32, registers=168),
    ),
    FEW_TOKENS: Tuning(_SHRINK_BESIDE._replace(programs=4, split_jobs=4), _EXPAND_BESIDE),
}
TUNED_SIZES = tuple(_BY_MOST_TOKENS)
"""Decoding steps of these sizes use each of those tunings."""
_BESIDE = {
    lora_items.FEW_ROWS: Tuning(
        _SHRINK_BESIDE, _EXPAND_BESIDE._replace(stages=3, programs=12, registers=80)
    ),
    lora_items.MANY_ROWS: Tuning(_SHRINK_BESIDE, _EXPAND_BESIDE),
    lora_items.LARGE: Tuning(_SHRINK_BESIDE, _EXPAND_BESIDE),
    lora_items.SHARED: Tuning(
        _Shrink(step_bytes=128, warps=4, stages=4, programs=1, split_jobs=1, splits=8),
        _Expand(columns=128, warps=4, stages=3, programs=1, loop_ranks=32),
    ),
}

_SHRINK_ALONE = _Shrink(step_bytes=256, warps=2, stages=4, programs=16, split_jobs=4)
_EXPAND_ALONE = _Expand(columns=64, warps=4, stages=3, programs=16, loop_ranks=16)
_ALONE = {
    lora_items.LARGE: Tuning(_SHRINK_ALONE, _EXPAND_ALONE),
    lora_items.LARGE_MID_RANK: Tuning(_SHRINK_ALONE, _EXPAND_ALONE._replace(loop_ranks=32)),
    lora_items.LARGE_HIGH_RANK: Tuning(
        _SHRINK_ALONE._replace(step_bytes=128, warps=4),
        _EXPAND_ALONE._replace(columns=128, loop_ranks=64),
        activate=_EXPAND_ALONE._replace(loop_ranks=64),
    ),
    lora_items.FUSED: Tuning(
        _SHRINK_ALONE._replace(step_bytes=128, warps=4, stages=3, registers=128), _EXPAND_ALONE
    ),
}


class LoraLauncher:
    """`counts` and `listed` are the step's `LoraCounts` and `LoraItem`s, on the device."""

    def __init__(
        self,
        workspace: Workspace,
        capacity: Capacity,
        counts: Tensor,
        listed: Tensor,
        launch: Launch,
    ) -> None:
        self._workspace = workspace
        self._capacity = capacity
        self._launch = launch
        self.runs_beside = capacity.tokens <= workspace.side_by_side
        """Whether the step is small enough for LoRA to run beside the base product."""
        self.work_arguments = {"arena": workspace.arena, "counts": counts, "items": listed}
        """How a kernel finds the step's items and their adapters."""
        self._tuning = _choose_tuning(capacity, self.runs_beside)

    def new_scratch(self) -> Tensor:
        """Room for the output of shrink. Small steps share one tensor, which graphs can hold."""
        shared = self._workspace.scratch
        if self.runs_beside and self._capacity.scratch <= len(shared):
            return shared
        return shared.new_empty(max(self._capacity.scratch, 1))

    def shrink(self, x: Tensor, scratch: Tensor, weights: LinearWeights) -> None:
        tuning = self._tuning.shrink
        tile = self._capacity.lora_tile
        parts = len(weights.widths)
        split_jobs = min(tuning.split_jobs, SHRINK_PARTIALS // (tile.rows * tile.ranks))
        self._launch(
            products.shrink,
            grid=self._grid(tuning.programs, jobs_per_item=parts * tuning.splits),
            x=x,
            **self.work_arguments,
            scratch=scratch,
            partials=self._workspace.shrink_partials,
            arrivals=self._workspace.shrink_arrivals,
            site=weights.site,
            parts=parts,
            inputs=x.shape[1],
            split_jobs=split_jobs * self._workspace.device_info.processors,
            ROWS=tile.rows,
            RANKS=tile.ranks,
            STEP=tuning.step_bytes // x.itemsize,
            SPLITS=tuning.splits,
            num_warps=tuning.warps,
            num_stages=tuning.stages,
            maxnreg=tuning.registers,
        )

    def expand(self, y: Tensor, scratch: Tensor, weights: LinearWeights, add: bool) -> None:
        """Write the adapters' part into y, or with `add`, add it to what y holds."""
        tuning = self._tuning.expand
        blocks = sum(cdiv(width, tuning.columns) for width in weights.widths)
        widths = weights.widths + (0,) * (lora_items.PARTS - len(weights.widths))
        self._launch(
            products.expand,
            grid=self._grid(tuning.programs, jobs_per_item=blocks),
            y=y,
            **self.work_arguments,
            scratch=scratch,
            site=weights.site,
            width0=widths[0],
            width1=widths[1],
            width2=widths[2],
            width3=widths[3],
            ADD=add,
            EXTRAS=self._capacity.mode == LoraMode.EXTRAS,
            **self._expand_options(tuning),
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
        tuning = self._tuning.activate or self._tuning.expand
        width = out.shape[1]
        self._launch(
            products.expand_and_activate,
            grid=self._grid(tuning.programs, jobs_per_item=cdiv(width, tuning.columns)),
            out=out,
            y=y,
            **self.work_arguments,
            scratch=scratch,
            site=weights.site,
            width=width,
            KIND=activation,
            GATED=gated,
            TWO_PARTS=len(weights.widths) == 2,
            **self._expand_options(tuning),
        )

    def _expand_options(self, tuning: _Expand) -> dict[str, int | None]:
        return {
            "ROWS": self._capacity.lora_tile.rows,
            "RANKS": min(self._capacity.lora_tile.ranks, _MOST_HELD_RANKS),
            "LOOP_RANKS": tuning.loop_ranks,
            "COLUMNS": tuning.columns,
            "STAGES": tuning.stages,
            "num_warps": tuning.warps,
            "num_stages": 1,
            "maxnreg": tuning.registers,
        }

    def _grid(self, programs: int, jobs_per_item: int) -> tuple[int]:
        most_jobs = self._capacity.lora_items * jobs_per_item
        return (min(most_jobs, programs * self._workspace.device_info.processors),)


def _choose_tuning(capacity: Capacity, runs_beside: bool) -> Tuning:
    tile = capacity.lora_tile
    if tile == lora_items.FEW_ROWS:
        for most_tokens, tuning in _BY_MOST_TOKENS.items():
            if capacity.tokens <= most_tokens:
                return tuning
    if tile in _BESIDE and (runs_beside or tile not in _ALONE):
        return _BESIDE[tile]
    return _ALONE[tile]
