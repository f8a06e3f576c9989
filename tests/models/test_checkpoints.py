"""Checkpoints as people have them, and the configs that are refused."""

import json
import re

import numpy as np
import pytest
import torch
import transformers

from manylora.config.engine import EngineConfig
from manylora.errors import AdapterError, ConfigError, RequestError
from manylora.models import Bert
from manylora.models.loading.spec import read_model_spec
from manylora.protocol import Pooling
from tests.support.adapter_kinds import edit_base_tensors, edit_tensors
from tests.support.engine import Driver, random_prompt
from tests.support.families import FAMILIES, Case, open_base, save_base, save_trained

PROMPT = random_prompt(12, 0)
LOGITS = Pooling(use_activation=False)


def assert_matches(name, task, base, references, **settings):
    with Driver(base, device="cpu", **settings) as driver:
        assert driver.engine.info.task == task
        assert all(
            gaps.largest < 1e-4 for gaps in Case(name, task, base, references).measure(driver)
        )


def write_config(folder, name, architecture, **fields):
    family = FAMILIES[name]
    config = family.settings | {
        "model_type": family.model_type,
        "architectures": architecture and [architecture],
    }
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def plan(folder, **settings):
    return read_model_spec(EngineConfig(model=str(folder), **settings))


def older_bert(tensors):
    renamed = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in tensors.items()
    }
    return renamed | {"bert.embeddings.position_ids": torch.arange(128)[None]}


def published_gpt2(tensors):
    buffers = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    return {key.removeprefix("transformer."): tensor for key, tensor in tensors.items()} | buffers


def gemma3_layout(prefix):
    return lambda tensors: {
        re.sub(r"^(model\.)?language_model\.(model\.)?", prefix, k): v for k, v in tensors.items()
    }


@pytest.mark.parametrize(
    ("name", "task", "saved_as", "change"),
    [
        ("bert", "embed", "AutoModelForPreTraining", older_bert),
        ("roberta", "embed", "AutoModelForMaskedLM", dict),
        ("distilbert", "embed", "AutoModelForMaskedLM", dict),
        ("modernbert", "embed", "AutoModelForMaskedLM", dict),
        ("gpt2", "generate", "AutoModelForCausalLM", published_gpt2),
        (
            "gemma3-multimodal",
            "generate",
            "AutoModelForCausalLM",
            gemma3_layout("language_model.model."),
        ),
        (
            "gemma3-multimodal",
            "generate",
            "AutoModelForCausalLM",
            gemma3_layout("model.language_model."),
        ),
        (
            "llama",
            "generate",
            "AutoModelForCausalLM",
            lambda tensors: (
                tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
            ),
        ),
    ],
)
def test_other_layouts_load(name, task, saved_as, change, tmp_path):
    base = save_base(name, task, tmp_path, getattr(transformers, saved_as))
    reference = open_base(base, task)
    edit_base_tensors(base, change)
    assert_matches(name, task, base, {None: reference})


def test_an_adapter_in_the_older_gemma3_layout_applies(tmp_path):
    base, folder = save_base("gemma3-multimodal", "generate", tmp_path / "base"), tmp_path / "older"
    references = {
        folder: save_trained(base, "generate", folder, 1, target_modules=["q_proj", "down_proj"])
    }

    def older(key):
        key = key.replace("model.model.language_model.", "model.language_model.model.")
        return re.sub(
            r"model\.model\.vision_tower\.(vision_model\.)?",
            "model.vision_tower.vision_model.",
            key,
        )

    edit_tensors(folder, lambda tensors: {older(key): tensor for key, tensor in tensors.items()})
    assert_matches("gemma3-multimodal", "generate", base, {None: open_base(base)} | references)


def test_shards_load(tmp_path):
    reference = open_base(save_base("llama", "generate", tmp_path / "whole"))
    reference.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert_matches("llama", "generate", tmp_path / "shards", {None: reference})


def test_a_stored_head_that_differs_is_not_tied(tmp_path):
    reference = open_base(
        save_base("qwen2", "generate", tmp_path, tie_word_embeddings=False), "generate"
    )
    assert_matches(
        "qwen2", "generate", tmp_path, {None: reference}, hf_overrides={"tie_word_embeddings": True}
    )


