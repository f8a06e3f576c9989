"""bitsandbytes' 4-bit types, on which QLoRA trains."""

import json
import math
from functools import partial

import torch

from manylora.kernels.formats import TABLES, QuantizedMatrix, nibbles
from manylora.kernels.formats.rounding import from_blocks, from_nested, to_bitsandbytes
from manylora.weights.quantization import names
from manylora.weights.quantization.config import Fields, Module, QuantConfig, Quantizer
from manylora.weights.quantization.names import ModuleNames
from manylora.weights.sites import Site

_HARMLESS = (
    "_load_in_4bit",
    "bnb_4bit_compute_dtype",
    "bnb_4bit_quant_storage",
    "llm_int8_enable_fp32_cpu_offload",
    "llm_int8_threshold",
    "load_in_4bit",
)


def bitsandbytes(fields: Fields, round_experts: bool = False) -> QuantConfig:
    """The fields only steer quantizing at load: a stored module describes itself."""
    kind = fields.choice("bnb_4bit_quant_type", ("nf4", "fp4"), "nf4")
    double = fields.choice("bnb_4bit_use_double_quant", (True, False), True)
    skipped = _skip_list(fields)
    fields.choice("load_in_8bit", (False,), False)
    fields.finish(_HARMLESS)
    quantize = partial(to_bitsandbytes, kind=kind, double=double)
    quantizer = partial(_quantizer, quantize, skipped, round_experts)
    return QuantConfig(name="bitsandbytes", read=_read, quantizer=quantizer)


def _skip_list(fields: Fields) -> ModuleNames | None:
    """None for transformers' default. A list of the experts alone asks for no more than that."""
    if not fields.has("llm_int8_skip_modules"):
        return None
    entries = fields.names("llm_int8_skip_modules")
    return None if entries == ["experts"] else names.as_in_transformers(entries)


def _quantizer(
    quantize: Quantizer, skipped: ModuleNames | None, round_experts: bool, site: Site
) -> Quantizer | None:
    """Chooses the modules that transformers rounds for `load_in_4bit`."""
    is_skipped = _is_skipped_by_default(site) if skipped is None else site.name in skipped
    if is_skipped or site.tied_to:
        return None
    if site.kind == "experts":
        return quantize if round_experts else None
    if site.kind in ("linear", "head") and site.is_linear_module:
        return quantize
    return None


def _is_skipped_by_default(site: Site) -> bool:
    """transformers skips the head over the vocabulary, and a last layer whose last parameter is its
    weight.
    """
    return site.resizes == "vocabulary" or (site.resizes == "labels" and not site.bias)


def _read(module: Module) -> QuantizedMatrix:
    for kind in "nf4", "fp4":
        described = module.read(f"weight.quant_state.bitsandbytes__{kind}")
        if described is not None:
            break
    else:
        raise module.damaged("it has neither a floating-point weight nor a weight.quant_state")
    count = module.outputs * module.inputs
    try:
        state = json.loads(bytes(described.tolist()))
        shape = list(state["shape"])
        block = int(state["blocksize"])
        blocks = math.ceil(count / block)
        nested = (
            (int(state["nested_blocksize"]), float(state["nested_offset"]))
            if "nested_offset" in state
            else None
        )
    except (ValueError, TypeError, KeyError, ZeroDivisionError) as error:
        raise module.damaged(f"its weight.quant_state cannot be read ({error!r})") from None
    packed = module.get("weight").flatten().view(torch.uint8)  # FSDP has it stored as floats
    if shape != [module.outputs, module.inputs] or len(packed) != math.ceil(count / 2):
        raise module.damaged(
            f"it is {shape} in {len(packed)} bytes, not {[module.outputs, module.inputs]}"
        )
    if not torch.allclose(
        module.get("weight.quant_map", 16).float().cpu(), torch.tensor(TABLES[kind]), atol=1e-6
    ):
        raise module.damaged(f"its weight.quant_map is not that of {kind}")
    scales = module.get("weight.absmax", blocks)
    if nested:
        outer = module.get("weight.nested_absmax", math.ceil(blocks / nested[0]))
        scales = from_nested(scales, module.get("weight.nested_quant_map", 256), outer, *nested)
    codes = nibbles(packed, high_first=True)[:count].view(module.outputs, module.inputs)
    return from_blocks(kind, codes, scales.float(), block)
