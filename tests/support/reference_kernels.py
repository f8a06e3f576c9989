"""Each operation by its definition, one span at a time.

The CPU's kernels and the Triton ones are compared with it.
"""

import torch
import torch.nn.functional as F

from manylora.kernels.interface import LinearOutput, Routing
from manylora.kernels.table import Field

ACTIVATIONS = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * (1 + (x / 2**0.5).erf()) / 2,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
}


def _or(tensor, default):
    return default if tensor is None else tensor


def _slots(weights, row, positions):
    positions = positions.to(weights.page_table.device)
    return weights.page_table[row, positions // 16] * 16 + positions % 16


class ReferenceKernels:
    def __init__(self, spans):
        self.spans = spans
        self.adapted = [
            (a, slice(*spans.bounds[[first, stop]])) for a, first, stop in spans.groups if a
        ]

    def embed(self, ids, weights):
        table, site, width = weights.weight, weights.site, weights.weight.shape[1]
        out = table.new_zeros(len(ids), width)
        for token, word in enumerate(ids.tolist()):
            if 0 <= word - weights.first < len(table):
                out[token] = table[word - weights.first]
        for adapter, rows in self.adapted:
            size, count, rank = (
                adapter.entry(site)[field] for field in (Field.SIZE, Field.COUNT, Field.RANK)
            )
            for token, word in enumerate(ids[rows].tolist(), rows.start):
                if count and (row := adapter.tensor(site, Field.INDEX, size)[word]) >= 0:
                    out[token] = (
                        adapter.tensor(site, Field.ROWS, count, width)[row] * weights.adds_adapter
                    )
                out[token] *= _or(adapter.tensor(site, Field.SCALE, width), 1)
                if rank and weights.adds_adapter:
                    a, b = (
                        adapter.tensor(site, Field.A, size, rank),
                        adapter.tensor(site, Field.B, rank, width),
                    )
                    out[token] += a[word] @ b
        return out * weights.multiplier

    def linear(self, x, weights):
        y = x @ weights.weight.dense().T + _or(weights.bias, 0)
        for adapter, rows in self.adapted:
            for site, part in enumerate(y[rows].split(weights.widths, 1), weights.site):
                width, rank = part.shape[1], adapter.entry(site)[Field.RANK]
                part *= _or(adapter.tensor(site, Field.SCALE, width), 1)
                part += _or(adapter.tensor(site, Field.BIAS, width), 0)
                if rank:
                    a, b = (
                        adapter.tensor(site, Field.A, rank, x.shape[1]),
                        adapter.tensor(site, Field.B, rank, width),
                    )
                    part += x[rows] @ a.T @ b
        return LinearOutput(y)

    def norm(self, x, residual, weights, keep):
        total = x.total() + _or(residual, 0)
        centered = total - total.mean(-1, keepdim=True) if weights.centered else total
        unit = centered / (centered.square().mean(-1, keepdim=True) + weights.eps).sqrt()
        out = unit * weights.weight + _or(weights.bias, 0)
        for adapter, rows in self.adapted:
            if (weight := adapter.tensor(weights.site, Field.SCALE, total.shape[-1])) is not None:
                out[rows] = unit[rows] * weight + _or(
                    adapter.tensor(weights.site, Field.BIAS, total.shape[-1]), 0
                )
        return out, total

    def norm_onto(self, x, residual, weights, scale):
        return (self.norm(x, None, weights, False)[0] + residual) * _or(scale, 1)

    def activate(self, x, activation, gated, times=None):
        gate, up = x.total().chunk(2, 1) if gated else (x.total(), 1)
        return ACTIVATIONS[activation](gate) * up * _or(times, 1)

    def route(self, logits, rule, bias):
        scores = logits.total().sigmoid() if rule.sigmoid else logits.total().softmax(1)
        merits = scores + _or(bias, 0)
        for groups in merits.unflatten(1, (rule.groups, -1)):
            ranked = groups.sort(descending=True).values[:, : 1 + rule.sigmoid].sum(1)
            groups[ranked.argsort(descending=True)[rule.top_groups :]] = -torch.inf
        chosen = merits.topk(rule.top).indices
        shares = scores.gather(1, chosen)
        if rule.normalise:
            shares = shares / (shares.sum(1, keepdim=True) + rule.eps)
        return Routing(chosen, shares * rule.scale)

    def experts(self, x, routing, weights, run_shared):
        shared = run_shared() if run_shared else None
        out = shared.output.total().clone() if shared else torch.zeros_like(x)
        if shared and shared.logit:
            out *= shared.logit.total().sigmoid()
        for expert in range(weights.count):
            y = x @ weights.gate_up[expert].T + (
                0 if weights.gate_up_bias is None else weights.gate_up_bias[expert]
            )
            parts = [
                part + self._update(x, part, weights, n, expert)
                for n, part in enumerate(y.chunk(weights.up_parts, 1))
            ]
            gate, up = parts if weights.gated else (parts[0], 1)
            inner = ACTIVATIONS[weights.activation](gate) * up
            if weights.clamp:
                limit, steepness = weights.clamp
                gate = gate.clamp(max=limit)
                inner = (up.clamp(-limit, limit) + 1) * gate * (steepness * gate).sigmoid()
            y = inner @ weights.down[expert].T + (
                0 if weights.down_bias is None else weights.down_bias[expert]
            )
            share = (routing.shares * (routing.experts == expert)).sum(1, keepdim=True)
            out += share * (y + self._update(inner, y, weights, len(parts), expert))
        return out

    def _update(self, x, y, weights, part, expert):
        update, site = torch.zeros_like(y), weights.site + part
        for adapter, rows in self.adapted:
            if (entry := adapter.entry(site))[Field.RANK]:
                rank, a_row, b_row = adapter.tensor(site, Field.INDEX, weights.count, 3)[
                    expert
                ].tolist()
                a = adapter.tensor(site, Field.A, entry[Field.COUNT], x.shape[1])[
                    a_row : a_row + rank
                ]
                b = adapter.tensor(site, Field.B, entry[Field.SIZE], y.shape[1])[
                    b_row : b_row + rank
                ]
                update[rows] = x[rows] @ a.T @ b
        return update

    def store(self, qkv, weights):
        query, gate, key, value = self._parts(qkv.total().clone(), weights)
        query, key = (
            self._prepare(query, weights.query_norm, weights),
            self._prepare(key, weights.key_norm, weights),
        )
        if weights.query_gain is not None:
            query = query * weights.query_gain[self.spans.positions, None, None]
        if weights.norms_values:
            value = value / (value.square().mean(-1, keepdim=True) + weights.key_norm.eps).sqrt()
        for row, start, tokens in (
            self._spans() if weights.cache is not None and weights.stores else ()
        ):
            slots = _slots(weights, row, torch.arange(start, start + len(key[tokens])))
            weights.cache[:, slots] = torch.stack([key[tokens], value[tokens]])
        return torch.cat(
            [torch.cat([query, gate], 2).flatten(1), key.flatten(1), value.flatten(1)], 1
        )

    def attend(self, heads, weights):
        query, gate, key, value = self._parts(heads, weights)
        parts = []
        for row, start, tokens in self._spans():
            oldest = max(start - _or(weights.window, start), 0)
            positions = torch.arange(oldest, start + len(query[tokens]), device=query.device)
            if weights.cache is None:
                context = torch.stack([key[tokens], value[tokens]])
            else:
                context = weights.cache[:, _slots(weights, row, positions)]
            keys, values = context.repeat_interleave(weights.heads // weights.kv_heads, 2)
            scores = torch.einsum("qhd,khd->hqk", query[tokens], keys) * weights.scale
            if weights.soft_cap:
                scores = (scores / weights.soft_cap).tanh() * weights.soft_cap
            distance = positions[start - oldest :, None] - positions
            window = _or(weights.window, len(positions))
            ahead = 0 if weights.causal else window
            if weights.two_way_images:
                ahead = (self.spans.last_keys - self.spans.positions)[tokens, None]
                ahead = torch.from_numpy(ahead).to(query.device)
            hidden = (distance > window) | (-distance > ahead)
            sinks = _or(weights.sinks, scores.new_full((weights.heads,), -torch.inf))[:, None, None]
            scores = torch.cat(
                [scores.masked_fill(hidden, -torch.inf), sinks.expand(-1, len(distance), 1)], 2
            )
            parts.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], values))
        return (torch.cat(parts) * (gate.sigmoid() if weights.gated else 1)).flatten(1)

    def recur(self, x, weights):
        """From a zero state, token by token."""
        heads, keys, values = (
            weights.heads,
            weights.key_heads * weights.key_size,
            weights.heads * weights.value_size,
        )
        inputs, gate, write, time = x.total().split([2 * keys + values, values, heads, heads], 1)
        out, taps = [], weights.convolution
        for _, _, tokens in self._spans():
            mixed = F.silu(
                F.conv1d(
                    F.pad(inputs[tokens].T, (len(taps) - 1, 0)),
                    taps.T[:, None],
                    groups=taps.shape[1],
                )
            )
            state = inputs.new_zeros(heads, weights.value_size, weights.key_size)
            for column, b, a in zip(mixed.T, write[tokens], time[tokens], strict=True):
                pair = (
                    column[: 2 * keys]
                    .view(2, weights.key_heads, -1, 1)
                    .repeat_interleave(heads // weights.key_heads, 1)
                )
                q, k = pair / (pair.square().sum(2, keepdim=True) + 1e-6).sqrt()
                state = (
                    state * (weights.rates * F.softplus(a + weights.time_bias)).exp()[:, None, None]
                )
                state = (
                    state
                    + b.sigmoid()[:, None, None]
                    * (column[2 * keys :].view(heads, -1, 1) - state @ k)
                    @ k.mT
                )
                out.append((state @ q)[:, :, 0] / weights.key_size**0.5)
        return self.norm(LinearOutput(torch.stack(out)), None, weights.norm, False)[0].flatten(
            1
        ) * F.silu(gate)

    def _spans(self):
        bounds = self.spans.bounds.tolist()
        return zip(
            self.spans.rows.tolist(),
            self.spans.starts.tolist(),
            map(slice, bounds, bounds[1:]),
            strict=True,
        )

    def _parts(self, heads, weights):
        size, width = weights.head_size, weights.heads * weights.head_size * (1 + weights.gated)
        queries, rest = heads[:, :width].unflatten(1, (weights.heads, -1)), heads[:, width:]
        key, value = rest.unflatten(1, (2, rest.shape[1] // (2 * size), size)).unbind(1)
        return queries[..., :size], queries[..., size:], key, value

    def _prepare(self, heads, norm, weights):
        heads = self.norm(LinearOutput(heads), None, norm, False)[0] if norm else heads
        if weights.rotary is None:
            return heads
        cos, sin = weights.rotary[self.spans.rotary_positions, :, None].unbind(1)
        low, high, rest = heads.split(
            [cos.shape[2], cos.shape[2], weights.head_size - 2 * cos.shape[2]], 2
        )
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2)
