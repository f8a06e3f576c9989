"""Gathers what the sampler needs to know about a step's sequences, as arrays and plain data.

A `row` here is a row of the step's logits: one for each ending span, and one for each draft token.
"""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from manylora.protocol import Sampling
from manylora.scheduler.sequence import Sequence, TokenConstraint
from manylora.scheduler.step import ScheduledStep

_GREEDY = (0.0, 0.0, 0.0, 0.0)


class LogitBias(NamedTuple):
    """Values to add to some of a row's logits."""

    row: int
    tokens: np.ndarray
    values: np.ndarray


class Constrained(NamedTuple):
    """A grammar that masks one row, and a further row after each of the draft tokens."""

    matcher: TokenConstraint
    draft: list[int]


class Penalty(NamedTuple):
    """The tokens that a row is penalised for repeating, and by how much."""

    row: int
    history: np.ndarray
    strengths: tuple[float, ...]


@dataclass(slots=True)
class SamplingInputs:
    """How to sample each row of a step's logits. A feature lists only the rows that use it."""

    settings: np.ndarray
    """Each row's temperature, top_k, top_p and min_p. All four are 0 in a greedy row."""
    seeds: np.ndarray
    positions: np.ndarray
    """The position of the token that each row samples."""
    logprobs: list[tuple[int, Sampling]] = field(default_factory=list)
    """The rows that report logprobs, with their requests' settings."""
    suppressed: dict[bytes, list[int]] = field(default_factory=dict)
    """For each list of suppressed tokens, as int64, the rows that have it."""
    biases: list[LogitBias] = field(default_factory=list)
    """From `logit_bias`, `min_tokens` and `bad_words`."""
    repetition_penalties: list[Penalty] = field(default_factory=list)
    count_penalties: list[Penalty] = field(default_factory=list)
    """Their strengths are the presence penalty and the frequency penalty."""
    matchers: dict[int, Constrained] = field(default_factory=dict)
    """Grammars by row. They write their masks straight into the sampler's pinned memory."""
    allowed_tokens: dict[int, np.ndarray] = field(default_factory=dict)
    """By row, one bit for each token, as far as the last that is allowed."""

    @property
    def changes_logits(self) -> bool:
        """Whether any logit may be changed before the draw."""
        return bool(
            self.suppressed
            or self.biases
            or self.repetition_penalties
            or self.count_penalties
            or self.matchers
            or self.allowed_tokens
        )


class SamplingTable:
    """The running sequences' sampling settings, written once when a sequence starts.

    It knows which sequences use each feature, so a step pays nothing for one that none uses.
    """

    def __init__(self, rows: int) -> None:
        self._settings = np.zeros((rows, len(_GREEDY)), np.float32)
        self._seeds = np.zeros(rows, np.uint64)
        self._with_logprobs: set[Sequence] = set()
        # Bytes keep their hash, so rows are grouped by them cheaply.
        self._suppressed: dict[Sequence, bytes] = {}
        self._rules: dict[Sequence, _LogitRules] = {}

    def add(self, sequence: Sequence) -> None:
        """Record a sequence that has just been given a row."""
        sampling = sequence.sampling
        settings = _GREEDY
        if sampling.temperature > 0:
            settings = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        self._settings[sequence.row] = settings
        self._seeds[sequence.row] = sequence.seed
        if sampling.logprobs is not None:
            self._with_logprobs.add(sequence)
        if sampling.suppressed_tokens:
            self._suppressed[sequence] = array("q", sampling.suppressed_tokens).tobytes()
        if _has_logit_rules(sampling):
            self._rules[sequence] = _LogitRules(sampling)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that has stopped running. A step in flight may still sample its row."""
        self._with_logprobs.discard(sequence)
        self._suppressed.pop(sequence, None)
        self._rules.pop(sequence, None)

    def gather(self, step: ScheduledStep) -> SamplingInputs:
        """Return a step's inputs. The step before must be committed, and no later one planned."""
        plan = step.plan
        table_rows = plan.rows[plan.ending]
        positions = (plan.starts + plan.counts)[plan.ending]
        owners = step.ending
        if plan.verifies:
            spans = np.repeat(plan.ending, plan.counts)
            table_rows = plan.rows[spans]
            first_rows = np.cumsum(plan.counts) - plan.counts
            positions = np.arange(len(spans)) + (plan.starts + 1 - first_rows)[spans]
            owners = [step.ending[span] for span in spans]
        inputs = SamplingInputs(
            settings=self._settings.take(table_rows, axis=0),
            seeds=self._seeds[table_rows],
            positions=positions,
        )
        if self._with_logprobs:
            for row, sequence in enumerate(owners):
                if sequence in self._with_logprobs:
                    inputs.logprobs.append((row, sequence.sampling))
        if self._suppressed:
            for row, sequence in enumerate(owners):
                if sequence in self._suppressed:
                    inputs.suppressed.setdefault(self._suppressed[sequence], []).append(row)
        if self._rules:
            row = 0
            for sequence in step.ending:
                draft = step.drafts.tokens.get(sequence, [])
                if sequence in self._rules:
                    self._rules[sequence].add_to(inputs, row, sequence, draft)
                row += 1 + len(draft)
        return inputs


