"""The towers of Qwen2-VL, Qwen2.5-VL, and Qwen3-VL with Qwen3.5. All give the decoder M-RoPE."""

from dataclasses import replace
from functools import partial
from math import isqrt, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manylora.layers import Activation, Batch, Embedding, LayerNorm, Linear, RMSNorm, split
from manylora.layers.norm import Norm
from manylora.models.towers.blocks import (
    BlockNames,
    BlockTraits,
    Named,
    rotated_head_size,
    vision_blocks,
)
from manylora.models.towers.patches import (
    PatchLinear,
    axial_angles,
    patch_positions,
    rotary_frequencies,
)
from manylora.models.towers.tower import (
    Arrays,
    Encoding,
    Tower,
    TowerCall,
    expect,
    feature_batch,
    misfit,
)

_EPS = 1e-6
_NAMES = BlockNames("norm1", "attn", ("qkv",), "proj", "norm2", "mlp", ("fc1",), "fc2")
_layer_norm = partial(LayerNorm, eps=_EPS)


class Merger(nn.Module):
    """The projector, which makes one feature of each cell of patches."""

    def __init__(self, norm: Norm, cell_width: int, outputs: int, *, is_qwen2: bool) -> None:
        super().__init__()
        inner = split(cell_width)
        first = Linear(cell_width, inner, bias=True)
        second = Linear(inner, outputs, bias=True)
        if is_qwen2:
            self.ln_q = norm
            self.mlp = Named(**{"0": first, "2": second})
        else:
            self.norm = norm
            self.linear_fc1 = first
            self.linear_fc2 = second
        self.activation = Activation("gelu")
        self._layers = (norm, first, second)

    def forward(self, patches: Tensor, batch: Batch) -> Tensor:
        norm, first, second = self._layers
        cells = norm.each(patches.view(len(batch.token_ids), -1), batch)
        inner = self.activation(first(cells, batch), batch)
        return second(inner, batch).total()


