"""A layer of experts on a CPU: the tokens are grouped by expert, so that each expert's weights are
read once.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.functional import ACTIVATIONS
from manylora.kernels.interface import ExpertWeights, Routing, RoutingRule, SharedExpert, Weight
from manylora.kernels.table import Field, Resident


def route(logits: Tensor, rule: RoutingRule, bias: Tensor | None) -> Routing:
    logits = logits.float()
    scores = logits.sigmoid() if rule.sigmoid else logits.softmax(1)
    merits = scores if bias is None else scores + bias
    if rule.top_groups < rule.groups:
        grouped = merits.unflatten(1, (rule.groups, -1))
        group_merits = grouped.topk(2 if rule.sigmoid else 1).values.sum(2)
        worst = group_merits.topk(rule.groups - rule.top_groups, largest=False).indices
        worst = worst[:, :, None].expand(-1, -1, grouped.shape[2])
        merits = grouped.scatter(1, worst, -torch.inf).flatten(1)
    chosen = merits.topk(rule.top).indices
    shares = scores.gather(1, chosen)
    if rule.normalise:
        shares /= shares.sum(1, keepdim=True) + rule.eps
    return Routing(chosen, shares.mul_(rule.scale))


def mix(
    x: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    shared: SharedExpert | None,
    adapted: Sequence[tuple[Resident, slice]],
) -> Tensor:
    """`adapted` has the adapters that change experts, and their rows of x."""
    chosen = routing.experts.flatten().cpu().numpy()
    # So an adapter's pairs stay together within each expert's.
    order = np.argsort(chosen, kind="stable")
    tokens = order // weights.top
    counts = np.bincount(chosen, minlength=weights.count)
    groups = [(expert, count) for expert, count in enumerate(counts.tolist()) if count]
    # For each adapter, the experts that it uses and where its pairs lie among the sorted ones.
    keys = chosen[order].astype(np.int64) * len(x) + tokens
    firsts = np.arange(weights.count) * len(x)
    runs = []
    for adapter, rows in adapted:
        starts, stops = (
            np.searchsorted(keys, firsts + bound).tolist() for bound in (rows.start, rows.stop)
        )
        runs.append(
            (
                adapter,
                [
                    (e, slice(a, b))
                    for e, (a, b) in enumerate(zip(starts, stops, strict=True))
                    if a < b
                ],
            )
        )

    def project(
        inputs: Tensor, matrices: Sequence[Weight], biases: Tensor | None, site: int, parts: int
    ) -> Tensor:
        pieces = zip(groups, inputs.split([count for _, count in groups]), strict=True)
        y = torch.cat(
            [
                matrices[e].matmul(own, None if biases is None else biases[e])
                for (e, _), own in pieces
            ]
        )
        for adapter, used in runs:
            for part, target in enumerate(y.chunk(parts, 1), site):
                _add_lora(adapter, part, weights.count, used, inputs, target)
        return y

    parts = weights.up_parts
    y = project(
        x[torch.from_numpy(tokens)], weights.gate_up, weights.gate_up_bias, weights.site, parts
    )
    y = project(_activate(y, weights), weights.down, weights.down_bias, weights.site + parts, 1)
    y = y[torch.from_numpy(np.argsort(order))].view(len(x), weights.top, -1)
    out = torch.bmm(routing.shares[:, None], y.float())[:, 0]
    if shared and shared.logit:
        out.addcmul_(shared.output.total(), shared.logit.total().sigmoid())
    elif shared:
        out.add_(shared.output.total())
    return out.to(x.dtype)


def _activate(y: Tensor, weights: ExpertWeights) -> Tensor:
    if not weights.gated:
        return ACTIVATIONS[weights.activation](y)
    gate, up = y.chunk(2, 1)
    if weights.clamp is None:
        return ACTIVATIONS[weights.activation](gate).mul_(up)
    limit, steepness = weights.clamp
    gate = gate.clamp(max=limit)
    return gate * (gate * steepness).sigmoid() * (up.clamp(-limit, limit) + 1)


def _add_lora(
    adapter: Resident, site: int, experts: int, used: list[tuple[int, slice]], x: Tensor, y: Tensor
) -> None:
    index = adapter.tensor(site, Field.INDEX, experts, 3)
    if index is None:
        return
    entry = adapter.entry(site)
    slices = index.tolist()
    a = adapter.tensor(site, Field.A, entry[Field.COUNT], x.shape[1])
    b = adapter.tensor(site, Field.B, entry[Field.SIZE], y.shape[1])
    assert a is not None and b is not None
    for expert, rows in used:
        rank, a_row, b_row = slices[expert]
        if rank:
            y[rows].addmm_(x[rows].mm(a[a_row : a_row + rank].T), b[b_row : b_row + rank])
