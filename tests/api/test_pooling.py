"""The pooling methods, through the real engine."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, BertConfig, BertTokenizer

from manylora import LLM, AsyncEngineArgs, AsyncLLM, LoRARequest, PoolingParams, RequestError
from manylora.engine.thread import ThreadChannel
from manylora.errors import NotFoundError
from manylora.runner.backends.cpu import CpuBackend
from manylora.runner.runner import Runner
from tests.support.tiny import reference_model, save_adapter

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]
TOKENIZER = BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


def save_bert(folder, auto_class, **settings):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = BertConfig(
        vocab_size=len(WORDS),
        max_position_embeddings=32,
        initializer_range=0.2,
        **sizes,
        **settings,
    )
    auto_class.from_config(config).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


@torch.no_grad()
def test_a_cross_encoder_scores_and_classifies(tmp_path):
    auto_class = AutoModelForSequenceClassification
    base = save_bert(tmp_path / "base", auto_class, id2label={0: "no", 1: "yes"})
    lora = LoRARequest(
        "a", 1, save_adapter(base, tmp_path / "a", auto_class=auto_class, task_type="SEQ_CLS")
    )
    plain, tuned = (
        reference_model(base, None, auto_class),
        reference_model(base, lora.path, auto_class),
    )
    raw, query, long = PoolingParams(use_activation=False), "a b c", "d e f g " * 20
    pair = TOKENIZER(query, long, truncation=True, max_length=32, return_tensors="pt")
    with LLM(base, device="cpu") as llm:
        cut = {"truncate_prompt_tokens": -1}
        ours = llm.score(
            query,
            [long, long],
            pooling_params=raw,
            lora_request=[lora, None],
            tokenization_kwargs=cut,
        )
        assert ours[0].outputs.score == pytest.approx(tuned(**pair).logits[0].tolist(), abs=1e-4)
        assert ours[1].outputs.score == pytest.approx(plain(**pair).logits[0].tolist(), abs=1e-4)
        assert ours[0].outputs.score != pytest.approx(ours[1].outputs.score, abs=0.01)
        assert [output.adapter_name for output in ours] == ["a", None]

        ids = {"prompt_token_ids": pair.input_ids[0], "token_type_ids": pair.token_type_ids[0]}
        [classified] = llm.classify(ids, lora_request=lora)
        probs = tuned(**pair).logits[0].softmax(-1)
        assert classified.outputs.probs == pytest.approx(probs.tolist(), abs=1e-4)
        assert classified.outputs.label == ["no", "yes"][probs.argmax()]

        template = "{{ messages[1].content }} j {{ messages[0].content }}"
        assert llm.score("a", "b", chat_template=template)[0].prompt_token_ids == [6, 14, 5]
        for call, message in [
            (lambda: llm.score(query, long), "truncate_prompt_tokens"),
            (lambda: llm.score(["a", "b"], ["a", "b", "c"]), "2 queries with 3"),
            (lambda: llm.embed("a"), "--convert embed"),
            (lambda: llm.generate("a"), "cannot generate"),
            (lambda: llm.encode("a", PoolingParams(dimensions=1)), "embeddings only"),
            (
                lambda: PoolingParams(step_tag_id=3, extra_kwargs=None),
                "step_tag_id is for vLLM's step pooling",
            ),
        ]:
            with pytest.raises(RequestError, match=message):
                call()


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    base = save_bert(tmp_path_factory.mktemp("embedder"), AutoModel)
    return base, save_adapter(base, tmp_path_factory.mktemp("embedder-lora"), auto_class=AutoModel)


@torch.no_grad()
def embedding(base, adapter, text):
    mean = (
        reference_model(base, adapter, AutoModel)(**TOKENIZER(text, return_tensors="pt"))
        .last_hidden_state[0]
        .mean(0)
    )
    return (mean / mean.norm()).numpy()


def test_an_embedder_embeds_and_scores_by_cosine(embedder):
    base, adapter = embedder
    lora, query, document = (
        LoRARequest("a", 1, adapter),
        embedding(*embedder, "a b"),
        embedding(*embedder, "c d e"),
    )
    with LLM(base, device="cpu") as llm:
        tuned, plain = llm.embed(["a b", "a b"], lora_request=[lora, None])
        assert tuned.outputs.embedding == pytest.approx(query, abs=1e-4)
        assert plain.outputs.embedding != pytest.approx(query, abs=0.01)
        [short] = llm.embed("a b", pooling_params=PoolingParams(dimensions=4), lora_request=lora)
        assert short.outputs.data == pytest.approx(query[:4] / np.linalg.norm(query[:4]), abs=1e-4)
        scores = llm.score("a b", ["c d e", "a b", "a b"], lora_request=[lora, None, lora])
        assert [output.outputs.score for output in scores] == pytest.approx(
            [query @ document, 1, 1], abs=1e-4
        )


def test_a_large_call_runs_in_full_steps_adapter_by_adapter_and_keeps_its_order(
    embedder, monkeypatch, tmp_path
):
    steps, forward = [], Runner.forward
    monkeypatch.setattr(
        Runner, "forward", lambda runner, plan: steps.append(plan) or forward(runner, plan)
    )
    # Each step is planned while the last is in flight.
    monkeypatch.setattr(CpuBackend, "asynchronous", True)
    lora, texts = LoRARequest("a", 1, embedder[1]), ["a b c d e f g h", "b", "c d"]
    loras = [lora, None] * 150
    with LLM(embedder[0], device="cpu", max_num_seqs=20, max_num_batched_tokens=128) as llm:
        alone = {
            (text, own): llm.embed(text, lora_request=own)[0] for text in texts for own in loras[:2]
        }
        for prompts, inputs_a_step in (texts * 100, 20), (texts[:1] * 300, 12):
            steps.clear()
            outputs = llm.embed(prompts, lora_request=loras)
            for index, (output, key) in enumerate(
                zip(outputs, zip(prompts, loras, strict=True), strict=True)
            ):
                assert output.index == index and output.adapter_digest == alone[key].adapter_digest
                assert np.allclose(output.outputs.data, alone[key].outputs.data, atol=1e-5)
            assert [len(plan.rows) for plan in steps] == [inputs_a_step] * (300 // inputs_a_step)
            assert sum(len(plan.groups) for plan in steps) == len(steps) + 1

        with pytest.raises(RequestError, match="truncate_prompt_tokens"):
            llm.embed([*texts * 100, "a " * 40], lora_request=lora)
        with pytest.raises(NotFoundError):
            llm.embed(["a"] * 301, lora_request=[*loras, LoRARequest("gone", 2, tmp_path / "gone")])
        assert llm.embed([]) == [] and len(llm.embed(texts, lora_request=lora)) == 3


def test_an_adapters_sentence_transformers_prompts_and_length(embedder, tmp_path):
    base, _ = embedder
    adapter = save_adapter(base, tmp_path, auto_class=AutoModel)
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    ]
    modules += [
        {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
    ]
    (adapter / "1_Pooling").mkdir()
    for name, settings in {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 5},
        "config_sentence_transformers.json": {
            "prompts": {"query": "i ", "text": "j "},
            "default_prompt_name": "text",
        },
    }.items():
        (adapter / name).write_text(json.dumps(settings))
    with LLM(base, device="cpu") as llm:

        def tokens(text, lora=LoRARequest("own", 1, adapter), **options):  # noqa: B008
            return TOKENIZER.decode(
                llm.embed(text, lora_request=lora, tokenization_kwargs=options)[0].prompt_token_ids
            )

        assert tokens("a") == "[CLS] j a [SEP]"
        assert tokens("a b c d", prompt_name="query", truncation=True) == "[CLS] i a b [SEP]"
        assert tokens("a b c d", None) == "[CLS] a b c d [SEP]"
        with pytest.raises(RequestError, match="length is 5"):
            tokens("a b c d")
        with pytest.raises(RequestError, match="query, text"):
            tokens("a", prompt_name="passage")


async def test_async_encode_with_ids_and_no_tokenizer(embedder):
    args = AsyncEngineArgs(embedder[0], skip_tokenizer_init=True, device="cpu")
    with AsyncLLM.from_engine_args(args, channel=ThreadChannel) as engine:
        stream = engine.encode(
            TOKENIZER.encode("a b"), PoolingParams(), "r", LoRARequest("a", 1, embedder[1])
        )
        [output] = [output async for output in stream]
    assert output.outputs.data == pytest.approx(embedding(*embedder, "a b"), abs=1e-4)


def test_a_large_call_keeps_its_order_and_fails_as_a_whole(embedder):
    base, folder = embedder
    kinds = [("a b", None), ("a b", folder), ("c d e", folder)]
    chosen = np.random.default_rng(0).integers(len(kinds), size=600)
    texts = [kinds[index][0] for index in chosen]
    loras = [kinds[index][1] and LoRARequest("a", 1, folder) for index in chosen]
    with LLM(base, device="cpu") as llm:
        outputs = llm.embed(texts, lora_request=loras, use_tqdm=False)
        with pytest.raises(RequestError, match="truncate_prompt_tokens"):
            llm.embed([*texts, "a " * 40], use_tqdm=False)
        llm.embed("a", use_tqdm=False)
        assert not llm._engine.unfinished
    expected = np.stack([embedding(base, adapter, text) for text, adapter in kinds])
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    np.testing.assert_allclose(
        [output.outputs.embedding for output in outputs], expected[chosen], atol=1e-4
    )
    assert [output.index for output in outputs] == list(range(600))
