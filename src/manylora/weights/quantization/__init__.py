"""The ways in which a base may be quantized: in its checkpoint, or as it loads."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

from manylora.config.settings import AT_LOAD
from manylora.errors import ConfigError
from manylora.weights.quantization import bitsandbytes, compressed_tensors, fp8, integers, modelopt
from manylora.weights.quantization.config import Fields, Module, QuantConfig, Quantizer
from manylora.weights.quantization.nearest import nearest

__all__ = ["Module", "QuantConfig", "Quantizer", "choose_quant_config"]

_METHODS: Mapping[str, Callable[[Fields], QuantConfig]] = MappingProxyType(
    {
        "awq": integers.awq,
        "bitsandbytes": bitsandbytes.bitsandbytes,
        "compressed-tensors": compressed_tensors.compressed_tensors,
        "fp8": fp8.fp8,
        "gptq": integers.gptq,
        "modelopt": modelopt.modelopt,
        "mxfp4": fp8.mxfp4,
    }
)
_ONLY_AT_LOAD: Mapping[str, Callable[[Fields], QuantConfig]] = MappingProxyType(
    {"int4": partial(nearest, bits=4), "int8": partial(nearest, bits=8)}
)


def choose_quant_config(
    config: Any, stored: bool, wanted: str | None, round_experts: bool = False
) -> QuantConfig:
    """From quantization_config and --quantization.

    Unless the config is `stored`, it only adds to the flag.
    """
    if not config and not wanted:
        return QuantConfig()
    fields = Fields(config or {})
    methods = _METHODS if stored else {**_METHODS, **_ONLY_AT_LOAD}
    method = fields.choice(
        "quant_method", list(methods), _implied_method(fields) if stored else wanted
    )
    if not stored and method not in AT_LOAD:
        raise ConfigError(
            f"The base is not quantized, and {method} needs a checkpoint that is. Serve such a "
            "checkpoint, or quantize this one as it loads with --quantization "
            f"{' or '.join(AT_LOAD)}."
        )
    read_fields = methods[method]
    if method == "bitsandbytes":
        read_fields = partial(bitsandbytes.bitsandbytes, round_experts=round_experts)
    quant_config = read_fields(fields)
    if wanted not in (None, method, quant_config.name):
        raise ConfigError(
            f"--quantization is {wanted}, but the base is quantized with {method}. Leave the flag "
            "out."
        )
    return replace(quant_config, at_load=not stored)


def _implied_method(fields: Fields) -> str | None:
    """Older versions of these two libraries wrote no quant_method."""
    if fields.has("quant_algo"):
        return "modelopt"
    if fields.has("load_in_4bit"):
        return "bitsandbytes"
    return None
