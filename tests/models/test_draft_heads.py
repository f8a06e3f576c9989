"""A head's mistakes only lower acceptance, so its logits are held to a reference."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora.errors import ConfigError
from tests.support.adapter_kinds import edit_tensors
from tests.support.drafts import (  # noqa: F401
    DEFAULT,
    add_mtp,
    always_drafting,
    assistants_guesses,
    save_assistant,
)
from tests.support.engine import Driver, random_prompt
from tests.support.families import open_base, save_base, save_trained
from tests.support.ranks import forked_ranks  # noqa: F401

pytestmark = pytest.mark.usefixtures("always_drafting")
MTP = DEFAULT._replace(method="mtp", shortest=100, longest=100)
SETTINGS = {
    "cpu": {"device": "cpu"},
    "ranks": {"device": "cpu", "tensor_parallel_size": 2},
    "triton": {},
    "cuda": {"device": "cuda", "dtype": "float32", "kv_cache_memory_bytes": 2**24},
}
MARKS = {"cpu": (), "ranks": pytest.mark.slow, "triton": pytest.mark.slow, "cuda": pytest.mark.gpu}


@pytest.fixture(params=[pytest.param(name, marks=marks) for name, marks in MARKS.items()])
def settings(request, monkeypatch, forked_ranks):
    if request.param == "triton":
        monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    return SETTINGS[request.param] | {"max_num_batched_tokens": 21, "adapter_memory": 2**24}


def check_guesses(driver, prompt, adapter, model, reference):
    """Hold the answer to `model`, and each guess to `reference`. Return answer and logits."""
    head = driver.engine._runner.task._draft_head
    rounds = {}

    def spans(last, step):
        rounds.setdefault(int(last.starts[0]), [])
        return type(head).spans(head, last, step)

    def finish(*arguments):
        logits, states = type(head).finish(head, *arguments)
        rounds[max(rounds)].append(logits[0].cpu().clone())
        return logits, states

    head.spans, head.finish = spans, finish
    [answer] = driver.generate([(prompt, adapter)], max_tokens=6)
    assert answer.largest_gap(model) < 1e-3 and len(rounds) > 2
    for position, guesses in rounds.items():
        wanted = reference((prompt + answer.tokens)[: position + 2], len(guesses))
        for ours, theirs in zip(guesses, wanted, strict=True):
            assert ours.argmax() == theirs.argmax()
            assert (ours - theirs)[ours.isfinite()].abs().max() < 1e-3
    return answer, rounds[min(rounds)][0]


@pytest.mark.parametrize(
    "family", ["qwen3.5-text", pytest.param("qwen3.5-moe", marks=pytest.mark.slow)]
)
def test_mtp(family, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("manylora.scheduler.cache.recurrent._SNAPSHOT_PAGES", 2)
    base = save_base(family, "generate", tmp_path / "base")
    head = add_mtp(base)
    model = open_base(base, "generate")
    adapted = save_trained(base, "generate", tmp_path / "a", 0, r=8, target_modules=["v_proj"])
    save_trained(base, "generate", tmp_path / "b", 0, r=8, target_modules=["v_proj"])
    a, b = torch.randn(8, 64) * 0.2, torch.randn(128, 8) * 0.2
    name = "base_model.model.mtp.layers.0.self_attn.v_proj"
    on_head = {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    edit_tensors(tmp_path / "b", lambda tensors: tensors | on_head)
    own_head = deepcopy(head)
    own_head.model.layers[0].self_attn.v_proj.weight.data += b @ a

    prompt = random_prompt(41, 0)
    with Driver(base, speculation=MTP, **settings) as driver:
        plain = partial(check_guesses, driver, adapter=None, model=model)
        plain(prompt, reference=partial(head.guess, model))
        # A page's last entry depends on the next token, so only one of these can reuse two pages.
        again, _ = plain([*prompt[:33], 5, 6], reference=partial(head.guess, model))
        other, _ = plain([*prompt[:32], 5, 6], reference=partial(head.guess, model))
        assert (again.last.cached_tokens, other.last.cached_tokens) == (32, 0)
        logits = []
        for folder, reference in ("a", head), ("b", own_head):
            guess = partial(reference.guess, adapted)
            adapter = driver.load(tmp_path / folder)
            logits.append(check_guesses(driver, prompt[:9], adapter, adapted, guess)[1])
        assert (logits[0] - logits[1]).abs().max() > 0.1
        assert driver.stats.drafted > driver.stats.accepted


@pytest.mark.parametrize(("family", "clustered"), [("gemma4-small", True), ("gemma4-large", False)])
def test_gemmas_assistant(family, clustered, settings, tmp_path):
    base = save_base(family, "generate", tmp_path / "base")
    assistant = save_assistant(base, tmp_path / "assistant", clustered)
    adapted = save_trained(base, "generate", tmp_path / "a", 0, target_modules=["k_proj"])
    speculation = MTP._replace(assistant=str(tmp_path / "assistant"))
    with Driver(base, speculation=speculation, **settings) as driver:
        reference = partial(assistants_guesses, assistant, adapted)
        adapter = driver.load(tmp_path / "a")
        _, logits = check_guesses(driver, random_prompt(25, 0), adapter, adapted, reference)
    assert logits.isfinite().sum() == (5 * 7 if clustered else 259)


@pytest.mark.parametrize(
    "changes", [{"mtp.fc.weight": torch.ones(3, 3)}, {"mtp.fc.extra": torch.ones(3)}]
)
def test_a_head_that_does_not_load_is_left_out_unless_asked_for(changes, tmp_path, caplog):
    base = save_base("qwen3.5-text", "generate", tmp_path)
    add_mtp(base)
    path = base / "model.safetensors"
    save_file(load_file(path) | changes, path, {"format": "pt"})
    with Driver(base, speculation=DEFAULT, device="cpu") as driver:
        [answer] = driver.generate([(random_prompt(9, 0), None)])
    assert answer.largest_gap(open_base(base, "generate")) < 1e-3
    assert "The draft head is left out" in caplog.text
    with pytest.raises(ConfigError, match=r"mtp\.fc"):
        Driver(base, speculation=MTP, device="cpu")


def test_another_models_assistant_is_refused(tmp_path, tiny_llama):
    save_assistant(
        save_base("gemma4-small", "generate", tmp_path / "small"), tmp_path / "assistant"
    )
    speculation = MTP._replace(assistant=str(tmp_path / "assistant"))
    with pytest.raises(ConfigError, match="Name this model's own assistant"):
        Driver(save_base("gemma4-large", "generate", tmp_path / "large"), speculation=speculation)
    with pytest.raises(ConfigError, match="only Gemma 4 can have one"):
        Driver(tiny_llama, speculation=speculation)
