"""Matrices that are stored as [outputs, inputs] with a scale for each block: FP8,
compressed-tensors and ModelOpt.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from manylora.kernels.formats import Kind, QuantizedMatrix, e2m1_blocks, nibbles
from manylora.kernels.formats.rounding import to_fp8, to_groups
from manylora.weights.quantization.config import Module
from manylora.weights.quantization.integers import unpack

_UNUSED = (
    "weight_shape",
    "input_scale",
    "activation_scale",
    "input_zero_point",
    "input_global_scale",
)
"""Activations are scaled token by token, or stay in 16 bits."""


@dataclass(frozen=True)
class Form:
    """One way of quantizing that a config declares.

    A module's tensors show which of them it has.
    """

    kind: Kind
    block: tuple[int, int] | None = None
    """The outputs and inputs that share a scale, if not a whole row or the whole matrix."""
    bits: int = 8
    symmetric: bool = True
    rounds_inputs: bool = False

    def quantize(self, weight: Tensor) -> QuantizedMatrix:
        if self.kind == "e4m3" and not self.block:
            return to_fp8(weight, self.rounds_inputs)
        codes = to_groups(weight, self.kind, self.block[1] if self.block else weight.shape[1])
        return replace(codes, rounds_inputs=self.rounds_inputs)


def read_scaled(module: Module, forms: Sequence[Form]) -> QuantizedMatrix:
    stored = module.first_of("weight_packed", "weight")
    scales = module.first_of("weight_scale_inv", "weight_scale")  # both multiply
    points = module.read("weight_zero_point")
    for tensor in _UNUSED:
        module.read(tensor)
    form, block = _find_form(module, forms, stored, scales, has_points=points is not None)
    is_float = form.kind in ("e4m3", "e2m1")
    if is_float and points is not None and points.float().any():
        raise module.damaged(
            "its weight_zero_point is not zero, though its weights are floating-point numbers"
        )
    if form.kind == "e2m1" and scales.dtype == torch.uint8:
        return e2m1_blocks(stored, scales)

    has_e4m3_scales = scales.dtype == torch.float8_e4m3fn
    scales = _for_each_output(scales.float(), block[0], module.outputs)
    groups = torch.arange(module.inputs) // block[1]
    if form.kind == "e4m3":
        return QuantizedMatrix(
            "e4m3", stored.view(torch.uint8), scales, groups, rounds_inputs=form.rounds_inputs
        )
    if form.kind == "e2m1":
        matrix = QuantizedMatrix(
            "e2m1", nibbles(stored), _with_global_scale(module, scales), groups
        )
        row_scales = _with_global_scale(module, torch.ones_like(scales[:, :1]))[:, 0]
        if has_e4m3_scales and row_scales.all():
            return replace(matrix, row_scales=row_scales)
        return matrix
    if module.read("weight_g_idx") is not None:
        groups = module.groups("weight_g_idx", scales.shape[1])
    if points is None:
        zeros = torch.full_like(scales, 2 ** (form.bits - 1), dtype=torch.uint8)
    else:
        zeros = _unsigned(points.T if points.ndim == 2 else points, form.bits, module.outputs).T
        zeros = _for_each_output(zeros, block[0], module.outputs)
    return QuantizedMatrix(
        form.kind, _unsigned(stored, form.bits, module.inputs), scales, groups, zeros
    )


def _find_form(
    module: Module, forms: Sequence[Form], stored: Tensor, scales: Tensor, has_points: bool
) -> tuple[Form, tuple[int, int]]:
    """The form that fits the tensors, and the outputs and inputs that share a scale in it."""
    for form in forms:
        block = _block(scales, form, module.outputs, module.inputs)
        if (
            block
            and _holds(stored, form, module.outputs, module.inputs)
            and (form.symmetric or has_points)
        ):
            return form, block
    found = f"{stored.dtype} {list(stored.shape)} with scales {list(scales.shape)}"
    if not has_points and not all(form.symmetric for form in forms):
        found += " and no weight_zero_point"
    raise module.damaged(
        f"{found} is not a matrix of {[module.outputs, module.inputs]} in any declared form"
    )


def _for_each_output(per_block: Tensor, block_rows: int, outputs: int) -> Tensor:
    blocks = per_block.reshape(math.ceil(outputs / block_rows), -1)
    return blocks.repeat_interleave(block_rows, 0)[:outputs]


def _with_global_scale(module: Module, scales: Tensor) -> Tensor:
    """compressed-tensors divides NVFP4's scales by a global one, and ModelOpt multiplies."""
    divisor = module.read("weight_global_scale")
    if divisor is None:
        return scales * module.get("weight_scale_2")
    return scales / divisor


def _unsigned(stored: Tensor, bits: int, count: int) -> Tensor:
    if stored.dtype == torch.int32:
        return unpack(stored, bits)[..., :count]
    return (torch.atleast_2d(stored).short() + 2 ** (bits - 1)).to(torch.uint8)


def _holds(stored: Tensor, form: Form, outputs: int, inputs: int) -> bool:
    forms = {torch.int8: inputs, torch.int32: math.ceil(inputs * form.bits / 32)}
    if form.kind in ("e4m3", "e2m1"):
        forms = {torch.float8_e4m3fn: inputs} if form.kind == "e4m3" else {torch.uint8: inputs // 2}
    return stored.shape == (outputs, forms.get(stored.dtype))


def _block(scales: Tensor, form: Form, outputs: int, inputs: int) -> tuple[int, int] | None:
    """The outputs and inputs that share a scale."""
    if form.block:
        shape = math.ceil(outputs / form.block[0]), math.ceil(inputs / form.block[1])
        return form.block if scales.shape == shape else None
    if scales.numel() == 1:
        return outputs, inputs
    return (1, inputs) if scales.shape in ((outputs,), (outputs, 1)) else None
