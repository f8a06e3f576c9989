"""Pixtral's tower, with Mistral 3's projector."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manylora.layers import Activation, Linear, RMSNorm, split
from manylora.models.model import require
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
    cut_patches,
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

_NAMES = BlockNames(
    attention_norm="attention_norm",
    attention="attention",
    qkv=("q_proj", "k_proj", "v_proj"),
    attention_output="o_proj",
    mlp_norm="ffn_norm",
    mlp="feed_forward",
    up=("gate_proj", "up_proj"),
    down="down_proj",
)


class PixtralTower(Tower):
    projectors = ("multi_modal_projector",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        vision = config.vision_config
        require(config, vision_feature_layer=-1)
        require(vision, model_type="pixtral")
        width = vision.hidden_size
        self._patch = vision.patch_size
        self._merge = config.spatial_merge_size
        self._cell = self._patch * self._merge
        self.patches_per_feature = self._merge**2
        self.most_features = (vision.image_size // self._cell) ** 2
        self.usual_features = min(self.most_features, 1280)
        # The rows and the columns take the frequencies in turn.
        pairs = rotated_head_size(width, vision.num_attention_heads) // 2
        self._frequencies = rotary_frequencies(vision, pairs).reshape(-1, 2).T

        traits = BlockTraits(
            names=_NAMES,
            width=width,
            inner_width=vision.intermediate_size,
            heads=vision.num_attention_heads,
            activation=vision.hidden_act,
            norm=partial(RMSNorm, eps=1e-5),
            bias=False,
        )
        self.vision_tower: Any = Named(
            patch_conv=PatchLinear((3, self._patch, self._patch), width, bias=False),
            ln_pre=traits.norm(width),
            transformer=Named(layers=vision_blocks(traits, vision.num_hidden_layers)),
        )
        bias = config.multimodal_projector_bias
        self.multi_modal_projector: Any = Named(
            norm=RMSNorm(width, config.text_config.rms_norm_eps),
            patch_merger=Named(merging_layer=Linear(width * self.patches_per_feature, width)),
            linear_1=Linear(width, split(self.width), bias=bias),
            activation=Activation(config.projector_hidden_act),
            linear_2=Linear(split(self.width), self.width, bias=bias),
        )

    def count_features(self, arrays: Arrays) -> int:
        height, width = expect(arrays, "pixel_values", 1, 3, None, None).shape[2:]
        if height % self._cell or width % self._cell:
            raise misfit(f"its sides, {width} and {height}, are not multiples of {self._cell}")
        return height * width // self._cell**2

    def blank_image(self) -> Arrays:
        return {"pixel_values": np.zeros((1, 3, self._cell, self._cell), np.uint8)}

    def encode(self, call: TowerCall) -> Encoding:
        patches = []
        positions = []
        for image in call.images:
            pixels = call.pixels(image, image.arrays["pixel_values"], colour_dim=1)
            patches.append(cut_patches(pixels, self._patch, self._merge))
            rows, columns = (side // self._patch for side in pixels.shape[2:])
            positions.append(patch_positions(rows, columns, self._merge))
        angles = axial_angles(call, np.concatenate(positions), self._frequencies)
        batch = call.batch("tower", [[len(own)] for own in positions], angles)

        tower = self.vision_tower
        x = tower.ln_pre(tower.patch_conv(torch.cat(patches), batch), batch)
        residual = None
        for block in tower.transformer.layers:
            x, residual = block(x, residual, batch)
            yield
        return self._project(x.total() + residual, call)

    def _project(self, patches: Tensor, call: TowerCall) -> Tensor:
        projector = self.multi_modal_projector
        batch = feature_batch(call)
        cells = projector.norm(patches.unflatten(0, (-1, self.patches_per_feature)), batch)
        # The merger takes a cell channel by channel, not patch by patch.
        merged = projector.patch_merger.merging_layer(cells.transpose(1, 2).flatten(1), batch)
        inner = projector.activation(projector.linear_1(merged.total(), batch), batch)
        return projector.linear_2(inner, batch).total()
