"""The tiles of the experts' kernels, by the number of pairs that an expert gets on average."""

from typing import NamedTuple

from manylora.kernels.cuda.tiling import STEP
from manylora.kernels.cuda.workspace import DeviceInfo
from manylora.kernels.interface import ExpertWeights


class ExpertTile(NamedTuple):
    rows: int
    columns: int
    """Rows of the weights. A gated product takes half of them from the gate and half from up."""
    step_bytes: int
    warps: int
    stages: int
    lanes: int = 1
    """The programs that share one tile's columns, in the adapters' kernel."""
    by_pair: bool = False
    """Whether the adapters' kernel takes each pair alone, and so need not search the lists."""


class Fp8Tile(NamedTuple):
    rows: int
    columns: int
    stages: int
    in_halves: bool = False
    """Whether each half of the columns has a product of its own, with weights that a tensor
    descriptor fetches. Both save registers, so that two large tiles share a multiprocessor.
    """
    repeats: int = 1
    """The most tiles side by side that one program does. It fetches the next while it writes."""


class ExpertTiling(NamedTuple):
    load: float
    """The tiling serves steps with up to this many pairs for each expert."""
    gate_up: ExpertTile
    down: ExpertTile
    update: ExpertTile
    fp8_gate_up: Fp8Tile
    fp8_down: Fp8Tile
    shrink: ExpertTile | None = None
    """If there is one, products in 16 bits add the adapters' part themselves."""


# Chosen with benchmarks/expert_tiles.py on Hopper.
TILINGS = (
    ExpertTiling(
        load=0.25,
        gate_up=ExpertTile(16, 64, 512, 4, 4),
        down=ExpertTile(16, 128, 256, 4, 5),
        update=ExpertTile(16, 256, 512, 4, 5, by_pair=True),
        fp8_gate_up=Fp8Tile(16, 128, 5),
        fp8_down=Fp8Tile(16, 128, 3),
    ),
    ExpertTiling(
        load=12,
        gate_up=ExpertTile(16, 128, 256, 4, 3),
        down=ExpertTile(16, 128, 256, 4, 3),
        update=ExpertTile(16, 128, 256, 4, 4, lanes=4),
        fp8_gate_up=Fp8Tile(16, 128, 5),
        fp8_down=Fp8Tile(16, 128, 3),
    ),
    ExpertTiling(
        load=64,
        gate_up=ExpertTile(64, 128, 128, 4, 4),
        down=ExpertTile(64, 128, 128, 4, 4),
        update=ExpertTile(16, 128, 256, 2, 3, lanes=2),
        fp8_gate_up=Fp8Tile(64, 128, 4),
        fp8_down=Fp8Tile(64, 128, 3),
    ),
    ExpertTiling(
        load=2**31,
        gate_up=ExpertTile(128, 256, 128, 8, 4),
        down=ExpertTile(128, 256, 128, 8, 4),
        update=ExpertTile(32, 128, 256, 2, 3),
        fp8_gate_up=Fp8Tile(128, 128, 3, in_halves=True),
        fp8_down=Fp8Tile(128, 128, 3, in_halves=True, repeats=4),
        shrink=ExpertTile(64, 32, 256, 4, 3),
    ),
)


def choose_tiling(weights: ExpertWeights, tokens: int, itemsize: int) -> ExpertTiling:
    if itemsize > 2:  # float32 does without the matrix units, and large tiles would spill
        return TILINGS[1]
    pairs = tokens * weights.top
    return next(tiling for tiling in TILINGS if pairs <= tiling.load * weights.count)


def fit(tile: Fp8Tile, device_info: DeviceInfo) -> Fp8Tile:
    """The tile, or the nearest one that suits the card."""
    if tile.in_halves and device_info.capability != 90:  # elsewhere it would spill registers
        tile = Fp8Tile(tile.rows // 2, tile.columns, tile.stages)
    fitting = device_info.shared_memory // ((tile.rows + tile.columns) * STEP)
    return tile._replace(stages=max(2, min(tile.stages, fitting)))


def step_sizes(weights: ExpertWeights) -> set[int]:
    """Sizes of steps that between them use every tiling."""
    sizes = {1}
    for tiling in TILINGS[:-1]:
        sizes.add(int(tiling.load * weights.count / weights.top) + 1)
    return sizes