def _has_logit_rules(sampling: Sampling) -> bool:
    return bool(
        sampling.reads_history
        or sampling.logit_bias
        or sampling.grammar
        or sampling.allowed_token_ids is not None
    )


class _LogitRules:
    """One request's biases, penalties and masks.

    Lists that may be as long as the vocabulary become arrays once, not at every step.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._biased_tokens = np.fromiter(sampling.logit_bias, np.int64)
        self._bias_values = np.fromiter(sampling.logit_bias.values(), np.float32)
        self._stop_tokens = np.fromiter(sampling.stop_token_ids, np.int64)
        self._allowed_bits: np.ndarray | None = None
        if sampling.allowed_token_ids is not None:
            is_allowed = np.bincount(np.array(sampling.allowed_token_ids, np.int64)) > 0
            self._allowed_bits = np.packbits(is_allowed, bitorder="little")

    def add_to(
        self, inputs: SamplingInputs, row: int, sequence: Sequence, draft: list[int]
    ) -> None:
        """Add what applies to the sequence's next token, and to the one after each draft token."""
        if sequence.matcher:
            inputs.matchers[row] = Constrained(sequence.matcher, draft)
        tokens = sequence.tokens
        self._add_row(inputs, row, sequence, tokens)
        for later_row, token in enumerate(draft, row + 1):
            tokens = tokens + array("I", [token])
            self._add_row(inputs, later_row, sequence, tokens)

    def _add_row(self, inputs: SamplingInputs, row: int, sequence: Sequence, tokens: array) -> None:
        sampling = sequence.sampling
        num_generated = len(tokens) - sequence.num_prompt_tokens

        if sampling.logit_bias:
            inputs.biases.append(LogitBias(row, self._biased_tokens, self._bias_values))
        if num_generated < sampling.min_tokens and sampling.stop_token_ids:
            inputs.biases.append(_ban(row, self._stop_tokens))
        if sampling.bad_words:
            words = [word for word in sampling.bad_words if _is_due(word, tokens, num_generated)]
            if words:
                inputs.biases.append(_ban(row, np.array([word[-1] for word in words])))

        if sampling.repetition_penalty != 1:
            history = np.array(tokens, np.int32)
            inputs.repetition_penalties.append(
                Penalty(row, history, (sampling.repetition_penalty,))
            )
        if sampling.presence_penalty or sampling.frequency_penalty:
            history = np.array(tokens[sequence.num_prompt_tokens :], np.int32)
            strengths = (sampling.presence_penalty, sampling.frequency_penalty)
            inputs.count_penalties.append(Penalty(row, history, strengths))

        if self._allowed_bits is not None:
            inputs.allowed_tokens[row] = self._allowed_bits


def _is_due(word: tuple[int, ...], tokens: array, num_generated: int) -> bool:
    """Return whether the generated tokens end with all of the word but its last token."""
    num_before = len(word) - 1
    if num_before == 0:
        return True
    if num_before > num_generated or tokens[-1] != word[-2]:
        return False
    return tuple(tokens[-num_before:]) == word[:-1]


def _ban(row: int, tokens: np.ndarray) -> LogitBias:
    return LogitBias(row, tokens, np.full(len(tokens), -np.inf, np.float32))
