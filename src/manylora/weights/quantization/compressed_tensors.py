"""The format of llm-compressor, whose config has a group for each way in which modules are
quantized.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from manylora.kernels.formats import Kind
from manylora.weights.quantization import names
from manylora.weights.quantization.config import Fields, QuantConfig, Quantizer, is_inner_matrix
from manylora.weights.quantization.integers import integer_kind
from manylora.weights.quantization.names import ModuleNames
from manylora.weights.quantization.scaled import Form, read_scaled
from manylora.weights.sites import Site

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


class _Group(NamedTuple):
    form: Form
    targets: ModuleNames


def compressed_tensors(fields: Fields) -> QuantConfig:
    fields.choice("format", _FORMATS)
    fields.choice("quantization_status", ("compressed", "frozen"), "compressed")
    skipped = names.as_in_compressed_tensors(fields.names("ignore"))
    listed = fields.child("config_groups")
    groups = [_read_group(group) for group in listed.children().values()] if listed else []
    fields.finish(("global_compression_ratio", "version"))
    if not groups:
        raise fields.refusal("config_groups", {}, "It must say how the weights are quantized.")
    return QuantConfig(
        name=_name(groups[0].form),
        read=partial(read_scaled, forms=[group.form for group in groups]),
        quantizer=partial(_quantizer, groups, skipped),
    )


def _name(form: Form) -> str:
    if form.kind == "e4m3":
        return "fp8"
    if form.kind == "e2m1":
        return "mxfp4" if form.block == (1, 32) else "nvfp4"
    return form.kind


def _quantizer(groups: Sequence[_Group], skipped: ModuleNames, site: Site) -> Quantizer | None:
    if not is_inner_matrix(site) or site.name in skipped:
        return None
    for group in groups:
        if site.name in group.targets:
            return group.form.quantize
    return None


def _read_group(group: Fields) -> _Group:
    group.choice("format", (*_FORMATS, None))
    targets = names.as_in_compressed_tensors(group.names("targets") or ["Linear"])
    weights = group.child("weights")
    inputs = group.child("input_activations")
    group.finish()
    if weights is None:
        raise group.refusal(
            "weights", None, "Serve a checkpoint whose weights are quantized, or one that is not."
        )
    is_float = weights.choice("type", ("int", "float"), "int") == "float"
    bits = weights.choice("num_bits", (4, 8) if is_float else (2, 4, 8), 8)
    symmetric = weights.choice("symmetric", (True,) if is_float else (True, False), True)
    weights.choice("strategy", ("tensor", "channel", "group", "block", "tensor_group", None))
    size = weights.size("group_size")
    block = weights.block("block_structure")
    weights.finish(("actorder", *_OBSERVERS))
    kind: Kind = integer_kind(bits)
    if is_float:
        kind = "e4m3" if bits == 8 else "e2m1"
    fp8_inputs = inputs is not None and _are_fp8(inputs)
    form = Form(
        kind,
        (1, size) if size else block,
        bits,
        symmetric,
        rounds_inputs=fp8_inputs and kind == "e4m3",
    )
    return _Group(form, targets)


def _are_fp8(inputs: Fields) -> bool:
    number_type = inputs.choice("type", ("int", "float"), "int")
    bits = inputs.choice("num_bits", (4, 8, 16), 8)
    inputs.finish(
        ("block_structure", "dynamic", "group_size", "strategy", "symmetric", *_OBSERVERS)
    )
    return number_type == "float" and bits == 8
