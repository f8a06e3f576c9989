"""How much of a prompt a step may take while streams wait for their next token."""

from itertools import pairwise
from statistics import median

import torch

from manylora.runner.backends.cuda.steps import Steps
from manylora.scheduler.plan import PrefillBudget

_SECONDS = 0.05
"""The time for a step's prefill, at the rate of a bare matmul on a cool card.

Adapters, norms and the streams' own tokens nearly double it.
"""
_ATTENTION_COST = 2
"""Paged attention multiplies at half that rate, as its last wave of tiles leaves SMs idle."""
_FEWEST_TOKENS = 512
"""A prompt advances by at least this much, however slow the card."""
_MATRIX_SIDE = 4096
_NUM_MATMULS = 16


def measure_prefill_budget(steps: Steps) -> PrefillBudget:
    """Time the card, and work out the budget from the multiplications that a token takes."""
    per_token = steps.weights_per_token
    tokens = max(_SECONDS * _multiplications_per_second(steps) / per_token, _FEWEST_TOKENS)
    per_key = _ATTENTION_COST * sum(each.multiplications_per_key for each in steps.mixers.values())
    if not per_key:
        return PrefillBudget(tokens, context=2**30)  # late tokens cost no more than early ones
    return PrefillBudget(tokens, context=per_token / per_key)


def _multiplications_per_second(steps: Steps) -> float:
    square = steps.workspace.arena.new_empty(_MATRIX_SIDE, _MATRIX_SIDE).normal_()
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(_NUM_MATMULS)]
    for end in ends:
        torch.mm(square, square)
        end.record()
    ends[-1].synchronize()
    # The median, since another process on the card may hold up a few of them, and this figure is
    # kept for good.
    milliseconds = median(before.elapsed_time(end) for before, end in pairwise(ends))
    return _MATRIX_SIDE**3 / (milliseconds / 1000)
