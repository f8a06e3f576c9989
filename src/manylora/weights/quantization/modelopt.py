"""NVIDIA's Model Optimizer: FP8, NVFP4, or both in one checkpoint."""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType

from manylora.weights.quantization import names
from manylora.weights.quantization.config import Fields, QuantConfig, Quantizer, all_but
from manylora.weights.quantization.scaled import Form, read_scaled
from manylora.weights.sites import Site

_FP8 = Form("e4m3", rounds_inputs=True)
_NVFP4 = Form("e2m1", (1, 16), bits=4)
_FORMS: Mapping[str, Form] = MappingProxyType(
    {"fp8": _FP8, "fp8_per_channel_per_token": _FP8, "nvfp4": _NVFP4, "w4a16_nvfp4": _NVFP4}
)
_MIXED = "mixed_precision"


def modelopt(fields: Fields) -> QuantConfig:
    algorithm = fields.choice("quant_algo", [*_FORMS, _MIXED])
    skipped = fields.names("exclude_modules") + fields.names("ignore")
    layers = _listed_layers(fields)
    fields.finish(("config_groups", "group_size", "producer"))
    if algorithm == _MIXED:
        used = set(layers.values())
        quantizer = partial(_listed_quantizer, layers)
    else:
        used = {_FORMS[algorithm]}
        quantizer = all_but(names.as_in_modelopt(skipped), _FORMS[algorithm].quantize)
    return QuantConfig(
        name="nvfp4" if _NVFP4 in used else "fp8",
        read=partial(read_scaled, forms=[_FP8, _NVFP4]),
        quantizer=quantizer,
    )


def _listed_layers(fields: Fields) -> dict[str, Form]:
    listed = fields.child("quantized_layers")
    if listed is None:
        return {}
    layers = {}
    for name, layer in listed.children().items():
        layers[name] = _FORMS[layer.choice("quant_algo", list(_FORMS))]
        layer.finish(("group_size",))
    return layers


def _listed_quantizer(layers: Mapping[str, Form], site: Site) -> Quantizer | None:
    """Experts are listed by their layer, or one by one."""
    parent, _, part = site.name.rpartition(".")
    for name in site.name, parent, f"{parent}.0.{part}":
        if name in layers:
            return layers[name].quantize
    return None
