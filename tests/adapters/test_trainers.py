"""What trainers really write: each form gives the trained output, or a refusal that names the real
cause.
"""

import base64
import json
import logging
import shutil

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    GraniteConfig,
    LlamaTokenizer,
)

from manylora import LLM, AdapterError, ConfigError, LoRARequest, SamplingParams
from manylora.text.profile import TextProfiles
from manylora.text.prompts import PromptEncoder, TokenizeOptions
from tests.support import families
from tests.support.adapter_kinds import edit_config, edit_tensors, load, survey
from tests.support.tiny import (
    largest_gap,
    mean_gap,
    reference_logprobs,
    reference_model,
    save_adapter,
)

PROMPT = list(range(40, 60))
TOWERS = (
    "model.visual.blocks.0.attn.qkv",
    "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj",
)


@pytest.fixture(scope="module")
def base(tiny_llama):
    return survey(tiny_llama)


@pytest.fixture
def folder(tiny_adapters, tmp_path):
    return shutil.copytree(tiny_adapters["a"], tmp_path / "mine")


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, dtype="float32", device="cpu") as llm:
        yield llm


def logprobs(llm, folder):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [output] = llm.generate([PROMPT], params, lora_request=LoRARequest(folder.name, 1, str(folder)))
    return [
        position[token].logprob
        for token, position in zip(PROMPT[1:], output.prompt_logprobs[1:], strict=True)
    ]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"lora_alpha": 0}, "lora_alpha = 0"), ({"alpha_pattern": {"v_proj": 0.0}}, "alpha_pattern")],
)
def test_an_alpha_of_zero_is_refused(folder, base, fields, cause):
    edit_config(folder, **fields)
    with pytest.raises(AdapterError, match=cause):
        load(folder, base)


@pytest.mark.parametrize("head", ["model.unembed_tokens", "model.lm_head"])
def test_tinkers_names_for_the_head(llm, tiny_llama, tmp_path, head):
    folder = save_adapter(tiny_llama, tmp_path / "tinker", target_modules=["q_proj", "lm_head"])
    expected = reference_logprobs(reference_model(tiny_llama, folder), PROMPT)
    edit_config(folder, target_modules="all-linear")
    edit_tensors(
        folder,
        lambda old: {key.replace("lm_head", head): old[key] for key in old if "lora_" in key},
    )
    assert largest_gap(logprobs(llm, folder), expected) < 1e-4
    assert (
        mean_gap(logprobs(llm, folder), reference_logprobs(reference_model(tiny_llama), PROMPT))
        > 0.05
    )


def test_a_towers_tensors_are_left_out_and_the_log_says_so(llm, tiny_llama, folder, caplog):
    expected = reference_logprobs(reference_model(tiny_llama, folder), PROMPT)
    towers = {
        f"base_model.model.{tower}.lora_{side}.weight": torch.ones(8, 8)
        for tower in TOWERS
        for side in "AB"
    }
    edit_tensors(
        folder,
        lambda tensors: {f"_orig_mod.{key}": value for key, value in tensors.items()} | towers,
    )
    with caplog.at_level(logging.WARNING, "manylora"):
        assert largest_gap(logprobs(llm, folder), expected) < 1e-4
        logprobs(llm, folder)
    assert caplog.text.count("only text is served") == caplog.text.count("repaired: removed") == 1


def test_torchtunes_dora_export_is_told_to_declare_dora(tiny_llama, base, tmp_path):
    edit_config(folder := save_adapter(tiny_llama, tmp_path, use_dora=True), use_dora=None)
    with pytest.raises(AdapterError, match=r'torchtune.*"use_dora": true'):
        load(folder, base)


def test_a_head_that_peft_0_12_wrapped_twice(tmp_path):
    classifier = families.save_base("llama", "classify", tmp_path / "base")
    options = {"task_type": "SEQ_CLS", "auto_class": AutoModelForSequenceClassification}
    folder = save_adapter(classifier, tmp_path / "a", **options)
    # The keys that PEFT 0.12.0 writes for target_modules="all-linear".
    endings = [
        f"{wrapper}lora_{side}"
        for wrapper in ("", "original_module.", "modules_to_save.")
        for side in "AB"
    ]
    head = {
        f"base_model.model.score.{ending}.weight": torch.ones(8, 8)
        for ending in [*endings, "base_layer"]
    }
    edit_tensors(
        folder,
        lambda tensors: {key: value for key, value in tensors.items() if "score" not in key} | head,
    )
    with pytest.raises(AdapterError, match=r"PEFT before 0\.13 wrapped this head twice") as caught:
        load(folder, survey(classifier))
    assert len(caught.value.problems) == 1


