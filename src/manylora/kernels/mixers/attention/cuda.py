"""Launches attention: rotary positions and the write to the cache, then prefill and decoding."""

from collections.abc import Sequence
from statistics import median_low
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda.lists import NO_ITEMS
from manylora.kernels.cuda.mixer import CudaMixer, MixerStep, StepSize, count_items
from manylora.kernels.cuda.padding import new_input
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.cuda.work import SMALL_STEP, MixerWork
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import LinearOutput, Spans
from manylora.kernels.mixers.attention import AttentionWeights, cudnn, lists, paged
from manylora.kernels.mixers.attention.heads import prepare_heads
from manylora.kernels.mixers.attention.tiles import Tile, choose_tiles, padded
from manylora.kernels.mixers.launcher import MixerLauncher, table_arguments

_DECODE_WAVES = 4
"""Contexts are split until each multiprocessor has about this many programs of decoding."""
_ROTATED_PAIRS = 1024
"""The pairs of values that one program of `prepare_heads` takes."""
_FEW_SEQUENCES = 32
"""A step with no more sequences than this takes long only if their contexts are long."""
_MOST_TOKENS_MERGED_APART = 16
"""In so small a step, contexts have so many splits that a separate kernel merges them faster."""
_MERGED_VALUES = 4096
"""The values of partial results that a decoding program reads at once while it merges splits."""
_MERGED_INSIDE = 8
"""The most splits that a decoding program reads at once."""
_MERGED_APART = 16
"""The splits that the separate kernel reads at once."""
_MERGE_REGISTERS = 168
"""A thread's most registers. Left to itself, the compiler uses few, and reads splits in turn."""
_WARP_VALUES = 128
"""The floats that a warp reads in one instruction."""


