"""Any tiny model, written again in a quantized format, beside a 16-bit copy that has the same
values.

The layouts are those that tests/weights/quantization/test_checkpoints.py checks against each
format's own library.
"""

import json
import re
import shutil
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from manylora.kernels.formats import TABLES
from manylora.kernels.formats.rounding import to_bitsandbytes, to_fp8, to_groups

_IN_A_BLOCK = re.compile(r"\.\d+\.")
_LEFT_ALONE = re.compile(
    r"vision|visual|router|in_proj_[ab]|hyper_connection|attn\.gate_proj|[._]gate(\.weight)?$"
)
"""As in published checkpoints, but for Gemma 4's per_layer_input_gate."""


def is_quantized(name):
    is_gemmas_gate = "per_layer_input_gate" in name
    return bool(_IN_A_BLOCK.search(f".{name}") and (is_gemmas_gate or not _LEFT_ALONE.search(name)))


def two_to_a_byte(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def fp8_by_channel(weight):
    codes = to_fp8(weight)
    return codes.values(), {
        "weight": codes.codes.view(torch.float8_e4m3fn),
        "weight_scale": codes.scales,
    }


def fp8_in_blocks(weight):
    codes = to_groups(weight, "e4m3", 128)
    return codes.values(), {
        "weight": codes.codes.view(torch.float8_e4m3fn),
        "weight_scale_inv": codes.scales,
    }


def _integers(weight, kind, size):
    codes = to_groups(weight, kind, size)
    return replace(codes, scales=codes.scales.half().float())


def int8(weight):
    codes = _integers(weight, "int8", weight.shape[1])
    return codes.values(), {
        "weight": (codes.codes.short() - 128).to(torch.int8),
        "weight_scale": codes.scales,
    }


def gptq(weight, bits=4, size=32, stored_zero=None):
    codes = _integers(weight, f"int{bits}", size)
    zeros = codes.zeros - 1 if stored_zero is None else torch.full_like(codes.zeros, stored_zero)
    pack = two_to_a_byte if bits == 4 else torch.Tensor.contiguous
    return codes.values(), {
        "qweight": pack(codes.codes).view(torch.int32).T,
        "qzeros": pack(zeros.T).flatten().view(torch.int32).view(zeros.shape[1], -1),
        "scales": codes.scales.T.half(),
        "g_idx": codes.groups.int(),
    }


def awq(weight):
    def pack(values):
        return two_to_a_byte(
            values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)
        ).view(torch.int32)

    codes = _integers(weight, "int4", 32)
    return codes.values(), {
        "qweight": pack(codes.codes),
        "qzeros": pack(codes.zeros),
        "scales": codes.scales.T.half(),
    }


def nf4(weight):
    codes = to_bitsandbytes(weight, double=False)
    flat = codes.codes.flatten()
    state = json.dumps({"shape": list(weight.shape), "blocksize": 64}).encode()
    return codes.values(), {
        "weight": (flat[::2] << 4 | flat[1::2])[:, None],
        "weight.absmax": weight.reshape(-1, 64).abs().amax(1),
        "weight.quant_map": torch.tensor(TABLES["nf4"]),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
    }


def mxfp4(weight):
    codes = to_groups(weight, "e2m1", 32)
    exponents = codes.scales.log2().round()
    values = replace(codes, scales=exponents.exp2()).values()
    return values, {
        "weight_packed": two_to_a_byte(codes.codes),
        "weight_scale": (exponents + 127).to(torch.uint8),
    }


def nvfp4(weight):
    codes = to_groups(weight, "e2m1", 16)
    outer = codes.scales.max() / 448
    scales = (codes.scales / outer).to(torch.float8_e4m3fn)
    values = replace(codes, scales=scales.float() * outer).values()
    tensors = {
        "weight": two_to_a_byte(codes.codes),
        "weight_scale": scales,
        "weight_scale_2": outer,
    }
    return values, tensors | {"input_scale": torch.ones(())}


def _compressed(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
    }


_FP8 = {"type": "float", "num_bits": 8}
FORMATS = {
    "fp8": (fp8_by_channel, _compressed("float-quantized", _FP8, _FP8)),
    "fp8-blocks": (fp8_in_blocks, {"quant_method": "fp8", "weight_block_size": [1, 128]}),
    "int8": (int8, _compressed("int-quantized", {"num_bits": 8})),
    "gptq": (gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32}),
    "nf4": (nf4, {"quant_method": "bitsandbytes", "load_in_4bit": True}),
    "mxfp4": (
        mxfp4,
        _compressed("mxfp4-pack-quantized", {"type": "float", "num_bits": 4, "group_size": 32}),
    ),
    "nvfp4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


def write_quantized(base, folder, quantize, config):
    """Quantize `base` into `folder`, and give `base` itself the rounded values.

    `quantize` is one of the functions above, or a dict of them by a part of the modules' names.
    """
    shutil.copytree(base, folder)
    fields = json.loads((base / "config.json").read_text())
    plain, stored = load_file(base / "model.safetensors"), {}
    for key, tensor in plain.items():
        matrices = list(_matrices(key, tensor, fields["model_type"]))
        for name, matrix in matrices:
            own = quantize
            if isinstance(quantize, dict):
                own = next((each for part, each in quantize.items() if part in name), None)
            values, tensors = own(matrix.contiguous()) if own else (matrix, {"weight": matrix})
            stored |= {
                f"{name}.{suffix}": each.contiguous().clone() for suffix, each in tensors.items()
            }
            matrix.copy_(values)
        if not matrices:
            stored[key] = tensor
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(plain, base / "model.new", {"format": "pt"})
    (base / "model.new").replace(base / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(fields | {"quantization_config": config}))
    return folder


def _matrices(key, tensor, model_type):
    """Each matrix in a tensor, by its module's name, as a view of [outputs, inputs]."""
    if not is_quantized(key):
        return
    if tensor.ndim == 2 and key.endswith(".weight"):
        yield key.removesuffix(".weight"), tensor.T if model_type == "gpt2" else tensor
    if tensor.ndim == 3 and key.endswith("_proj"):
        path, _, name = key.rpartition(".")
        for expert, matrix in enumerate(tensor.mT if model_type == "gpt_oss" else tensor):
            if name == "down_proj":
                yield f"{path}.{expert}.down_proj", matrix
                continue
            gate, up = (matrix[::2], matrix[1::2]) if model_type == "gpt_oss" else matrix.chunk(2)
            yield f"{path}.{expert}.gate_proj", gate
            yield f"{path}.{expert}.up_proj", up
