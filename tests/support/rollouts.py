"""Outputs beside a reference model's, and adapters as uploads."""

import io
import tarfile

import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from manylora import SamplingParams
from tests.support.tiny import largest_gap, reference_logprobs

SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=0, prompt_logprobs=0, ignore_eos=True)


def output_gap(output, model):
    """The largest distance of an output's logprobs, its prompt's too if it has them, from the
    model's.
    """
    [completion] = output.outputs
    tokens = output.prompt_token_ids + completion.token_ids
    positions = (output.prompt_logprobs or [None])[1:] + completion.logprobs
    ours = [
        position[token].logprob
        for token, position in zip(tokens[-len(positions) :], positions, strict=True)
    ]
    return largest_gap(ours, reference_logprobs(model, tokens)[-len(ours) :])


def processed_logits(
    model, token_ids, count, temperature, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0
):
    """What transformers would draw each of the last `count` tokens from."""
    steps = LogitsProcessorList([RepetitionPenaltyLogitsProcessor(repetition_penalty)])
    steps += [TemperatureLogitsWarper(temperature)] if temperature else []
    steps += [MinPLogitsWarper(min_p)] if min_p else []
    steps += [TopKLogitsWarper(top_k)] if top_k else []
    steps += [TopPLogitsWarper(top_p)] if top_p < 1 else []
    ids = torch.tensor([token_ids])
    with torch.no_grad():
        logits = model(input_ids=ids).logits
    return torch.cat(
        [
            steps(ids[:, :at], logits[:, at - 1])
            for at in range(len(token_ids) - count, len(token_ids))
        ]
    )


def archive(folder, name="."):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        tar.add(folder, name)
    return data.getvalue()


def reward_length(completions, **_):
    """For a trainer's process, which must be able to import it."""
    return [float(sum(str(completion).encode()) % 7) for completion in completions]
