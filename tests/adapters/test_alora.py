"""aLoRA against PEFT, and the prefix that it shares with the base model."""

import random
from dataclasses import replace

import pytest
import torch

from manylora import LoRARequest, SamplingParams
from manylora.protocol import Request, Sampling
from manylora.scheduler.plan import Limits, Pool
from manylora.scheduler.scheduler import Scheduler
from manylora.scheduler.sequence import Sequence
from tests.scheduler.test_scheduler import adapter
from tests.support.engine import Driver, random_prompt
from tests.support.families import build_case
from tests.support.rollouts import SCORED, output_gap
from tests.support.tiny import largest_gap, reference_model, save_adapter
from tests.support.training import base, device, llm, policy  # noqa: F401

INVOCATION = [1, 0, 1]


def save_alora(base, folder, seed=0, **config):
    return save_adapter(
        base, folder, seed, alora_invocation_tokens=INVOCATION, task_type="CAUSAL_LM", **config
    )


def peft_logprobs(model, prompt, count):
    """PEFT's greedy tokens and their logprobs.

    Its `generate` finds the invocation once, in the prompt.
    """
    settings = {
        "do_sample": False,
        "eos_token_id": None,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    ids = torch.tensor([prompt])
    with torch.no_grad():
        output = model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **settings
        )
    logprobs = torch.cat(output.logits).log_softmax(1).max(1)
    return logprobs.indices.tolist(), logprobs.values


@pytest.fixture(scope="module")
def judge(tiny_llama, tmp_path_factory):
    config = {"r": 4, "target_modules": ["q_proj", "k_proj", "v_proj", "down_proj", "lm_head"]}
    return LoRARequest(
        "judge", 60, save_alora(tiny_llama, tmp_path_factory.mktemp("judge"), **config)
    )


def test_it_matches_peft_in_a_batch_with_other_adapters(
    llm, tiny_llama, tiny_adapters, judge, policy, base
):
    text = random_prompt(40, 3)
    prompts = [
        *([*text[:at], *INVOCATION, *text[at:]] for at in (0, 1, 16, 21, 40)),
        [*text[:5], *INVOCATION, *text[5:30], *INVOCATION, *text[30:]],
    ]
    plain, reference = (
        LoRARequest("a", 10, tiny_adapters["a"]),
        reference_model(tiny_llama, judge.path),
    )
    loras = [judge] * 7 + [plain, None]
    # The second time from the prefix cache.
    for params in SCORED, replace(SCORED, prompt_logprobs=None):
        *active, silent, adapted, bare = llm.generate(
            [*prompts, text, prompts[3], prompts[3]], params, lora_request=loras, use_tqdm=False
        )
        for prompt, output in zip(prompts, active, strict=True):
            tokens, logprobs = peft_logprobs(reference, prompt, 4)
            [completion] = output.outputs
            assert completion.token_ids == tokens
            assert (
                largest_gap(
                    [each[t].logprob for each, t in zip(completion.logprobs, tokens, strict=True)],
                    logprobs,
                )
                < 1e-4
            )
            assert output_gap(output, reference) < 1e-4 and output_gap(output, base) > 0.05
        assert (
            max(output_gap(silent, base), output_gap(adapted, policy), output_gap(bare, base))
            < 1e-4
        )
    assert min(output.num_cached_tokens for output in active) == 32


def test_pages_after_the_invocation_are_not_shared_with_another_offset(llm, tiny_llama, judge):
    """A later invocation makes the tokens after an earlier one the base's."""
    first = [*random_prompt(10, 4), *INVOCATION, *random_prompt(30, 5)]
    params, reference = (
        replace(SCORED, prompt_logprobs=None),
        reference_model(tiny_llama, judge.path),
    )
    for prompt in first, [*first, *INVOCATION]:
        [output] = llm.generate(prompt, params, lora_request=judge, use_tqdm=False)
        assert output.num_cached_tokens == 0 and output_gap(output, reference) < 1e-4


def test_ten_judges_of_one_conversation_cost_one_prefill(llm, judge):
    engine, conversation = llm.llm_engine, random_prompt(480, 6)
    judges = [engine.add_lora_mix(f"judge-{n}", 61 + n, {judge: 1 + n / 10}) for n in range(10)]
    params, before = (
        SamplingParams(temperature=0, max_tokens=1, logprobs=0),
        engine.stats.step_tokens,
    )
    outputs = llm.generate(
        [conversation + INVOCATION] * 10, params, lora_request=judges, use_tqdm=False
    )
    assert engine.stats.step_tokens - before == 480 + 10 * len(INVOCATION)
    assert len({output.outputs[0].cumulative_logprob for output in outputs}) == 10
    assert llm.generate([*conversation, 7], params, use_tqdm=False)[0].num_cached_tokens == 480


@pytest.mark.parametrize("fair", [False, True])
def test_a_prefill_of_many_steps_is_shared_too(fair):
    limits = Limits(rows=16, step_tokens=100, pools=(Pool(pages=1000),), adapter_bytes=100)
    scheduler, prompt = (
        Scheduler(limits, fair=fair),
        [*random.Random(0).choices(range(2, 20), k=1000), *INVOCATION],
    )
    for number in range(10):
        judge = replace(adapter(f"judge-{number}", 1), invocation=tuple(INVOCATION))
        scheduler.add(
            Request(id=str(number), token_ids=prompt, params=Sampling(max_tokens=1), adapter=judge)
        )
    assert scheduler.plan() is None
    for upload in scheduler.residency.take_transfers():
        scheduler.residency.arrived(upload.adapter.ref.digest)
    while scheduler.plan():
        pass
    assert scheduler.stats().step_tokens == 992 + 10 * (len(prompt) - 992)


def test_an_invocation_is_found_only_on_token_boundaries():
    judge = replace(adapter("judge", 1), invocation=(1,))
    request = Request(
        id="",
        token_ids=[7, 1, 256, 0, 1],
        params=Sampling(max_tokens=5),
        adapter=judge,
        generated=1,
    )
    assert Sequence(request, 0, 0).adapter_from == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5", "gemma4-small"])
def test_with_windows_and_recurrent_state(family, tmp_path):
    base = build_case(family, "generate", tmp_path).base
    folders = [
        save_alora(base, tmp_path / f"judge{seed}", seed, target_modules=["down_proj"])
        for seed in range(3)
    ]
    prompt = [*random_prompt(100, 7), *INVOCATION, *random_prompt(15, 8)]
    with Driver(
        base, device="cpu", max_num_batched_tokens=45, kv_cache_memory_bytes=2**24
    ) as driver:
        answers = driver.generate([(prompt, driver.load(folder)) for folder in folders])
    assert sorted(answer.last.cached_tokens for answer in answers) == [0, 96, 96]
    for answer, folder in zip(answers, folders, strict=True):
        assert (
            answer.largest_gap(reference_model(base, folder))
            < 1e-4
            < 0.01
            < answer.gap(reference_model(base))
        )
