"""Every applied kind against PEFT, all in one batch with the base."""

from typing import NamedTuple

import pytest

from manylora import LLM, LoRARequest, SamplingParams
from tests.support.adapter_kinds import (
    FEATURES,
    FORMS,
    KINDS,
    Kind,
    build,
    load,
    prompt_for,
    survey,
)
from tests.support.families import save_base
from tests.support.tiny import SPREAD, largest_gap, mean_gap, reference_logprobs, reference_model

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0)
MEMORY = {"kv_cache_memory_bytes": 2**28, "adapter_memory": 2**28}
PLAIN_PROMPT = prompt_for(250, seed=1, length=40)
CASES = [("untied", name) for name in KINDS] + [("tied", name) for name in FEATURES]


class Gaps(NamedTuple):
    prompt: float
    generated: float
    base: float
    """From the base model's logprobs, on a prompt within its vocabulary."""
    largest: float
    """The worst single logprob, of the prompt or generated."""


def logprobs_of(result):
    [output] = result.outputs
    tokens = result.prompt_token_ids + output.token_ids
    positions = result.prompt_logprobs + output.logprobs
    return tokens, [
        position[token].logprob for token, position in zip(tokens[1:], positions[1:], strict=True)
    ]


def measure(llm, base, built):
    """By name; None is the base."""
    plain = reference_model(base)
    references = {None: plain} | {name: one.reference for name, one in built.items()}
    loras = {None: None} | {
        name: LoRARequest(name, n, str(built[name].folder)) for n, name in enumerate(built, 1)
    }
    own_prompts = [prompt_for(built[name].vocab_size if name else 259) for name in references]
    prompts = own_prompts + [PLAIN_PROMPT] * len(loras)
    results = llm.generate(prompts, GREEDY, lora_request=[*loras.values()] * 2, use_tqdm=False)
    base_logprobs, gaps = reference_logprobs(plain, PLAIN_PROMPT), {}
    for name, own, common in zip(references, results, results[len(loras) :], strict=False):
        assert own.adapter_name == name
        tokens, ours = logprobs_of(own)
        expected, new = reference_logprobs(references[name], tokens), GREEDY.max_tokens
        to_base = mean_gap(logprobs_of(common)[1][:-new], base_logprobs)
        means = mean_gap(ours[:-new], expected[:-new]), mean_gap(ours[-new:], expected[-new:])
        gaps[name] = Gaps(*means, to_base, largest_gap(ours, expected))
    return gaps


@pytest.fixture(scope="module")
def bases(tied, untied):
    return {"tied": tied, "untied": untied}


@pytest.fixture(scope="module")
def built(bases, tmp_path_factory):
    root, made = tmp_path_factory.mktemp("kinds"), {tying: {} for tying in bases}
    for tying, name in CASES:
        made[tying][name] = build(name, bases[tying], root / tying / name)
    return made


@pytest.fixture(scope="module")
def gaps(bases, built):
    found = {}
    for tying, base in bases.items():
        with LLM(base, device="cpu", dtype="float32") as llm:
            found[tying] = measure(llm, base, built[tying])
    return found


@pytest.mark.parametrize(("tying", "name"), CASES)
def test_kind_matches_peft(gaps, tying, name):
    gap = gaps[tying][name]
    assert gap.largest < 1e-4
    assert gap.base > 0.15


@pytest.mark.parametrize("tying", ["untied", "tied"])
def test_the_base_beside_them_is_unchanged(gaps, tying):
    assert max(gaps[tying][None]) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("tying", ["untied", "tied"])
def test_kinds_match_peft_in_bfloat16_through_graphs(bases, built, tying):
    everything = built[tying]
    features = {name: everything[name] for name in FEATURES}
    with LLM(bases[tying], device="cuda", dtype="bfloat16", **MEMORY) as llm:
        # Graphs are replayed with and without extras, and as the mix changes.
        mixes = [everything, {"plain": features["plain"]}, dict(list(features.items())[1::3])]
        for mix in mixes:
            for name, gap in measure(llm, bases[tying], mix).items():
                assert gap.prompt < 0.15 and gap.generated < 0.15 and gap.largest < SPREAD * 0.15, (
                    name,
                    gap,
                )
                assert (gap.base > 0.15) == (name is not None), (name, gap)


def test_transposed_layers(tmp_path):
    base = save_base("gpt2", "generate", tmp_path / "base")
    kinds = {
        "default": Kind({"target_modules": None}),
        "dora": Kind(
            {"target_modules": ["c_attn", "c_proj", "wte", "wpe"], "use_dora": True, "bias": "all"}
        ),
        "saved": Kind(
            {
                "target_modules": ["c_attn"],
                "modules_to_save": ["c_fc", "attn.c_proj", "ln_f", "wpe"],
            }
        ),
        "grown": Kind({"target_modules": ["c_fc"], "trainable_token_indices": [7, 260]}, grow=2),
    }
    built = {name: build(kind, base, tmp_path / name) for name, kind in kinds.items()}
    with LLM(base, device="cpu", dtype="float32", skip_tokenizer_init=True) as llm:
        for name, gap in measure(llm, base, built).items():
            assert gap.largest < 1e-4, name
            assert (gap.base > 0.05) == (name is not None), name


@pytest.mark.parametrize("name", [*FORMS, "plain", "grown-saved", "dora-vocabulary"])
def test_each_repair_is_reported_and_nothing_else(untied, built, name):
    warnings, repair = (
        load(built["untied"][name].folder, survey(untied)).warnings,
        KINDS[name].repair,
    )
    if name == "unsloth":  # its base's name shows that it was trained on a quantized one
        [warning] = warnings
        assert "bnb-4bit" in warning and "repaired" not in warning
        return
    assert (
        any("repaired" in line and repair in line for line in warnings) if repair else not warnings
    )


@pytest.mark.parametrize("tying", ["untied", "tied"])
@pytest.mark.parametrize(
    ("name", "rows"),
    [("head-lora", 0), ("embedding-lora", 0), ("cut", 0), ("grown", 5), ("grown-tokens", 7)],
)
def test_stored_matrices_cost_only_the_rows_that_differ(bases, built, tying, name, rows):
    weights = load(built[tying][name].folder, survey(bases[tying]))
    assert weights.vocab_size == built[tying][name].vocab_size
    assert all(change.weight is None for change in weights.changes.values())
    assert (
        max(0 if change.rows is None else len(change.rows) for change in weights.changes.values())
        == rows
    )
