"""Whether a packed B bears out the order in which its columns are taken to hold the experts.

One expert's columns get their gradients from the same tokens, so training makes them more alike
than the columns of different experts.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_MATRICES = 12
_MAX_GROUPS = 32
_MAX_MEMBERS = 16
_MIN_PAIRS = 8
_COPY = 0.95
"""Columns that are more alike are copies, as of a factor that the experts shared in training."""
_MIN_RATIO = 1.25
_MIN_STANDARD_ERRORS = 4


def contradicts(matrices: Sequence[Tensor], experts: int, rank_major: bool) -> bool:
    """True if the other order clearly groups like columns. Each B is [outputs, rank * experts]."""
    step = math.ceil(len(matrices) / _MAX_MATRICES)
    generator = torch.Generator().manual_seed(0)
    by_rank = []
    by_expert = []
    by_chance = []
    for b in matrices[::step]:
        columns = torch.arange(b.shape[1])
        shuffled = torch.randperm(b.shape[1], generator=generator)
        by_rank.append(_likeness(b, columns.view(-1, experts).T))
        by_expert.append(_likeness(b, columns.view(experts, -1)))
        by_chance.append(_likeness(b, shuffled.view(experts, -1)))
    if rank_major:
        assumed = torch.cat(by_rank)
        other = torch.cat(by_expert)
    else:
        assumed = torch.cat(by_expert)
        other = torch.cat(by_rank)
    # An optimizer may keep an expert's columns orthogonal, so beating the assumed order is not
    # enough.
    return _clearly_above(other, assumed) and _clearly_above(other, torch.cat(by_chance))


def _likeness(b: Tensor, groups: Tensor) -> Tensor:
    """The absolute cosine of each pair of trained columns within a group."""
    groups = groups[:_MAX_GROUPS, :_MAX_MEMBERS]
    columns = F.normalize(b.T[groups].float(), dim=2, eps=1e-30)
    first, second = torch.triu_indices(groups.shape[1], groups.shape[1], 1)
    cosines = (columns @ columns.mT)[:, first, second].abs().flatten()
    return cosines[(cosines > 0) & (cosines < _COPY)]


def _clearly_above(high: Tensor, low: Tensor) -> bool:
    if min(len(high), len(low)) < _MIN_PAIRS:
        return False
    standard_error = (high.var() / len(high) + low.var() / len(low)).sqrt()
    is_large = high.mean() > _MIN_RATIO * low.mean()
    is_certain = high.mean() - low.mean() > _MIN_STANDARD_ERRORS * standard_error
    return bool(is_large and is_certain)
