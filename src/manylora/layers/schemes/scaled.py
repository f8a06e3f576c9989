"""Native FP8, compressed-tensors, ModelOpt and MXFP4. Each keeps [outputs, inputs], and a scale for each block."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from manylora.kernels.formats import Codes, Kind, e2m1_blocks, nibbles
from manylora.kernels.formats.rounding import to_fp8, to_groups
from manylora.layers.schemes.integers import integer_kind, unpack
from manylora.layers.schemes.scheme import Fields, Module, Scheme

_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
_OBSERVERS = ("observer", "observer_kwargs", "scale_dtype", "zp_dtype")


@dataclass(frozen=True)
class _Declared:
    """One way of quantizing that a config declares."""

    kind: Kind
    block: tuple[int, int] | None = None
    """The outputs and inputs that share a scale, if not a whole row or the whole matrix."""
    bits: int = 8
    symmetric: bool = True
    rounds_inputs: bool = False

    def quantize(self, weight: Tensor) -> Codes:
        if self.kind == "e4m3" and not self.block:
            return to_fp8(weight, self.rounds_inputs)
        codes = to_groups(weight, self.kind, self.block[1] if self.block else weight.shape[1])
        return replace(codes, rounds_inputs=self.rounds_inputs)


def _scheme(name: str, declared: Sequence[_Declared], scale: str = "weight_scale") -> Scheme:
    return Scheme(name=name, read=partial(_read, declared=declared, scale=scale), quantize=declared[0].quantize)


def fp8(fields: Fields) -> Scheme:
    block = fields.block("weight_block_size")
    fields.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    fields.choice("fmt", ("e4m3",), "e4m3")
    fields.choice("scale_fmt", ("float", "ue8m0"), "float")
    fields.choice("expert_dtype", ("fp8",), "fp8")
    fields.finish(("dequantize", "ignored_layers", "modules_to_convert", "modules_to_not_convert"))
    return _scheme("fp8", [_Declared("e4m3", block, rounds_inputs=True)], "weight_scale_inv")


def mxfp4(fields: Fields) -> Scheme:
    """Only gpt-oss's experts are stored so, and their layer reads them."""
    fields.finish(("dequantize", "modules_to_not_convert"))
    quantize: Callable[[Tensor], Codes] = partial(to_groups, kind="e2m1", size=32)
    return Scheme(name="mxfp4", quantize=quantize, skips=lambda site: "experts" not in site.name)


def modelopt(fields: Fields) -> Scheme:
    is_fp4 = fields.choice("quant_algo", ("fp8", "fp8_per_channel_per_token", "nvfp4")) == "nvfp4"
    fields.finish(("config_groups", "exclude_modules", "group_size", "ignore", "producer"))
    if is_fp4:
        return _scheme("nvfp4", [_Declared("e2m1", (1, 16), 4)])
    return _scheme("fp8", [_Declared("e4m3", rounds_inputs=True)])


def compressed_tensors(fields: Fields) -> Scheme:
    fields.choice("format", _FORMATS)
    fields.choice("quantization_status", ("compressed", "frozen"), "compressed")
    groups = fields.child("config_groups")
    declared = [_declared(group) for group in groups.children()] if groups else []
    fields.finish(("global_compression_ratio", "ignore", "version"))
    if not declared:
        raise fields.refusal("config_groups", {}, "It must say how the weights are quantized.")
    kind, block = declared[0].kind, declared[0].block
    return _scheme({"e4m3": "fp8", "e2m1": "mxfp4" if block == (1, 32) else "nvfp4"}.get(kind, kind), declared)


