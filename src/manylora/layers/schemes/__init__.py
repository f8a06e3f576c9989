"""The ways in which a base may be quantized: in its checkpoint, or as it loads."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from manylora.config import AT_LOAD
from manylora.errors import ConfigError
from manylora.layers.schemes import integers, scaled
from manylora.layers.schemes.bitsandbytes import bitsandbytes
from manylora.layers.schemes.scheme import Fields, Module, Scheme

__all__ = ["Module", "Scheme", "choose_scheme"]

_METHODS: Mapping[str, Callable[[Fields], Scheme]] = MappingProxyType(
    {
        "awq": integers.awq,
        "bitsandbytes": bitsandbytes,
        "compressed-tensors": scaled.compressed_tensors,
        "fp8": scaled.fp8,
        "gptq": integers.gptq,
        "modelopt": scaled.modelopt,
        "mxfp4": scaled.mxfp4,
    }
)


def choose_scheme(config: Any, stored: bool, wanted: str | None) -> Scheme:
    """From quantization_config and --quantization. Unless the config is `stored`, it only adds to the flag."""
    if not config and not wanted:
        return Scheme()
    fields = Fields(config or {})
    method = fields.choice("quant_method", list(_METHODS), None if stored else wanted)
    if not stored and method not in AT_LOAD:
        raise ConfigError(
            f"The base is not quantized, and {method} needs a checkpoint that is. Serve such a checkpoint, or "
            f"quantize this one as it loads with --quantization {' or '.join(AT_LOAD)}."
        )
    scheme = _METHODS[method](fields)
    if wanted not in (None, method, scheme.name):
        raise ConfigError(f"--quantization is {wanted}, but the base is quantized with {method}. Leave the flag out.")
    return replace(scheme, at_load=not stored)
