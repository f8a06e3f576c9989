"""Cards other than the one at hand: their dtypes, their memory, and whether every kernel compiles for them."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from manylora.config import EngineConfig
from manylora.errors import ConfigError
from manylora.layers.parallel import Ranks
from manylora.runner import device
from tests.support.compiling import CARDS


@pytest.mark.parametrize(
    ("capability", "model_type", "stored", "asked", "chosen"),
    [
        ((8, 6), "llama", "float16", "auto", torch.float16),
        ((8, 6), "llama", "float32", "auto", torch.bfloat16),
        ((8, 6), "gemma2", "float16", "auto", torch.bfloat16),
        ((8, 6), "gemma2", "bfloat16", "float16", torch.float16),
        ((7, 5), "llama", "bfloat16", "auto", torch.float16),
        ((7, 5), "gemma3_text", "bfloat16", "auto", torch.float32),
        ((7, 5), "llama", "bfloat16", "bfloat16", None),
    ],
)
def test_dtype(capability, model_type, stored, asked, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    settings, config = EngineConfig(model="m", dtype=asked), SimpleNamespace(model_type=model_type, dtype=stored)
    if chosen:
        assert device.choose_dtype(settings, torch.device("cuda"), config) == chosen
    else:
        with pytest.raises(ConfigError, match="bfloat16, in which the Tesla T4 cannot compute"):
            device.choose_dtype(settings, torch.device("cuda"), config)


@pytest.mark.parametrize(("cuda", "cause"), [("13.0", "driver 580 or later"), (None, "built without CUDA")])
def test_a_gpu_that_torch_cannot_use_is_reported(cuda, cause, tmp_path, monkeypatch, caplog):
    def choose(name):
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            assert device.choose_device(EngineConfig(model="m", device=name), Ranks()).type == "cpu"
        return caplog.text

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(device, "Path", lambda _: tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not choose("auto")
    (tmp_path / "nvidia0").touch()
    assert cause in choose("auto") and not choose("cpu")
    with pytest.raises(ConfigError, match=cause):
        choose("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not choose("auto")


LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 1,
    "vocab_size": 512,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
FP8 = {"quant_method": "fp8"}
MODELS = {
    "fp8": (LLAMA | {"quantization_config": FP8}, {"kv_cache_dtype": "fp8"}),
    "fp8 blocks": (LLAMA | {"quantization_config": FP8 | {"weight_block_size": [128, 128]}, "head_dim": 64}, {}),
    "awq": (LLAMA | {"quantization_config": {"quant_method": "awq", "group_size": 32}}, {"dtype": "float16"}),
    "gptq 8": (LLAMA | {"quantization_config": {"quant_method": "gptq", "bits": 8, "group_size": 32}}, {}),
    "nf4": (LLAMA | {"head_dim": 256}, {"quantization": "bitsandbytes", "kv_cache_dtype": "fp8"}),
    "float32": (LLAMA | {"head_dim": 256}, {"quantization": "bitsandbytes", "dtype": "float32"}),
    "bert": ({"model_type": "bert", "architectures": ["BertForSequenceClassification"], "num_hidden_layers": 1}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles_within_shared_memory(card, name, tmp_path):
    config, settings = MODELS[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    root = Path(__file__).parents[2]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(root / "src"), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", "tests.support.compiling", card, str(tmp_path), "--settings", json.dumps(settings)]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert "prefill" in done.stdout
