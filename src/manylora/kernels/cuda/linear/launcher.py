"""Launches a linear layer: the base product, and LoRA beside it, after it or inside it.

- In a small step, the two run on two streams, and the next kernel adds their results.
- In a large step, expand is put off, so that an activation that follows can do it on the way.
- In a large step of a small model, one kernel does the base product, expand and the activation.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from manylora.kernels.cuda.launch import Launch
from manylora.kernels.cuda.linear import dense, fused_lora
from manylora.kernels.cuda.lora.launcher import FEW_TOKENS, FEWEST_TOKENS, LoraLauncher
from manylora.kernels.cuda.lora_items import FEW_ROWS
from manylora.kernels.cuda.quantized.fp8 import Fp8, Fp8Activations, split_fp8_copy
from manylora.kernels.cuda.quantized.packed import PackedWeight
from manylora.kernels.cuda.side_streams import fork, join
from manylora.kernels.cuda.tiling import MatmulPlan, output_of
from manylora.kernels.cuda.work import SMALL_STEP, Capacity, LoraMode, Sections
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.formats import Dense, Unrounded
from manylora.kernels.interface import Activation, LinearOutput, LinearWeights

_FUSED_PROGRAMS = 2
"""The programs on each multiprocessor, so that one multiplies while the other writes."""
_MANY_TOKENS = 128
"""With more, a step of short tiles reads so many adapters that LoRA outlasts the base product."""
_LARGE_MATRIX = 2**25
"""With this many weights in 16 bits, the base product outlasts LoRA of a low rank."""


class LinearLauncher:
    def __init__(
        self, workspace: Workspace, capacity: Capacity, sections: Sections, launch: Launch
    ) -> None:
        self._workspace = workspace
        self._capacity = capacity
        self._launch = launch
        self._lora = LoraLauncher(
            workspace, capacity, sections.lora_counts, sections.lora_items, launch
        )

    def run(self, x: Tensor, weights: LinearWeights) -> LinearOutput:
        x, x_fp8 = split_fp8_copy(x)
        if self._capacity.mode == LoraMode.NONE:
            return self._without_lora(x, x_fp8, weights)
        x = x.contiguous()
        if self._lora_starts_first(weights):
            plan = self._plan(x, x_fp8, weights)
            if plan:
                return self._with_base_beside(x, plan, weights)
        if self._lora.runs_beside:
            return self._with_lora_beside(x, x_fp8, weights)
        return self._with_lora_after(x, x_fp8, weights)

    def _lora_starts_first(self, weights: LinearWeights) -> bool:
        """Guess whether LoRA outlasts the base product. A graph cannot know the ranks."""
        capacity = self._capacity
        can_overlap = self._lora.runs_beside and self._workspace.device_info.overlaps
        if not can_overlap or capacity.mode == LoraMode.EXTRAS:
            return False
        if capacity.tokens <= FEWEST_TOKENS:
            return True
        if capacity.tokens <= FEW_TOKENS:
            weight = weights.weight
            return not isinstance(weight, Dense) or weight.shape.numel() < _LARGE_MATRIX
        has_many_tiles = capacity.lora_tile == FEW_ROWS and capacity.tokens > _MANY_TOKENS
        return has_many_tiles

    def _without_lora(
        self, x: Tensor, x_fp8: Fp8Activations | None, weights: LinearWeights
    ) -> LinearOutput:
        plan = self._plan(x, x_fp8, weights)
        if plan:
            return plan.product(self._launch)
        return LinearOutput(self._base_product(x, x_fp8, weights))

    def _with_base_beside(
        self, x: Tensor, plan: MatmulPlan, weights: LinearWeights
    ) -> LinearOutput:
        """LoRA stays on the step's stream, where it starts while the kernel before it finishes."""
        scratch = self._lora.new_scratch()
        partials = plan.new_partials(extra=1)
        stream = self._workspace.streams.base
        fork(stream)
        self._lora.shrink(x, scratch, weights)
        self._lora.expand(partials[-1], scratch, weights, add=False)
        with torch.cuda.stream(stream):
            plan.run(partials, self._launch)
        join(stream)
        return output_of(partials)

    def _with_lora_beside(
        self, x: Tensor, x_fp8: Fp8Activations | None, weights: LinearWeights
    ) -> LinearOutput:
        """A small step leaves multiprocessors idle, so LoRA runs on a second stream."""
        # DoRA and replaced weights scale the whole base product, so their expand must follow it.
        expands_later = self._capacity.mode == LoraMode.EXTRAS
        scratch = self._lora.new_scratch()
        stream = self._workspace.streams.lora
        fork(stream)

        # The adapters' part is the last of the partials.
        plan = self._plan(x, x_fp8, weights)
        if plan:
            partials = plan.new_partials(extra=0 if expands_later else 1)
        else:
            dtype = torch.float32 if isinstance(weights.weight, Unrounded) else x.dtype
            partials = x.new_empty(1, len(x), sum(weights.widths), dtype=dtype)
        with torch.cuda.stream(stream):
            self._lora.shrink(x, scratch, weights)
            if not expands_later:
                self._lora.expand(partials[-1], scratch, weights, add=False)

        if plan:
            plan.run(partials, self._launch)
            output = output_of(partials)
        else:
            delta = None if expands_later else partials[0]
            output = LinearOutput(self._base_product(x, x_fp8, weights), delta)
        join(stream)

        if not expands_later:
            return output
        y = output.settled()
        self._lora.expand(y, scratch, weights, add=True)
        return LinearOutput(y)

    def _with_lora_after(
        self, x: Tensor, x_fp8: Fp8Activations | None, weights: LinearWeights
    ) -> LinearOutput:
        scratch = self._lora.new_scratch()
        self._lora.shrink(x, scratch, weights)
        if self._capacity.mode == LoraMode.FUSED:
            y = x.new_empty(len(x), sum(weights.widths))
            return LinearOutput(y, pending=_PendingProduct(self, x, y, scratch, weights))
        y = self._base_product(x, x_fp8, weights)
        if self._capacity.mode == LoraMode.EXTRAS:
            self._lora.expand(y, scratch, weights, add=True)
            return LinearOutput(y)
        return LinearOutput(y, pending=_PendingExpand(self._lora, y, scratch, weights))

    def finish_with_activation(
        self, out: Tensor, x: LinearOutput, activation: Activation, gated: bool
    ) -> bool:
        """Do what is pending of x and its activation in one kernel, if there is one for that.

        That saves a pass over the widest tensor. Returns whether `out` was written.
        """
        pending = x.pending
        if isinstance(pending, _PendingProduct) and not pending.added and not gated:
            self.fused_product(out, pending.x, pending.scratch, pending.weights, activation)
            return True
        if not isinstance(pending, _PendingExpand) or pending.added:
            return False
        width = out.shape[1]
        is_one_part = len(pending.weights.widths) == 1
        if not is_one_part and pending.weights.widths != (width, width):
            return False
        self._lora.expand_and_activate(
            out, pending.y, pending.scratch, pending.weights, activation, gated
        )
        return True

    def fused_product(
        self,
        out: Tensor,
        x: Tensor,
        scratch: Tensor,
        weights: LinearWeights,
        activation: Activation | None,
    ) -> None:
        """Write the activation of the base product plus the adapters' part into `out`."""
        weight = weights.weight.dense()
        block = [fused_lora.TILE.value, fused_lora.STEP.value]
        widths = (*weights.widths, 0, 0)
        self._launch(
            fused_lora.linear,
            grid=(_FUSED_PROGRAMS * self._workspace.device_info.processors,),
            y=out,
            x=TensorDescriptor.from_tensor(x, block),
            weight=TensorDescriptor.from_tensor(weight, block),
            bias=weights.bias,
            **self._lora.work_arguments,
            scratch=scratch,
            site=weights.site,
            inputs=weight.shape[1],
            width0=widths[0],
            width1=widths[1],
            width2=widths[2],
            KIND=activation,
            num_warps=8,
            num_stages=3,
        )

    def _plan(
        self, x: Tensor, x_fp8: Fp8Activations | None, weights: LinearWeights
    ) -> MatmulPlan | None:
        """The base product by a split-K kernel of our own, if one suits this weight and step."""
        if self._capacity.tokens > SMALL_STEP:
            return None
        weight = weights.weight
        if isinstance(weight, Dense):
            return dense.plan(x, weight.tensor, weights.bias, self._workspace.device_info)
        if isinstance(weight, Unrounded):
            plan = dense.plan(x, weight.tensor, weights.bias, self._workspace.device_info)
            return plan._replace(dtype=torch.float32) if plan else None
        if isinstance(weight, PackedWeight):
            return weight.plan(x, weights.bias)
        if isinstance(weight, Fp8) and weight.uses_own_kernel(len(x)):
            return weight.plan(x_fp8 or Fp8Activations.of(x, self._launch), weights.bias)
        return None

    def _base_product(
        self, x: Tensor, x_fp8: Fp8Activations | None, weights: LinearWeights
    ) -> Tensor:
        weight = weights.weight
        if x_fp8 and isinstance(weight, Fp8):
            return weight.multiply(x_fp8, weights.bias, self._launch)
        if isinstance(weight, Dense):
            device_info = self._workspace.device_info
            plan = dense.plan(x, weight.tensor, weights.bias, device_info, self._capacity.tokens)
            if plan:
                return plan.product(self._launch).settled()
        return weight.matmul(x, weights.bias, self._launch)


@dataclass
class _PendingExpand:
    """y holds the base product, and the adapters' part is still in `scratch`, at low rank."""

    lora: LoraLauncher
    y: Tensor
    scratch: Tensor
    weights: LinearWeights
    added: bool = False

    def add(self) -> None:
        if not self.added:
            self.lora.expand(self.y, self.scratch, self.weights, add=True)
        self.added = True


@dataclass
class _PendingProduct:
    """y is unwritten until it is known whether an activation follows the fused product."""

    launcher: LinearLauncher
    x: Tensor
    y: Tensor
    scratch: Tensor
    weights: LinearWeights
    added: bool = False

    def add(self) -> None:
        if not self.added:
            self.launcher.fused_product(self.y, self.x, self.scratch, self.weights, None)
        self.added = True
