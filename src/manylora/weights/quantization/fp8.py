"""The formats that transformers itself defines: FP8, and MXFP4 for gpt-oss's experts."""

from functools import partial

from manylora.weights.quantization import names
from manylora.weights.quantization.config import Fields, QuantConfig, Quantizer, all_but
from manylora.weights.quantization.scaled import Form, read_scaled
from manylora.weights.sites import Site


def fp8(fields: Fields) -> QuantConfig:
    form = Form("e4m3", fields.block("weight_block_size"), rounds_inputs=True)
    skipped = fields.names("modules_to_not_convert") + fields.names("ignored_layers")
    fields.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    fields.choice("fmt", ("e4m3",), "e4m3")
    fields.choice("scale_fmt", ("float", "ue8m0"), "float")
    fields.choice("expert_dtype", ("fp8",), "fp8")
    fields.finish(("dequantize", "modules_to_convert"))
    return QuantConfig(
        name="fp8",
        read=partial(read_scaled, forms=[form]),
        quantizer=all_but(names.as_in_transformers(skipped), form.quantize),
    )


def mxfp4(fields: Fields) -> QuantConfig:
    """Only experts are stored so, and their layer reads them."""
    fields.finish(("dequantize", "modules_to_not_convert"))
    return QuantConfig(name="mxfp4", quantizer=_experts_in_mxfp4)


def _experts_in_mxfp4(site: Site) -> Quantizer | None:
    if site.kind != "experts":
        return None
    return Form("e2m1", (1, 32), bits=4).quantize
