"""Guesses change how many steps an answer takes, and nothing else."""

import logging

import pytest

from manylora import ConfigError, EngineArgs
from manylora.config.engine import Speculation
from tests.support.engine import Driver, random_prompt
from tests.support.families import save_base
from tests.support.tiny import reference_model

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
            assert steps >= 60 if "repetition_penalty" in own else steps < 40


def test_a_recurrent_model_says_that_it_takes_no_guesses(tmp_path, caplog):
    with Driver(
        save_base("qwen3.5-text", "generate", tmp_path), device="cpu", speculation=SUFFIX
    ) as driver:
        first, again = (
            driver.generate([(random_prompt(9, 0), None)], max_tokens=12)[0] for _ in range(2)
        )
        assert first.tokens == again.tokens and not driver.stats.drafted
    assert "--speculative-config is not used" in caplog.text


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
        ({"method": "eagle3", "model": "a/drafter"}, None, "'eagle3', which is not used"),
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


@pytest.mark.parametrize(
    "wrong", [{"num_speculative_tokens": 0}, {"prompt_lookup_min": 4, "prompt_lookup_max": 2}]
)
def test_a_senseless_config_is_refused(wrong):
    with pytest.raises(ConfigError, match=f"--speculative-config has {next(iter(wrong))}"):
        EngineArgs("base", speculative_config={"method": "ngram"} | wrong).resolved()
