"""Each logprobs mode against transformers' own logits processors, on PEFT's logits."""

import pytest
import torch

from manylora import LoRARequest, RequestError, SamplingParams
from tests.support.engine import random_prompt
from tests.support.rollouts import processed_logits
from tests.support.training import base, device, llm, policy  # noqa: F401

PROMPT = random_prompt(12, 1)
SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1.3, "top_p": 0.8},
    {"temperature": 0.9, "top_k": 40, "top_p": 0.6, "min_p": 0.05, "repetition_penalty": 1.5},
    {"temperature": 0, "repetition_penalty": 1.5},
]


@pytest.mark.parametrize(
    "mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
)
def test_values_and_masks_are_of_the_distribution_that_was_sampled(
    llm, tiny_adapters, policy, base, mode, monkeypatch
):
    processed = mode.startswith("processed")
    monkeypatch.setattr(llm._engine.args, "logprobs_mode", mode)
    monkeypatch.setattr(llm._engine.args, "return_sampling_mask", processed)
    params = [
        SamplingParams(**each, max_tokens=6, ignore_eos=True, logprobs=8, seed=3)
        for each in SETTINGS
    ]
    loras = [LoRARequest("a", 10, tiny_adapters["a"])] * len(params)
    plain = SamplingParams(top_k=2, skip_sampling_mask=True)
    outputs = llm.generate(
        [PROMPT] * 6, [plain, *params], lora_request=[None, *loras], use_tqdm=False
    )
    assert outputs[0].outputs[0].logprobs is outputs[0].outputs[0].sampling_mask is None
    for settings, output in zip(SETTINGS, outputs[1:], strict=True):
        [completion] = output.outputs
        tokens, settings = (
            PROMPT + completion.token_ids,
            settings if processed else {"temperature": 1.0},
        )
        wanted, wrong = (processed_logits(model, tokens, 6, **settings) for model in (policy, base))
        if mode.endswith("logprobs"):
            wanted, wrong = wanted.log_softmax(1), wrong.log_softmax(1)
        for token, position, row in zip(
            completion.token_ids, completion.logprobs, wanted, strict=True
        ):
            top = row.topk(min(8, int(row.isfinite().sum()))).indices.tolist()
            assert (
                position.keys() == {token, *top}
                and position[token].rank == 1 + (row > row[token]).sum()
            )
            assert max(abs(entry.logprob - row[each]) for each, entry in position.items()) < 1e-4
        assert not torch.allclose(wanted, wrong, atol=0.1)
        if settings.keys() & {"top_k", "top_p"}:
            assert completion.sampling_mask.token_ids == [
                row.isfinite().nonzero()[:, 0].tolist() for row in wanted
            ]
        else:
            assert completion.sampling_mask is None


def test_masks_need_no_logprobs_and_are_bounded(llm, monkeypatch):
    monkeypatch.setattr(llm._engine.args, "logprobs_mode", "processed_logprobs")
    monkeypatch.setattr(llm._engine.args, "return_sampling_mask", True)
    params = SamplingParams(top_k=10, max_tokens=5, ignore_eos=True)
    [completion] = llm.generate(PROMPT, params, use_tqdm=False)[0].outputs
    assert (
        completion.logprobs is None
        and list(map(len, completion.sampling_mask.token_ids)) == [10] * 5
    )
    monkeypatch.setattr("manylora.frontend.output_state.MAX_MASK_TOKENS", 49)
    with pytest.raises(RequestError, match="lower top_k"):
        llm.generate(PROMPT, params, use_tqdm=False)
