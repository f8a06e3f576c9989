"""GPTQ and AWQ: unsigned integers in 32-bit words, with a scale and a zero point for each group of
inputs.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from manylora.kernels.formats import Kind, QuantizedMatrix
from manylora.kernels.formats.rounding import to_groups
from manylora.weights.quantization import names
from manylora.weights.quantization.config import (
    Fields,
    Module,
    QuantConfig,
    Quantizer,
    all_but,
    is_inner_matrix,
)
from manylora.weights.quantization.names import ModuleNames
from manylora.weights.sites import Site

_GPTQ_BITS = (2, 4, 8)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where each of a word's eight columns lies in it."""
_HARMLESS = (
    "act_group_aware",
    "backend",
    "batch_size",
    "block_name_to_quantize",
    "cache_block_outputs",
    "damp_auto_increment",
    "damp_percent",
    "dataset",
    "desc_act",
    "do_fuse",
    "exllama_config",
    "fuse_max_seq_len",
    "lm_head",
    "max_input_length",
    "meta",
    "method",
    "model_file_base_name",
    "model_name_or_path",
    "model_seqlen",
    "module_name_preceding_first_block",
    "modules_in_block_to_quantize",
    "modules_to_fuse",
    "mse",
    "pad_token_id",
    "static_groups",
    "sym",
    "tokenizer",
    "true_sequential",
    "use_cuda_fp16",
    "use_exllama",
    "disable_exllama",
    "zero_point",
)
"""They steer the quantizer or another library's kernels, or the tensors show them."""


def unpack(words: Tensor, bits: int) -> Tensor:
    """Along the last dimension, lowest bits first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=words.device)
    return ((words.contiguous().view(torch.uint8)[..., None] >> shifts) & (2**bits - 1)).flatten(-2)


def integer_kind(bits: int) -> Kind:
    return "int8" if bits == 8 else "int4"


class _GptqForm(NamedTuple):
    bits: int
    group_size: int | None
    """None for a whole row."""
    symmetric: bool


class _Rule(NamedTuple):
    """An entry of GPTQ's `dynamic`."""

    modules: ModuleNames
    form: _GptqForm | None
    """None for modules that stay in 16 bits."""


def gptq(fields: Fields) -> QuantConfig:
    bits = fields.choice("bits", _GPTQ_BITS)
    default = _GptqForm(bits, fields.size("group_size"), fields.choice("sym", (True, False), True))
    layouts = ("gptq", "gptq_v2")
    layout = fields.choice("checkpoint_format", layouts, fields.choice("format", layouts, "gptq"))
    fields.choice("pack_dtype", ("int32",), "int32")
    rules = [_Rule(names.as_in_transformers(fields.names("modules_to_not_convert")), None)]
    rules += _dynamic_rules(fields, default)
    fields.finish(_HARMLESS)
    forms = [default, *(rule.form for rule in rules if rule.form)]
    return QuantConfig(
        name="gptq",
        read=partial(_read_gptq, forms=forms, zeros_less_one=layout == "gptq"),
        quantizer=partial(_gptq_quantizer, rules, default),
    )


def _dynamic_rules(fields: Fields, default: _GptqForm) -> list[_Rule]:
    """A key is a regular expression.

    After `-:` it leaves modules out; otherwise it gives them other settings.
    """
    dynamic = fields.child("dynamic")
    if dynamic is None:
        return []
    rules = []
    for key, own in dynamic.children().items():
        if key.startswith("-:"):
            rules.append(_Rule(ModuleNames([key.removeprefix("-:")]), None))
            continue
        bits = own.choice("bits", _GPTQ_BITS, default.bits)
        group_size = own.size("group_size") if own.has("group_size") else default.group_size
        symmetric = own.choice("sym", (True, False), default.symmetric)
        own.finish(_HARMLESS)
        rules.append(
            _Rule(ModuleNames([key.removeprefix("+:")]), _GptqForm(bits, group_size, symmetric))
        )
    return rules


