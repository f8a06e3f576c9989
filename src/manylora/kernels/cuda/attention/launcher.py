"""Launches attention: rotary positions and the write to the cache, then prefill and decoding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda import fused
from manylora.kernels.cuda.attention import cudnn, paged
from manylora.kernels.cuda.launch import Launch
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.cuda.work import SMALL_STEP, Capacity, Prefix, Sections
from manylora.kernels.cuda.workspace import Workspace, padded
from manylora.kernels.interface import AttentionWeights, LinearOutput

_ROTATED_PAIRS = 1024
"""The pairs of values that one program of `prepare_heads` takes."""
_FEW_SEQUENCES = 32
"""A step with no more sequences than this takes long only if their contexts are long."""
_MERGED_VALUES = 4096
"""The values of partial results that a decoding program holds at once while it merges splits."""


class AttentionLauncher:
    """Launches the attention kernels of one step.

    `adapters` has each token's adapter, if some adapter replaces a norm. `prefixes` are the parts
    of long prompts that cuDNN computes.
    """

    def __init__(
        self,
        workspace: Workspace,
        capacity: Capacity,
        sections: Sections,
        adapters: Tensor | None,
        prefixes: Sequence[Prefix],
        launch: Launch,
    ) -> None:
        self._workspace = workspace
        self._capacity = capacity
        self._sections = sections
        self._adapters = adapters
        self._prefixes = prefixes
        self._launch = launch

    def store(self, qkv: LinearOutput, weights: AttentionWeights) -> Tensor:
        """Normalise and rotate the heads in place, and write keys and values to the cache."""
        partials = partials_of(qkv)
        heads = qkv.base
        changes_heads = weights.rotary is not None or weights.query_norm is not None
        if len(partials) == 1 and not changes_heads and weights.cache is None:
            return heads
        pairs = padded(weights.head_size) // 2
        block_heads = _ROTATED_PAIRS // pairs
        num_heads = heads.shape[1] // weights.head_size
        self._launch(
            fused.prepare_heads,
            grid=(len(heads), cdiv(num_heads, block_heads)),
            qkv=heads,
            partials=partials,
            positions=self._sections.positions,
            rotary_positions=self._sections.rotary_positions,
            rows=self._sections.rows,
            rotary=weights.rotary,
            query_gain=weights.query_gain,
            **self._cache_arguments(weights),
            **self._norm_arguments(weights),
            HEADS=weights.heads,
            KV_HEADS=weights.kv_heads if weights.stores else 0,
            SIZE=weights.head_size,
            TURNED=0 if weights.rotary is None else weights.rotary.shape[2],
            GATED=weights.gated,
            NORMS_VALUES=weights.norms_values,
            BLOCK_HEADS=block_heads,
            PAIRS=pairs,
        )
        return heads

    def attend(self, heads: Tensor, weights: AttentionWeights) -> Tensor:
        """Spans of several tokens go to the prefill kernel, and single tokens to decoding's."""
        out = heads.new_empty(len(heads), weights.heads * weights.head_size)
        shared_arguments = {
            "out": out,
            "qkv": heads,
            **self._cache_arguments(weights),
            "sinks": weights.sinks,
            "scale": weights.scale,
            "WIDTH": heads.shape[1],
            "HEADS": weights.heads,
            "KV_HEADS": weights.kv_heads,
            "SIZE": weights.head_size,
            "PADDED": padded(weights.head_size),
            "GATED": weights.gated,
            "WINDOW": weights.window,
            "SOFT_CAP": weights.soft_cap,
        }
        if self._capacity.prefills:
            seeds = self._run_cudnn(out, heads, weights)
            self._prefill(weights, seeds, shared_arguments)
        if self._capacity.decodes:
            self._decode(weights, shared_arguments)
        return out

    def _run_cudnn(self, out: Tensor, heads: Tensor, weights: AttentionWeights) -> Tensor | None:
        """Returns the log of each query's softmax denominator so far, if cuDNN suits the layer."""
        if not cudnn.suits(weights, self._workspace.device_info, heads):
            return None
        seeds = heads.new_empty(len(heads), weights.heads, dtype=torch.float32)
        for prefix in self._prefixes:
            cudnn.seed(out, seeds, heads, prefix, weights)
        return seeds

    def _prefill(
        self, weights: AttentionWeights, seeds: Tensor | None, shared_arguments: dict[str, Any]
    ) -> None:
        tiles = self._workspace.tiles[weights.head_size]
        tile = tiles.prefill if self._capacity.tokens > SMALL_STEP else tiles.short_prefill
        # The host lists tiles of the largest size among the layers, and a smaller one is a part.
        parts = self._workspace.geometry.queries // tile.queries
        self._launch(
            paged.prefill,
            grid=(self._capacity.prefills * parts * weights.heads,),
            **shared_arguments,
            tiles=self._sections.prefills,
            seeds=seeds,
            last_keys=self._sections.last_keys if weights.two_way_images else None,
            CAUSAL=weights.causal,
            PARTS=parts,
            QUERIES=tile.queries,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
        )

    def _decode(self, weights: AttentionWeights, shared_arguments: dict[str, Any]) -> None:
        tiles = self._workspace.tiles[weights.head_size]
        tile = tiles.decode if self._capacity.tokens > _FEW_SEQUENCES else tiles.long_decode
        group = next_power_of_2(weights.heads // weights.kv_heads)
        self._launch(
            paged.decode,
            grid=(self._capacity.decodes * weights.kv_heads,),
            **shared_arguments,
            items=self._sections.decodes,
            partials=self._workspace.decode_partials,
            arrivals=self._workspace.decode_arrivals,
            GROUP_PADDED=group,
            QUERIES=max(tile.queries, group),
            KEYS=tile.keys,
            MERGED=max(1, _MERGED_VALUES // (group * padded(weights.head_size))),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _cache_arguments(self, weights: AttentionWeights) -> dict[str, Any]:
        cache = weights.cache
        keys = values = None
        if cache is not None:
            if weights.caches_fp8 and self._workspace.device_info.has_fp8:
                cache = cache.view(torch.float8_e4m3fn)
            keys, values = cache.unbind()
        return {
            "keys": keys,
            "values": values,
            "page_table": weights.page_table,
            "table_width": 0 if weights.page_table is None else weights.page_table.shape[1],
        }

    def _norm_arguments(self, weights: AttentionWeights) -> dict[str, Any]:
        arguments: dict[str, Any] = {"arena": self._workspace.arena}
        if weights.query_norm is None or weights.key_norm is None:
            arguments.update(query_norm=None, key_norm=None, adapters=None)
            arguments.update(query_site=0, key_site=0, eps=0.0)
            return arguments
        arguments.update(
            query_norm=weights.query_norm.weight,
            key_norm=weights.key_norm.weight,
            adapters=self._adapters,
            query_site=weights.query_norm.site,
            key_site=weights.key_norm.site,
            eps=weights.query_norm.eps,
        )
        return arguments