def test_a_language_model_converts_to_an_embedder(tmp_path):
    base = save_base("qwen3", "generate", tmp_path / "base")
    references = {
        tmp_path / "a": save_trained(base, "embed", tmp_path / "a", 1, target_modules=["q_proj"])
    }
    assert_matches(
        "qwen3", "embed", base, {None: open_base(base, "embed")} | references, runner="pooling"
    )


@pytest.mark.parametrize(
    ("name", "saved_as", "also_saved"),
    [
        ("gemma2", "AutoModelForCausalLM", []),
        ("roberta", "AutoModelForMaskedLM", []),
        ("distilbert", "AutoModelForMaskedLM", []),
        ("bert", "AutoModelForMaskedLM", ["pooler"]),
        ("modernbert", "AutoModel", ["head"]),
    ],
)
def test_a_base_without_a_head_serves_only_adapters_that_bring_one(
    name, saved_as, also_saved, tmp_path
):
    base, targets = (
        save_base(name, "classify", tmp_path / "base", getattr(transformers, saved_as)),
        FAMILIES[name].targets,
    )
    reference = save_trained(
        base, "classify", tmp_path / "a", 1, 3, target_modules=targets, modules_to_save=also_saved
    )
    save_trained(base, "embed", tmp_path / "headless", 2, target_modules=targets)
    with Driver(base, device="cpu", convert="classify") as driver:
        adapted, alone = driver.pool(
            [(PROMPT, driver.load(tmp_path / "a"), LOGITS), (PROMPT, None, LOGITS)]
        )
        with pytest.raises(AdapterError, match=r"score|classifier"):
            driver.load(tmp_path / "headless")
    expected = reference(input_ids=torch.tensor([PROMPT])).logits[0].detach()
    np.testing.assert_allclose(adapted.last.pooled, expected, atol=1e-4)
    assert isinstance(alone.last.error, RequestError) and "brings its own head" in str(
        alone.last.error
    )


def test_a_tensor_that_nothing_explains_is_refused(tmp_path):
    edit_base_tensors(
        save_base("bert", "embed", tmp_path),
        lambda tensors: tensors | {"linear.weight": torch.ones(4, 64)},
    )
    with pytest.raises(ConfigError, match=r"linear\.weight"):
        Driver(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("name", "architecture", "settings", "task"),
    [
        ("llama", "LlamaForCausalLM", {}, "generate"),
        ("llama", "LLaMAForCausalLM", {"convert": "none"}, "generate"),
        ("llama", None, {}, "generate"),
        ("llama", "LlamaForCausalLM", {"convert": "classify"}, "classify"),
        ("mistral", "MistralModel", {}, "embed"),
        ("qwen2", "Qwen2Model", {"runner": "generate"}, "generate"),
        ("gemma2", "Gemma2ForSequenceClassification", {"runner": "pooling"}, "classify"),
        ("bert", "BertForSequenceClassification", {"convert": "embed"}, "embed"),
        ("bert", "BertForTokenClassification", {"convert": "embed"}, "embed"),
        ("bert", None, {}, "embed"),
        (
            "bert",
            "BertForSequenceClassification",
            {"architectures": {"Odd": Bert}, "hf_overrides": {"architectures": ["Odd"]}},
            "classify",
        ),
        (
            "bert",
            "Odd",
            {"hf_overrides": {"architectures": ["BertForSequenceClassification"]}},
            "classify",
        ),
    ],
)
def test_the_task_is_detected_or_chosen(name, architecture, settings, task, tmp_path):
    assert plan(write_config(tmp_path, name, architecture), **settings).model.task == task


def test_a_language_model_that_pools_is_an_embedder(tmp_path):
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": ""}
        for kind in ("Transformer", "Pooling")
    ]
    (write_config(tmp_path, "qwen3", "Qwen3ForCausalLM") / "modules.json").write_text(
        json.dumps(modules)
    )
    assert plan(tmp_path).model.task == "embed"
    assert plan(tmp_path, runner="generate").model.task == "generate"


