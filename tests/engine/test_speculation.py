"""Guesses change how many steps an answer takes, and nothing else."""

import itertools
import logging
from collections import Counter

import pytest
import torch

from manylora import LLM, ConfigError, EngineArgs, SamplingParams, StructuredOutputsParams
from manylora.config.engine import Speculation
from tests.support.adapter_kinds import build
from tests.support.drafts import DEFAULT, always_drafting, propose_by  # noqa: F401
from tests.support.engine import Driver, random_prompt
from tests.support.families import open_base, save_base
from tests.support.tiny import byte_tokenizer, reference_model

SUFFIX = Speculation("suffix", 8, 2, 24)
SIZES = {
    "kv_cache_memory_bytes": 2**22,
    "adapter_memory": 2**22,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 64,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"device": "cpu", "overlap": False},
        {"device": "cpu"},
        pytest.param({"device": "cpu", "tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param({"device": "cuda", "dtype": "float32"}, marks=pytest.mark.gpu),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_an_answer_that_repeats_an_earlier_one_is_the_same_in_fewer_steps(
    tiny_llama, tiny_adapters, settings
):
    kinds = [{}, {"temperature": 0.8, "top_p": 0.9, "seed": 3}, {"repetition_penalty": 1.3}]
    with Driver(tiny_llama, speculation=SUFFIX, **SIZES, **settings) as driver:
        adapter = driver.load(tiny_adapters["a"])
        for own in kinds:
            work = [(random_prompt(20, 0), adapter, own), (random_prompt(9, 1), None, own)]
            first, before = driver.generate(work, max_tokens=60, logprobs=2), driver.stats
            again = driver.generate(work, max_tokens=60, logprobs=2)
            assert [each.tokens for each in again] == [each.tokens for each in first]
            assert again[0].largest_gap(reference_model(tiny_llama, tiny_adapters["a"])) < 1e-3
            assert again[0].gap(reference_model(tiny_llama)) > 0.01
            assert again[1].largest_gap(reference_model(tiny_llama)) < 1e-3
            steps = driver.stats.steps - before.steps
            assert steps < 40


RECURRENT = ["qwen3.5-text", "nemotron", "lfm3", "qwen4", "granite4"]
TWO_TOKENS = {"logit_bias": {40: 90, 41: 90}, "temperature": 10.0}
"""Lookups are then often right, and often wrong."""


def check_drafts_change_nothing(base, lengths, max_tokens, tolerance=1e-4, **settings):
    work = [(random_prompt(length, 0), None, {"seed": length}) for length in lengths]
    with Driver(base, speculation=SUFFIX._replace(shortest=1), **SIZES, **settings) as driver:
        answers = driver.generate(work, max_tokens=max_tokens, **TWO_TOKENS)
        assert 0 < driver.stats.accepted < driver.stats.drafted
        answers += driver.generate([(each.prompt + each.tokens, None) for each in answers])
    model = open_base(base, "generate")
    assert max(answer.largest_gap(model) for answer in answers) < tolerance
    return answers


@pytest.mark.usefixtures("always_drafting")
@pytest.mark.parametrize("family", RECURRENT)
def test_a_recurrent_state_takes_rejected_drafts_back(family, tmp_path):
    base = save_base(family, "generate", tmp_path)
    *_, turn = check_drafts_change_nothing(base, [3, 30], 50, device="cpu")
    assert turn.last.cached_tokens == 64  # from a snapshot that was taken between drafts


@pytest.mark.usefixtures("always_drafting")
def test_a_state_that_cannot_replay_gets_no_drafts(tmp_path, monkeypatch):
    monkeypatch.setattr("manylora.runner.tasks.generate.replay.RecurrentLayer", type(None))
    base = save_base("lfm3", "generate", tmp_path)
    with Driver(base, speculation=DEFAULT, device="cpu", **SIZES) as driver:
        [answer] = driver.generate([([40, 41, 40], None)], max_tokens=20, **TWO_TOKENS)
        assert driver.stats.drafted == 0
    assert answer.largest_gap(open_base(base, "generate")) < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("always_drafting")
@pytest.mark.skipif(torch.cuda.is_available(), reason="runs on the GPU here")
@pytest.mark.parametrize("family", [*RECURRENT[:4], "gpt-oss", "glm4.7-flash"])
def test_interpreted(family, tmp_path, monkeypatch):
    monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    check_drafts_change_nothing(save_base(family, "generate", tmp_path), [3, 13], 12)


@pytest.mark.gpu
@pytest.mark.usefixtures("always_drafting")
@pytest.mark.parametrize("family", [*RECURRENT, "gpt-oss", "glm4.7-flash"])
def test_through_graphs(family, tmp_path):
    base = save_base(family, "generate", tmp_path)
    check_drafts_change_nothing(base, [3, 30], 50, 2e-3, device="cuda", dtype="float32")


@pytest.mark.usefixtures("always_drafting")
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_verifying_long_contexts(device, tmp_path, monkeypatch):
    """Their splits are merged. In 16 bits, a step of few tokens also has a chunk of its own."""
    if device == "cpu" and not torch.cuda.is_available():
        monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    base = save_base("qwen3.5-text", "generate", tmp_path)
    check_drafts_change_nothing(base, [100], 16, 0.03, device=device, dtype="float16")


@pytest.mark.usefixtures("always_drafting")
def test_sampling_keeps_its_distribution(tiny_llama):
    """The chance of every answer of four tokens out of two is known from transformers."""
    prompt, allowed, count = [40, 41, 41, 40, 40, 41], (40, 41), 800
    work = [(prompt, None, {"seed": seed}) for seed in range(count)]
    with Driver(tiny_llama, speculation=DEFAULT, **SIZES | {"max_num_seqs": 3}) as driver:
        answers = driver.generate(work, max_tokens=4, temperature=1.0, allowed_token_ids=allowed)
        assert count / 4 < driver.stats.accepted < driver.stats.drafted
    seen = Counter(tuple(answer.tokens) for answer in answers)
    model, chi_square = reference_model(tiny_llama), 0
    for tokens in itertools.product(allowed, repeat=4):
        logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].detach()
        chances = logits[:, list(allowed)].softmax(1)[range(4), torch.tensor(tokens) - 40]
        expected = count * chances.prod()
        chi_square += (seen[tokens] - expected) ** 2 / expected
    assert chi_square < 37.7  # one time in a thousand, with 15 degrees of freedom


