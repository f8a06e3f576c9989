"""Lists and launches latent attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda.lists import divide_up, spread
from manylora.kernels.cuda.mixer import CudaMixer, MixerStep, StepSize, count_items
from manylora.kernels.cuda.padding import new_input
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.cuda.work import SMALL_STEP, MixerWork
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import LinearOutput, Spans
from manylora.kernels.mixers.attention.lists import VerifyItem, list_decodes, list_prefills
from manylora.kernels.mixers.attention.tiles import Tile, padded
from manylora.kernels.mixers.latent import LatentWeights, heads, paged
from manylora.kernels.mixers.launcher import MixerLauncher, table_arguments

_PROMPT_TOKENS = 16
"""The tokens in an item of a prompt. With a multiple of four heads, they fill tiles of 64."""
_LARGE_ROWS = 128
"""The tokens in a tile of a large step's products with kv_b_proj."""
_FEWEST_FUSED = 64
"""A large step's products add the LoRA of an adapter that has this many tokens."""
_LORA_ROWS = 16
"""The tokens in a tile of the other adapters."""
_SPARE_TILES = 16
"""A graph has room for many more tiles than most steps list. Past these, programs loop."""
_MERGED_SPLITS = 8
"""The splits that a program merges at once: 16 KiB of partial results."""
_MERGE_REGISTERS = 96
"""A thread's most registers. Left to itself, the compiler uses few, and reads splits in turn."""


def _choose_tiles(layer: LatentWeights, workspace: Workspace) -> tuple[Tile, Tile]:
    """Return the tiles for decoding and for prompts. Registers and shared memory bound them."""
    if workspace.arena.itemsize > 2:
        return Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)
    # An FP8 cache is converted in registers, which leaves room for fewer keys.
    has_fp8_cache = layer.cache_dtype == torch.uint8
    is_usual = padded(layer.latent_size) <= 512 and padded(layer.rotated_size) <= 64
    if workspace.device_info.capability == 90 and is_usual and not has_fp8_cache:
        prefill = Tile(64, 64, 8, 2)
        if layer.heads > 32:
            return prefill, prefill
        return Tile(padded(layer.heads), 64, 8, 5), prefill  # two stages fetch the page numbers
    return Tile(min(padded(layer.heads), 32), 32, 8, 2), Tile(32, 32, 8, 2)


