"""A layer of experts: which kernels run, in what tiles, and on which stream."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda.experts import lora, products, routing
from manylora.kernels.cuda.quantized.packed import PackedWeight
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.formats import Dense
from manylora.kernels.interface import ExpertWeights, Launch, LinearOutput, Routing, SharedExpert

_COLUMNS = 1024


class Tile(NamedTuple):
    rows: int
    columns: int
    """Rows of the weights. A gated product takes half of them from each half."""
    step_bytes: int
    warps: int
    stages: int
    lanes: int = 1


class Tiling(NamedTuple):
    load: float
    """It serves steps with up to this many pairs for each expert."""
    gate_up: Tile
    down: Tile
    update: Tile
    shrink: Tile | None = None


# Chosen with benchmarks/expert_tiles.py on an H100.
TILINGS = (
    Tiling(
        0.25, Tile(16, 64, 512, 4, 4), Tile(16, 128, 256, 4, 5), Tile(16, 128, 256, 4, 5, lanes=4)
    ),
    Tiling(
        12, Tile(16, 128, 256, 4, 3), Tile(16, 128, 256, 4, 3), Tile(16, 128, 256, 4, 4, lanes=4)
    ),
    Tiling(
        64, Tile(64, 128, 128, 4, 4), Tile(64, 128, 128, 4, 4), Tile(16, 128, 256, 2, 3, lanes=2)
    ),
    Tiling(
        2**31,
        Tile(128, 256, 128, 8, 4),
        Tile(128, 256, 128, 8, 4),
        Tile(32, 128, 256, 2, 3),
        Tile(64, 32, 256, 4, 3),
    ),
)


class Adapters(NamedTuple):
    """Those of a step that change experts."""

    starts: Tensor
    """Each token's in the arena, or 0."""
    rank: int = 0
    """The largest. It is unknown, and 0, in a graph."""


def choose_tiling(weights: ExpertWeights, tokens: int, itemsize: int) -> Tiling:
    if itemsize > 2:  # float32 does without the matrix units, and large tiles would spill
        return TILINGS[1]
    return next(each for each in TILINGS if tokens * weights.top <= each.load * weights.count)


def step_sizes(weights: ExpertWeights) -> set[int]:
    """Sizes of steps that between them use every tiling."""
    return {1, *(int(tiling.load * weights.count / weights.top) + 1 for tiling in TILINGS[:-1])}


def route(logits: LinearOutput, top: int, normalise: bool, launch: Launch) -> Routing:
    base = logits.base
    tokens, experts = base.shape
    chosen, shares = (
        base.new_empty(tokens, top, dtype=torch.int32),
        base.new_empty(tokens, top, dtype=torch.float32),
    )
    launch(
        routing.route, (tokens,),
        chosen, shares, partials_of(logits), experts, top, normalise, next_power_of_2(experts),
        num_warps=1,
    )  # fmt: skip
    return Routing(chosen, shares)


