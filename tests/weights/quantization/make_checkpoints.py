"""Writes the archive of checkpoints, each by its format's own library, with its logprobs.

    python -m tests.weights.quantization.make_checkpoints [NAME...]

The tests need none of these libraries. The checkpoints came from bitsandbytes 0.50.2, llmcompressor
0.15.0, compressed-tensors 0.20.1, gptqmodel 7.7.0, nvidia-modelopt 0.49.0 and transformers 5.27.1,
on a CPU. Logprobs are in float32 with unrounded activations, so that they test the weights alone.
"""

import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
)

from tests.support.quantized import ARCHIVE, CHECKPOINTS, TOKENS, make_base, save_adapter
from tests.support.tiny import byte_tokenizer, reference_logprobs

SAMPLES = torch.randint(3, 32, (32, 48), generator=torch.Generator().manual_seed(0))


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields, indent=2))


def with_weights(weights):
    model = make_base().float()
    model.load_state_dict(weights, strict=False)
    return model


def bitsandbytes(base, out, **settings):
    config = BitsAndBytesConfig(load_in_4bit=True, **settings)
    AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, device_map="cpu"
    ).save_pretrained(out)

    def load():
        model = torch.nn.Module.float(AutoModelForCausalLM.from_pretrained(out, device_map="cpu"))
        for layer in model.modules():
            if hasattr(layer, "compute_dtype"):
                layer.compute_dtype = layer.weight.quant_state.dtype = torch.float32
        return model

    return load


def native_fp8(base, out):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(16, 32))
    quantizer, tensors = (
        SimpleNamespace(quantization_config=config),
        load_file(base / "model.safetensors"),
    )
    tensors |= Fp8Quantize(quantizer).convert(
        {name: value for name, value in tensors.items() if "proj" in name}
    )
    out.mkdir()
    shutil.copy(base / "config.json", out)
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    edit_config(out, quantization_config=config.to_dict())
    return lambda: AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)


def compressed(base, out, preset, ignore=(), **weights):
    from compressed_tensors.compressors.nvfp4 import base as nvfp4
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if "block_structure" in weights:
        scheme.input_activations = scheme.input_activations.model_copy(update={"group_size": 32})
    scheme.weights = scheme.weights.model_copy(update=weights)
    model = AutoModelForCausalLM.from_pretrained(base)
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head", *ignore])
    data = {}
    if preset == "FP8":
        rows = {"input_ids": SAMPLES.tolist(), "attention_mask": torch.ones_like(SAMPLES).tolist()}
        data = {
            "dataset": Dataset.from_dict(rows),
            "num_calibration_samples": 8,
            "pipeline": "basic",
        }
    oneshot(model=model, recipe=recipe, processor=byte_tokenizer(), **data)
    model.save_pretrained(out, save_compressed=True)
    # The library rounds its matrices to the dtype of their scales, so the reference gets those in
    # float32.
    shutil.copytree(out, widened := out.with_name("widened"))
    tensors = load_file(out / "model.safetensors")
    tensors = {
        name: value.float() if value.dtype == torch.bfloat16 else value
        for name, value in tensors.items()
    }
    save_file(tensors, widened / "model.safetensors", {"format": "pt"})
    edit_config(widened, dtype="float32")

    def load():
        config = CompressedTensorsConfig(dequantize=True)
        with mock.patch.object(
            nvfp4,
            "unpack_fp4_from_uint8",
            partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32),
        ):
            model = AutoModelForCausalLM.from_pretrained(
                widened, quantization_config=config, dtype=torch.float32
            )
        return with_weights({name: value.float() for name, value in model.state_dict().items()})

    return load


