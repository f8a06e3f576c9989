"""Adapters for classifiers and embedders: heads, labels, and modules that the task does not use."""

import json

import pytest
import torch
from safetensors.torch import save_file

from manylora import LLM, LoRARequest, PoolingParams
from manylora.errors import AdapterError
from tests.support.adapter_kinds import build, edit_config, edit_tensors, load, survey
from tests.support.encoders import save_bert
from tests.support.families import open_base, save_trained


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_bert(
        tmp_path_factory.mktemp("classifier"), "classify", id2label={0: "no", 1: "yes"}
    )


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("backbone"), "embed")


@pytest.mark.parametrize(
    "kernels", ["plain", "triton", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_heads_poolers_and_labels_in_one_batch(classifier, tmp_path, monkeypatch, kernels):
    if kernels == "triton" and torch.cuda.is_available():
        pytest.skip("runs on the GPU here")
    monkeypatch.setenv("MANYLORA_KERNELS", kernels)
    # Older PEFT, as a GPU machine may have, cannot load a saved module that holds an embedding.
    settings = {
        "same-labels": {},
        "three": {"labels": 3, "modules_to_save": ["pooler"]},
        "named": {
            "labels": 3,
            "target_modules": ["dense"],
            "use_dora": True,
            "bias": "all",
            "r": 20,
        },
        "one": {
            "labels": 1,
            "modules_to_save": ["word_embeddings" if kernels == "cuda" else "embeddings"],
        },
    }
    references = {
        name: save_trained(classifier, "classify", tmp_path / name, seed, **config)
        for seed, (name, config) in enumerate(settings.items())
    }
    (tmp_path / "named/config.json").write_text(
        json.dumps({"id2label": {"2": "c", "0": "a", "1": "b"}})
    )
    loras = [LoRARequest(name, n, str(tmp_path / name)) for n, name in enumerate(settings, 1)]
    ids = [2, 40, 41, 77, 50, 3]
    device = "cuda" if kernels == "cuda" else "cpu"
    with LLM(
        classifier, device=device, dtype="float32", max_num_seqs=5, adapter_memory=2**24
    ) as llm:
        raw = PoolingParams(use_activation=False)
        results = llm.classify(
            [ids] * 5, pooling_params=raw, lora_request=[*loras, None], use_tqdm=False
        )
    with torch.no_grad():
        models = [*references.values(), open_base(classifier, "classify")]
        expected = [model(input_ids=torch.tensor([ids])).logits[0].numpy() for model in models]
    for result, logits in zip(results, expected, strict=True):
        assert result.outputs.data == pytest.approx(logits, abs=1e-4)
    assert abs(expected[0] - expected[-1]).mean() > 0.1
    numbered = ("LABEL_0", "LABEL_1", "LABEL_2")
    labels = [("no", "yes"), numbered, ("a", "b", "c"), numbered[:1], ("no", "yes")]
    assert [result.outputs.labels for result in results] == labels


def test_label_names_of_another_head_are_left_out(classifier, tmp_path):
    save_trained(classifier, "classify", tmp_path, 0, labels=3)
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "no", "1": "yes"}}))
    weights = load(tmp_path, survey(classifier))
    assert weights.labels == ("LABEL_0", "LABEL_1", "LABEL_2")
    assert "id2label" in weights.warnings[0]


def test_a_head_that_would_stay_random_is_refused(backbone, tmp_path):
    base = survey(backbone, convert="classify")
    save_trained(backbone, "embed", tmp_path / "headless", 0)
    with pytest.raises(AdapterError, match=r"classifier\.weight.*randomly initialised.*SEQ_CLS"):
        load(tmp_path / "headless", base)
    save_trained(backbone, "classify", tmp_path / "whole", 0)
    assert load(tmp_path / "whole", base).changes["classifier"].weight.shape == (2, 64)


@pytest.mark.parametrize("missing", ["classifier.bias", "classifier.weight"])
def test_half_a_head_is_refused(classifier, tmp_path, missing):
    save_trained(classifier, "classify", tmp_path, 0, labels=3)
    edit_tensors(
        tmp_path, lambda tensors: {key: t for key, t in tensors.items() if missing not in key}
    )
    with pytest.raises(AdapterError, match=f"{missing}: missing"):
        load(tmp_path, survey(classifier))


def test_heads_that_mean_something_else_are_refused(classifier, tmp_path):
    save_trained(classifier, "classify", tmp_path, 0)
    edit_config(tmp_path, task_type="TOKEN_CLS")
    save_file({"v_head.summary.weight": torch.ones(1, 64)}, tmp_path / "value_head.safetensors")
    with pytest.raises(AdapterError, match=r"TOKEN_CLS.*each token.*\n.*value_head.*reward"):
        load(tmp_path, survey(classifier))


def test_an_embedder_leaves_out_the_pooler(backbone, tmp_path):
    save_trained(backbone, "embed", tmp_path, 0, target_modules=["dense"])
    weights = load(tmp_path, survey(backbone))
    assert len(weights.changes) == 6
    [warning] = weights.warnings
    assert "pooler.dense" in warning and "left out" in warning


def test_a_language_model_adapter_serves_as_an_embedder(untied, tmp_path):
    build("saved-head", untied, tmp_path)
    weights = load(tmp_path, survey(untied, convert="embed"))
    assert set(weights.changes) == {f"model.layers.{layer}.self_attn.v_proj" for layer in (0, 1)}
