"""A base as QLoRA trains on it, loaded by transformers with bitsandbytes."""

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def open_in_nf4(base, model_class=AutoModelForCausalLM, **settings):
    """It computes in float32, so that only the weights are rounded."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    model = model_class.from_pretrained(base, quantization_config=config, device_map="cpu")
    torch.nn.Module.float(model)  # transformers' own method refuses a quantized model
    for layer in model.modules():
        if type(layer).__name__ == "Linear4bit":
            layer.support_avx512bf16_for_cpu = False  # that kernel computes in bfloat16
            layer.compute_dtype = torch.float32
            layer.weight.quant_state.dtype = torch.float32
    return model
