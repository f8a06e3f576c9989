"""Launches a layer of experts: which kernels run, in what tiles, and on which stream.

A pair is one token with one of its chosen experts. The tensors between kernels have a row for each.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from manylora.kernels.cuda.experts import lora, products, routing
from manylora.kernels.cuda.experts.tilings import (
    TILINGS,
    ExpertTile,
    Fp8Tile,
    choose_tiling,
    fit,
    step_sizes,
)
from manylora.kernels.cuda.quantized.fp8 import Fp8, Fp8Activations, row_warps, split_fp8_copy
from manylora.kernels.cuda.quantized.packed import PackedWeight
from manylora.kernels.cuda.side_streams import fork, join
from manylora.kernels.cuda.tiling import STEP, choose, partials_of
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.formats import Dense
from manylora.kernels.interface import (
    ExpertWeights,
    Launch,
    LinearOutput,
    Routing,
    RoutingRule,
    RunShared,
    SharedExpert,
    Weight,
)

__all__ = ["Adapters", "ExpertsLauncher", "route", "step_sizes"]

_COLUMNS = 1024
"""The most values of a row that one program of an element-wise kernel takes."""
_SHARED_BESIDE_TOKENS = 256
"""Up to this many, a shared expert is a chain of short kernels that the routed ones can hide."""


class Adapters(NamedTuple):
    """The adapters of a step that change experts."""

    starts: Tensor
    """Where each token's adapter starts in the arena, or 0 if it has none."""
    rank: int = 0
    """Their largest rank. In a graph it is unknown, and 0."""


class _Projection(NamedTuple):
    """One of a layer's two stacks of matrices: gate and up together, or down."""

    matrix: Weight
    bias: Tensor | None
    site: int
    parts: int
    outputs: int
    tile: ExpertTile
    fp8_tile: Fp8Tile
    by_token: bool
    """Whether its input has a row for each token, rather than for each pair."""


def route(logits: LinearOutput, rule: RoutingRule, bias: Tensor | None, launch: Launch) -> Routing:
    tokens, experts = logits.base.shape
    chosen = logits.base.new_empty(tokens, rule.top, dtype=torch.int32)
    shares = logits.base.new_empty(tokens, rule.top, dtype=torch.float32)
    launch(
        routing.route,
        grid=(tokens,),
        chosen=chosen,
        shares=shares,
        partials=partials_of(logits),
        bias=bias,
        scale=rule.scale,
        eps=rule.eps,
        EXPERTS=experts,
        TOP=rule.top,
        NORMALISE=rule.normalise,
        SIGMOID=rule.sigmoid,
        GROUPS=rule.groups,
        TOP_GROUPS=rule.top_groups,
        PADDED=next_power_of_2(experts),
        PADDED_GROUPS=next_power_of_2(rule.groups),
        num_warps=1,
    )
    return Routing(chosen, shares)


