"""Launching the kernels that mix tokens: attention and the gated delta rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda import fused
from manylora.kernels.cuda.attention import cudnn, paged
from manylora.kernels.cuda.gated_delta import rule as delta
from manylora.kernels.cuda.launch import Launch
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.cuda.work import SMALL_STEP, Capacity, LoraMode, Prefix, Sections
from manylora.kernels.cuda.workspace import Workspace, padded
from manylora.kernels.interface import AttentionWeights, DeltaWeights, LinearOutput

_ROTATED = 1024
"""Pairs of values that one program of `prepare_heads` takes."""
_STATE_LINES = 32
_FEW_SEQUENCES = 32


class Mixers:
    def __init__(
        self,
        workspace: Workspace,
        capacity: Capacity,
        step: Sections,
        prefixes: Sequence[Prefix],
        launch: Launch,
    ) -> None:
        self._workspace, self._capacity, self._step = workspace, capacity, step
        self._prefixes, self._launch = prefixes, launch
        self._adapters = step.adapters if capacity.mode == LoraMode.EXTRAS else None

    def store(self, qkv: LinearOutput, weights: AttentionWeights) -> Tensor:
        partials, heads, query, key = (
            partials_of(qkv),
            qkv.base,
            weights.query_norm,
            weights.key_norm,
        )
        if (
            len(partials) == 1
            and weights.rotary is None
            and weights.cache is None
            and query is None
        ):
            return heads
        pairs = padded(weights.head_size) // 2
        block = _ROTATED // pairs
        norms = (query.weight, key.weight) if query and key else (None, None)
        sites = (query.site, key.site, query.eps) if query and key else (0, 0, 0.0)
        self._launch(
            fused.prepare_heads, (len(heads), cdiv(heads.shape[1] // weights.head_size, block)),
            heads, partials, self._step.positions, self._step.rows, weights.rotary,
            weights.query_gain,
            *self._cache(weights), *norms, self._workspace.arena, self._adapters if query else None,
            *sites,
            weights.heads, weights.kv_heads * weights.stores, weights.head_size,
            0 if weights.rotary is None else weights.rotary.shape[2], weights.gated,
            weights.norms_values, block, pairs,
        )  # fmt: skip
        return heads

    def attend(self, heads: Tensor, weights: AttentionWeights) -> Tensor:
        workspace, capacity, size = self._workspace, self._capacity, weights.head_size
        out, tiles = heads.new_empty(len(heads), weights.heads * size), workspace.tiles[size]
        tensors = out, heads, *self._cache(weights), weights.sinks, weights.scale
        shape = heads.shape[1], weights.heads, weights.kv_heads, size, padded(size), weights.gated
        if capacity.prefills:
            seeds = None
            if cudnn.suits(weights, workspace.device_info, heads):
                seeds = heads.new_empty(len(heads), weights.heads, dtype=torch.float32)
                for prefix in self._prefixes:
                    cudnn.seed(out, seeds, heads, prefix, weights)
            block = tiles.prefill if capacity.tokens > SMALL_STEP else tiles.short_prefill
            parts = workspace.geometry.queries // block.queries
            self._launch(
                paged.prefill, (capacity.prefills * parts * weights.heads,),
                *tensors, self._step.prefills, seeds, *shape, weights.causal, weights.window,
                weights.soft_cap, parts,
                block.queries, block.keys,
                num_warps=block.warps, num_stages=block.stages, maxnreg=block.registers,
            )  # fmt: skip
        if capacity.decodes:
            group = next_power_of_2(weights.heads // weights.kv_heads)
            block = tiles.decode if capacity.tokens > _FEW_SEQUENCES else tiles.long_decode
            self._launch(
                paged.decode, (capacity.decodes * weights.kv_heads,),
                *tensors, self._step.decodes, workspace.decode_partials, workspace.decode_arrivals,
                *shape,
                weights.window, weights.soft_cap, group, max(block.queries, group), block.keys,
                max(1, 4096 // (group * padded(size))),
                num_warps=block.warps, num_stages=block.stages,
            )  # fmt: skip
        return out

    def _cache(self, weights: AttentionWeights) -> tuple[Any, ...]:
        cache = weights.cache
        if cache is not None and weights.caches_fp8 and self._workspace.device_info.has_fp8:
            cache = cache.view(torch.float8_e4m3fn)
        keys, values = (None, None) if cache is None else cache.unbind()
        return keys, values, *_table(weights.page_table)

    def recur(self, x: LinearOutput, weights: DeltaWeights) -> Tensor:
        capacity, step, partials, base, heads = (
            self._capacity,
            self._step,
            partials_of(x),
            x.base,
            weights.heads,
        )
        out, taps = base.new_empty(len(base), heads * weights.value_size), weights.convolution
        pages = 0 if weights.state is None else weights.state.stride(0), *_table(weights.page_table)
        norm = (
            weights.norm.weight,
            self._workspace.arena,
            self._adapters,
            weights.norm.site,
            weights.norm.eps,
        )
        shape = heads, weights.key_heads, weights.key_size, weights.value_size
        if capacity.decodes:
            self._launch(
                delta.decode, (capacity.decodes * heads,),
                out, partials, step.decodes, weights.state, weights.history, *pages, taps,
                weights.rates,
                weights.time_bias, *norm, *shape, len(taps), min(_STATE_LINES, weights.value_size),
                num_warps=4,
            )  # fmt: skip
        if capacity.chunks:
            chunk = self._workspace.geometry.chunk
            mixed, matrices = (
                base.new_empty(len(base), taps.shape[1]),
                base.new_empty(len(base), heads, 2, chunk),
            )
            log_decays = base.new_empty(len(base), heads, dtype=torch.float32)
            self._launch(
                delta.convolve, (capacity.chunks * (2 * weights.key_heads + heads),),
                mixed, partials, step.chunks, weights.history, *pages, taps, *shape, len(taps),
                chunk,
                num_warps=8,
            )  # fmt: skip
            self._launch(
                delta.solve, (capacity.chunks * heads,),
                matrices, log_decays, mixed, partials, step.chunks, weights.rates,
                weights.time_bias, *shape,
                chunk, "ieee" if base.dtype == torch.float32 else "tf32",
                num_warps=4,
            )  # fmt: skip
            self._launch(
                delta.scan, (capacity.prompts * heads,),
                out, matrices, log_decays, mixed, partials, step.prompts, weights.state,
                weights.history, *pages,
                *norm, *shape, len(taps), chunk,
                num_warps=8, num_stages=2 if self._workspace.device_info.has_large_memory else 1,
            )  # fmt: skip
        return out


def _table(page_table: Tensor | None) -> tuple[Tensor | None, int]:
    return page_table, 0 if page_table is None else page_table.shape[1]
