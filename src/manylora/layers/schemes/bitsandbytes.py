"""bitsandbytes' 4-bit types, on which QLoRA trains."""

import json
import math
from collections.abc import Sequence
from functools import partial

import torch

from manylora.adapters.sites import Site
from manylora.kernels.formats import TABLES, Codes, nibbles
from manylora.kernels.formats.rounding import from_blocks, from_nested, to_bitsandbytes
from manylora.layers.schemes.scheme import Fields, Module, Scheme

_HARMLESS = (
    "_load_in_4bit",
    "bnb_4bit_compute_dtype",
    "bnb_4bit_quant_storage",
    "llm_int8_enable_fp32_cpu_offload",
    "llm_int8_threshold",
    "load_in_4bit",
)


def bitsandbytes(fields: Fields) -> Scheme:
    """The fields only steer quantizing at load: a stored module describes itself."""
    kind = fields.choice("bnb_4bit_quant_type", ("nf4", "fp4"), "nf4")
    double = fields.choice("bnb_4bit_use_double_quant", (True, False), True)
    skipped = fields.names("llm_int8_skip_modules")
    fields.choice("load_in_8bit", (False,), False)
    fields.finish(_HARMLESS)
    quantize = partial(to_bitsandbytes, kind=kind, double=double)
    return Scheme(name="bitsandbytes", read=_read, quantize=quantize, skips=partial(_skips, skipped))


def _skips(skipped: Sequence[str], site: Site) -> bool:
    """transformers quantizes every linear module but the last."""
    is_inner = site.kind == "linear" or (site.kind == "head" and not site.resizes)
    return not is_inner or any(f".{name}." in f".{site.name}." for name in skipped)


def _read(module: Module) -> Codes:
    for kind in "nf4", "fp4":
        if (described := module.read(f"weight.quant_state.bitsandbytes__{kind}")) is not None:
            break
    else:
        raise module.damaged("it has neither a floating-point weight nor a weight.quant_state")
    count = module.outputs * module.inputs
    try:
        state = json.loads(bytes(described.tolist()))
        shape, block = list(state["shape"]), int(state["blocksize"])
        blocks = math.ceil(count / block)
        nested = (int(state["nested_blocksize"]), float(state["nested_offset"])) if "nested_offset" in state else None
    except (ValueError, TypeError, KeyError, ZeroDivisionError) as error:
        raise module.damaged(f"its weight.quant_state cannot be read ({error!r})") from None
    packed = module.get("weight").flatten().view(torch.uint8)  # FSDP has it stored as floats
    if shape != [module.outputs, module.inputs] or len(packed) != math.ceil(count / 2):
        raise module.damaged(f"it is {shape} in {len(packed)} bytes, not {[module.outputs, module.inputs]}")
    if not torch.allclose(module.get("weight.quant_map", 16).float().cpu(), torch.tensor(TABLES[kind]), atol=1e-6):
        raise module.damaged(f"its weight.quant_map is not that of {kind}")
    scales = module.get("weight.absmax", blocks)
    if nested:
        outer = module.get("weight.nested_absmax", math.ceil(blocks / nested[0]))
        scales = from_nested(scales, module.get("weight.nested_quant_map", 256), outer, *nested)
    codes = nibbles(packed, high_first=True)[:count].view(module.outputs, module.inputs)
    return from_blocks(kind, codes, scales.float(), block)
