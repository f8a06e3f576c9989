"""Shaped logits and logprobs in a batch whose adapters have different vocabularies."""

import math

import pytest
import torch

from manylora.errors import AdapterError
from manylora.runner.adapters import reader
from manylora.runner.tasks.generate import task
from tests.support.adapter_kinds import Kind, build, prompt_for
from tests.support.engine import Driver
from tests.support.tiny import reference_model

KINDS = {
    "grown": Kind({"modules_to_save": ["embed_tokens", "lm_head"]}, grow=45),
    "cut": Kind(grow=-9),
}


@pytest.fixture(scope="module")
def built(tiny_llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("vocabularies")
    return [build(kind, tiny_llama, root / name) for name, kind in KINDS.items()]


@pytest.fixture(scope="module")
def driver(tiny_llama):
    with Driver(tiny_llama, device="cpu") as driver:
        yield driver


def shaped(logits, prompt, generated, settings):
    logits = logits.clone()
    for token, bias in settings.get("logit_bias", {}).items():
        logits[token] += bias
    seen, penalty = list({*prompt, *generated}), settings.get("repetition_penalty", 1)
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    for token in set(generated):
        logits[token] -= settings.get("presence_penalty", 0)
        logits[token] -= settings.get("frequency_penalty", 0) * generated.count(token)
    banned = set(range(len(logits))).difference(
        settings.get("allowed_token_ids", range(len(logits)))
    )
    banned |= (
        settings.get("stop_token_ids", set())
        if len(generated) < settings.get("min_tokens", 0)
        else set()
    )
    for *before, last in settings.get("bad_words", ()):
        banned |= {last} if not before or generated[-len(before) :] == before else set()
    logits[list(banned)] = -math.inf
    return logits


def settings_for(size):
    last = size - 1
    return [
        {},
        {
            "repetition_penalty": 1.7,
            "presence_penalty": 0.5,
            "frequency_penalty": 1.5,
            "logit_bias": {last: 9.0},
        },
        {"allowed_token_ids": (5, 32, last), "frequency_penalty": 2.0},
        {"logit_bias": {last: 50.0, 7: 20.0}, "stop_token_ids": frozenset([last]), "min_tokens": 3},
        {
            "logit_bias": {9: 60.0, last: 40.0, 7: 20.0},
            "bad_words": ((9,), (last, last, last), (last, 7, last)),
        },
    ]


def test_each_row_is_shaped_within_its_own_vocabulary(tiny_llama, built, driver):
    models = [(None, reference_model(tiny_llama), 259)]
    models += [(driver.load(one.folder), one.reference, one.vocab_size) for one in built]
    cases = [
        (adapter, model, size, own) for adapter, model, size in models for own in settings_for(size)
    ]
    work = [(prompt_for(size), adapter, own) for adapter, _, size, own in cases]
    answers = driver.generate(work, max_tokens=8, logprobs=400)
    for answer, (_, model, size, own) in zip(answers, cases, strict=True):
        assert len(answer.tokens) == (4 if "min_tokens" in own else 8)
        with torch.no_grad():
            rows = model(input_ids=torch.tensor([answer.prompt + answer.tokens])).logits[
                0, len(answer.prompt) - 1 :
            ]
        for index, (token, entry) in enumerate(zip(answer.tokens, answer.logprobs, strict=True)):
            assert token == shaped(rows[index], answer.prompt, answer.tokens[:index], own).argmax()
            assert sorted(entry.top_ids) == list(range(size))
            assert entry.top_logprobs == pytest.approx(
                rows[index].log_softmax(0)[entry.top_ids].tolist(), abs=1e-3
            )


def test_prompt_logprobs_hold_few_logits_at_a_time(built, driver, monkeypatch):
    sizes, launch = [], task.launch_logprobs
    monkeypatch.setattr(task, "_SCORED_LOGITS", 2700)
    monkeypatch.setattr(
        task,
        "launch_logprobs",
        lambda logits, *rest: sizes.append(logits.numel()) or launch(logits, *rest),
    )
    grown = built[0]
    [answer] = driver.generate(
        [(prompt_for(grown.vocab_size, length=100), driver.load(grown.folder))], prompt_logprobs=2
    )
    assert len(answer.prompt_logprobs) == 99
    assert answer.largest_gap(grown.reference) < 1e-4
    assert max(sizes) <= 2700


def test_a_panic_in_a_reader_refuses_only_that_adapter(tiny_adapters, driver, monkeypatch):
    def panic(*_):
        raise BaseException("as from a Rust library")

    with monkeypatch.context() as patch, pytest.raises(AdapterError, match="could not be read"):
        patch.setattr(reader, "load_adapter", panic)
        driver.load(tiny_adapters["a"])
    [answer] = driver.generate([([5, 6], driver.load(tiny_adapters["a"]))])
    assert answer.last.finish_reason == "length"
