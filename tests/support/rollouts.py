"""Outputs beside a reference model's, and adapters as uploads."""

import io
import tarfile

from manylora import SamplingParams
from tests.support.tiny import largest_gap, reference_logprobs

SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=0, prompt_logprobs=0, ignore_eos=True)


def output_gap(output, model):
    """The largest distance of an output's logprobs, its prompt's too if it has them, from the model's."""
    [completion] = output.outputs
    tokens = output.prompt_token_ids + completion.token_ids
    positions = (output.prompt_logprobs or [None])[1:] + completion.logprobs
    ours = [position[token].logprob for token, position in zip(tokens[-len(positions) :], positions, strict=True)]
    return largest_gap(ours, reference_logprobs(model, tokens)[-len(ours) :])


def archive(folder, name="."):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        tar.add(folder, name)
    return data.getvalue()