@pytest.mark.parametrize(
    ("name", "architecture", "fields", "settings", "message"),
    [
        (
            "llama",
            "AcmeForCausalLM",
            {"model_type": "acme"},
            {},
            "AcmeForCausalLM is unknown. Known: GPT2LMHead.*LlamaForCausalLM",
        ),
        ("llama", None, {"model_type": "t5"}, {}, "t5 is unknown"),
        ("llama", None, {"model_type": None}, {}, "must name its model_type"),
        ("llama", None, {"architectures": "LlamaForCausalLM"}, {}, "use a list"),
        (
            "llama",
            None,
            {"quantization_config": {"quant_method": "hqq"}},
            {},
            'quant_method is "hqq"',
        ),
        ("llama", None, {"hidden_size": "wide"}, {}, "not valid.*hidden_size"),
        ("llama", None, {"num_hidden_layers": 0}, {}, "num_hidden_layers is 0"),
        ("llama", None, {"hidden_act": "xielu"}, {}, "'xielu' is not implemented"),
        ("llama", None, {"is_causal": False}, {}, "cannot generate"),
        ("llama", None, {}, {"max_model_len": 129}, "has 128 positions"),
        ("llama", None, {}, {"runner": "generate", "convert": "embed"}, "needs the pooling runner"),
        ("llama", None, {}, {"hf_overrides": {"hiden_act": "relu"}}, "Did you mean hidden_act"),
        ("gemma2", None, {"use_bidirectional_attention": True}, {}, "use_bidirectional_attention"),
        ("gpt2", None, {"add_cross_attention": True}, {}, "add_cross_attention"),
        ("bert", None, {"position_embedding_type": "relative_key"}, {}, "position_embedding_type"),
        ("bert", None, {"is_decoder": True}, {}, "is_decoder"),
        ("bert", None, {}, {"runner": "generate"}, "cannot generate"),
        ("bert", "BertForTokenClassification", {}, {}, "a head for each token"),
        ("roberta", None, {}, {"max_model_len": 127}, "has 126 positions"),
    ],
)
def test_what_is_not_implemented_is_refused(
    name, architecture, fields, settings, message, tmp_path
):
    with pytest.raises(ConfigError, match=message):
        plan(write_config(tmp_path, name, architecture, **fields), **settings)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("README.md", "", "has no config.json"),
        ("adapter_config.json", "{}", "is an adapter"),
        ("config.json", '{"model_type": "lla', "cannot be read as JSON"),
        ("config.json", "[]", "must hold a JSON object"),
    ],
)
def test_a_missing_or_broken_config_is_explained(file, text, message, tmp_path):
    (tmp_path / file).write_text(text)
    with pytest.raises(ConfigError, match=message):
        plan(tmp_path)


def test_overrides_keep_what_they_do_not_name(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 5e5}
    write_config(
        tmp_path,
        "qwen2",
        "Qwen2ForSequenceClassification",
        rope_parameters=rope,
        id2label={0: "a", 1: "b"},
    )
    assert plan(tmp_path).labels == ("a", "b")
    assert plan(tmp_path, hf_overrides={"id2label": {"0": "only"}}).labels == ("only",)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    stretched = plan(
        tmp_path, hf_overrides={"rope_scaling": yarn, "num_labels": 3}, max_model_len=512
    )
    assert stretched.model.config.rope_parameters == yarn | {"rope_theta": 5e5}
    assert (len(stretched.labels), stretched.max_model_len) == (3, 512)


def test_longrope_keeps_its_original_length_unless_asked(tmp_path, caplog):
    assert plan(write_config(tmp_path, "phi3-longrope", "Phi3ForCausalLM")).max_model_len == 64
    assert "differ from transformers" not in caplog.text
    assert plan(tmp_path, max_model_len=128).max_model_len == 128
    assert "differ from transformers" in caplog.text


def test_end_tokens_come_from_both_files(tmp_path):
    (write_config(tmp_path, "llama", None) / "generation_config.json").write_text(
        '{"eos_token_id": [9, 7]}'
    )
    assert plan(tmp_path).eos_token_ids == (2, 7, 9)
