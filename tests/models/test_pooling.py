"""sentence-transformers folders as base and as adapter, against sentence-transformers itself."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer, models

from manylora.errors import AdapterError, ConfigError, NumericalError, RequestError
from manylora.protocol import Pooling
from tests.support.engine import Driver, random_prompt
from tests.support.families import open_base, save_base, save_trained
from tests.support.tiny import byte_tokenizer, perturb

PROMPTS = [random_prompt(length, length) for length in (4, 9, 30)]
INSTRUCTION = 3
GELU = torch.nn.GELU()
PIPELINES = {
    "cls": lambda: [models.Pooling(64, "cls", include_prompt=False)],
    "max": lambda: [models.Pooling(64, "max", include_prompt=False), models.Normalize()],
    "joined": lambda: [
        models.Pooling(64, ("lasttoken", "mean_sqrt_len_tokens")),
        models.LayerNorm(128),
    ],
    "weighted": lambda: [
        models.Pooling(64, "weightedmean", include_prompt=False),
        models.Dense(64, 96, bias=False),
    ],
    "deep": lambda: [
        models.Pooling(64, "mean", include_prompt=False),
        models.Normalize(),
        models.Dense(64, 64, activation_function=GELU, use_residual=True),
        models.Dropout(),
        models.Dense(64, 24, activation_function=None, use_residual=True),
        models.Normalize(),
    ],
}


def save_embedder(backbone, folder, modules, adapted, **options):
    model = SentenceTransformer(
        modules=[models.Transformer(str(backbone)), *modules], device="cpu", **options
    )
    if adapted:
        model.add_adapter(LoraConfig(r=4, target_modules=["query", "dense"]))
    perturb(model, 0.1 if adapted else 0)
    model.save(str(folder), create_model_card=False, safe_serialization=folder.name != "weighted")
    return model


@torch.no_grad()
def embed(model, prompt):
    ids = torch.tensor([prompt])
    features = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "prompt_length": INSTRUCTION,
    }
    return model(features)["sentence_embedding"][0, : model.truncate_dim].numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedders")
    byte_tokenizer().save_pretrained(save_base("bert", "embed", folder / "backbone"))
    return folder


@pytest.fixture(scope="module")
def references(root):
    """By adapter name. The base has a dense layer, which a bare PEFT adapter inherits."""
    torch.manual_seed(0)
    modules = [models.Pooling(64, "mean"), models.Dense(64, 32), models.Normalize()]
    found = {None: save_embedder(root / "backbone", root / "base", modules, False)}
    save_trained(root / "backbone", "embed", root / "bare", 1, target_modules=["value"])
    found["bare"] = SentenceTransformer(str(root / "base"), device="cpu")
    found["bare"].load_adapter(str(root / "bare"))
    for name, pipeline in PIPELINES.items():
        cut = 40 if name == "max" else None
        found[name] = save_embedder(
            root / "backbone", root / name, pipeline(), True, truncate_dim=cut
        )
    return {name: model.eval() for name, model in found.items()}


@pytest.fixture(scope="module")
def driver(root, references):
    with Driver(root / "base", device="cpu") as driver:
        yield driver


def assert_pipelines_match(driver, root, references, tolerance):
    adapters = {name: name and driver.load(root / name) for name in references}
    work = [(prompt, name) for prompt in PROMPTS for name in references]
    answers = driver.pool(
        [(prompt, adapters[name], Pooling(prompt_length=INSTRUCTION)) for prompt, name in work]
    )
    for answer, (prompt, name) in zip(answers, work, strict=True):
        expected = embed(references[name], prompt)
        assert (
            answer.last.pooled.dtype == np.float32 and answer.last.pooled.shape == expected.shape
        ), name
        assert np.linalg.norm(answer.last.pooled - expected) < tolerance * np.linalg.norm(
            expected
        ), name
    assert (
        np.linalg.norm(embed(references["bare"], PROMPTS[0]) - embed(references[None], PROMPTS[0]))
        > 0.1
    )


def test_every_pipeline_matches_in_one_batch(driver, root, references):
    assert_pipelines_match(driver, root, references, 1e-4)


@pytest.mark.gpu
def test_every_pipeline_matches_in_bfloat16(root, references):
    sizes = {"max_num_batched_tokens": 512, "adapter_memory": 2**24}
    with Driver(root / "base", device="cuda", dtype="bfloat16", **sizes) as driver:
        assert_pipelines_match(driver, root, references, 0.05)


def test_each_request_chooses_its_dimensions_and_normalisation(driver, root, references):
    prompt, wide = PROMPTS[1], driver.load(root / "weighted")
    wishes = [
        (None, {"dimensions": 8}),
        (None, {"use_activation": False}),
        (wide, {"dimensions": 80}),
        (wide, {"use_activation": True}),
        (None, {"dimensions": 33}),
        (wide, {"dimensions": 97}),
    ]
    answers = driver.pool(
        [(prompt, adapter, Pooling(prompt_length=INSTRUCTION, **own)) for adapter, own in wishes]
    )
    short, raw, cut, normalised = (answer.last.pooled for answer in answers[:4])
    base, adapted = embed(references[None], prompt), embed(references["weighted"], prompt)
    for ours, expected in (
        (short, unit(base[:8])),
        (unit(raw), base),
        (cut, adapted[:80]),
        (normalised, unit(adapted)),
    ):
        np.testing.assert_allclose(ours, expected, atol=1e-5)
    assert np.linalg.norm(raw) > 1.5
    for answer, widest in zip(answers[4:], (32, 96), strict=True):
        assert isinstance(answer.last.error, RequestError) and f"use 1 to {widest}" in str(
            answer.last.error
        )


def test_an_overflow_fails_only_its_own_request(driver, root, references, tmp_path):
    folder = shutil.copytree(root / "bare", tmp_path / "huge")
    path = folder / "adapter_model.safetensors"
    save_file({key: tensor * 1e25 for key, tensor in load_file(path).items()}, path)
    work = [
        (PROMPTS[0], adapter, Pooling())
        for adapter in (None, driver.load(folder), driver.load(root / "bare"))
    ]
    base, huge, bare = (answer.last for answer in driver.pool(work))
    assert isinstance(huge.error, NumericalError)
    np.testing.assert_allclose(base.pooled, embed(references[None], PROMPTS[0]), atol=1e-5)
    np.testing.assert_allclose(bare.pooled, embed(references["bare"], PROMPTS[0]), atol=1e-5)


def with_fields(**fields):
    return lambda path: edit_json(path, lambda config: config | fields)


def with_module(kind):
    return lambda path: edit_json(path, lambda modules: [*modules, {"type": kind, "path": "9"}])


def diverged(path):
    save_file({key: tensor * torch.nan for key, tensor in load_file(path).items()}, path)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("modules.json", lambda path: path.write_text("[{"), "not (a )?valid JSON"),
        ("modules.json", lambda path: edit_json(path, lambda modules: modules[:1]), "no embedder"),
        ("modules.json", with_module("sentence_transformers.models.LSTM"), "has LSTM"),
        ("modules.json", with_module("acme.Normalize"), r"has acme\.Normalize"),
        ("1_Pooling/config.json", lambda path: path.unlink(), "1_Pooling/config.json is missing"),
        ("1_Pooling/config.json", with_fields(pooling_mode="median"), "'median'"),
        ("1_Pooling/config.json", with_fields(pooling_mode=[]), "pooling mode"),
        ("1_Pooling/config.json", with_fields(embedding_dimension=384), "another base"),
        ("3_Dense/config.json", with_fields(activation_function="acme.Tanh"), r"acme\.Tanh"),
        (
            "3_Dense/config.json",
            with_fields(module_input_name="token_embeddings"),
            "token_embeddings",
        ),
        ("3_Dense/config.json", with_fields(bias=False), "but its config"),
        ("3_Dense/model.safetensors", lambda path: path.unlink(), "has no model.safetensors"),
        (
            "3_Dense/model.safetensors",
            lambda path: path.write_bytes(path.read_bytes()[:999]),
            "cannot be read",
        ),
        ("3_Dense/model.safetensors", diverged, "finite"),
    ],
)
def test_a_damaged_folder_is_refused(file, damage, message, driver, root, tmp_path):
    folder = shutil.copytree(root / "deep", tmp_path / "damaged")
    damage(folder / file)
    with pytest.raises(AdapterError, match=message):
        driver.load(folder)


def test_older_switches_name_the_modes(driver, root, references, tmp_path):
    folder = shutil.copytree(root / "cls", tmp_path / "older")
    switches = {
        "pooling_mode_cls_token": True,
        "pooling_mode_mean_tokens": False,
        "include_prompt": False,
    }
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 64} | switches)
    )
    [answer] = driver.pool([(PROMPTS[1], driver.load(folder), Pooling(prompt_length=INSTRUCTION))])
    np.testing.assert_allclose(answer.last.pooled, embed(references["cls"], PROMPTS[1]), atol=1e-4)


def test_pooler_config_overrides_the_base_but_not_an_adapters_folder(root, references):
    with Driver(
        root / "backbone", device="cpu", pooler_config={"pooling_type": "CLS", "normalize": False}
    ) as driver:
        base, own = driver.pool(
            [(PROMPTS[1], a, Pooling()) for a in (None, driver.load(root / "joined"))]
        )
    hidden = open_base(root / "backbone", "embed")(torch.tensor([PROMPTS[1]])).last_hidden_state
    np.testing.assert_allclose(base.last.pooled, hidden[0, 0].detach(), atol=1e-4)
    np.testing.assert_allclose(own.last.pooled, embed(references["joined"], PROMPTS[1]), atol=1e-4)


@pytest.mark.parametrize(
    "overrides", [{"pooling_type": "ALL"}, {"normalise": True}, {"use_activation": "yes"}]
)
def test_a_bad_pooler_config_is_refused(overrides, root):
    with pytest.raises(ConfigError, match=f"--pooler-config has {next(iter(overrides))}"):
        Driver(root / "backbone", device="cpu", pooler_config=overrides)


def test_each_classifier_gets_its_own_activation(root, references, tmp_path):
    base = save_base("bert", "classify", tmp_path / "base", num_labels=1)
    with_fields(sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")(
        base / "config.json"
    )
    sigmoid = {
        "config_sentence_transformers.json": {
            "activation_fn": "torch.nn.modules.activation.Sigmoid"
        }
    }
    heads = {
        "inherits": (1, {}, lambda logits: logits),
        "own": (1, sigmoid, torch.sigmoid),
        "classes": (3, {}, lambda logits: logits.softmax(0)),
        "tags": (3, {"config.json": {"problem_type": "multi_label_classification"}}, torch.sigmoid),
        "values": (2, {"config.json": {"problem_type": "regression"}}, lambda logits: logits),
    }
    with Driver(base, device="cpu") as driver:
        for seed, (name, (labels, files, activation)) in enumerate(heads.items()):
            reference = save_trained(
                base, "classify", tmp_path / name, seed, labels, target_modules=["query"]
            )
            for file, fields in files.items():
                (tmp_path / name / file).write_text(json.dumps(fields))
            adapter = driver.load(tmp_path / name)
            wishes = (
                Pooling(),
                Pooling(use_activation=False),
                Pooling(use_activation=True),
                Pooling(dimensions=1),
            )
            default, raw, forced, cut = (
                a.last for a in driver.pool([(PROMPTS[1], adapter, own) for own in wishes])
            )
            logits = reference(input_ids=torch.tensor([PROMPTS[1]])).logits[0].detach()
            probabilities = logits.sigmoid() if labels == 1 or name == "tags" else logits.softmax(0)
            for ours, expected in (
                (default, activation(logits)),
                (raw, logits),
                (forced, probabilities),
            ):
                np.testing.assert_allclose(ours.pooled, expected, atol=1e-4, err_msg=name)
            assert "a classifier takes none" in str(cut.error)
        with pytest.raises(AdapterError, match="--convert embed"):
            driver.load(root / "cls")