class ExpertsLauncher:
    """One layer in one step."""

    def __init__(
        self,
        workspace: Workspace,
        weights: ExpertWeights,
        rows: Tensor,
        adapters: Adapters | None,
        launch: Launch,
    ) -> None:
        self._workspace, self._weights, self._launch = workspace, weights, launch
        self._rows, self._tokens = rows, len(rows)
        self._tiling = choose_tiling(weights, len(rows), workspace.arena.itemsize)
        self._counts, self._pairs = (
            rows.new_empty(weights.count),
            rows.new_empty(weights.count, len(rows)),
        )
        self._shape = weights.count, next_power_of_2(weights.count), weights.top
        self._dense = isinstance(weights.gate_up[0], Dense) and isinstance(weights.down[0], Dense)
        self._adapters = adapters.starts if adapters else None
        self._ranks = 0
        """If the products add the adapters' part themselves: the room that each pair has for it."""
        if adapters and self._dense and self._tiling.shrink:
            self._ranks = adapters.rank + -adapters.rank % lora.NARROW.value

    def run(self, x: Tensor, chosen: Routing, shared: SharedExpert | None) -> Tensor:
        weights, x = self._weights, x.contiguous()
        self._list(chosen.experts)
        if self._dense and (self._adapters is None or self._ranks):
            inner = self._multiply(x, down=False, gated=True)
            y, update = self._multiply(inner, down=True), None
        else:
            inner = self._gate(*self._multiply_and_update(x, down=False))
            y, update = self._multiply_and_update(inner, down=True)
        out, width = torch.empty_like(x), x.shape[1]
        parts = map(partials_of, shared) if shared else (None, None)
        columns, adapters = (
            min(_COLUMNS, next_power_of_2(width)),
            None if update is None else self._adapters,
        )
        self._launch(
            products.combine, (self._tokens, cdiv(width, columns)),
            out, y, update, adapters, chosen.shares, self._rows, *parts, weights.top, width,
            columns,
        )  # fmt: skip
        return out

    def _list(self, chosen: Tensor) -> None:
        count, _, top = self._shape
        step, warps = (128, 4) if self._tiling.load <= TILINGS[1].load else (1024, 8)
        self._launch(
            routing.list_pairs, (count,),
            self._counts, self._pairs, chosen, self._rows, self._tokens, top, next_power_of_2(top),
            step,
            num_warps=warps,
        )  # fmt: skip

    def _gate(self, y: Tensor, update: Tensor | None) -> Tensor:
        weights = self._weights
        out, columns = self._new(y, weights.width), min(_COLUMNS, next_power_of_2(weights.width))
        self._launch(
            products.gate, (len(out), cdiv(weights.width, columns)),
            out, y, update, self._adapters, weights.top, weights.width, weights.activation,
            weights.clamp, columns,
        )  # fmt: skip
        return out

    def _multiply_and_update(self, x: Tensor, down: bool) -> tuple[Tensor, Tensor | None]:
        """The base product, and the adapters' part of it from the side stream."""
        if self._adapters is None:
            return self._multiply(x, down), None
        side, update = self._workspace.side, self._new(x, self._outputs(down))
        if side:
            side.wait_stream(main := torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self._update(update, x, down)
        y = self._multiply(x, down)
        if side:
            main.wait_stream(side)
        return y, update

    def _multiply(self, x: Tensor, down: bool, gated: bool = False) -> Tensor:
        weights, outputs = self._weights, self._outputs(down)
        tile = self._tiling.down if down else self._tiling.gate_up
        [matrix], bias = (
            (weights.down, weights.down_bias) if down else (weights.gate_up, weights.gate_up_bias)
        )
        out, columns = self._new(x, outputs // (1 + gated)), tile.columns // (1 + gated)
        if isinstance(matrix, PackedWeight):
            return self._multiply_packed(out, matrix.gather(x), matrix, bias, down)
        assert isinstance(matrix, Dense)
        adapters = (
            (self._shrink(x, down), self._workspace.arena, self._adapters)
            if self._ranks
            else [None] * 3
        )
        self._launch(
            products.multiply, (self._most_tiles(tile.rows) * cdiv(out.shape[1], columns),),
            out, x, matrix.tensor, bias, *adapters, self._counts, self._pairs, self._site(down),
            self._tokens,
            self._ranks, *self._shape, not down, x.shape[1], outputs,
            weights.activation if gated else None,
            weights.clamp if gated else None, tile.rows, columns, tile.step_bytes // x.itemsize,
            num_warps=tile.warps, num_stages=self._stages(tile, tile.rows + tile.columns),
        )  # fmt: skip
        return out

    def _multiply_packed(
        self, out: Tensor, x: Tensor, matrix: PackedWeight, bias: Tensor | None, down: bool
    ) -> Tensor:
        tile = next(
            (each for each in matrix.tilings if each.rows >= self._tiling.down.rows),
            matrix.tilings[-1],
        )
        self._launch(
            products.multiply_packed,
            (self._most_tiles(tile.rows) * cdiv(out.shape[1], tile.columns),),
            out, x, matrix.words, matrix.scales, bias, self._counts, self._pairs, self._tokens,
            x.shape[1],
            matrix.shape[0], *self._shape, not down, out.shape[1], matrix.kind, matrix.group,
            tile.rows, tile.columns,
            tile.stages,
            num_warps=tile.warps,
        )  # fmt: skip
        return out

    def _update(self, out: Tensor, x: Tensor, down: bool) -> None:
        tile, parts = self._tiling.update, 1 if down else 2
        self._launch(
            lora.update, (self._most_tiles(tile.rows) * parts * tile.lanes,),
            out, x, self._workspace.arena, self._adapters, self._counts, self._pairs,
            self._site(down), self._tokens,
            *self._shape, not down, x.shape[1], out.shape[1] // parts, parts, tile.rows,
            tile.step_bytes // x.itemsize,
            tile.columns * 2 // x.itemsize, self._stages(tile, tile.rows + lora.WIDE.value),
            tile.lanes,
            num_warps=tile.warps, num_stages=1,
        )  # fmt: skip

    def _shrink(self, x: Tensor, down: bool) -> Tensor:
        tile, parts = self._tiling.shrink, 1 if down else 2
        assert tile
        out = self._new(x, parts * self._ranks)
        self._launch(
            lora.shrink, (self._most_tiles(tile.rows),),
            out, x, self._workspace.arena, self._adapters, self._counts, self._pairs,
            self._site(down), self._tokens,
            self._ranks, *self._shape, not down, x.shape[1], parts, tile.rows,
            tile.step_bytes // x.itemsize,
            self._stages(tile, tile.rows + tile.columns),
            num_warps=tile.warps, num_stages=1,
        )  # fmt: skip
        return out

    def _site(self, down: bool) -> int:
        return self._weights.site + 2 * down

    def _outputs(self, down: bool) -> int:
        return self._weights.hidden if down else 2 * self._weights.width

    def _new(self, like: Tensor, width: int) -> Tensor:
        return like.new_empty(self._tokens * self._weights.top, width)

    def _most_tiles(self, rows: int) -> int:
        """However the tokens are routed."""
        pairs = self._tokens * self._weights.top
        used = min(pairs, self._weights.count)
        return used + (pairs - used) // rows

    def _stages(self, tile: Tile, rows: int) -> int:
        return max(
            2,
            min(tile.stages, self._workspace.device_info.shared_memory // (rows * tile.step_bytes)),
        )