class ExpertsLauncher:
    """Runs one layer in one step. `rows` is negative for the tokens that are padding."""

    def __init__(
        self,
        workspace: Workspace,
        weights: ExpertWeights,
        rows: Tensor,
        adapters: Adapters | None,
        launch: Launch,
    ) -> None:
        self._workspace = workspace
        self._weights = weights
        self._launch = launch
        self._rows = rows
        self._tokens = len(rows)
        self._adapters = adapters.starts if adapters else None
        self._tiling = choose_tiling(weights, self._tokens, workspace.arena.itemsize)
        self._gate_up = _Projection(
            matrix=weights.gate_up[0],
            bias=weights.gate_up_bias,
            site=weights.site,
            parts=weights.up_parts,
            outputs=weights.up_parts * weights.width,
            tile=self._tiling.gate_up,
            fp8_tile=self._tiling.fp8_gate_up,
            by_token=True,
        )
        self._down = _Projection(
            matrix=weights.down[0],
            bias=weights.down_bias,
            site=weights.site + weights.up_parts,
            parts=1,
            outputs=weights.hidden,
            tile=self._tiling.down,
            fp8_tile=self._tiling.fp8_down,
            by_token=False,
        )
        # Each expert's number of pairs, and the list of them.
        self._counts = rows.new_empty(weights.count)
        self._pairs = rows.new_empty(weights.count, self._tokens)

        self._is_dense = isinstance(weights.gate_up[0], Dense) and isinstance(
            weights.down[0], Dense
        )
        self._fused_rank = 0
        """If the base's products add the adapters' part: the room that each pair has for it."""
        if adapters and self._is_dense and self._tiling.shrink:
            self._fused_rank = cdiv(adapters.rank, lora.NARROW.value) * lora.NARROW.value

    def run(self, x: Tensor, chosen: Routing, run_shared: RunShared | None) -> Tensor:
        x, x_fp8 = split_fp8_copy(x)
        shared = stream = None
        if run_shared:
            if self._tokens <= _SHARED_BESIDE_TOKENS:
                stream = self._workspace.streams.shared_expert
            fork(stream)
            with torch.cuda.stream(stream):
                shared = run_shared()

        x = x.contiguous()
        if x_fp8 is None and isinstance(self._gate_up.matrix, Fp8):
            x_fp8 = Fp8Activations.of(x, self._launch)
        self._list_pairs(chosen.experts)
        if self._is_dense and (self._adapters is None or self._fused_rank):
            inner = self._multiply_dense(x, self._gate_up, activates=True)
            y = self._multiply_dense(inner, self._down)
            update = None
        else:
            y, update = self._multiply_beside_lora(x, x_fp8, chosen.experts, self._gate_up)
            inner, inner_fp8 = self._activate(y, update)
            y, update = self._multiply_beside_lora(inner, inner_fp8, chosen.experts, self._down)
        out = torch.empty_like(x)
        join(stream)
        self._combine(out, y, update, chosen.shares, shared)
        return out

    def _list_pairs(self, chosen: Tensor) -> None:
        has_few_tokens = self._tiling.load <= TILINGS[1].load
        self._launch(
            routing.list_pairs,
            grid=(self._weights.count,),
            counts=self._counts,
            pairs=self._pairs,
            chosen=chosen,
            rows=self._rows,
            tokens=self._tokens,
            TOP=self._weights.top,
            PADDED=next_power_of_2(self._weights.top),
            STEP=128 if has_few_tokens else 1024,
            num_warps=4 if has_few_tokens else 8,
        )

    def _multiply_beside_lora(
        self, x: Tensor, x_fp8: Fp8Activations | None, chosen: Tensor, projection: _Projection
    ) -> tuple[Tensor, Tensor | None]:
        """The base's product, and the adapters' part of it, which runs on a second stream.

        The adapters' part reads x unrounded.
        """
        if self._adapters is None:
            return self._multiply(x, x_fp8, projection), None
        update = self._new(x, projection.outputs)
        stream = self._workspace.streams.expert_lora
        fork(stream)
        with torch.cuda.stream(stream):
            self._lora_update(update, x, chosen, projection)
        y = self._multiply(x, x_fp8, projection)
        join(stream)
        return y, update

    def _multiply(self, x: Tensor, x_fp8: Fp8Activations | None, projection: _Projection) -> Tensor:
        """Each pair's row times its expert's matrix."""
        matrix = projection.matrix
        if isinstance(matrix, PackedWeight):
            return self._multiply_packed(x, matrix, projection)
        if isinstance(matrix, Fp8):
            assert x_fp8
            return self._multiply_fp8(x_fp8, matrix, projection)
        return self._multiply_dense(x, projection)

    def _multiply_dense(
        self, x: Tensor, projection: _Projection, activates: bool = False
    ) -> Tensor:
        """With `activates`, the activation follows in the same kernel."""
        matrix = projection.matrix
        assert isinstance(matrix, Dense)
        tile = projection.tile
        halves = projection.parts if activates else 1
        out = self._new(x, projection.outputs // halves)
        columns = tile.columns // halves
        shrunk = arena = adapters = None
        if self._fused_rank:
            shrunk = self._shrink(x, projection)
            arena = self._workspace.arena
            adapters = self._adapters
        self._launch(
            products.multiply,
            grid=(self._most_tiles(tile.rows) * cdiv(out.shape[1], columns),),
            out=out,
            x=x,
            weight=matrix.tensor,
            bias=projection.bias,
            shrunk=shrunk,
            arena=arena,
            adapters=adapters,
            site=projection.site,
            ranks=self._fused_rank,
            **self._pair_arguments(projection),
            INPUTS=x.shape[1],
            OUTPUTS=projection.outputs,
            KIND=self._weights.activation if activates else None,
            GATED=halves == 2,
            CLAMP=self._weights.clamp if activates else None,
            ROWS=tile.rows,
            COLUMNS=columns,
            STEP=tile.step_bytes // x.itemsize,
            num_warps=tile.warps,
            num_stages=self._stages(tile, tile.rows + tile.columns),
        )
        return out

    def _multiply_fp8(self, x: Fp8Activations, matrix: Fp8, projection: _Projection) -> Tensor:
        out = self._new(self._workspace.arena, projection.outputs)
        tile = fit(projection.fp8_tile, self._workspace.device_info)
        across = cdiv(projection.outputs, tile.columns)
        repeats = max(count for count in range(1, tile.repeats + 1) if across % count == 0)
        columns = tile.columns
        weight: Tensor | TensorDescriptor = matrix.codes
        if tile.in_halves:
            columns //= 2
            weight = TensorDescriptor.from_tensor(matrix.codes, [columns, STEP])
        self._launch(
            products.multiply_fp8,
            grid=(self._most_tiles(tile.rows) * across // repeats,),
            out=out,
            x=x.codes,
            x_scales=x.scales,
            weight=weight,
            scales=matrix.scales,
            bias=projection.bias,
            **self._pair_arguments(projection),
            INPUTS=matrix.shape[1],
            OUTPUTS=projection.outputs,
            IN_BLOCKS=matrix.in_blocks,
            ROWS=tile.rows,
            COLUMNS=columns,
            STEP=STEP,
            STAGES=tile.stages,
            IN_HALVES=tile.in_halves,
            REPEATS=repeats,
        )
        return out

    def _multiply_packed(self, x: Tensor, matrix: PackedWeight, projection: _Projection) -> Tensor:
        out = self._new(x, projection.outputs)
        x = matrix.gather(x)
        tiling = choose(matrix.tilings, self._tiling.down.rows)
        self._launch(
            products.multiply_packed,
            grid=(self._most_tiles(tiling.rows) * cdiv(projection.outputs, tiling.columns),),
            out=out,
            x=x,
            words=matrix.words,
            scales=matrix.scales,
            bias=projection.bias,
            inputs=x.shape[1],
            all_outputs=matrix.shape[0],
            **self._pair_arguments(projection),
            OUTPUTS=projection.outputs,
            KIND=matrix.kind,
            GROUP=matrix.group,
            ROWS=tiling.rows,
            COLUMNS=tiling.columns,
            STAGES=tiling.stages,
            WHOLE=matrix.takes_whole_chunks(tiling),
            num_warps=tiling.warps,
        )
        return out

    def _lora_update(self, out: Tensor, x: Tensor, chosen: Tensor, projection: _Projection) -> None:
        """Both of LoRA's products, in one kernel."""
        tile = self._tiling.update
        arguments = self._pair_arguments(projection)
        tiles = self._most_tiles(tile.rows)
        if tile.by_pair:
            arguments |= {"counts": None, "pairs": chosen}
            tiles = len(out)
        self._launch(
            lora.update,
            grid=(tiles * projection.parts * tile.lanes,),
            out=out,
            x=x,
            arena=self._workspace.arena,
            adapters=self._adapters,
            site=projection.site,
            **arguments,
            INPUTS=x.shape[1],
            WIDTH=projection.outputs // projection.parts,
            PARTS=projection.parts,
            ROWS=tile.rows,
            STEP=tile.step_bytes // x.itemsize,
            COLUMNS=tile.columns * 2 // x.itemsize,
            STAGES=self._stages(tile, tile.rows + 2 * lora.NARROW.value),
            LANES=tile.lanes,
            num_warps=tile.warps,
            num_stages=1,
        )

    def _shrink(self, x: Tensor, projection: _Projection) -> Tensor:
        """LoRA's first product alone, for a base product that does the second."""
        tile = self._tiling.shrink
        assert tile
        out = self._new(x, projection.parts * self._fused_rank)
        self._launch(
            lora.shrink,
            grid=(self._most_tiles(tile.rows),),
            out=out,
            x=x,
            arena=self._workspace.arena,
            adapters=self._adapters,
            site=projection.site,
            ranks=self._fused_rank,
            **self._pair_arguments(projection),
            INPUTS=x.shape[1],
            PARTS=projection.parts,
            ROWS=tile.rows,
            STEP=tile.step_bytes // x.itemsize,
            STAGES=self._stages(tile, tile.rows + tile.columns),
            num_warps=tile.warps,
            num_stages=1,
        )
        return out

    def _activate(self, y: Tensor, update: Tensor | None) -> tuple[Tensor, Fp8Activations | None]:
        """The activation of y plus the adapters' part, and its copy in FP8 if down needs one."""
        weights = self._weights
        out = self._new(y, weights.width)
        columns = min(_COLUMNS, next_power_of_2(weights.width))
        warps = 4
        rounded = None
        if isinstance(self._down.matrix, Fp8):
            rounded = Fp8Activations.empty_like(out)
            columns = next_power_of_2(weights.width)  # a row has one scale
            warps = max(2, row_warps(columns))
        self._launch(
            products.activate_pairs,
            grid=(len(out), cdiv(weights.width, columns)),
            out=out,
            codes=rounded.codes if rounded else None,
            scales=rounded.scales if rounded else None,
            y=y,
            update=update,
            adapters=self._adapters,
            TOP=weights.top,
            WIDTH=weights.width,
            KIND=weights.activation,
            GATED=weights.gated,
            CLAMP=weights.clamp,
            COLUMNS=columns,
            num_warps=warps,
        )
        return out, rounded

    def _combine(
        self,
        out: Tensor,
        y: Tensor,
        update: Tensor | None,
        shares: Tensor,
        shared: SharedExpert | None,
    ) -> None:
        """Sum each token's pairs by their shares, and add the shared expert."""
        width = out.shape[1]
        columns = min(_COLUMNS, next_power_of_2(width))
        self._launch(
            products.combine,
            grid=(self._tokens, cdiv(width, columns)),
            out=out,
            y=y,
            update=update,
            adapters=None if update is None else self._adapters,
            shares=shares,
            rows=self._rows,
            shared=partials_of(shared.output) if shared else None,
            logit=partials_of(shared.logit) if shared and shared.logit else None,
            TOP=self._weights.top,
            WIDTH=width,
            COLUMNS=columns,
        )

    def _pair_arguments(self, projection: _Projection) -> dict[str, Any]:
        """How a kernel finds its expert, its pairs, and their rows in x."""
        return {
            "counts": self._counts,
            "pairs": self._pairs,
            "tokens": self._tokens,
            "EXPERTS": self._weights.count,
            "PADDED": next_power_of_2(self._weights.count),
            "TOP": self._weights.top,
            "BY_TOKEN": projection.by_token,
        }

    def _new(self, like: Tensor, width: int) -> Tensor:
        """A tensor with a row for each pair."""
        return like.new_empty(self._tokens * self._weights.top, width)

    def _most_tiles(self, rows: int) -> int:
        """The most tiles of that many pairs, however the tokens are routed."""
        pairs = self._tokens * self._weights.top
        used_experts = min(pairs, self._weights.count)
        return used_experts + (pairs - used_experts) // rows

    def _stages(self, tile: ExpertTile, rows: int) -> int:
        """The tile's stages, or as many as fit in shared memory if each holds that many rows."""
        fitting = self._workspace.device_info.shared_memory // (rows * tile.step_bytes)
        return max(2, min(tile.stages, fitting))