def _gptq_quantizer(rules: Sequence[_Rule], default: _GptqForm, site: Site) -> Quantizer | None:
    form = next((rule.form for rule in rules if site.name in rule.modules), default)
    if form is None or not is_inner_matrix(site):
        return None
    return partial(to_groups, kind=integer_kind(form.bits), size=form.group_size or site.inputs)


def awq(fields: Fields) -> QuantConfig:
    fields.choice("bits", (4,), 4)
    size = fields.size("group_size")
    for name in "version", "format", "checkpoint_format":
        fields.choice(name, ("gemm",), "gemm")
    fields.choice("pack_dtype", ("int32",), "int32")
    skipped = names.as_in_awq(fields.names("modules_to_not_convert"))
    fields.finish(_HARMLESS)
    quantizer = all_but(skipped, partial(to_groups, kind="int4", size=size or 128))
    return QuantConfig(name="awq", read=partial(_read_awq, size=size), quantizer=quantizer)


def _words(module: Module, tensor: str, *shape: int) -> Tensor:
    words = module.get(tensor, *shape)
    if words.dtype != torch.int32:
        raise module.damaged(f"its {tensor} is {words.dtype}, not int32")
    return words


def _read_gptq(module: Module, forms: Sequence[_GptqForm], zeros_less_one: bool) -> QuantizedMatrix:
    outputs = module.outputs
    inputs = module.inputs
    shapes = module.get("qweight").shape[:1], module.get("scales").shape[:1]
    fitting = [form for form in forms if _first_dimensions(form, inputs) == shapes]
    if not fitting:
        fitting = [forms[0]]  # the reads below name what is amiss
    bits = fitting[0].bits
    size = fitting[0].group_size or inputs
    count = math.ceil(inputs / size)
    words = _words(module, "qweight", math.ceil(inputs * bits / 32), outputs)
    codes = unpack(words.T, bits)[:, :inputs]
    scales = module.get("scales", count, outputs).float()
    groups = torch.arange(inputs) // size
    if module.read("g_idx") is not None:
        groups = module.groups("g_idx", count)

    stored = _words(module, "qzeros", count, math.ceil(outputs * bits / 32))
    zeros = unpack(stored, bits)[:, :outputs]
    middle = 2 ** (bits - 1)
    is_constant = bool((zeros == middle).all() or (zeros == middle - 1).all())
    if is_constant and any(form.symmetric for form in fitting):
        # A symmetric zero point is the middle code. Qwen's releases store it so, though their
        # config implies one less.
        zeros = torch.full_like(zeros, middle)
    elif zeros_less_one:
        # The one was taken from the whole word, so a zero of 0 borrowed from its neighbour.
        one_in_each_code = (2**32 - 1) // (2**bits - 1)
        zeros = unpack(stored + one_in_each_code, bits)[:, :outputs]
    return QuantizedMatrix(integer_kind(bits), codes, scales.T, groups, zeros.T)


def _first_dimensions(form: _GptqForm, inputs: int) -> tuple[tuple[int], tuple[int]]:
    """Those of `qweight` and `scales`, for a module in that form."""
    words = math.ceil(inputs * form.bits / 32)
    groups = math.ceil(inputs / (form.group_size or inputs))
    return (words,), (groups,)


def _read_awq(module: Module, size: int | None) -> QuantizedMatrix:
    outputs = module.outputs
    inputs = module.inputs
    count = math.ceil(inputs / (size or inputs))

    def read(tensor: str, rows: int) -> Tensor:
        shuffled = unpack(_words(module, tensor, rows, math.ceil(outputs / 8)), 4)
        return shuffled.view(rows, -1, 8)[..., _AWQ_ORDER].flatten(1)[:, :outputs].T.contiguous()

    scales = module.get("scales", count, outputs).float()
    groups = torch.arange(inputs) // (size or inputs)
    return QuantizedMatrix("int4", read("qweight", inputs), scales.T, groups, read("qzeros", count))
