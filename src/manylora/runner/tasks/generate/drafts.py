"""The runner's part of speculation: which drafts stood, and the draft head's next guesses."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import Spans
from manylora.models.drafting.head import DraftHead
from manylora.runner.backends.interface import Backend, RowState
from manylora.runner.copies import download, upload
from manylora.scheduler.plan import Limits, Plan


def accepted_rows(plan: Plan, sampled: np.ndarray) -> list[range]:
    """Return each ending span's rows of logits whose tokens stand: up to the first wrong draft."""
    if not plan.verifies:
        return [range(row, row + 1) for row in range(len(sampled))]
    is_right = (sampled[:-1] == plan.token_ids[1:]).tolist()
    runs = []
    for first, stop in pairwise([0, *plan.counts.cumsum().tolist()]):
        last = first
        while last + 1 < stop and is_right[last]:
            last += 1
        runs.append(range(first, last + 1))
    return runs


class HeadRunner:
    """Runs a draft head after a step's sampling. `hidden` has the states of all its tokens."""

    def __init__(
        self, head: DraftHead, backend: Backend, rows: RowState, limits: Limits, arena: Tensor
    ) -> None:
        self._head = head
        self._add_lora = backend.head_lora()
        self._guesser = backend.start_beside(head, rows, limits, arena)
        self._filler = None
        if head.has_cache:
            self._filler = backend.start_beside(head.filler(), rows, limits, arena)

    def fill(self, plan: Plan, spans: Spans, hidden: Tensor, sampled: Tensor | None) -> None:
        """Write the head's cache for the step's tokens. `sampled` has a token for each logit."""
        if self._filler is None:
            return
        if sampled is not None and len(sampled) == len(hidden):
            next_tokens = sampled
        else:
            last_tokens = spans.bounds[1:] - 1
            known = np.roll(plan.token_ids, -1)
            known[last_tokens] = plan.following_tokens
            next_tokens = upload(known, hidden.device)
            if sampled is not None:
                next_tokens[upload(last_tokens[plan.ending], hidden.device)] = sampled
        self._run(self._filler, _as_text(plan, spans), next_tokens, hidden)

    def guess(
        self, plan: Plan, spans: Spans, hidden: Tensor, sampled: Tensor, runs: list[range]
    ) -> Callable[[], np.ndarray]:
        """Launch each span's guesses after the tokens that stood. Every span must end."""
        last_rows = np.array([run[-1] for run in runs])
        ones = np.ones_like(spans.counts)
        last = replace(_as_text(plan, spans), starts=spans.positions[last_rows], counts=ones)
        indices = upload(last_rows, hidden.device)
        tokens = sampled.index_select(0, indices)
        states = hidden.index_select(0, indices)
        guesses = []
        for step in range(plan.num_head_drafts):
            out = self._run(self._guesser, self._head.spans(last, step), tokens, states)
            logits, states = self._head.finish(out, spans.groups, self._add_lora)
            tokens = logits.argmax(1)
            guesses.append(tokens)
        return download(torch.stack(guesses, 1))

    def _run(self, backend: Backend, spans: Spans, tokens: Tensor, states: Tensor) -> Tensor:
        self._head.tokens.put(tokens)
        self._head.states.put(states)
        return backend.run(spans, np.zeros(len(tokens), np.int32), None, None)


def _as_text(plan: Plan, spans: Spans) -> Spans:
    """A head takes an image's placeholders for text. That can cost guesses, but no answer."""
    shifts = None
    if any(plan.rotary_shifts.values()):
        shifts = np.array([plan.rotary_shifts.get(row, 0) for row in plan.rows.tolist()])
    return Spans(spans.rows, spans.starts, spans.counts, spans.groups, shifts)
