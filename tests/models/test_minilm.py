"""Two published models, from text to result, with several adapters and the base in one batch."""

import json

import numpy as np
import torch
from peft import LoraConfig
from sentence_transformers import CrossEncoder, SentenceTransformer, models
from transformers import AutoTokenizer

from manylora import LLM, LoRARequest
from manylora.sources import fetch_model
from tests.support.families import save_trained
from tests.support.tiny import perturb

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Ça va? Die Straße führt nach 北京.",
    "Museums",
]


def mixed(folders):
    """Every text with every adapter, interleaved."""
    loras = [
        folder and LoRARequest(folder.name, number, str(folder))
        for number, folder in enumerate(folders, 1)
    ]
    return [text for text in TEXTS for _ in loras], loras * len(TEXTS)


def test_cross_encoder(tmp_path):
    base = fetch_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = [(QUERY, text) for text in TEXTS]
    inputs = AutoTokenizer.from_pretrained(base)(
        [QUERY] * len(TEXTS), TEXTS, padding=True, return_tensors="pt"
    )
    original = CrossEncoder(str(base), device="cpu")
    expected = {None: original.predict(pairs)[:, None]}
    for seed, (name, settings) in enumerate(
        {
            "plain": {"r": 8, "target_modules": ["query", "value"]},
            "pooler": {
                "r": 2,
                "lora_alpha": 1,
                "target_modules": ["dense"],
                "modules_to_save": ["pooler"],
            },
        }.items()
    ):
        with torch.no_grad():
            expected[tmp_path / name] = save_trained(
                base, "classify", tmp_path / name, seed, **settings
            )(**inputs).logits
    original.add_adapter(LoraConfig(r=4, target_modules=["key"], modules_to_save=["classifier"]))
    perturb(original)
    original.activation_fn = torch.nn.Tanh()
    original.save(str(tmp_path / "saved"), create_model_card=False)
    expected[tmp_path / "saved"] = original.predict(pairs)[:, None]
    three = save_trained(
        base, "classify", tmp_path / "three", 5, labels=3, target_modules=["value"]
    )
    (tmp_path / "three/config.json").write_text(
        json.dumps({"id2label": {0: "no", 1: "partly", 2: "yes"}})
    )

    with LLM(base, device="cpu") as llm:
        texts, loras = mixed(expected)
        scores = [
            output.outputs.score
            for output in llm.score(QUERY, texts, lora_request=loras, use_tqdm=False)
        ]
        lora = LoRARequest("three", 9, str(tmp_path / "three"))
        [classified] = llm.classify(QUERY, lora_request=lora, use_tqdm=False)
    wanted = np.concatenate(list(expected.values()), 1)
    np.testing.assert_allclose(np.reshape(scores, wanted.shape), wanted, atol=1e-3, rtol=0)
    assert np.abs(wanted[:, 1:] - wanted[:, :1]).mean(0).min() > 0.5
    probabilities = (
        three(**AutoTokenizer.from_pretrained(base)(QUERY, return_tensors="pt"))
        .logits[0]
        .softmax(0)
        .detach()
    )
    np.testing.assert_allclose(classified.outputs.probs, probabilities, atol=1e-3, rtol=0)
    assert classified.outputs.label == ["no", "partly", "yes"][probabilities.argmax()]


def test_embedder(tmp_path):
    base = fetch_model("sentence-transformers/all-MiniLM-L6-v2")
    long_text = " ".join(TEXTS * 10)

    def adapted(name, change, **settings):
        model = SentenceTransformer(str(base), device="cpu")
        model.add_adapter(LoraConfig(**settings))
        perturb(model, 0.05)
        change(model)
        model.save(str(tmp_path / name), create_model_card=False)
        return SentenceTransformer(str(tmp_path / name), device="cpu")

    def reshape(model):
        model[1], model[2] = (
            models.Pooling(384, "cls", include_prompt=False),
            models.Dense(384, 384),
        )
        model.prompts, model.default_prompt_name, model.max_seq_length = (
            {"query": "find: "},
            "query",
            48,
        )

    torch.manual_seed(0)
    references = {
        None: SentenceTransformer(str(base), device="cpu"),
        tmp_path / "same": adapted(
            "same", id, r=16, lora_alpha=32, target_modules=["query", "key", "value"]
        ),
        tmp_path / "own": adapted("own", reshape, r=3, target_modules=["dense"]),
    }
    with LLM(base, device="cpu") as llm:
        texts, loras = mixed(references)
        ours = [
            output.outputs.embedding
            for output in llm.embed(texts, lora_request=loras, use_tqdm=False)
        ]
        cut = {"tokenization_kwargs": {"truncate_prompt_tokens": -1}}
        long = llm.embed([long_text] * 3, lora_request=loras[:3], use_tqdm=False, **cut)
    wanted = np.stack([model.encode([*TEXTS, long_text]) for model in references.values()], 1)
    ours = np.reshape(ours + [output.outputs.embedding for output in long], wanted.shape)
    assert np.linalg.norm(ours - wanted, axis=2).max() < 1e-3
    assert np.linalg.norm(wanted[:, 1:] - wanted[:, :1], axis=2).min() > 0.1
    assert [len(output.prompt_token_ids) for output in long] == [256, 256, 48]
