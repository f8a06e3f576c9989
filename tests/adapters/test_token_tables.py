"""Added tokens on Gemma 4, whose per-layer embedding grows with the vocabulary."""

import functools

import pytest
import torch
from peft import LoraConfig, get_peft_model

from manylora.errors import AdapterError
from tests.support.adapter_kinds import load, survey
from tests.support.check import check
from tests.support.engine import Driver
from tests.support.families import open_base, save_base
from tests.support.tiny import byte_tokenizer, perturb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TABLE = "embed_tokens_per_layer"
BOTH_SIDES = ["embed_tokens", "lm_head"]
NEW = [259, 260]
PROMPT = [5, 9, 259, 17, 260, 33, 259, 21]
KINDS = {
    "saved": {"modules_to_save": [*BOTH_SIDES, TABLE]},
    "frozen": {"modules_to_save": BOTH_SIDES},
    "trained-rows": {"trainable_token_indices": {"embed_tokens": NEW, TABLE: NEW}},
    "frozen-beside-rows": {"trainable_token_indices": NEW},
    "lora": {"target_modules": ["q_proj", "embed_tokens", TABLE]},
}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = save_base("gemma4-small", "generate", tmp_path_factory.mktemp("gemma4"))
    model = open_base(folder)
    table = model.model.language_model.get_submodule(TABLE).weight
    table.data += 0.2 * torch.randn(table.shape[1])  # so that its mean is far from zero
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def trained(gemma, tmp_path_factory):
    """The folder, and the very model that was saved, since the frozen rows are in no file."""

    @functools.cache
    def train(kind, mean_resizing=True):
        torch.manual_seed(0)
        model = open_base(gemma)
        model.resize_token_embeddings(261, mean_resizing=mean_resizing)
        model = get_peft_model(model, LoraConfig(**{"target_modules": ["q_proj"]} | KINDS[kind]))
        perturb(model)
        folder = tmp_path_factory.mktemp(kind)
        model.save_pretrained(folder, save_embedding_layers=True)
        return folder, model.eval()

    return train


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("kernels", "settings"),
    [
        ("plain", {"device": "cpu"}),
        pytest.param("plain", {"device": "cpu", "tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("triton", {}, marks=pytest.mark.slow),
        pytest.param(
            "cuda", {"kv_cache_memory_bytes": 2**26, "adapter_memory": 2**26}, marks=pytest.mark.gpu
        ),
    ],
)
def test_added_tokens_have_their_trained_rows(gemma, trained, monkeypatch, kernels, settings):
    if kernels == "triton" and torch.cuda.is_available():
        pytest.skip("runs on the GPU here")
    monkeypatch.setenv("MANYLORA_KERNELS", kernels)
    adapters = [trained(kind) for kind in KINDS]
    with Driver(gemma, dtype="float32", **settings) as driver:
        work = [(PROMPT, driver.load(folder)) for folder, _ in adapters]
        plain, *answers = driver.generate(
            [([5, 9, 17], None), *work], max_tokens=2, prompt_logprobs=0
        )
    assert plain.largest_gap(open_base(gemma)) < 1e-3
    for answer, (folder, model) in zip(answers, adapters, strict=True):
        assert answer.largest_gap(model) < 1e-3, folder.name


def test_rows_of_zeros_would_fail(gemma, trained):
    folder, model = trained("frozen")
    with Driver(gemma, device="cpu") as driver:
        [answer] = driver.generate([(PROMPT, driver.load(folder))], max_tokens=1, prompt_logprobs=0)
    table = next(
        module for name, module in model.named_modules() if name.endswith(TABLE)
    ).weight.data
    rows = table[259:].clone()
    table[259:] = 0
    gap = answer.largest_gap(model)
    table[259:] = rows
    assert gap > 0.02


def test_random_rows_that_are_in_no_file_are_refused(gemma, trained):
    with pytest.raises(AdapterError, match=f'Add "{TABLE}" to modules_to_save'):
        load(trained("frozen", mean_resizing=False)[0], survey(gemma))
    assert load(trained("saved", mean_resizing=False)[0], survey(gemma)).vocab_size == 261


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["saved", "frozen"])
def test_check(gemma, trained, kind):
    folder, _ = trained(kind)
    report = check(gemma, folder)
    assert report["verdict"] == "ok", report
