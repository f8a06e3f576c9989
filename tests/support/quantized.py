"""The tiny model behind the quantized checkpoints, and adapters for it.

Values come from NumPy's frozen generator, so that they stay those that the stored logprobs were
computed with.
"""

import atexit
import json
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

ARCHIVE = Path(__file__).parents[1] / "weights/quantization/checkpoints.tar.xz"
"""They share much, so together they take half the room."""
CHECKPOINTS = Path(tempfile.mkdtemp(prefix="checkpoints-"))
atexit.register(shutil.rmtree, CHECKPOINTS, ignore_errors=True)
shutil.unpack_archive(ARCHIVE, CHECKPOINTS, filter="data")
TOKENS = np.random.RandomState(0).randint(3, 32, 20).tolist()


def _fill(model, std):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(
                    parameter.shape
                )
                parameter.copy_(torch.from_numpy(values * std + (parameter.ndim == 1)).bfloat16())
    return model


def make_base():
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=64,
        tie_word_embeddings=True,
    )
    return _fill(LlamaForCausalLM(config), 0.12).eval()


def save_adapter(folder, **settings):
    config = LoraConfig(r=4, lora_alpha=4, target_modules="all-linear", **settings)
    _fill(get_peft_model(make_base(), config), 0.12).save_pretrained(folder)
    return Path(folder)


def stored_logprobs(name):
    """What the format's own library gives for TOKENS: under "base", "lora" and, where PEFT allows
    it, "dora".
    """
    return {
        key: torch.tensor(values)
        for key, values in json.loads((CHECKPOINTS / name / "logprobs.json").read_text()).items()
    }