def _declared(group: Fields) -> _Declared:
    group.choice("format", (*_FORMATS, None))
    weights, inputs = group.child("weights"), group.child("input_activations")
    group.finish(("targets",))
    if weights is None:
        raise group.refusal("weights", None, "Serve a checkpoint whose weights are quantized, or one that is not.")
    is_float = weights.choice("type", ("int", "float"), "int") == "float"
    bits = weights.choice("num_bits", (4, 8) if is_float else (2, 4, 8), 8)
    symmetric = weights.choice("symmetric", (True,) if is_float else (True, False), True)
    weights.choice("strategy", ("tensor", "channel", "group", "block", "tensor_group", None))
    size, block = weights.size("group_size"), weights.block("block_structure")
    weights.finish(("actorder", *_OBSERVERS))
    rounds_inputs = False
    if inputs:
        described = inputs.choice("type", ("int", "float"), "int"), inputs.choice("num_bits", (4, 8, 16), 8)
        inputs.finish(("block_structure", "dynamic", "group_size", "strategy", "symmetric", *_OBSERVERS))
        rounds_inputs = is_float and bits == 8 and described == ("float", 8)
    kind: Kind = integer_kind(bits) if not is_float else "e4m3" if bits == 8 else "e2m1"
    return _Declared(kind, (1, size) if size else block, bits, symmetric, rounds_inputs)


def _read(module: Module, declared: Sequence[_Declared], scale: str) -> Codes:
    outputs, inputs = module.outputs, module.inputs
    stored = module.read("weight_packed")
    stored = module.get("weight") if stored is None else stored
    scales = module.read(scale)
    scales = module.get("weight_scale") if scales is None else scales
    for unused in "weight_shape", "input_scale", "activation_scale", "input_zero_point", "input_global_scale":
        module.read(unused)  # activations are scaled token by token, or stay in 16 bits
    for how in declared:
        if _holds(stored, how, outputs, inputs) and (block := _block(scales, how, outputs, inputs)):
            break
    else:
        found = f"{stored.dtype} {list(stored.shape)} with scales {list(scales.shape)}"
        raise module.damaged(f"{found} is not a matrix of {[outputs, inputs]} in any declared form")
    if how.kind == "e2m1" and scales.dtype == torch.uint8:
        return e2m1_blocks(stored, scales)

    def for_each_output(per_block: Tensor) -> Tensor:
        return per_block.reshape(math.ceil(outputs / block[0]), -1).repeat_interleave(block[0], 0)[:outputs]

    scales, groups = for_each_output(scales.float()), torch.arange(inputs) // block[1]
    if how.kind == "e4m3":
        return Codes("e4m3", stored.view(torch.uint8), scales, groups, rounds_inputs=how.rounds_inputs)
    if how.kind == "e2m1":
        divisor = module.read("weight_global_scale")
        scales = scales * module.get("weight_scale_2") if divisor is None else scales / divisor
        return Codes("e2m1", nibbles(stored), scales, groups)
    if module.read("weight_g_idx") is not None:
        groups = module.get("weight_g_idx", inputs).long().cpu()
        if groups.min() < 0 or groups.max() >= scales.shape[1]:
            raise module.damaged(f"its weight_g_idx names groups outside its {scales.shape[1]}")
    zeros = torch.full_like(scales, 2 ** (how.bits - 1), dtype=torch.uint8)
    if not how.symmetric:
        points = module.get("weight_zero_point")
        zeros = for_each_output(_unsigned(points.T if points.ndim == 2 else points, how.bits, outputs).T)
    return Codes(how.kind, _unsigned(stored, how.bits, inputs), scales, groups, zeros)


def _unsigned(stored: Tensor, bits: int, count: int) -> Tensor:
    if stored.dtype == torch.int32:
        return unpack(stored, bits)[..., :count]
    return (torch.atleast_2d(stored).short() + 2 ** (bits - 1)).to(torch.uint8)


def _holds(stored: Tensor, how: _Declared, outputs: int, inputs: int) -> bool:
    forms = {torch.int8: inputs, torch.int32: math.ceil(inputs * how.bits / 32)}
    if how.kind in ("e4m3", "e2m1"):
        forms = {torch.float8_e4m3fn: inputs} if how.kind == "e4m3" else {torch.uint8: inputs // 2}
    return stored.shape == (outputs, forms.get(stored.dtype))


def _block(scales: Tensor, how: _Declared, outputs: int, inputs: int) -> tuple[int, int] | None:
    """The outputs and inputs that share a scale."""
    if how.block:
        shape = math.ceil(outputs / how.block[0]), math.ceil(inputs / how.block[1])
        return how.block if scales.shape == shape else None
    if scales.numel() == 1:
        return outputs, inputs
    return (1, inputs) if scales.shape in ((outputs,), (outputs, 1)) else None
