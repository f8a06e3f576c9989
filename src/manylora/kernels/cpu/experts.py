"""A layer of experts on a CPU: the tokens are grouped by expert, so that each expert's weights are
read once.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.cpu.lora import add_lora, list_adapters, list_sites
from manylora.kernels.interface import (
    Activation,
    ExpertWeights,
    Routing,
    RoutingRule,
    SharedExpert,
    Weight,
)
from manylora.kernels.native.record import Record
from manylora.kernels.table import Resident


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
    activate: Callable[[Tensor, Activation, bool], Tensor],
) -> Tensor:
    """`adapted` has the adapters that change experts, and their rows of x."""
    chosen = routing.experts.flatten().cpu().numpy()
    # So an adapter's pairs stay together within each expert's.
    order = np.argsort(chosen, kind="stable")
    tokens = order // weights.top
    counts = np.bincount(chosen, minlength=weights.count)
    groups = [(expert, count) for expert, count in enumerate(counts.tolist()) if count]
    adapters = _list_runs(adapted, chosen[order], tokens)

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
        if adapters:
            add_lora(inputs, y, adapters, list_sites(site, (y.shape[1] // parts,) * parts))
        return y

    parts = weights.up_parts
    y = project(
        x[torch.from_numpy(tokens)], weights.gate_up, weights.gate_up_bias, weights.site, parts
    )
    if weights.clamp is None:
        y = activate(y, weights.activation, weights.gated)
    else:
        y = _clamped(y, *weights.clamp)
    y = project(y, weights.down, weights.down_bias, weights.site + parts, 1)
    y = y[torch.from_numpy(np.argsort(order))].view(len(x), weights.top, -1)
    out = torch.bmm(routing.shares[:, None], y.float())[:, 0]
    if shared and shared.logit:
        out.addcmul_(shared.output.total(), shared.logit.total().sigmoid())
    elif shared:
        out.add_(shared.output.total())
    return out.to(x.dtype)


def _list_runs(
    adapted: Sequence[tuple[Resident, slice]], experts: np.ndarray, tokens: np.ndarray
) -> Record | None:
    """List the runs of sorted pairs that share an adapter and an expert."""
    runs = []
    for adapter, rows in adapted:
        own = np.flatnonzero((tokens >= rows.start) & (tokens < rows.stop))
        used, firsts, counts = np.unique(experts[own], return_index=True, return_counts=True)
        for expert, first, count in np.stack([used, own[firsts], counts], 1).tolist():
            runs.append((adapter, slice(first, first + count), expert))
    rank = max((adapter.layout.expert_rank for adapter, _ in adapted), default=0)
    return list_adapters(runs, rank)


def _clamped(y: Tensor, limit: float, steepness: float) -> Tensor:
    gate, up = y.chunk(2, 1)
    gate = gate.clamp(max=limit)
    return gate * (gate * steepness).sigmoid() * (up.clamp(-limit, limit) + 1)
