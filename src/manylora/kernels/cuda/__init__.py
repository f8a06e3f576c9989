"""A step in Triton. Launches depend only on the buffer's capacity; what differs between steps is data."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda import attention, cudnn, fused
from manylora.kernels.cuda.launch import Launch, launch
from manylora.kernels.cuda.products import Products
from manylora.kernels.cuda.work import Capacity, LoraMode
from manylora.kernels.cuda.workspace import Workspace, padded
from manylora.kernels.interface import (
    Activation,
    AttentionWeights,
    EmbeddingWeights,
    LinearWeights,
    NormWeights,
    Product,
)

_COLUMNS = 1024


class TritonKernels:
    def __init__(
        self,
        workspace: Workspace,
        capacity: Capacity,
        buffer: Tensor,
        cudnn: Sequence[tuple[int, int]] = (),
        launch: Launch = launch,
    ) -> None:
        self._workspace, self._capacity, self._cudnn, self._launch = workspace, capacity, cudnn, launch
        self.sections = sections = capacity.split(buffer)
        self._adapters = sections.adapters if capacity.mode == LoraMode.EXTRAS else None
        self._products = Products(workspace, capacity, sections, launch)
        self.firsts: tuple[Tensor, TritonKernels] | None = None
        if capacity.firsts:
            inner = TritonKernels(workspace, capacity.firsts, sections.firsts, launch=launch)
            self.firsts = inner.sections.token_ids, inner

    def embed(self, ids: Tensor, weights: EmbeddingWeights) -> Tensor:
        table, site, first, adds_adapter, multiplier = weights
        count, width = table.shape
        out = table.new_empty(len(ids), width)
        self._launch(
            fused.embed, (len(ids), cdiv(width, _COLUMNS)),
            out, ids.int(), table, self._workspace.arena, self._adapters, site, first, count, int(adds_adapter),
            float(multiplier), width, _COLUMNS,
        )  # fmt: skip
        return out

    def linear(self, x: Tensor, weights: LinearWeights) -> Product:
        return self._products.linear(x, weights)

    def norm(self, x: Product, residual: Tensor | None, weights: NormWeights, keep: bool) -> tuple[Tensor, Tensor]:
        base = x.settled().contiguous()
        out, columns = torch.empty_like(base), next_power_of_2(base.shape[1])
        total = torch.empty_like(base) if keep and (residual is not None or x.delta is not None) else None
        self._launch(
            fused.norm, (len(base),),
            out, total, base, x.delta, None if residual is None else residual.contiguous(), weights.weight,
            weights.bias, self._workspace.arena, self._adapters, weights.site, weights.eps, base.shape[1],
            weights.centered, columns,
            num_warps=min(16, max(1, columns // 512)),
        )  # fmt: skip
        return out, base if total is None else total

    def activate(self, x: Product, activation: Activation, gated: bool) -> Tensor:
        width = x.base.shape[1] // (1 + gated)
        out = x.base.new_empty(len(x.base), width)
        if not self._products.activate(out, x.pending, activation, gated):
            grid = (len(out) * cdiv(width, _COLUMNS),)
            self._launch(fused.activate, grid, out, x.settled(), x.delta, width, activation, gated, _COLUMNS)
        return out

    def attend(self, qkv: Product, weights: AttentionWeights) -> Tensor:
        workspace, capacity, states = self._workspace, self._capacity, qkv.settled()
        heads, kv_heads, size = weights.heads, weights.kv_heads, weights.head_size
        keys, values = (None, None) if weights.cache is None else weights.cache.unbind()
        cache = keys, values, workspace.page_table, 0 if workspace.page_table is None else workspace.page_table.shape[1]
        self._prepare_heads(states, qkv.delta, weights, cache)
        out = states.new_empty(capacity.tokens, heads * size)
        shape = heads, kv_heads, size, padded(size)
        for token, count in self._cudnn:
            out[token : token + count] = cudnn.attend(states[token : token + count], weights)
        if capacity.prefills:
            self._launch(
                attention.prefill, (capacity.prefills * heads,),
                out, states, *cache, self.sections.prefills, weights.scale, *shape, weights.causal, weights.reach,
                weights.soft_cap, workspace.geometry.queries, workspace.keys,
                num_warps=4, num_stages=workspace.stages,
            )  # fmt: skip
        if capacity.decodes:
            group = next_power_of_2(heads // kv_heads)
            self._launch(
                attention.decode, (capacity.decodes * kv_heads,),
                out, states, *cache, self.sections.decodes, workspace.decode_partials, workspace.decode_arrivals,
                weights.scale, *shape, weights.reach, weights.soft_cap, group, max(16, group), workspace.keys,
                max(1, 4096 // (group * padded(size))),
                num_warps=2 if workspace.stages > 2 else 4, num_stages=workspace.stages,
            )  # fmt: skip
        return out

    def _prepare_heads(self, states: Tensor, delta: Tensor | None, weights: AttentionWeights, cache: tuple) -> None:
        query, key = weights.query_norm, weights.key_norm
        if delta is None and weights.rotary is None and weights.cache is None and query is None:
            return
        pairs = padded(weights.head_size) // 2
        block = _COLUMNS // pairs
        norms = (query.weight, key.weight) if query and key else (None, None)
        sites = (query.site, key.site, query.eps) if query and key else (0, 0, 0.0)
        self._launch(
            fused.prepare_heads, (self._capacity.tokens, cdiv(weights.heads + 2 * weights.kv_heads, block)),
            states, delta, self.sections.positions, self.sections.rows, weights.rotary, *cache, *norms,
            self._workspace.arena, self._adapters if query else None, *sites, weights.heads, weights.kv_heads,
            weights.head_size, 0 if weights.rotary is None else weights.rotary.shape[2], block, pairs,
        )  # fmt: skip
