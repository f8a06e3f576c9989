"""From logits to tokens. It keeps no state: the step before is committed, so each sequence's
history is known.
"""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import SamplingColumn
from manylora.protocol import Logprobs
from manylora.runner.backends.interface import Backend
from manylora.runner.copies import upload
from manylora.runner.tasks.logprobs import Report, by_mode
from manylora.scheduler.sequence import Sequence
from manylora.text.grammar import Matcher, fill_masks

_Rows = list[tuple[int, Sequence]]
_SETTINGS = attrgetter("temperature", "top_k", "top_p", "min_p")


def sample(
    logits: Tensor, sequences: list[Sequence], positions: np.ndarray, backend: Backend
) -> tuple[Tensor, Callable[[], dict[int, list[Logprobs]]]]:
    """The tokens, on the device, and a way to wait for their logprobs. Overwrites `logits`."""
    rows = [
        (row, sequence)
        for row, sequence in enumerate(sequences)
        if sequence.shapes_logits and not sequence.finished
    ]
    asking = [
        (row, each.sampling)
        for row, each in enumerate(sequences)
        if each.sampling.logprobs is not None
    ]
    suppressing = _by_suppressed_tokens(sequences)
    will_change = bool(rows or suppressing)
    reports = [Report(group, logits, will_change=will_change) for group in by_mode(asking)]
    if suppressing:
        _suppress(logits, suppressing)
    if rows:
        _bias(logits, rows)
        _penalise(logits, rows)
        _mask(logits, rows, backend)
    knobs = _knobs(sequences, positions)
    for report in reports:
        knobs[report.cut_rows, SamplingColumn.LOWEST] = 1
    tokens = backend.sample(logits, on_device := upload(knobs, logits.device))
    waits = [report.launch(logits, tokens, on_device, backend) for report in reports]
    return tokens, lambda: {row: [entry] for wait in waits for row, entry in wait()}


def _knobs(sequences: list[Sequence], positions: np.ndarray) -> np.ndarray:
    knobs = np.zeros((len(sequences), len(SamplingColumn)), np.float32)
    if rows := [row for row, sequence in enumerate(sequences) if sequence.sampling.temperature > 0]:
        drawn = [sequences[row] for row in rows]
        values = chain.from_iterable(map(_SETTINGS, [sequence.sampling for sequence in drawn]))
        knobs[rows, : SamplingColumn.DRAW] = np.fromiter(values, np.float32).reshape(len(rows), -1)
        # A draw depends on the seed and the position alone, whatever else is in the batch.
        seeds = _mix(np.array([sequence.seed for sequence in drawn], np.uint64))
        knobs[rows, SamplingColumn.DRAW] = (
            _mix(seeds + positions[rows].astype(np.uint64)) >> 40
        ) / 2**24
    return knobs


def _mix(x: np.ndarray) -> np.ndarray:
    """The output function of the SplitMix64 generator."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def _by_suppressed_tokens(sequences: list[Sequence]) -> dict[bytes, list[int]]:
    groups: dict[bytes, list[int]] = {}
    for row, sequence in enumerate(sequences):
        if sequence.suppressed:
            groups.setdefault(sequence.suppressed, []).append(row)
    return groups


def _suppress(logits: Tensor, groups: dict[bytes, list[int]]) -> None:
    """A model may suppress tokens in every request, so this takes one launch for the whole batch."""
    width = logits.shape[1]
    places = []
    for suppressed, rows in groups.items():
        tokens = np.frombuffer(suppressed, np.int64)
        places.append(np.add.outer(np.array(rows) * width, tokens[tokens < width]).ravel())
    logits.view(-1).index_fill_(0, upload(np.concatenate(places), logits.device), -math.inf)


def _bias(logits: Tensor, rows: _Rows) -> None:
    width = logits.shape[1]
    if entries := [(row, *entry) for row, each in rows for entry in _biases(each)]:
        owners, lists, values = zip(*entries, strict=True)
        tokens = np.concatenate(lists)
        places, inside = (
            np.repeat(owners, [len(each) for each in lists]) * width + tokens,
            tokens < width,
        )
        logits.view(-1).index_add_(
            0,
            upload(places[inside], logits.device),
            upload(np.concatenate(values)[inside], logits.device),
        )


def _biases(sequence: Sequence) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Tokens, and what to add to their logits."""
    sampling, tokens = sequence.sampling, sequence.tokens
    generated = len(tokens) - sequence.prompt_length
    if sampling.logit_bias:
        yield sequence.logit_bias
    if generated < sampling.min_tokens and sampling.stop_token_ids:
        yield _ban(sequence.stop_tokens)
    if completing := [word[-1] for word in sampling.bad_words if _follows(word, tokens, generated)]:
        yield _ban(np.array(completing))


