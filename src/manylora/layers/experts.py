"""A mixture of experts: the router that chooses among them, and the stack of their feed-forward
layers.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from manylora.errors import ConfigError
from manylora.kernels.formats import Matrix, Unrounded
from manylora.kernels.interface import (
    ExpertWeights,
    LinearOutput,
    Routing,
    RoutingRule,
    RunShared,
    Weight,
)
from manylora.kernels.table import Deferred, Entry, Field
from manylora.layers.batch import Batch
from manylora.layers.layer import Layer
from manylora.layers.linear import Linear, find_activation
from manylora.layers.vector import Vector
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.matrices import make_weight
from manylora.weights.sharding import Width, split
from manylora.weights.sites import EXPERT_PARTS, Change, Site
from manylora.weights.stacks import halves, read_biases, read_stack


class Router(Linear):
    """Chooses each token's `top` experts, by a softmax or else as `RoutingRule` describes.

    With `normalise`, the chosen ones' shares add up to 1. With `float32`, the logits are not
    rounded to the model's dtype.
    """

    def __init__(
        self,
        hidden: int,
        experts: int,
        top: int,
        *,
        normalise: bool = True,
        sigmoid: bool = False,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        eps: float = 0.0,
        float32: bool = False,
        bias: bool = False,
        is_linear_module: bool = False,
    ) -> None:
        super().__init__(
            hidden, experts, bias=bias, quantize=False, is_linear_module=is_linear_module
        )
        self._rule = RoutingRule(top, normalise, sigmoid, groups, top_groups, float(scale), eps)
        self._in_float32 = float32
        _check_rule(self._rule, experts)

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        if not self._in_float32 or context.dtype == torch.float32:
            super().load(sites, first, checkpoint, context)
            return
        super().load(sites, first, checkpoint, context.unpacked())
        matrix = context.put(self.weights.weight.dense())
        self.weights = self.weights._replace(weight=Unrounded(matrix))

    def choose(self, x: Tensor, batch: Batch, bias: Vector | None = None) -> Routing:
        """`bias` is added to the scores to choose the experts, and leaves their shares alone."""
        return batch.kernels.route(self(x, batch), self._rule, bias.values if bias else None)


def _check_rule(rule: RoutingRule, experts: int) -> None:
    is_divided = 0 < rule.top_groups <= rule.groups and experts % rule.groups == 0
    is_rankable = rule.top_groups == rule.groups or experts >= rule.groups * (1 + rule.sigmoid)
    if not is_divided or not is_rankable:
        raise ConfigError(
            f"config.json divides {experts} experts into {rule.groups} groups, and keeps "
            f"{rule.top_groups} of those. Mend n_group and topk_group."
        )
    eligible = experts // rule.groups * rule.top_groups
    if not 0 < rule.top <= eligible:
        raise ConfigError(
            f"config.json routes each token to {rule.top} of {eligible} experts. Mend it."
        )


class Experts(Layer):
    """`count` feed-forward layers, of which each token takes `top`.

    Ranks split each one's `width`. A checkpoint may store them one by one, or as gate_up_proj and
    down_proj with a leading dimension for the expert. Those are [outputs, inputs] unless
    `transposed`, and have the gate's rows first unless `interleaved`. `clamp` is the limit and the
    steepness of gpt-oss's activation. Unless they are `gated`, they have up_proj and down_proj
    alone.
    """

    def __init__(
        self,
        count: int,
        top: int,
        hidden: int,
        width: int,
        activation: str = "silu",
        *,
        gated: bool = True,
        clamp: tuple[float, float] | None = None,
        bias: bool = False,
        transposed: bool = False,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        self.count = count
        self.top = top
        self._hidden = hidden
        self._width = split(width)
        self._activation = find_activation(activation)
        self._gated = gated
        self._parts = EXPERT_PARTS if gated else EXPERT_PARTS[1:]
        self._clamp = clamp
        self._has_bias = bias
        self._transposed = transposed
        self._interleaved = interleaved

    def sites(self, path: str) -> Sequence[Site]:
        up = (self._hidden, self._width.whole)
        down = (self._width.whole, self._hidden)
        shared: dict[str, Any] = {"kind": "experts", "experts": self.count, "bias": self._has_bias}
        shared |= {"transposed": self._transposed, "interleaved": self._interleaved}
        sites = []
        for part in self._parts:
            inputs, outputs = down if part == "down_proj" else up
            sites.append(Site(name=f"{path}.{part}", inputs=inputs, outputs=outputs, **shared))
        return sites

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        self._ranks = ranks = context.ranks
        hidden = Width.of(self._hidden)
        width = self._width
        gate_up_bias = down_bias = None
        if self._has_bias:
            stored = read_biases(checkpoint, sites[:-1])
            parts = halves(sites[0]) if self._gated else [slice(None)]
            gate_up_bias = context.put(
                torch.cat([width.take(stored[:, part], 1, ranks) for part in parts], 1)
            )
            stored = read_biases(checkpoint, sites[-1:])
            down_bias = context.put(stored) if ranks.rank == 0 else None
        self.weights = ExpertWeights(
            count=self.count,
            top=self.top,
            hidden=self._hidden,
            width=width.local(ranks),
            gate_up=_arrange(read_stack(checkpoint, sites[:-1], width, hidden, context), context),
            down=_arrange(read_stack(checkpoint, sites[-1:], hidden, width, context), context),
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            site=first,
            activation=self._activation,
            clamp=self._clamp,
            gated=self._gated,
        )

    def pack(self, part: int, change: Change) -> Entry:
        a: Tensor | Deferred
        b: Tensor | Deferred
        pieces = change.pieces
        if pieces:
            a, b = (Deferred((pieces.rows, self._hidden), join) for join in (pieces.a, pieces.b))
        else:
            assert change.a is not None and change.b is not None
            a = change.a
            b = change.b.T
        if self._parts[part] == "down_proj":
            a = self._share(a)
        else:
            b = self._share(b)
        assert change.slices is not None
        sizes = {Field.RANK: change.rank, Field.COUNT: a.shape[0], Field.SIZE: b.shape[0]}
        return {Field.A: a, Field.B: b, Field.INDEX: change.slices, **sizes}

    def _share(self, factor: Tensor | Deferred) -> Tensor | Deferred:
        """This rank's columns of a factor that is as wide as an expert."""
        take = partial(self._width.take, dim=1, ranks=self._ranks)
        if isinstance(factor, Deferred):
            return Deferred(
                (factor.shape[0], self._width.local(self._ranks)), lambda: take(factor.make())
            )
        return take(factor)

    def forward(
        self, x: Tensor, routing: Routing, batch: Batch, run_shared: RunShared | None = None
    ) -> Tensor:
        """`run_shared` gives this rank's part of a shared expert, so one collective sums both."""
        return self._ranks.all_reduce(batch.kernels.experts(x, routing, self.weights, run_shared))

    def beside(
        self, x: Tensor, routing: Routing, dense: LinearOutput, batch: Batch
    ) -> tuple[Tensor, Tensor | LinearOutput]:
        """The experts' output and a dense layer's, of which `dense` is this rank's term.

        One collective sums both.
        """
        routed = batch.kernels.experts(x, routing, self.weights, None)
        if self._ranks.size == 1:
            return routed, dense
        both = self._ranks.all_reduce(torch.stack([routed, dense.total()]))
        return both[0], both[1]


def _arrange(stack: list[list[Matrix]], context: LoadContext) -> list[Weight]:
    if context.matmul.grouped:
        return [
            make_weight([matrix for expert in stack for matrix in expert], context, stacked=True)
        ]
    # A library would make new code for each number of rows. A table's form serves them all.
    matmul = context.matmul._replace(pack_plain=context.matmul.pack_table)
    return [make_weight(expert, replace(context, matmul=matmul)) for expert in stack]
