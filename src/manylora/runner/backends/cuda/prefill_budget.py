"""How much of a prompt a step may take while streams wait for their next token."""

from itertools import pairwise
from statistics import median

import torch

from manylora.runner.backends.cuda.steps import Steps
from manylora.scheduler.plan import PrefillBudget

_SECONDS = 0.05
"""At the rate of a bare product on a cool card.

Adapters, norms and the streams' own tokens nearly double it.
"""
_ATTENTION_COST = 2
"""The paged kernel multiplies at half that rate, in a step whose last wave of tiles leaves the GPU
partly idle.
"""
_FEWEST_TOKENS = 512
_SIDE, _PRODUCTS = 4096, 16


def measure_prefill_budget(steps: Steps) -> PrefillBudget:
    square = steps.workspace.arena.new_empty(_SIDE, _SIDE).normal_()
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(_PRODUCTS)]
    for end in ends:
        torch.mm(square, square)
        end.record()
    ends[-1].synchronize()
    # The median, since another process on the card may hold up a few of them, and this figure is
    # kept for good.
    per_second = _SIDE**3 / (
        median(before.elapsed_time(end) for before, end in pairwise(ends)) / 1000
    )
    per_token = steps.weights_per_token
    per_key = (
        2
        * _ATTENTION_COST
        * sum(each.heads * each.head_size for each in steps.attentions if each.window is None)
    )
    return PrefillBudget(
        max(_SECONDS * per_second / per_token, _FEWEST_TOKENS),
        per_token / per_key if per_key else 2**30,
    )
