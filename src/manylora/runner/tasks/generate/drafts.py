"""The runner's part of speculation: which drafts stood, and the draft head's next guesses."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import Spans
from manylora.models.drafting.head import DraftHead
from manylora.runner.backends.interface import Backend, RowState, select_rows
from manylora.runner.copies import download, upload
from manylora.scheduler.plan import LAST_SAMPLED, Limits, Plan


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
        self._rows = rows
        self._add_lora = backend.head_lora()
        self._guesser = backend.start_beside(head, rows, limits, arena)
        self._filler = None
        if head.has_cache:
            self._filler = backend.start_beside(head.filler(), rows, limits, arena)

    def fill(self, plan: Plan, spans: Spans, hidden: Tensor, sampled: np.ndarray | None) -> None:
        """Write the head's cache for the step's tokens. Only a step with drafts needs `sampled`."""
        if self._filler is None:
            return
        if plan.verifies and sampled is not None:
            next_tokens = sampled.clip(min=0)
        else:
            next_tokens = np.roll(plan.token_ids, -1)
            next_tokens[spans.bounds[1:] - 1] = plan.following_tokens
        self._head.states.put(hidden)
        self._filler.run(_as_text(plan, spans), next_tokens, None, None)

    def guess(
        self, plan: Plan, spans: Spans, hidden: Tensor, sampled: np.ndarray, runs: list[range]
    ) -> Callable[[], np.ndarray]:
        """Launch each span's guesses after the tokens that stood. Every span must end."""
        last_rows = np.array([run[-1] for run in runs])
        ones = np.ones_like(spans.counts)
        last = replace(_as_text(plan, spans), starts=spans.positions[last_rows], counts=ones)
        rows = upload(plan.rows, hidden.device)
        token_ids = sampled[last_rows].clip(min=0)
        states = select_rows(hidden, last_rows)
        guesses = []
        for step in range(plan.num_head_drafts):
            self._head.states.put(states)
            out = self._guesser.run(self._head.spans(last, step), token_ids, None, None)
            logits, states = self._head.finish(out, spans.groups, self._add_lora)
            guesses.append(logits.argmax(1).int())
            self._rows.last_sampled[rows] = guesses[-1]
            token_ids = np.full_like(token_ids, LAST_SAMPLED)
        return download(torch.stack(guesses, 1))


def _as_text(plan: Plan, spans: Spans) -> Spans:
    """A head takes an image's placeholders for text. That can cost guesses, but no answer."""
    shifts = None
    if any(plan.rotary_shifts.values()):
        shifts = np.array([plan.rotary_shifts.get(row, 0) for row in plan.rows.tolist()])
    return Spans(spans.rows, spans.starts, spans.counts, spans.groups, shifts)