class CudaLatent(CudaMixer):
    """Lists the items of decoding, those of longer spans, and the tiles of each adapter."""

    def __init__(self, layers: Sequence[LatentWeights], workspace: Workspace) -> None:
        super().__init__(layers, workspace)
        layer = layers[0]
        self.decode_tile, self.prefill_tile = _choose_tiles(layer, workspace)
        self.multiplications_per_key = sum(
            each.heads * (2 * each.latent_size + each.rotated_size) for each in layers
        )
        # A program fills a multiprocessor, and each further split is a large partial result.
        parts = cdiv(layer.heads, self.decode_tile.queries)
        self._enough_items = cdiv(workspace.device_info.processors, parts)
        floats = layer.heads * (padded(layer.latent_size) + paged.STATISTICS.value)
        items = self._most_decodes(workspace.rows)
        self.partials = torch.empty(items * floats, device=workspace.arena.device)

    def is_large(self, tokens: int) -> bool:
        """Return whether a step of this size multiplies by kv_b_proj in listed, large tiles."""
        return tokens > SMALL_STEP and self.workspace.has_wide_tiles

    def capacity(self, size: StepSize) -> tuple[int, int, int, int]:
        prefills = size.prompts + size.tokens // _PROMPT_TOKENS if size.prompts else 0
        large_tiles = lora_tiles = 0
        if self.is_large(size.tokens):
            large_tiles = size.spans + size.tokens // _LARGE_ROWS
        if size.has_adapters:
            lora_tiles = min(size.tokens, size.spans + size.tokens // _LORA_ROWS)
        return self._most_decodes(size.spans), prefills, large_tiles, lora_tiles

    def list_work(self, spans: Spans, tokens: int) -> MixerWork:
        is_decoding = (spans.counts == 1) & self.workspace.paged
        splits = list_decodes(spans, np.flatnonzero(is_decoding), self._enough_items)
        decodes = VerifyItem(**splits._asdict(), size=np.ones_like(splits.token))
        tiles = list_prefills(spans, np.flatnonzero(~is_decoding), [], _PROMPT_TOKENS)
        prefills = VerifyItem(
            token=tiles.token,
            row=tiles.row,
            position=tiles.position,
            size=tiles.size,
            split=np.zeros_like(tiles.token),
            splits=np.ones_like(tiles.token),
        )
        return MixerWork((decodes, prefills, *_list_tiles(spans, self.is_large(tokens))))

    def operations(self, step: MixerStep) -> "LatentLauncher":
        return LatentLauncher(self, step)

    def _most_decodes(self, spans: int) -> int:
        return spans + self._enough_items if self.workspace.paged else 0


def _list_tiles(spans: Spans, is_large: bool) -> tuple[heads.AdapterTile, heads.AdapterTile]:
    """Return a large step's tiles of every token, and the tiles whose LoRA those leave out."""
    adapters = np.array(
        [each.start if each and each.layout.rank else 0 for each, _, _ in spans.groups]
    )
    bounds = spans.bounds[[0, *(stop for _, _, stop in spans.groups)]]
    firsts = bounds[:-1]
    sizes = np.diff(bounds)
    is_fused = (sizes >= _FEWEST_FUSED) & is_large
    is_apart = ~is_fused & (adapters != 0)
    lora_tiles = _cut(firsts[is_apart], sizes[is_apart], adapters[is_apart], _LORA_ROWS)

    # Neighbours with no LoRA to add here share their tiles.
    fused = np.where(is_fused, adapters, 0)
    is_first = (np.diff(fused, prepend=-1) != 0) & is_large
    sizes = np.diff(firsts[is_first], append=bounds[-1])
    return _cut(firsts[is_first], sizes, fused[is_first], _LARGE_ROWS), lora_tiles


def _cut(
    tokens: np.ndarray, sizes: np.ndarray, adapters: np.ndarray, rows: int
) -> heads.AdapterTile:
    """Cut runs of tokens with one adapter into tiles."""
    run, index = spread(divide_up(sizes, rows))
    return heads.AdapterTile(
        token=tokens[run] + index * rows,
        size=np.minimum(sizes[run] - index * rows, rows),
        adapter=adapters[run],
    )


class LatentLauncher(MixerLauncher[CudaLatent]):
    def store(self, compressed: LinearOutput, weights: LatentWeights) -> tuple[Tensor, Tensor]:
        tokens = len(compressed.base)
        queries = new_input(compressed.base, tokens, weights.query_size)
        latents = weights.cache
        if latents is None:
            latents = compressed.base.new_empty(tokens, weights.latent_size + weights.rotated_size)
        query_norm = weights.query_norm or weights.latent_norm
        sections = self._step.sections
        self._launch(
            heads.store_latents,
            grid=(tokens,),
            queries=queries if weights.query_size else None,
            partials=partials_of(compressed),
            positions=sections.positions,
            rows=sections.rows,
            rotary=weights.rotary,
            **self._cache_arguments(latents, weights),
            query_norm=query_norm.weight,
            latent_norm=weights.latent_norm.weight,
            arena=self._workspace.arena,
            adapters=self._step.adapters,
            query_site=query_norm.site,
            latent_site=weights.latent_norm.site,
            eps=weights.latent_norm.eps,
            QUERY=weights.query_size,
            QUERY_PADDED=padded(weights.query_size),
            LATENT=weights.latent_size,
            LATENT_PADDED=padded(weights.latent_size),
            ROTATED=weights.rotated_size,
            PAIRS=next_power_of_2(weights.rotated_size // 2),
            INTERLEAVED=weights.interleaved,
        )
        return queries, latents

    def attend(self, queries: LinearOutput, latents: Tensor, weights: LatentWeights) -> Tensor:
        absorbed = self._project(partials_of(queries), weights, keys=True)
        attended = absorbed.new_empty(len(absorbed), weights.heads * weights.latent_size)
        arguments = {
            "out": attended,
            "queries": absorbed,
            **self._cache_arguments(latents, weights),
        }
        mixer = self._mixer
        decodes, prefills, _, _ = self._step.lists
        if count_items(prefills):
            arguments.update(items=prefills, partials=None)
            self._attend(arguments, _PROMPT_TOKENS, mixer.prefill_tile, weights)
        if count_items(decodes):
            arguments.update(items=decodes, partials=mixer.partials)
            self._attend(arguments, 1, mixer.decode_tile, weights)
            self._merge(attended, decodes, weights)
        return self._project((attended,), weights, keys=False)

    def _attend(
        self, arguments: dict[str, Any], item_tokens: int, tile: Tile, weights: LatentWeights
    ) -> None:
        parts = cdiv(item_tokens * weights.heads, tile.queries)
        self._launch(
            paged.attend_latents,
            grid=(count_items(arguments["items"]) * parts,),
            **arguments,
            query_gain=weights.query_gain,
            scale=weights.scale,
            HEADS=weights.heads,
            LATENT=weights.latent_size,
            LATENT_PADDED=padded(weights.latent_size),
            ROTATED=weights.rotated_size,
            ROTATED_PADDED=padded(weights.rotated_size),
            PARTS=parts,
            QUERIES=tile.queries,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _merge(self, out: Tensor, decodes: Tensor, weights: LatentWeights) -> None:
        self._launch(
            paged.merge_latents,
            grid=(count_items(decodes) * weights.heads,),
            out=out,
            items=decodes,
            partials=self._mixer.partials,
            HEADS=weights.heads,
            LATENT=weights.latent_size,
            LATENT_PADDED=padded(weights.latent_size),
            SPLITS=_MERGED_SPLITS,
            maxnreg=_MERGE_REGISTERS,
        )

    def _project(self, partials: tuple[Tensor, ...], weights: LatentWeights, keys: bool) -> Tensor:
        """Multiply each head by its key half of kv_b_proj, or else by its value half."""
        tokens = len(partials[0])
        inputs = weights.plain_size if keys else weights.latent_size
        outputs = weights.latent_size if keys else weights.value_size
        beside = weights.rotated_size if keys else 0
        out = new_input(weights.expansion, tokens, weights.heads * (outputs + beside))
        arguments = {
            "out": out,
            "partials": partials,
            "arena": self._workspace.arena,
            "site": weights.site,
            "HEADS": weights.heads,
            "PLAIN": weights.plain_size,
            "VALUE": weights.value_size,
            "LATENT": weights.latent_size,
            "ROTATED": weights.rotated_size,
            "KEYS": keys,
        }
        _, _, large_tiles, lora_tiles = self._step.lists
        is_large = self._mixer.is_large(self._step.tokens)
        # A small step only reads the weights, and small tiles spread that over the whole device.
        rows = columns = 32
        warps = 4
        num_tiles = cdiv(tokens, rows)
        if is_large:
            rows = _LARGE_ROWS
            columns = min(256, padded(outputs))
            warps = 8
            num_tiles = count_items(large_tiles)
        tile_programs = min(num_tiles, cdiv(tokens, rows) + _SPARE_TILES)
        # Each stage also holds the further partials and the adapters' scales.
        stages = 3 if len(partials) == 1 and self._step.adapters is None else 2
        self._launch(
            heads.multiply_heads,
            grid=(weights.heads * cdiv(outputs, columns), tile_programs),
            **arguments,
            tiles=large_tiles if is_large else None,
            weight=weights.expansion,
            positions=self._step.sections.positions,
            rotary=weights.rotary,
            adapters=self._step.adapters,
            tokens=tokens,
            num_tiles=num_tiles,
            PAIRS=next_power_of_2(weights.rotated_size // 2),
            INTERLEAVED=weights.interleaved,
            ROWS=rows,
            COLUMNS=columns,
            STEP=64,
            num_warps=warps,
            num_stages=stages,
        )
        if count_items(lora_tiles):
            self._launch(
                heads.add_lora_to_heads,
                grid=(count_items(lora_tiles) * weights.heads,),
                **arguments,
                tiles=lora_tiles,
                INPUTS_PADDED=padded(inputs),
                OUTPUTS_PADDED=padded(outputs),
                ROWS=_LORA_ROWS,
                num_warps=8,
                num_stages=1,
            )
        return out

    def _cache_arguments(self, latents: Tensor, weights: LatentWeights) -> dict[str, Any]:
        return {"latents": self._typed(latents), **table_arguments(weights.page_table)}
