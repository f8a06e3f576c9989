"""`--quantization int8` and `int4`, against PEFT on the values that they round to."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora.kernels.formats.rounding import to_integers
from tests.support.engine import Driver
from tests.support.families import save_base
from tests.support.quantized import TOKENS
from tests.support.tiny import reference_model, save_adapter, save_llama

SMALL = {"kv_cache_memory_bytes": 2**20, "adapter_memory": 2**20, "max_num_batched_tokens": 64}


@pytest.mark.parametrize("bits", [8, 4])
def test_no_weight_moves_by_more_than_a_step(bits):
    torch.manual_seed(0)
    weight = torch.randn(50, 75) * torch.logspace(-20, 20, 50)[:, None]
    weight[7] = 0
    matrix = to_integers(weight, bits, 32)
    steps = weight.abs().amax(1, keepdim=True) / 2 ** (bits - 1)
    assert ((matrix.values() - weight).abs() <= 1.5 * steps).all()
    errors = (matrix.values() - weight).abs().mean(1, keepdim=True)
    assert (errors <= 0.3 * steps).all()


@pytest.mark.parametrize(("bits", "tied"), [(8, False), (4, True)])
def test_adapters_run_on_the_rounded_base(bits, tied, tmp_path):
    base = save_llama(tmp_path / "base", tie_word_embeddings=tied)
    adapter = save_adapter(base, tmp_path / "adapter", seed=1, r=4, use_dora=True)
    rounded = shutil.copytree(base, tmp_path / "rounded")
    tensors = load_file(base / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            tensors[name] = to_integers(tensor, bits if ".layers." in name else 8, 32).values()
    save_file(tensors, rounded / "model.safetensors", {"format": "pt"})

    with Driver(base, quantization=f"int{bits}", device="cpu") as driver:
        [answer] = driver.generate(
            [(TOKENS, driver.load(adapter))], max_tokens=4, prompt_logprobs=0
        )
        model = driver.engine._runner._model
        head = model.lm_head.linear_weights.weight
        assert head.bits == 8 and (head is model.model.embed_tokens.weights.weight) == tied
    assert answer.largest_gap(reference_model(rounded, adapter)) < 1e-4
    assert answer.largest_gap(reference_model(base, adapter)) > 1e-2


@pytest.mark.parametrize("where", ["two ranks", "triton"])
def test_other_backends_round_alike(where, tmp_path, monkeypatch, forked_ranks):
    base = save_llama(tmp_path, tie_word_embeddings=True)

    def logprobs(**settings):
        with Driver(base, quantization="int4", dtype="float32", **SMALL, **settings) as driver:
            [answer] = driver.generate([(TOKENS, None)], max_tokens=1, prompt_logprobs=0)
        return [entry.logprob for entry in answer.prompt_logprobs]

    expected = pytest.approx(logprobs(device="cpu"), abs=1e-4)
    if where == "triton":
        monkeypatch.setenv("MANYLORA_KERNELS", "triton")
        assert logprobs() == expected
    else:
        assert logprobs(device="cpu", tensor_parallel_size=2) == expected


def test_experts_are_rounded_and_routers_are_not(tmp_path):
    base = save_base("qwen3-moe", "generate", tmp_path)
    with Driver(base, quantization="int4", device="cpu") as driver:
        mlp = driver.engine._runner._model.model.layers[-1].mlp
        assert {weight.bits for weight in mlp.experts.weights.down} == {4}
        assert mlp.gate.weights.weight.kind is None