class QwenTower(Tower):
    """What the three generations share. The processor has already cut the patches, cell by cell."""

    projectors = ("visual.merger", "visual.deepstack_merger_list")
    usual_features = 1280
    most_features = 16384

    def __init__(self, config: Any, traits: BlockTraits, *, patch_bias: bool) -> None:
        super().__init__(config)
        vision = config.vision_config
        self.grid_merge = vision.spatial_merge_size
        self.patches_per_feature = self.grid_merge**2
        self.cell_width = traits.width * self.patches_per_feature
        self._patch_shape = (3, vision.temporal_patch_size, vision.patch_size, vision.patch_size)
        head_size = rotated_head_size(traits.width, traits.heads)
        self._frequencies = rotary_frequencies(vision, head_size // 4)
        self.visual: Any = Named(
            patch_embed=Named(proj=PatchLinear(self._patch_shape, traits.width, bias=patch_bias)),
            blocks=vision_blocks(traits, vision.depth),
        )

    def count_features(self, arrays: Arrays) -> int:
        frames, rows, columns = expect(arrays, "image_grid_thw", 1, 3)[0].tolist()
        merge = self.grid_merge
        if frames != 1 or min(rows, columns) < 1 or rows % merge or columns % merge:
            raise misfit(f"image_grid_thw is not one frame of whole {merge} by {merge} cells")
        expect(arrays, "pixel_values", rows * columns, prod(self._patch_shape))
        return rows * columns // self.patches_per_feature

    def blank_image(self) -> Arrays:
        return {
            "pixel_values": np.zeros((self.patches_per_feature, prod(self._patch_shape)), np.uint8),
            "image_grid_thw": np.array([[1, self.grid_merge, self.grid_merge]]),
        }

    def rotary_axes(self, pairs: int) -> np.ndarray:
        sections = self.config.text_config.rope_parameters.get("mrope_section", [16, 24, 24])
        return np.repeat(np.arange(len(sections)) % 3, sections)

    def _pixels(self, call: TowerCall) -> Tensor:
        images = []
        for image in call.images:
            patches = image.arrays["pixel_values"]
            images.append(call.pixels(image, patches.reshape(len(patches), 3, -1), colour_dim=1))
        return torch.cat(images).flatten(1)

    def _positions(self, call: TowerCall) -> np.ndarray:
        return np.concatenate([patch_positions(*grid, self.grid_merge) for grid in _grids(call)])

    def _patch_batch(self, call: TowerCall, positions: np.ndarray) -> Batch:
        angles = axial_angles(call, positions, self._frequencies)
        return call.batch("tower", [[rows * columns] for rows, columns in _grids(call)], angles)


def _grids(call: TowerCall) -> list[tuple[int, int]]:
    """Each image's rows and columns of patches."""
    return [tuple(image.arrays["image_grid_thw"][0, 1:].tolist()) for image in call.images]


class Qwen2Tower(QwenTower):
    def __init__(self, config: Any) -> None:
        vision = config.vision_config
        traits = BlockTraits(
            names=_NAMES,
            width=vision.embed_dim,
            inner_width=int(vision.embed_dim * vision.mlp_ratio),
            heads=vision.num_heads,
            activation=vision.hidden_act,
            norm=_layer_norm,
        )
        super().__init__(config, traits, patch_bias=False)
        norm = traits.norm(traits.width)
        self.visual.merger = Merger(norm, self.cell_width, vision.hidden_size, is_qwen2=True)

    def encode(self, call: TowerCall) -> Encoding:
        batch = self._patch_batch(call, self._positions(call))
        x = self.visual.patch_embed.proj(self._pixels(call), batch)
        residual = None
        for block in self.visual.blocks:
            x, residual = block(x, residual, batch)
            yield
        return self.visual.merger(x.total() + residual, feature_batch(call))


def _later_traits(vision: Any, names: BlockNames) -> BlockTraits:
    return BlockTraits(
        names=names,
        width=vision.hidden_size,
        inner_width=vision.intermediate_size,
        heads=vision.num_heads,
        activation=vision.hidden_act,
        norm=_layer_norm,
    )


class Qwen2_5Tower(QwenTower):
    """Most of its blocks attend only within square windows."""

    def __init__(self, config: Any) -> None:
        vision = config.vision_config
        names = _NAMES._replace(up=("gate_proj", "up_proj"), down="down_proj")
        traits = replace(_later_traits(vision, names), norm=partial(RMSNorm, eps=_EPS))
        super().__init__(config, traits, patch_bias=False)
        norm = traits.norm(traits.width)
        self.visual.merger = Merger(norm, self.cell_width, vision.out_hidden_size, is_qwen2=True)
        self._window_cells = vision.window_size // vision.spatial_merge_size // vision.patch_size
        self._unwindowed = set(vision.fullatt_block_indexes)

    def encode(self, call: TowerCall) -> Encoding:
        order, window_lengths = self._windows(call)
        positions = self._positions(call).reshape(len(order), -1, 2)[order].reshape(-1, 2)
        whole = self._patch_batch(call, positions)
        windowed = call.batch("tower", window_lengths, whole.angles)

        cells = self._pixels(call).unflatten(0, (len(order), -1))
        pixels = cells.index_select(0, call.upload(order)).flatten(0, 1)
        x = self.visual.patch_embed.proj(pixels, whole)
        residual = None
        for index, block in enumerate(self.visual.blocks):
            x, residual = block(x, residual, whole if index in self._unwindowed else windowed)
            yield
        features = self.visual.merger(x.total() + residual, feature_batch(call))
        return features.index_select(0, call.upload(np.argsort(order)))

    def _windows(self, call: TowerCall) -> tuple[np.ndarray, list[list[int]]]:
        """Return the cells in the order of their windows, and the patches in each image's."""
        orders = []
        lengths = []
        first_cell = 0
        for rows, columns in _grids(call):
            cells = patch_positions(rows // self.grid_merge, columns // self.grid_merge, merge=1)
            window_rows, window_columns = (cells // self._window_cells).T
            windows = window_rows * (window_columns.max() + 1) + window_columns
            orders.append(first_cell + np.argsort(windows, kind="stable"))
            lengths.append((np.bincount(windows) * self.patches_per_feature).tolist())
            first_cell += len(cells)
        return np.concatenate(orders), lengths


class Qwen3Tower(QwenTower):
    """It also has learnt positions. In Qwen3-VL, some blocks' outputs become features too."""

    def __init__(self, config: Any) -> None:
        vision = config.vision_config
        names = _NAMES._replace(up=("linear_fc1",), down="linear_fc2")
        traits = _later_traits(vision, names)
        super().__init__(config, traits, patch_bias=True)
        self._table_side = isqrt(vision.num_position_embeddings)
        self.visual.pos_embed = Embedding(vision.num_position_embeddings, traits.width)
        merger = partial(
            Merger, cell_width=self.cell_width, outputs=vision.out_hidden_size, is_qwen2=False
        )
        self.visual.merger = merger(traits.norm(traits.width))

        self._is_qwen3_vl = config.model_type.startswith("qwen3_vl")
        self._deepstack = list(vision.deepstack_visual_indexes) if self._is_qwen3_vl else []
        self.visual.deepstack_merger_list = nn.ModuleList(
            merger(traits.norm(self.cell_width)) for _ in self._deepstack
        )
        self.depth += len(set(self._deepstack) & set(range(vision.depth)))

    def rotary_axes(self, pairs: int) -> np.ndarray:
        default = [24, 20, 20] if self._is_qwen3_vl else [11, 11, 10]
        sections = self.config.text_config.rope_parameters.get("mrope_section", default)
        axes = np.zeros(pairs, np.int64)
        for axis in 1, 2:
            axes[axis : 3 * sections[axis] : 3] = axis
        return axes

    def encode(self, call: TowerCall) -> Encoding:
        positions = self._positions(call)
        batch = self._patch_batch(call, positions)
        merger_batch = feature_batch(call)
        residual = self._learnt_positions(call, positions, batch)
        x = self.visual.patch_embed.proj(self._pixels(call), batch)
        deeper = []
        for index, block in enumerate(self.visual.blocks):
            x, residual = block(x, residual, batch)
            yield
            if index in self._deepstack:
                merger = self.visual.deepstack_merger_list[self._deepstack.index(index)]
                deeper.append(merger(x.total() + residual, merger_batch))
        features = self.visual.merger(x.total() + residual, merger_batch)
        return torch.cat([features, *deeper], 1)

    def _learnt_positions(self, call: TowerCall, positions: np.ndarray, batch: Batch) -> Tensor:
        """Stretch the square table over each image, by bilinear interpolation."""
        side = self._table_side
        grids = np.array(_grids(call))
        steps = (side - 1) / np.maximum(grids - 1, 1)
        places = call.upload((positions * np.repeat(steps, grids.prod(1), 0)).astype(np.float32))
        before = places.floor()
        after = (before + 1).clamp(max=side - 1)
        fraction = places - before
        neighbours = ((before.int(), 1 - fraction), (after.int(), fraction))

        total = places.new_zeros(len(places), self.config.vision_config.hidden_size)
        for rows, row_shares in neighbours:
            for columns, column_shares in neighbours:
                corner = self.visual.pos_embed(rows[:, 0] * side + columns[:, 1], batch)
                total.addcmul_(corner, row_shares[:, :1] * column_shares[:, 1:])
        return total.to(corner.dtype)
