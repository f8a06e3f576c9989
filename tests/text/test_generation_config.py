"""Each field of a generation config is applied, or refused by name."""

import json
import shutil

import pytest
import torch
from transformers import GenerationConfig

from manylora import LLM, AdapterError, ConfigError, LoRARequest, SamplingParams
from manylora.config.engine import Speculation
from manylora.text.generation_config import APPLIED, HARMLESS, REFUSED, read_generation
from manylora.text.profile import TextProfiles
from tests.support.engine import Driver, random_prompt
from tests.support.tiny import reference_model

PROMPT = random_prompt(10, 0)
BANNED = list(range(3, 200))
SMALL = {"kv_cache_memory_bytes": 2**22, "adapter_memory": 2**22}


def read(*files, **overrides):
    return read_generation(files, overrides, frozenset([2]))


def with_config(folder, copy, **config):
    shutil.copytree(folder, copy)
    (copy / "generation_config.json").write_text(json.dumps(config))
    return copy


def test_every_field_of_transformers_has_been_decided_on():
    assert set(GenerationConfig().to_dict()) - APPLIED - REFUSED.keys() - HARMLESS == set()
    assert len(APPLIED | REFUSED.keys() | HARMLESS) == len(APPLIED) + len(REFUSED) + len(HARMLESS)


def test_a_file_of_transformers_own_defaults_passes():
    settings = read(
        GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    )
    assert (settings.problems, settings.suppressed_tokens) == ((), ())
    assert (
        read({"max_length": 4096, "cache_implementation": "hybrid", "chat_format": "x"}) == read()
    )


@pytest.mark.parametrize("name", REFUSED)
def test_a_field_that_is_not_applied_is_named_and_can_be_overridden(name):
    [problem] = read({name: 2}).problems
    assert problem.startswith(f"{name} is 2, but ")
    assert read({name: 2}, **{name: None}) == read()


@pytest.mark.parametrize(
    ("files", "overrides", "temperature"),
    [
        ([{"temperature": 0.6}], {}, 0.6),
        ([{"do_sample": False, "temperature": 0.6}], {}, 0),
        ([{"do_sample": True, "temperature": 0.6}, {"do_sample": False}], {}, 0),
        ([{"do_sample": False, "temperature": 0.6}, {"do_sample": True}], {}, 0.6),
        ([{"do_sample": False}, {"do_sample": None, "top_k": 5}], {}, 0),
        ([{"do_sample": False}], {"temperature": 0.7}, 0.7),
        ([{"temperature": 0.6}], {"do_sample": False}, 0),
        ([{}], {}, None),
    ],
)
def test_the_last_word_on_sampling_wins(files, overrides, temperature):
    assert read(*files, **overrides).sampling_defaults.get("temperature") == temperature


def test_penalties_stops_and_banned_tokens():
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 0.5}
    settings = read(
        penalties | {"stop_strings": ["."], "suppress_tokens": [9], "bad_words_ids": [[7], [2]]}
    )
    assert settings.sampling_defaults == penalties | {"stop": ["."]}
    assert (settings.suppressed_tokens, settings.problems) == ((7, 9), ())
    assert "several tokens" in read({"bad_words_ids": [[7, 8]]}).problems[0]


@pytest.mark.parametrize(
    "config",
    [
        {"do_sample": "false"},
        {"suppress_tokens": [-1]},
        {"suppress_tokens": 3},
        {"bad_words_ids": [3]},
    ],
)
def test_a_value_of_the_wrong_kind_is_named(config):
    with pytest.raises(ValueError, match=next(iter(config))):
        read(config)


def test_a_chosen_folder_takes_the_place_of_every_models_file(tmp_path, tiny_llama):
    base = with_config(tiny_llama, tmp_path / "base", num_beams=4, suppress_tokens=[5])
    chosen = with_config(tiny_llama, tmp_path / "chosen", do_sample=False, max_new_tokens=7)
    own = {"generation_config.json": b'{"top_k": 3}'}
    profile = TextProfiles(base, None, generation_config=str(chosen)).for_adapter("own", own)
    assert profile.generation == read({"do_sample": False, "max_new_tokens": 7})
    assert profile.max_tokens_limit == 7
    assert TextProfiles(base, None, generation_config="vllm").base.generation == read()


def test_an_adapter_decodes_as_transformers_does_with_its_file(tmp_path, tiny_llama, tiny_adapters):
    config = {"do_sample": False, "suppress_tokens": BANNED, "max_new_tokens": 12}
    folder = with_config(tiny_adapters["a"], tmp_path / "a", **config)
    reference = reference_model(tiny_llama, folder)
    wanted, unbanned = (
        reference.generate(input_ids=torch.tensor([PROMPT]), **config | change)[
            0, len(PROMPT) :
        ].tolist()
        for change in ({}, {"suppress_tokens": None})
    )
    assert wanted != unbanned
    with LLM(str(tiny_llama), device="cpu", **SMALL) as llm:

        def tokens(params=None, path=folder):
            request = LoRARequest(path.name, 1, str(path))
            [output] = llm.generate({"prompt_token_ids": PROMPT}, params, lora_request=request)
            return output.outputs[0].token_ids

        assert tokens() == tokens(SamplingParams(temperature=0, max_tokens=12)) == wanted
        assert tokens(SamplingParams(temperature=0, max_tokens=12, suppress_tokens=[])) == unbanned
        assert tokens(SamplingParams(max_tokens=1, allowed_token_ids=[5])) == [5]
        assert tokens(SamplingParams(max_tokens=1, logit_bias={5: 100})) == [5]
        with pytest.raises(AdapterError, match=r"num_beams is 4.*--override-generation-config"):
            tokens(path=with_config(tiny_adapters["a"], tmp_path / "beams", num_beams=4))


def test_a_base_is_refused_only_if_it_generates(tmp_path, tiny_llama):
    base = with_config(tiny_llama, tmp_path / "base", no_repeat_ngram_size=3)
    with pytest.raises(ConfigError, match="no_repeat_ngram_size is 3"):
        LLM(str(base), device="cpu", **SMALL)
    with LLM(str(base), device="cpu", runner="pooling", convert="embed") as llm:
        assert len(llm.embed("a")[0].outputs.embedding) == 64


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_suppressed_tokens_keep_guesses_and_the_models_own_logprobs(tiny_llama, device):
    lists = [tuple(BANNED), (), tuple(range(100, 259)), tuple(BANNED)]
    work = [(PROMPT, None, {"suppressed_tokens": each}) for each in lists]
    settings = {
        "device": device,
        "dtype": "float32",
        "speculation": Speculation("suffix", 8, 2, 24),
    }
    with Driver(tiny_llama, max_num_seqs=32, **SMALL, **settings) as driver:
        answers = driver.generate(work, max_tokens=40)
        before = driver.stats.steps
        [again] = driver.generate(work[:1], max_tokens=40)
        assert again.tokens == answers[0].tokens and driver.stats.steps - before < 30
    reference = reference_model(tiny_llama)
    for answer, suppressed in zip(answers, lists, strict=True):
        options = {
            "do_sample": False,
            "suppress_tokens": list(suppressed) or None,
            "eos_token_id": None,
        }
        wanted = reference.generate(torch.tensor([PROMPT]), max_new_tokens=40, **options)
        assert answer.tokens == wanted[0, len(PROMPT) :].tolist()
        assert answer.largest_gap(reference) < 1e-3
