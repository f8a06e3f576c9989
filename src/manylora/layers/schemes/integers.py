"""GPTQ and AWQ: unsigned integers in 32-bit words, with a scale and a zero point for each group of inputs."""

import math
from functools import partial

import torch
from torch import Tensor

from manylora.kernels.formats import Codes, Kind
from manylora.kernels.formats.rounding import to_groups
from manylora.layers.schemes.scheme import Fields, Module, Scheme

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where each of a word's eight columns lies in it."""
_HARMLESS = """act_group_aware backend batch_size block_name_to_quantize cache_block_outputs damp_auto_increment
    damp_percent dataset desc_act do_fuse exllama_config fuse_max_seq_len lm_head max_input_length meta method
    model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block modules_in_block_to_quantize
    modules_to_fuse modules_to_not_convert mse pad_token_id static_groups sym tokenizer true_sequential use_cuda_fp16
    use_exllama disable_exllama zero_point""".split()  # noqa: SIM905
"""They steer the quantizer or another library's kernels, or the tensors show them."""


def unpack(words: Tensor, bits: int) -> Tensor:
    """Along the last dimension, lowest bits first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=words.device)
    return ((words.contiguous().view(torch.uint8)[..., None] >> shifts) & (2**bits - 1)).flatten(-2)


def integer_kind(bits: int) -> Kind:
    return "int8" if bits == 8 else "int4"


def gptq(fields: Fields) -> Scheme:
    bits, size = fields.choice("bits", (2, 4, 8)), fields.size("group_size")
    layouts = ("gptq", "gptq_v2")
    layout = fields.choice("checkpoint_format", layouts, fields.choice("format", layouts, "gptq"))
    fields.choice("pack_dtype", ("int32",), "int32")
    fields.finish(_HARMLESS)
    read = partial(_read_gptq, bits=bits, size=size, zeros_less_one=layout == "gptq")
    return Scheme(name="gptq", read=read, quantize=partial(to_groups, kind=integer_kind(bits), size=size or 128))


def awq(fields: Fields) -> Scheme:
    fields.choice("bits", (4,), 4)
    size = fields.size("group_size")
    for name in "version", "format", "checkpoint_format":
        fields.choice(name, ("gemm",), "gemm")
    fields.choice("pack_dtype", ("int32",), "int32")
    fields.finish(_HARMLESS)
    quantize = partial(to_groups, kind="int4", size=size or 128)
    return Scheme(name="awq", read=partial(_read_awq, size=size), quantize=quantize, rescaled=True)


def _words(module: Module, tensor: str, *shape: int) -> Tensor:
    if (words := module.get(tensor, *shape)).dtype != torch.int32:
        raise module.damaged(f"its {tensor} is {words.dtype}, not int32")
    return words


def _read_gptq(module: Module, bits: int, size: int | None, zeros_less_one: bool) -> Codes:
    outputs, inputs = module.outputs, module.inputs
    count = math.ceil(inputs / (size or inputs))
    codes = unpack(_words(module, "qweight", math.ceil(inputs * bits / 32), outputs).T, bits)[:, :inputs]
    zeros = _words(module, "qzeros", count, math.ceil(outputs * bits / 32))
    if zeros_less_one:  # the one was taken from the whole word, so a zero of 0 borrowed from its neighbour
        zeros = zeros + (2**32 - 1) // (2**bits - 1)
    groups = torch.arange(inputs) // (size or inputs)
    if module.read("g_idx") is not None:
        groups = module.get("g_idx", inputs).long().cpu()
    if groups.min() < 0 or groups.max() >= count:
        raise module.damaged(f"its g_idx names groups outside its {count}")
    scales = module.get("scales", count, outputs).float()
    return Codes(integer_kind(bits), codes, scales.T, groups, unpack(zeros, bits)[:, :outputs].T)


def _read_awq(module: Module, size: int | None) -> Codes:
    outputs, inputs = module.outputs, module.inputs
    count = math.ceil(inputs / (size or inputs))

    def read(tensor: str, rows: int) -> Tensor:
        shuffled = unpack(_words(module, tensor, rows, math.ceil(outputs / 8)), 4)
        return shuffled.view(rows, -1, 8)[..., _AWQ_ORDER].flatten(1)[:, :outputs].T.contiguous()

    scales, groups = module.get("scales", count, outputs).float(), torch.arange(inputs) // (size or inputs)
    return Codes("int4", read("qweight", inputs), scales.T, groups, read("qzeros", count))
