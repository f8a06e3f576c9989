"""Inputs reach an embedder or a reranker as sentence-transformers gives them, or the folder is
refused by name.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from manylora import LLM, AdapterError, ConfigError, LoRARequest, PoolingParams, RequestError
from tests.support.tiny import byte_tokenizer, perturb, save_llama

st = pytest.importorskip("sentence_transformers")  # absent where only the GPU tests run

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}{{ task }}{{ mood }}"
    "{% if add_generation_prompt %}Answer:{% endif %}</s>"
)
QUERY, TEXTS = (
    "Capital of Peru?",
    ["Lima is the CAPITAL.", "Cats purr.", "Peru borders Chile. " * 9],
)
CUT = {"truncate_prompt_tokens": -1}
MODULE, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
SIZES = {"dtype": "float32", "max_num_seqs": 8}


def edit(folder, name, fields):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))


def lora(folder):
    return LoRARequest(folder.name, 1, str(folder))


def add_lora(model, folder, targets=("q_proj", "v_proj")):
    torch.manual_seed(1)
    model.add_adapter(LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False))
    model.save_pretrained(str(folder))
    return folder


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("causal"), byte_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.chat_template, tokenizer.model_max_length = TEMPLATE, 96
    tokenizer.save_pretrained(save_llama(folder, vocab_size=len(tokenizer)))
    return folder


@pytest.fixture(scope="module")
def embedder(causal, tmp_path_factory):
    """An engine, its base, and an adapter."""
    root, model = tmp_path_factory.mktemp("embedder"), st.SentenceTransformer(str(causal))
    model.save_pretrained(str(root / "base"))
    edit(root / "base", MODEL, {"prompts": {"query": "Find", "document": "", "other": "X"}})
    adapter = add_lora(st.SentenceTransformer(str(root / "base")), root / "adapter")
    with LLM(root / "base", **SIZES) as llm:
        yield llm, root / "base", adapter


def embed(llm, folder=None, **options):
    results = llm.embed(
        TEXTS,
        lora_request=folder and lora(folder),
        tokenization_kwargs=CUT | options,
        use_tqdm=False,
    )
    return np.array([result.outputs.data for result in results])


def test_a_decoders_inputs_go_through_its_template(embedder):
    llm, base, adapter = embedder
    assert "message" in json.loads((base / MODULE).read_text())["modality_config"]
    for folder, reference in (
        (None, st.SentenceTransformer(str(base))),
        (adapter, st.SentenceTransformer(str(adapter))),
    ):
        assert np.abs(embed(llm, folder) - reference.encode(TEXTS)).max() < 1e-4
        assert (
            np.abs(embed(llm, folder, prompt_name="query") - reference.encode_query(TEXTS)).max()
            < 1e-4
        )
    assert np.abs(embed(llm) - embed(llm, adapter)).max() > 0.05


TEXT_ONLY = {
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        (MODULE, TEXT_ONLY),
        (MODULE, {"do_lower_case": True}),
        (MODULE, {"query_length": 30}),
        (MODULE, {"max_seq_length": 40}),
        (MODULE, {"tokenizer_args": {"model_max_length": 40}}),
        (MODULE, {"processing_kwargs": {"text": {"max_length": 40}}}),
        (
            MODULE,
            {
                "processing_kwargs": {
                    "chat_template": {"add_generation_prompt": True, "mood": "calm"}
                }
            },
        ),
        (MODULE, {"processing_kwargs": {"chat_template": {"restore_suffix": False}}}),
        ("tokenizer_config.json", {"truncation_side": "left"}),
    ],
    ids=str,
)
def test_a_field_is_applied(embedder, tmp_path, name, fields):
    llm, _, adapter = embedder
    edit(edited := shutil.copytree(adapter, tmp_path / "edited"), name, fields)
    expected = st.SentenceTransformer(str(edited)).encode_query(TEXTS)
    assert np.abs(embed(llm, edited, prompt_name="query") - expected).max() < 1e-4
    assert np.abs(embed(llm, adapter, prompt_name="query") - expected).max() > 0.01


@pytest.mark.parametrize("measure", ["cosine", "dot", "euclidean", "manhattan"])
def test_an_embedder_scores_by_its_own_similarity(embedder, tmp_path, measure):
    llm, _, adapter = embedder
    edited = shutil.copytree(adapter, tmp_path / "edited")
    edit(edited, MODEL, {"similarity_fn_name": measure, "default_prompt_name": "other"})
    reference = st.SentenceTransformer(str(edited))
    expected = reference.similarity(reference.encode([QUERY]), reference.encode(TEXTS[:2]))[0]
    results = llm.score(QUERY, TEXTS[:2], lora_request=lora(edited))
    assert [result.outputs.score for result in results] == pytest.approx(
        expected.tolist(), rel=1e-4, abs=1e-4
    )


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        (MODULE, {"query_expansion": {"length": 32}}, "query_expansion"),
        (MODULE, {"transformer_task": "fill-mask"}, "transformer_task = 'fill-mask'"),
        (MODULE, {"config_args": {"is_causal": "no"}}, "config_args: is_causal"),
        (MODULE, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        (
            MODULE,
            {"modality_config": {"text": {"method_output_name": "pooler_output"}}},
            "pooler_output",
        ),
        (
            MODULE,
            {"processing_kwargs": {"text": {"truncation": "only_second"}}},
            "truncation = 'only_second'",
        ),
        (MODEL, {"query_prefix": "[Q]"}, "query_prefix"),
        ("1_Pooling/config.json", {"skip_tokens": 2}, "skip_tokens"),
    ],
    ids=range(8),
)
def test_any_other_field_is_refused_by_name(embedder, tmp_path, name, fields, cause):
    llm, base, adapter = embedder
    edit(edited := shutil.copytree(adapter, tmp_path / "edited"), name, fields)
    with pytest.raises(AdapterError, match=cause):
        embed(llm, edited)
    if "query" in cause:
        edit(edited := shutil.copytree(base, tmp_path / "base"), name, fields)
        with pytest.raises(ConfigError, match=cause):
            LLM(edited, **SIZES)


def scores(llm, folder=None, **options):
    results = llm.score(
        QUERY, TEXTS, lora_request=folder and lora(folder), tokenization_kwargs=CUT, **options
    )
    return np.array([result.outputs.score for result in results])


def predict(folder):
    return st.CrossEncoder(str(folder)).predict([(QUERY, text) for text in TEXTS])


@pytest.fixture(scope="module")
def yes_no(causal, tmp_path_factory):
    root = tmp_path_factory.mktemp("yes-no")
    st.CrossEncoder(str(causal)).save_pretrained(str(root / "base"))
    adapter = add_lora(
        st.CrossEncoder(str(root / "base")), root / "adapter", ("q_proj", "v_proj", "lm_head")
    )
    other = shutil.copytree(adapter, root / "other")
    edit(other, "1_LogitScore/config.json", {"true_token_id": 70, "false_token_id": None})
    edit(other, MODEL, {"prompts": {"task": "Judge"}, "default_prompt_name": "task"})
    return root / "base", adapter, other


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_reranker_scores_by_its_logits_for_yes_and_no(yes_no, ranks):
    base, *adapters = yes_no
    with LLM(base, tensor_parallel_size=ranks, device="cpu", **SIZES) as llm:
        loras = [each and lora(each) for each in (None, *adapters) for _ in TEXTS]
        results = llm.score(QUERY, TEXTS * 3, lora_request=loras, tokenization_kwargs=CUT)
    ours, expected = (
        np.reshape([result.outputs.score for result in results], (3, -1)),
        list(map(predict, yes_no)),
    )
    assert np.abs(ours - expected).max() < 1e-4
    assert np.abs(np.diff(expected, axis=0)).max(1).min() > 0.02


@pytest.mark.slow
def test_vllms_overrides_make_a_reranker_of_a_causal_model(causal, yes_no):
    overrides = {
        "architectures": ["LlamaForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
    }
    with LLM(
        causal,
        runner="pooling",
        hf_overrides=overrides | {"is_original_qwen3_reranker": True},
        **SIZES,
    ) as llm:
        assert np.abs(scores(llm, chat_template=TEMPLATE)[:2] - predict(yes_no[0])[:2]).max() < 1e-4
        assert np.abs(scores(llm, yes_no[1]) - predict(yes_no[1])).max() < 1e-4
        with pytest.raises(RequestError, match="whose role is 'document'"):
            scores(llm, chat_template="{{ messages[0].content }}")
    with LLM(causal, hf_overrides=overrides | {"method": "no_post_processing"}, **SIZES) as llm:
        [result] = llm.classify([[5, 6, 7]], pooling_params=PoolingParams(use_activation=False))
    logits = AutoModelForCausalLM.from_pretrained(causal)(torch.tensor([[5, 6, 7]])).logits[
        0, -1, [260, 259]
    ]
    assert result.outputs.probs == pytest.approx(logits.tolist(), abs=1e-4)
    for wrong, cause in (
        ({}, "method"),
        ({"classifier_from_token": ["maybe"], "method": "no_post_processing"}, "maybe"),
    ):
        with pytest.raises(ConfigError, match=cause):
            LLM(causal, hf_overrides=overrides | wrong, **SIZES)


def test_a_cross_encoders_adapter_brings_its_pair_template(tiny_llama, yes_no, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(tiny_llama, num_labels=1).save_pretrained(
        base := tmp_path / "b"
    )
    byte_tokenizer().save_pretrained(base)
    model = st.CrossEncoder(str(base), max_length=80, processor_kwargs={"chat_template": TEMPLATE})
    adapter = add_lora(model, tmp_path / "adapter")
    with LLM(base, **SIZES) as llm:
        assert np.abs(scores(llm, adapter) - predict(adapter)).max() < 1e-4
        assert np.abs(scores(llm) - predict(adapter)).max() > 0.01
        shutil.copytree(yes_no[1] / "1_LogitScore", adapter / "1_LogitScore")
        shutil.copy(yes_no[1] / "modules.json", adapter)
        with pytest.raises(AdapterError, match="classifier_from_token"):
            scores(llm, adapter)


@pytest.mark.parametrize("base_pad", [None, 0])
def test_each_classifiers_own_pad_token_decides_which_token_is_scored(base_pad, tmp_path):
    base, ids, expected = (
        save_llama(tmp_path / "base", pad_token_id=base_pad),
        [5, 2, 6, 0, 2, 2],
        {},
    )
    for name, pad in ("config", 2), ("tokenizer", 2), ("neither", base_pad):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_pretrained(
            base, num_labels=1, pad_token_id=pad
        )
        perturb(model := get_peft_model(model, LoraConfig(r=4, task_type="SEQ_CLS")).eval())
        tokenizer = byte_tokenizer()
        tokenizer.pad_token = "</s>"
        for part in model, {"config": model.config, "tokenizer": tokenizer}.get(name, model):
            part.save_pretrained(tmp_path / name)
        expected[name] = model(torch.tensor([ids])).logits.item()
    with LLM(base, convert="classify", **SIZES) as llm:
        raw, loras = (
            PoolingParams(use_activation=False),
            [lora(tmp_path / name) for name in expected],
        )
        results = llm.classify([ids] * 3, lora_request=loras, pooling_params=raw)
    assert [result.outputs.score for result in results] == pytest.approx(
        list(expected.values()), abs=1e-4
    )
    assert abs(expected["config"] - expected["neither"]) > 0.01


@pytest.mark.slow
def test_check_compares_a_yes_no_reranker_with_its_reference(yes_no, capsys):
    from manylora import cli

    for adapter in yes_no[1:]:
        assert (
            cli.main(
                ["check", str(yes_no[0]), str(adapter), "--query", QUERY, "--dtype", "float32"]
            )
            == 0
        )