class CudaAttention(CudaMixer):
    """Lists the items of decoding, of longer spans, of verifying and of merging."""

    def __init__(self, layers: Sequence[AttentionWeights], workspace: Workspace) -> None:
        super().__init__(layers, workspace)
        arena = workspace.arena
        device_info = workspace.device_info
        self.tiles = {}
        for size in {layer.head_size for layer in layers}:
            self.tiles[size] = choose_tiles(padded(size), arena.itemsize, device_info)
        self.queries = max(tiles.prefill.queries for tiles in self.tiles.values())
        """The tokens in a listed tile of a prompt."""
        self.longest_cudnn = (0, 0)
        """The most queries and the most keys that cuDNN is ready for."""
        unwindowed = [layer for layer in layers if layer.window is None]
        self.multiplications_per_key = 2 * sum(each.heads * each.head_size for each in unwindowed)

        # Splits write partial results, and count arrivals so that the last one can merge them.
        kv_heads = [layer.kv_heads for layer in layers]
        self._enough_items = cdiv(_DECODE_WAVES * device_info.processors, median_low(kv_heads))
        items = self._most_decodes(max(workspace.rows, 2 * workspace.most_verified))
        statistics = paged.STATISTICS.value
        floats = max(layer.heads * (padded(layer.head_size) + statistics) for layer in layers)
        self.verified_tokens = min(map(self._tokens_in_tile, layers))
        """The tokens in an item of verifying."""
        planes = self.verified_tokens if workspace.most_verified else 1
        self.partials = torch.empty(planes, items * floats, device=arena.device)
        self.arrivals = torch.zeros(items * max(kv_heads), dtype=torch.int32, device=arena.device)

    def capacity(self, size: StepSize) -> tuple[int, int, int, int]:
        if size.verifies:
            tiles = size.spans + size.tokens // self.verified_tokens
            return 0, 0, self._most_decodes(tiles), size.tokens
        prefills = size.prompts + size.tokens // self.queries if size.prompts else 0
        merges = size.spans if self.workspace.paged else 0
        return self._most_decodes(size.spans), prefills, 0, merges

    def list_work(self, spans: Spans, tokens: int) -> MixerWork:
        if spans.verifies:
            verifies = lists.list_verifies(spans, self.verified_tokens, self._enough_items)
            return MixerWork((NO_ITEMS, NO_ITEMS, *verifies))
        is_decoding = (spans.counts == 1) & self.workspace.paged
        prefixes = []
        if tokens >= 2 * lists.GRAIN and spans.last_keys is None:  # cuDNN's mask is only causal
            prefixes = lists.list_prefixes(spans, *self.longest_cudnn)
        decodes = lists.list_decodes(spans, np.flatnonzero(is_decoding), self._enough_items)
        prefills = lists.list_prefills(spans, np.flatnonzero(~is_decoding), prefixes, self.queries)
        merges = lists.list_merges(decodes)
        return MixerWork((decodes, prefills, NO_ITEMS, merges), host_plan=prefixes)

    def operations(self, step: MixerStep) -> "AttentionLauncher":
        return AttentionLauncher(self, step)

    def warm_up(self, step_tokens: int, length: int) -> None:
        workspace = self.workspace
        self.longest_cudnn = cudnn.prepare(
            self.layers, workspace.device_info, step_tokens, length, workspace.arena
        )

    def extra_bytes(self) -> int:
        workspace = self.workspace
        _, most_keys = self.longest_cudnn
        return cudnn.gathered_bytes(self.layers, workspace.device_info, most_keys, workspace.arena)

    def _tokens_in_tile(self, layer: AttentionWeights) -> int:
        """How many tokens fill a tile of queries with the heads that share a KV head."""
        queries = self.tiles[layer.head_size].short_prefill.queries
        return max(1, queries // next_power_of_2(layer.heads // layer.kv_heads))

    def _most_decodes(self, spans: int) -> int:
        return spans + self._enough_items if self.workspace.paged else 0


class AttentionLauncher(MixerLauncher[CudaAttention]):
    def __init__(self, mixer: CudaAttention, step: MixerStep) -> None:
        super().__init__(mixer, step)
        self._sections = step.sections
        self._decodes, self._prefills, self._verifies, self._merges = step.lists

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
            prepare_heads,
            grid=(len(heads), cdiv(num_heads, block_heads)),
            qkv=heads,
            partials=partials,
            positions=self._sections.positions,
            rotary_positions=self._sections.rotary_positions,
            rows=self._sections.rows,
            rotary=weights.rotary,
            query_gain=weights.query_gain,
            **self._cache_arguments(weights),
            **self._head_norm_arguments(weights),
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
        out = new_input(heads, len(heads), weights.heads * weights.head_size)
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
        if count_items(self._prefills):
            seeds = self._run_cudnn(out, heads, weights)
            self._prefill(weights, seeds, shared_arguments)
        if count_items(self._decodes):
            self._decode(weights, shared_arguments)
        if count_items(self._verifies):
            self._verify(weights, shared_arguments)
        return out

    def _run_cudnn(self, out: Tensor, heads: Tensor, weights: AttentionWeights) -> Tensor | None:
        """Returns the log of each query's softmax denominator so far, if cuDNN suits the layer."""
        if not cudnn.suits(weights, self._workspace.device_info, heads):
            return None
        seeds = heads.new_empty(len(heads), weights.heads, dtype=torch.float32)
        for prefix in self._step.host_plan or ():
            cudnn.seed(out, seeds, heads, prefix, weights)
        return seeds

    def _prefill(
        self, weights: AttentionWeights, seeds: Tensor | None, shared_arguments: dict[str, Any]
    ) -> None:
        tiles = self._mixer.tiles[weights.head_size]
        tile = tiles.prefill if self._step.tokens > SMALL_STEP else tiles.short_prefill
        # The host lists tiles of the largest size among the layers, and a smaller one is a part.
        parts = self._mixer.queries // tile.queries
        self._launch(
            paged.prefill,
            grid=(count_items(self._prefills) * parts * weights.heads,),
            **shared_arguments,
            tiles=self._prefills,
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
        tiles = self._mixer.tiles[weights.head_size]
        tile = tiles.decode if self._step.tokens > _FEW_SEQUENCES else tiles.long_decode
        group = next_power_of_2(weights.heads // weights.kv_heads)
        values = group * padded(weights.head_size)
        merges_apart = self._step.tokens <= _MOST_TOKENS_MERGED_APART
        self._launch(
            paged.decode,
            **shared_arguments,
            **self._split_arguments(weights, self._decodes, tile, tokens=1),
            arrivals=None if merges_apart else self._mixer.arrivals,
            MERGED=min(cdiv(_MERGED_VALUES, values), _MERGED_INSIDE),
        )
        if merges_apart:
            self._merge(weights, shared_arguments)

    def _verify(self, weights: AttentionWeights, shared_arguments: dict[str, Any]) -> None:
        tile = self._mixer.tiles[weights.head_size].short_prefill._replace(queries=16)
        tokens = self._mixer.verified_tokens
        arguments = self._split_arguments(weights, self._verifies, tile, tokens)
        plane = self._mixer.partials.stride(0)
        self._launch(paged.verify, **shared_arguments, **arguments, plane=plane)
        self._merge(weights, shared_arguments)

    def _merge(self, weights: AttentionWeights, shared_arguments: dict[str, Any]) -> None:
        names = "out", "qkv", "WIDTH", "HEADS", "SIZE", "PADDED", "GATED"
        self._launch(
            paged.merge,
            grid=(count_items(self._merges) * weights.heads,),
            **{name: shared_arguments[name] for name in names},
            items=self._merges,
            partials=self._mixer.partials,
            plane=self._mixer.partials.stride(0),
            MERGED=_MERGED_APART,
            num_warps=cdiv(padded(weights.head_size), _WARP_VALUES),
            maxnreg=_MERGE_REGISTERS,
        )

    def _split_arguments(
        self, weights: AttentionWeights, items: Tensor, tile: Tile, tokens: int
    ) -> dict[str, Any]:
        """The launch of a kernel whose items are splits of a context, for that many tokens each."""
        group = next_power_of_2(weights.heads // weights.kv_heads)
        return {
            "grid": (count_items(items) * weights.kv_heads,),
            "items": items,
            "partials": self._mixer.partials,
            "GROUP_PADDED": group,
            "QUERIES": max(tile.queries, group * tokens),
            "KEYS": tile.keys,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }

    def _cache_arguments(self, weights: AttentionWeights) -> dict[str, Any]:
        keys = values = None
        if weights.cache is not None:
            keys, values = self._typed(weights.cache).unbind()
        return {"keys": keys, "values": values, **table_arguments(weights.page_table)}

    def _head_norm_arguments(self, weights: AttentionWeights) -> dict[str, Any]:
        arguments: dict[str, Any] = {"arena": self._workspace.arena}
        if weights.query_norm is None or weights.key_norm is None:
            arguments.update(query_norm=None, key_norm=None, adapters=None)
            arguments.update(query_site=0, key_site=0, eps=0.0)
            return arguments
        arguments.update(
            query_norm=weights.query_norm.weight,
            key_norm=weights.key_norm.weight,
            adapters=self._step.adapters,
            query_site=weights.query_norm.site,
            key_site=weights.key_norm.site,
            eps=weights.query_norm.eps,
        )
        return arguments