@pytest.mark.parametrize(
    ("token", "pad", "loads"), [("<|fill|>", "<|fill|>", True), ("[PAD]", "</s>", False)]
)
def test_only_the_declared_pad_token_may_lack_an_embedding(folder, base, token, pad, loads):
    (folder / "added_tokens.json").write_text(json.dumps({token: 259}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": pad}}))
    if loads:
        assert token in load(folder, base).warnings[0]
    else:
        with pytest.raises(AdapterError, match="past its 259 embeddings"):
            load(folder, base)


def sentencepiece(pieces):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto(trainer_spec={"model_type": "BPE"}, normalizer_spec={"name": "identity"})
    for index, piece in enumerate(pieces):
        model.pieces.add(piece=piece, score=-index, type=[2, 3, 3, 1][min(index, 3)])
    return model.SerializeToString()


PIECES = ["<unk>", "<s>", "</s>", "▁a", "▁b", "▁", "a", "b"]
SLOW = {
    "tokenizer_class": "LlamaTokenizer",
    "add_bos_token": True,
    "bos_token": "<s>",
    "eos_token": "</s>",
}


@pytest.fixture(scope="module")
def encode(tmp_path_factory):
    """The ids of "a b" for an adapter with these files."""
    folder, vocabulary = (
        tmp_path_factory.mktemp("llama-2"),
        {piece: index for index, piece in enumerate(PIECES)},
    )
    LlamaTokenizer(
        vocab=vocabulary, merges=[("▁", "a"), ("▁", "b")], add_bos_token=True
    ).save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(sentencepiece(PIECES))
    profiles = TextProfiles(folder, folder)

    def encode(files, **settings):
        profile = profiles.for_adapter(
            "a", files | {"tokenizer_config.json": json.dumps(SLOW | settings).encode()}
        )
        return PromptEncoder(profile, TokenizeOptions(), 64, True).singles(["a b"])[0].token_ids

    return encode


def test_a_sentencepiece_model_alone_is_read(encode):
    assert encode({"tokenizer.model": sentencepiece(PIECES)}) == [1, 3, 4]
    assert encode({"tokenizer.model": sentencepiece(PIECES)}, add_eos_token=True) == [1, 3, 4, 2]
    assert encode({"tokenizer.model": sentencepiece([*PIECES[:3], "▁b", "▁a", *PIECES[5:]])}) == [
        1,
        4,
        3,
    ]


def test_tekken_is_read(encode):
    specials = [
        {"rank": rank, "token_str": text, "is_control": True}
        for rank, text in enumerate(PIECES[:3])
    ]
    tekken = {
        "config": {
            "pattern": r"\S+|\s+",
            "default_vocab_size": 259,
            "default_num_special_tokens": 3,
            "version": "v7",
        },
        "vocab": [
            {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()}
            for byte in range(256)
        ],
        "special_tokens": specials,
    }
    assert encode({"tekken.json": json.dumps(tekken).encode()}) == [
        1,
        *(3 + byte for byte in b"a b"),
    ]


@pytest.mark.parametrize(
    "name", ["vocab.txt", "spm.model", "spiece.model", "merges.txt", "tokenizer.model"]
)
def test_a_tokenizer_file_that_cannot_be_read_is_refused(encode, name):
    with pytest.raises(AdapterError, match=name):
        encode({name: b"a\nb\n"})


def test_an_override_to_a_family_that_would_ignore_settings_is_refused(tmp_path):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    AutoModelForCausalLM.from_config(
        GraniteConfig(vocab_size=64, logits_scaling=8, **sizes)
    ).save_pretrained(tmp_path)
    for overrides in (
        {"architectures": ["LlamaForCausalLM"]},
        {"architectures": None, "model_type": "llama"},
    ):
        with pytest.raises(
            ConfigError,
            match=r"granite model would be served as llama, which ignores .*logits_scaling",
        ):
            LLM(tmp_path, hf_overrides=overrides, skip_tokenizer_init=True)
