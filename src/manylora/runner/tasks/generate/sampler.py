"""From logits to tokens. The sampler keeps no state: all that it needs is in its inputs."""

import math
from collections.abc import Callable, Iterable
from typing import cast

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import SamplingColumn
from manylora.protocol import Logprobs
from manylora.runner.backends.interface import Backend
from manylora.runner.copies import upload
from manylora.runner.tasks.generate.logprobs import LogprobsGroup, group_by_mode
from manylora.scheduler.sampling import Constrained, LogitBias, Penalty, SamplingInputs
from manylora.text.matchers import Matcher, fill_masks

_DRAW_BITS = 24
"""A draw has as many bits as a float32 holds exactly."""


def sample(
    logits: Tensor, inputs: SamplingInputs, backend: Backend
) -> tuple[Tensor, Callable[[], dict[int, list[Logprobs]]]]:
    """Return each row's token, on the device, and a function that waits for the logprobs.

    The logits are overwritten.
    """
    groups = [
        LogprobsGroup(requests, logits, will_change=inputs.changes_logits)
        for requests in group_by_mode(inputs.logprobs)
    ]
    if inputs.suppressed:
        _suppress(logits, inputs.suppressed)
    if inputs.biases:
        _add_biases(logits, inputs.biases)
    if inputs.repetition_penalties:
        _apply_repetition_penalties(logits, inputs.repetition_penalties)
    if inputs.count_penalties:
        _apply_count_penalties(logits, inputs.count_penalties)
    if inputs.matchers:
        _mask_by_grammar(logits, inputs.matchers, backend)
    if inputs.allowed_tokens:
        _mask_by_list(logits, inputs.allowed_tokens, backend)

    host_settings = _kernel_settings(inputs)
    for group in groups:
        host_settings[group.cut_rows, SamplingColumn.LOWEST] = 1
    settings = upload(host_settings, logits.device)
    tokens = backend.sample(logits, settings)
    pending = [group.launch(logits, tokens, settings, backend) for group in groups]
    return tokens, lambda: {row: [entry] for wait in pending for row, entry in wait()}


def _kernel_settings(inputs: SamplingInputs) -> np.ndarray:
    """Return the sampling kernel's settings for each row, with its random draw."""
    settings = np.zeros((len(inputs.settings), len(SamplingColumn)), np.float32)
    is_random = inputs.settings[:, SamplingColumn.TEMPERATURE] > 0
    if is_random.any():
        settings[:, : SamplingColumn.DRAW] = inputs.settings
        # A draw depends on the seed and the position alone, whatever else is in the batch.
        bits = _split_mix(_split_mix(inputs.seeds) + inputs.positions.astype(np.uint64))
        draws = (bits >> (64 - _DRAW_BITS)) / 2**_DRAW_BITS
        settings[:, SamplingColumn.DRAW] = np.where(is_random, draws, 0)
    return settings


def _split_mix(x: np.ndarray) -> np.ndarray:
    """Apply the output function of the SplitMix64 generator."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def _suppress(logits: Tensor, rows_by_tokens: dict[bytes, list[int]]) -> None:
    """Ban suppressed tokens in one launch, since a model may have them in every request."""
    width = logits.shape[1]
    indices = []
    for suppressed, rows in rows_by_tokens.items():
        tokens = np.frombuffer(suppressed, np.int64)
        indices.append(np.add.outer(np.array(rows) * width, tokens[tokens < width]).ravel())
    logits.view(-1).index_fill_(0, upload(np.concatenate(indices), logits.device), -math.inf)


def _add_biases(logits: Tensor, biases: list[LogitBias]) -> None:
    width = logits.shape[1]
    tokens = np.concatenate([bias.tokens for bias in biases])
    values = np.concatenate([bias.values for bias in biases])
    rows = np.repeat([bias.row for bias in biases], [len(bias.tokens) for bias in biases])
    has_logit = tokens < width
    indices = upload((rows * width + tokens)[has_logit], logits.device)
    logits.view(-1).index_add_(0, indices, upload(values[has_logit], logits.device))


def _apply_repetition_penalties(logits: Tensor, penalties: list[Penalty]) -> None:
    """Scale the logits of tokens already seen. A repeated token writes the same value again."""
    flat = logits.view(-1)
    indices, (strength,) = _occurrences(logits, penalties)
    seen = flat[indices]
    flat[indices] = torch.where(seen > 0, seen / strength, seen * strength)


def _apply_count_penalties(logits: Tensor, penalties: list[Penalty]) -> None:
    """Subtract the presence penalty once for a token, and the frequency penalty each time."""
    flat = logits.view(-1)
    indices, (presence, frequency) = _occurrences(logits, penalties)
    flat[indices] -= presence
    flat.index_add_(0, indices, -frequency)


def _occurrences(logits: Tensor, penalties: list[Penalty]) -> tuple[Tensor, Tensor]:
    """Return, for each token of each history, its index in the flat logits and its strengths."""
    device = logits.device
    width = logits.shape[1]
    tokens = upload(np.concatenate([penalty.history for penalty in penalties]), device)
    counts = upload(np.array([len(penalty.history) for penalty in penalties]), device)
    owners = torch.repeat_interleave(counts, output_size=len(tokens))
    row_starts = upload(np.array([penalty.row * width for penalty in penalties]), device)
    strengths = upload(np.array([penalty.strengths for penalty in penalties], np.float32), device)
    return row_starts[owners] + tokens.clamp(max=width - 1), strengths[owners].T


def _mask_by_grammar(logits: Tensor, constrained: dict[int, Constrained], backend: Backend) -> None:
    # Adapters may have vocabularies of their own, so masks differ in their number of words.
    by_words: dict[int, dict[int, Matcher]] = {}
    for row, each in constrained.items():
        matcher = cast(Matcher, each.matcher)
        if matcher.needs_mask:
            by_words.setdefault(matcher.words, {})[row] = matcher
    for words, group in by_words.items():
        drafts = [constrained[row].draft for row in group]
        rows = [row + ahead for row in group for ahead in range(1 + len(constrained[row].draft))]
        masks = torch.empty(len(rows), words, dtype=torch.int32, pin_memory=logits.is_cuda)
        fill_masks(list(group.values()), masks.numpy(), drafts)
        _apply_masks(logits, rows, masks, backend)


def _mask_by_list(logits: Tensor, allowed: dict[int, np.ndarray], backend: Backend) -> None:
    words = math.ceil(max(map(len, allowed.values())) / torch.int32.itemsize)
    masks = torch.empty(len(allowed), words, dtype=torch.int32, pin_memory=logits.is_cuda)
    for mask, bits in zip(masks.numpy().view(np.uint8), allowed.values(), strict=True):
        mask[: len(bits)] = bits
        mask[len(bits) :] = 0
    _apply_masks(logits, allowed.keys(), masks, backend)


def _apply_masks(logits: Tensor, rows: Iterable[int], masks: Tensor, backend: Backend) -> None:
    device_rows = upload(np.fromiter(rows, np.int32), logits.device)
    backend.mask(logits, device_rows, masks.to(logits.device, non_blocking=True))
