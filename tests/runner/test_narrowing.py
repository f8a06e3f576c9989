"""A class that has FIRST_TOKENS or LAST_TOKENS but never calls `Batch.narrow` is still served."""

from unittest import mock

import pytest
import torch

from manylora.layers import Batch
from manylora.models import Bert, Llama
from manylora.models.families import llama
from manylora.protocol import Pooling
from tests.support.engine import Driver, random_prompt
from tests.support.families import build_case
from tests.support.tiny import reference_model

_ON_A_GPU = torch.cuda.is_available()
TRITON = pytest.param("triton", marks=pytest.mark.gpu if _ON_A_GPU else ())


class PlainStack(llama.Stack):
    def forward(self, batch):
        x = self.embed_tokens(batch.token_ids, batch)
        residual = None
        for block in self.layers:
            hidden, residual = block.mix(x, residual, batch)
            x = block.finish(hidden, batch)
        return self.norm(x, batch, residual)


class OwnStack(Llama):
    def _stack(self, config, traits):
        return PlainStack(config, traits)


class EveryToken(Bert):
    fast_paths = Bert.fast_paths

    def forward(self, batch):
        x = self.bert.embeddings(batch.positions, batch)
        for block in self.bert.encoder["layer"]:
            x = block(x, batch)
        return x


def settings_for(kernels, monkeypatch):
    monkeypatch.setenv("MANYLORA_KERNELS", kernels)
    return {
        "device": "cuda" if kernels == "triton" and _ON_A_GPU else "cpu",
        "dtype": "float32",
        "enforce_eager": True,
        "max_num_seqs": 16,
        "max_num_batched_tokens": 64,
        "kv_cache_memory_bytes": 2**22,
        "adapter_memory": 2**24,
    }


@pytest.mark.parametrize("kernels", [TRITON])
def test_a_llama_with_its_own_stack(tiny_llama, monkeypatch, kernels):
    settings = settings_for(kernels, monkeypatch)
    with Driver(tiny_llama, architectures={"LlamaForCausalLM": OwnStack}, **settings) as driver:
        assert type(driver.engine._runner._model) is OwnStack
        work = [(random_prompt(length, length), None) for length in (3, 5)]
        answers = driver.generate(work, max_tokens=1)
    reference = reference_model(tiny_llama)
    assert all(answer.largest_gap(reference) < 1e-3 for answer in answers)


@pytest.mark.parametrize("kernels", ["torch", TRITON])
def test_a_classifier_that_keeps_every_token(tmp_path, monkeypatch, kernels):
    monkeypatch.setattr(
        "tests.support.families.random_prompt", lambda length, seed: random_prompt(3, seed)
    )
    case = build_case("bert", "classify", tmp_path, num_hidden_layers=1, num_attention_heads=1)
    architectures = {"BertForSequenceClassification": EveryToken}
    settings = settings_for(kernels, monkeypatch)
    with Driver(case.base, architectures=architectures, **settings) as driver:
        assert type(driver.engine._runner._model) is EveryToken
        for gaps in case.measure(driver):
            assert gaps.largest < 1e-3, gaps
            assert gaps.adapter is None or gaps.to_base > 0.02, gaps


def test_a_classifier_that_keeps_its_promise_narrows_on_a_cpu(tmp_path):
    case = build_case("bert", "classify", tmp_path, num_hidden_layers=1, num_attention_heads=1)
    with (
        Driver(case.base, device="cpu") as driver,
        mock.patch.object(Batch, "narrow", autospec=True, side_effect=Batch.narrow) as narrow,
    ):
        driver.pool([([5, 6, 7], None, Pooling())])
    assert narrow.call_count == 1