def gptqmodel(base, out, **settings):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.looper.awq_processor import AWQProcessor
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    # An optional step, which needs wider layers.
    AWQProcessor._search_best_clip = lambda *_, **__: []

    config = QuantizeConfig(
        group_size=32, pack_impl="original", device="cpu", offload_to_disk=False, **settings
    )
    byte_tokenizer().save_pretrained(base)
    model = GPTQModel.load(str(base), config, dtype=torch.float16)
    model.quantize(
        [{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in SAMPLES]
    )
    model.save(str(out))
    is_awq = settings.get("quant_method") == "awq"

    def load():
        backend = BACKEND.TORCH_AWQ if is_awq else BACKEND.TORCH
        model = GPTQModel.load(str(out), backend=backend, device="cpu", dtype=torch.float16).model
        weights = {name: value.float() for name, value in model.named_parameters()}
        for name, layer in model.named_modules():
            # It multiplies in 16 bits only, so its matrices go into a float32 model.
            if hasattr(layer, "qweight"):
                layer.scales = layer.scales.float()
                matrix = (
                    dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 32)
                    if is_awq
                    else layer.dequantize_weight()
                )
                weights[f"{name}.weight"] = matrix.T
        return with_weights(weights)

    return load


def modelopt(base, out, preset):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    mtq.quantize(model, getattr(mtq, preset), lambda model: model(SAMPLES))
    layers = {name: layer for name, layer in model.named_modules() if name.endswith("proj")}
    weights = {
        f"{name}.weight": layer.weight_quantizer(layer.weight).detach()
        for name, layer in layers.items()
    }
    export_hf_checkpoint(model, export_dir=out, dtype=torch.bfloat16)
    # transformers would load the checkpoint without its scales.
    return lambda: with_weights(weights)


FORMATS = {
    "nf4": partial(
        bitsandbytes,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=["lm_head", "model.layers.0.self_attn.k_proj"],
    ),
    "fp4": partial(bitsandbytes, bnb_4bit_quant_type="fp4"),
    "fp8-blocks": native_fp8,
    "ct-fp8-channel": partial(compressed, preset="FP8_DYNAMIC"),
    "ct-int8": partial(compressed, preset="W8A8"),
    "ct-w4a16": partial(compressed, preset="W4A16", group_size=32),
    "ct-w4a16-asym": partial(compressed, preset="W4A16_ASYM", group_size=32),
    "ct-mxfp4": partial(compressed, preset="MXFP4A16"),
    "ct-nvfp4": partial(compressed, preset="NVFP4A16"),
    "gptq-desc-act": partial(gptqmodel, bits=4, sym=True, desc_act=True, act_group_aware=False),
    "gptq-v2-asym": partial(gptqmodel, bits=4, sym=False, desc_act=False, format="gptq_v2"),
    "awq": partial(gptqmodel, bits=4, sym=False, quant_method="awq", format="gemm"),
    "modelopt-fp8": partial(modelopt, preset="FP8_DEFAULT_CFG"),
}
ON_REQUEST = {
    "ct-fp8-tensor": partial(compressed, preset="FP8"),
    "ct-fp8-blocks": partial(compressed, preset="FP8_BLOCK", block_structure=[16, 32]),
    "ct-w8a16": partial(compressed, preset="W8A16", group_size=32),
    "gptq-v1-asym": partial(gptqmodel, bits=4, sym=False, desc_act=False),
    "gptq-8-bits": partial(gptqmodel, bits=8, sym=True, desc_act=False),
}
"""Left out of the repository for their size. The tests take any checkpoint that they find."""


def write(name, scratch):
    make_base().bfloat16().save_pretrained(base := scratch / "base")
    load = (FORMATS | ON_REQUEST)[name](base, out := scratch / "out")
    logprobs = {"base": reference_logprobs(load().eval(), TOKENS)}
    for kind in "lora", "dora":
        adapter = save_adapter(scratch / kind, use_dora=kind == "dora")
        logprobs[kind] = reference_logprobs(
            PeftModel.from_pretrained(load(), adapter).eval(), TOKENS
        )
    (folder := CHECKPOINTS / name).mkdir(parents=True, exist_ok=True)
    shutil.copyfile(out / "model.safetensors", folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(json.loads((out / "config.json").read_text())) + "\n"
    )
    rounded = {
        kind: [round(value, 6) for value in values.tolist()] for kind, values in logprobs.items()
    }
    (folder / "logprobs.json").write_text(json.dumps(rounded) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or FORMATS:
        with tempfile.TemporaryDirectory() as scratch:
            write(name, Path(scratch))
    shutil.make_archive(str(ARCHIVE).removesuffix(".tar.xz"), "xztar", CHECKPOINTS)