def _follows(word: tuple[int, ...], tokens: array, generated: int) -> bool:
    """Whether the generated tokens end with all of the word but its last token."""
    before = len(word) - 1
    return not before or (
        before <= generated and tokens[-1] == word[-2] and tuple(tokens[-before:]) == word[:-1]
    )


def _ban(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return tokens, np.full(len(tokens), -np.inf, np.float32)


def _penalise(logits: Tensor, rows: _Rows) -> None:
    flat, width = logits.view(-1), logits.shape[1]

    def occurrences(chosen: list[tuple[int, Sequence, int, Any]]) -> tuple[Tensor, Tensor]:
        """For each token of each history, its place in the logits and its row's penalties."""
        histories = [
            np.array(sequence.tokens[start:], np.int32) for _, sequence, start, _ in chosen
        ]
        tokens = upload(np.concatenate(histories), logits.device)
        counts = upload(np.array([len(history) for history in histories]), logits.device)
        owner = torch.repeat_interleave(counts, output_size=len(tokens))
        starts = upload(np.array([row * width for row, *_ in chosen]), logits.device)
        penalties = upload(
            np.array([penalties for *_, penalties in chosen], np.float32), logits.device
        )
        return starts[owner] + tokens.clamp(max=width - 1), penalties[owner].T

    # A repeated token writes the same value again, so only the frequency penalty counts it twice.
    if repeating := [
        (row, s, 0, (p,)) for row, s in rows if (p := s.sampling.repetition_penalty) != 1
    ]:
        places, (penalty,) = occurrences(repeating)
        seen = flat[places]
        flat[places] = torch.where(seen > 0, seen / penalty, seen * penalty)
    counted = [
        (row, s, s.prompt_length, (s.sampling.presence_penalty, s.sampling.frequency_penalty))
        for row, s in rows
    ]
    if counted := [entry for entry in counted if any(entry[3])]:
        places, (presence, frequency) = occurrences(counted)
        flat[places] -= presence
        flat.index_add_(0, places, -frequency)


def _mask(logits: Tensor, rows: _Rows, backend: Backend) -> None:
    """Keep only what a grammar and a list of allowed tokens permit."""

    def apply(chosen: Iterable[int], masks: Tensor) -> None:
        places = upload(np.fromiter(chosen, np.int32), logits.device)
        backend.mask(logits, places, masks.to(logits.device, non_blocking=True))

    staged = partial(torch.empty, dtype=torch.int32, pin_memory=logits.is_cuda)
    by_words: dict[int, dict[int, Matcher]] = {}  # adapters may have vocabularies of their own
    for row, sequence in rows:
        matcher = cast(Matcher | None, sequence.matcher)
        if matcher and matcher.needs_mask:
            by_words.setdefault(matcher.words, {})[row] = matcher
    for words, matchers in by_words.items():
        fill_masks(list(matchers.values()), (masks := staged(len(matchers), words)).numpy())
        apply(matchers, masks)
    if lists := {
        row: each.allowed_tokens
        for row, each in rows
        if each.sampling.allowed_token_ids is not None
    }:
        masks = staged(len(lists), math.ceil(max(map(len, lists.values())) / 4))
        for mask, listed in zip(masks.numpy().view(np.uint8), lists.values(), strict=True):
            mask[: len(listed)], mask[len(listed) :] = listed, 0
        apply(lists, masks)
