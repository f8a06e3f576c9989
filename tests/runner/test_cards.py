"""Cards other than the one at hand: their dtypes, their memory, and whether every kernel compiles
for them.
"""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError
from manylora.kernels.formats import Dense
from manylora.kernels.interface import LinearWeights
from manylora.layers import Linear
from manylora.runner import device, memory
from manylora.runner.backends.cuda.backend import GpuBackend
from manylora.weights.sharding import Ranks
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
    settings, config = (
        EngineConfig(model="m", dtype=asked),
        SimpleNamespace(model_type=model_type, dtype=stored),
    )
    if chosen:
        assert device.choose_dtype(settings, torch.device("cuda"), config) == chosen
    else:
        with pytest.raises(ConfigError, match="bfloat16, in which the Tesla T4 cannot compute"):
            device.choose_dtype(settings, torch.device("cuda"), config)


@pytest.mark.parametrize(
    ("cuda", "cause"), [("13.0", "driver 580 or later"), (None, "built without CUDA")]
)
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


@pytest.mark.parametrize(
    ("spare_gib", "tokens"), [(0.5, 1024), (4.5, 2048), (13.8, 4096), (56, 16384), (110, 16384)]
)
def test_the_step_follows_the_memory_that_the_weights_leave(spare_gib, tokens):
    """With Qwen3-8B's widest product: on an L4 in 16 and in 4 bits, on an H100 and on an H200."""
    layer = Linear(4096, 24576)
    layer.weights = LinearWeights(Dense(torch.empty(24576, 4096, device="meta")), None, 0, (24576,))
    model = SimpleNamespace(task="generate", modules=lambda: [layer])
    assert (
        GpuBackend(torch.device("cpu"), True).step_tokens(
            model, torch.bfloat16, int(spare_gib * 2**30)
        )
        == tokens
    )


def shape(model_type, head_dim=128, layers=1, **fields):
    """Few layers and narrow ones, but real heads: those decide a kernel's shared memory."""
    sizes = {
        "vocab_size": 512,
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_hidden_layers": layers,
    }
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": head_dim}
    return {"model_type": model_type} | sizes | heads | fields


def quantized(method, **fields):
    return {"hf_overrides": {"quantization_config": {"quant_method": method} | fields}}


LLAMA = shape("llama")
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 256,
}
INDEXED = {"indexer_head_dim": 128, "partial_rotary_factor": 0.25}
NEMOTRON = {
    "hybrid_override_pattern": "M*E",
    "mamba_num_heads": 16,
    "moe_intermediate_size": 256,
    "moe_shared_expert_intermediate_size": 256,
}
LATENT = shape("glm4_moe_lite", 64, 2, moe_intermediate_size=256)
LATENT |= {"num_attention_heads": 20, "num_key_value_heads": 20, "n_routed_experts": 16}
WINDOWED = {
    "layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 64,
}
GEMMA4 = shape("gemma4_text", 256, **WINDOWED, vocab_size_per_layer_input=512)
BLOCKS = quantized("fp8", weight_block_size=[128, 128])
TOWER = {"hidden_size": 4 * 72, "intermediate_size": 532}  # unaligned, as in Qwen2.5-VL
MODELS = {
    "fp8": (LLAMA, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    "awq-float16": (LLAMA, quantized("awq", group_size=32) | {"dtype": "float16"}),
    "int8-float32": (
        LLAMA | {"head_dim": 256},
        quantized("gptq", bits=8, group_size=32) | {"dtype": "float32"},
    ),
    "experts": (shape("qwen3_moe", **EXPERTS), {}),
    "hybrid-blocks": (shape("qwen3_5_moe_text", 256, 2, **EXPERTS, **HYBRID), BLOCKS),
    "qwen4": (shape("qwen4_moe_text", 256, 2, **EXPERTS, **HYBRID, **INDEXED), BLOCKS),
    "nemotron": (shape("nemotron_h", layers=3, **NEMOTRON), {}),
    "latent": (LATENT, {}),
    "latent-fp8": (LATENT | {"n_group": 4, "topk_group": 2}, BLOCKS | {"kv_cache_dtype": "fp8"}),
    "latent-float32": (LATENT, {"dtype": "float32"}),
    "lfm3": (shape("lfm3", layers=3), {}),
    "gemma4-nf4": (GEMMA4, {"quantization": "bitsandbytes", "kv_cache_dtype": "fp8"}),
    "gemma4-fp8": (GEMMA4, {"quantization": "fp8"}),
    "gemma3-tower": (
        {
            "model_type": "gemma3",
            "architectures": ["Gemma3ForConditionalGeneration"],
            "text_config": shape("gemma3_text", 256, **WINDOWED),
            "vision_config": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 4},
            "mm_tokens_per_image": 49,
        },
        {},
    ),
    "qwen3-vl-tower": (
        {
            "model_type": "qwen3_vl",
            "architectures": ["Qwen3VLForConditionalGeneration"],
            "text_config": shape("qwen3_vl_text"),
            "vision_config": TOWER | {"depth": 1, "num_heads": 4, "out_hidden_size": 512},
        },
        {},
    ),
    "nvfp4": (shape("qwen3_moe", **EXPERTS), quantized("modelopt", quant_algo="NVFP4")),
    "gpt-oss": (shape("gpt_oss", 64, **WINDOWED, num_local_experts=16), quantized("mxfp4")),
    "bert": (
        {
            "model_type": "bert",
            "architectures": ["BertForSequenceClassification"],
            "num_hidden_layers": 1,
        },
        {},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles_within_shared_memory(card, name, tmp_path):
    run_offline(card, *MODELS[name], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        (LLAMA, {}),
        (MODELS["hybrid-blocks"][0], {}),
        (MODELS["hybrid-blocks"][0] | {"hidden_size": 2048}, {"quantization": "fp8"}),
        *map(MODELS.get, ["fp8", "gemma4-fp8", "awq-float16", "bert", "qwen4", "nemotron"]),
        *map(MODELS.get, ["latent", "latent-fp8", "lfm3", "qwen3-vl-tower"]),
    ],
)
def test_start_up_launches_every_variant_of_a_kernel(fields, settings, tmp_path):
    run_offline("sm_90", fields, settings, tmp_path, "--variants")


def run_offline(card, fields, settings, tmp_path, *flags):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    root = Path(__file__).parents[2]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(root / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    )
    command = [
        sys.executable,
        "-m",
        "tests.support.compiling",
        card,
        str(tmp_path),
        "--settings",
        json.dumps(settings),
    ]
    done = subprocess.run(
        [*command, *flags], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert "prefill" in done.stdout or "attend_latents" in done.stdout


@pytest.mark.parametrize(
    ("has_kv_cache", "flag"), [(True, "--max-num-batched-tokens"), (False, "--max-model-len")]
)
def test_a_step_that_does_not_fit_names_the_flag_that_shrinks_it(has_kv_cache, flag, monkeypatch):
    monkeypatch.setattr(memory, "spare", lambda *_: 2**30)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**31, 2**31))
    with pytest.raises(ConfigError, match=flag):
        memory.divide(EngineConfig(model="m"), torch.device("cuda"), 2**31, has_kv_cache)