@pytest.mark.usefixtures("always_drafting")
def test_drafts_meet_grammars_penalties_and_bans(tiny_llama):
    schema = {"type": "object", "additionalProperties": False, "required": ["first", "second"]}
    schema["properties"] = {"first": {"enum": ["yes", "no"]}, "second": {"type": "boolean"}}
    bias = {"logit_bias": {40: 15, 41: 15}}
    kinds = [
        {"structured_outputs": StructuredOutputsParams(json=schema)},
        {"structured_outputs": StructuredOutputsParams(regex="(ab|ba){9}, and so on"), **bias},
        {"presence_penalty": 0.5, "frequency_penalty": 0.2, "repetition_penalty": 1.1, **bias},
        {"min_tokens": 20, "stop_token_ids": [41], **bias},
        {"bad_words": ["aa"], "allowed_token_ids": byte_tokenizer().encode("ab")[-2:]},
    ]
    answers = []
    for config in None, {"method": "none"}:
        with LLM(str(tiny_llama), device="cpu", speculative_config=config) as llm:
            for seed, own in enumerate(kinds):
                before = llm.llm_engine.stats.accepted
                params = SamplingParams(max_tokens=60, seed=seed, logprobs=1, **own)
                answers.append(llm.generate("abab", params)[0].outputs[0])
                assert (llm.llm_engine.stats.accepted > before) == (config is None), own
    for drafted, plain in zip(answers, answers[len(kinds) :], strict=False):
        assert drafted.token_ids == plain.token_ids
        assert drafted.cumulative_logprob == pytest.approx(plain.cumulative_logprob, abs=1e-3)


def test_no_draft_lies_beyond_an_adapters_vocabulary(tiny_llama, tmp_path, monkeypatch):
    """An assistant guesses among all of the base's tokens."""
    build("cut-embedding-lora", tiny_llama, tmp_path)
    with Driver(tiny_llama, speculation=DEFAULT, device="cpu") as driver:
        adapter = driver.load(tmp_path)
        propose_by(lambda *_: [5, 5, adapter.vocab_size], monkeypatch)
        [answer] = driver.generate([([3, 4], adapter)], max_tokens=9)
        assert len(answer.tokens) == 9 and driver.stats.drafted


def test_what_a_grammar_forces_always_stands(tiny_llama):
    text = "No token of this text came before."
    params = SamplingParams(
        max_tokens=60, structured_outputs=StructuredOutputsParams(choice=[text])
    )
    with LLM(str(tiny_llama), device="cpu") as llm:
        assert llm.generate("?", params)[0].outputs[0].text == text
        stats = llm.llm_engine.stats
    assert stats.accepted == stats.drafted > 25 and stats.steps < 8


@pytest.mark.parametrize(
    ("given", "expected", "logged"),
    [
        (
            {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3},
            Speculation("ngram", 4, 3, 3),
            "",
        ),
        (
            '{"model": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 6}',
            Speculation("ngram", 8, 2, 6),
            "",
        ),
        (
            {"method": "suffix", "disable_logprobs": True},
            Speculation("suffix", 24, 2, 24),
            "disable_logprobs",
        ),
        ({"method": "eagle3", "model": "a/drafter"}, DEFAULT, "'eagle3', which is not used"),
        ({"method": "none"}, None, ""),
        (
            {"model": "a/gemma-assistant", "num_speculative_tokens": 2},
            DEFAULT._replace(method="mtp", head_tokens=2, assistant="a/gemma-assistant"),
            "",
        ),
    ],
)
def test_vllms_config_is_read(given, expected, logged, caplog):
    with caplog.at_level(logging.WARNING):
        assert (
            EngineArgs("base", speculative_config=given)
            .resolved()
            .engine_config("base")
            .speculation
            == expected
        )
    assert logged in caplog.text and len(caplog.records) == bool(logged)


def test_random_weights_draft_only_if_asked_to():
    for given, expected in (None, None), ({"method": "auto"}, DEFAULT):
        args = EngineArgs("base", load_format="dummy", speculative_config=given)
        assert args.resolved().engine_config("base").speculation == expected


@pytest.mark.parametrize(
    "wrong", [{"num_speculative_tokens": 0}, {"prompt_lookup_min": 4, "prompt_lookup_max": 2}]
)
def test_a_senseless_config_is_refused(wrong):
    with pytest.raises(ConfigError, match=f"--speculative-config has {next(iter(wrong))}"):
        EngineArgs("base", speculative_config={"method": "ngram"} | wrong).resolved()
