"""SigLIP, which takes square tiles of one size, with the projectors of Gemma 3 and SmolVLM."""

from functools import partial
from math import isqrt
from typing import Any

import numpy as np
import torch
from torch import nn

from manylora.errors import ConfigError
from manylora.layers import Attention, Embedding, LayerNorm, Linear, RMSNorm
from manylora.models.towers.blocks import BlockNames, BlockTraits, Named, vision_blocks
from manylora.models.towers.patches import PatchLinear, cut_patches, patch_positions
from manylora.models.towers.tower import Arrays, Encoding, Tower, TowerCall, expect, feature_batch

_NAMES = BlockNames(
    attention_norm="layer_norm1",
    attention="self_attn",
    qkv=("q_proj", "k_proj", "v_proj"),
    attention_output="out_proj",
    mlp_norm="layer_norm2",
    mlp="mlp",
    up=("fc1",),
    down="fc2",
)


class Siglip(nn.Module):
    """`merge` is a cell's side in patches. `places` has each patch's place along a tile's side."""

    def __init__(self, vision: Any, merge: int, places: np.ndarray) -> None:
        super().__init__()
        width = vision.hidden_size
        side = len(places)
        if merge < 1 or side % merge:
            raise ConfigError(f"A tile's {side} by {side} patches do not divide into features.")
        self.tile_shape = (3, vision.image_size, vision.image_size)
        self.tile_patches = side**2
        self._patch = vision.patch_size
        self._merge = merge
        self._position_ids = places[patch_positions(side, side, merge)] @ np.array([side, 1])

        traits = BlockTraits(
            names=_NAMES,
            width=width,
            inner_width=vision.intermediate_size,
            heads=vision.num_attention_heads,
            activation=vision.hidden_act,
            norm=partial(LayerNorm, eps=vision.layer_norm_eps),
        )
        self.embeddings: Any = Named(
            patch_embedding=PatchLinear((3, self._patch, self._patch), width, bias=True),
            position_embedding=Embedding(self.tile_patches, width),
        )
        self.encoder: Any = Named(layers=vision_blocks(traits, vision.num_hidden_layers))
        self.post_layernorm = traits.norm(width)

    def encode(self, call: TowerCall) -> Encoding:
        """Return the hidden states as [cells, patches in a cell, width]."""
        tiles = []
        for image in call.images:
            array = image.arrays["pixel_values"].reshape(-1, *self.tile_shape)
            tiles.append(call.pixels(image, array, colour_dim=1))
        batch = call.batch("tower", [[self.tile_patches] * len(own) for own in tiles])
        position_ids = call.upload(np.tile(self._position_ids, sum(map(len, tiles))))

        patches = cut_patches(torch.cat(tiles), self._patch, self._merge)
        x = self.embeddings.patch_embedding(patches, batch)
        residual = self.embeddings.position_embedding(position_ids, batch)
        for block in self.encoder.layers:
            x, residual = block(x, residual, batch)
            yield
        return self.post_layernorm(x, batch, residual).unflatten(0, (-1, self._merge**2))


class Gemma3Tower(Tower):
    projectors = ("multi_modal_projector",)
    unused = ("vision_tower.head",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        vision = config.vision_config
        side = vision.image_size // vision.patch_size
        merge = side // isqrt(config.mm_tokens_per_image)
        self.vision_tower = Siglip(vision, merge, np.arange(side))
        self.multi_modal_projector: Any = Named(
            mm_soft_emb_norm=RMSNorm(vision.hidden_size, vision.layer_norm_eps, offset=1.0),
            mm_input_projection_weight=Linear(
                vision.hidden_size, self.width, transposed=True, is_linear_module=False
            ),
        )
        self.tile_patches = side**2
        self.patches_per_feature = merge**2
        self.usual_features = self.most_features = (side // merge) ** 2

    def count_features(self, arrays: Arrays) -> int:
        expect(arrays, "pixel_values", 1, *self.vision_tower.tile_shape)
        return self.most_features

    def blank_image(self) -> Arrays:
        return {"pixel_values": np.zeros((1, *self.vision_tower.tile_shape), np.uint8)}

    def attends_both_ways(self, layer: Attention) -> bool:
        return True

    def encode(self, call: TowerCall) -> Encoding:
        cells = yield from self.vision_tower.encode(call)
        batch = feature_batch(call)
        projector = self.multi_modal_projector
        normed = projector.mm_soft_emb_norm(cells.mean(1), batch)
        return projector.mm_input_projection_weight(normed, batch).total()


class SmolVlmTower(Tower):
    """Also Idefics3's. An image is a grid of tiles, and one more that shows all of it."""

    projectors = ("connector",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        vision = config.vision_config
        side = vision.image_size // vision.patch_size
        self.vision_model = Siglip(vision, config.scale_factor, _bucketed_places(side))
        self.tile_patches = side**2
        self.patches_per_feature = config.scale_factor**2
        projection = Linear(vision.hidden_size * self.patches_per_feature, self.width)
        self.connector: Any = Named(modality_projection=Named(proj=projection))
        self._tile_features = side**2 // self.patches_per_feature
        self.usual_features = (4 * 4 + 1) * self._tile_features
        self.most_features = (6 * 6 + 1) * self._tile_features  # the tokenizer names no more tiles

    def count_features(self, arrays: Arrays) -> int:
        tiles = expect(arrays, "pixel_values", 1, None, *self.vision_model.tile_shape)
        return tiles.shape[1] * self._tile_features

    def blank_image(self) -> Arrays:
        return {"pixel_values": np.zeros((1, 1, *self.vision_model.tile_shape), np.uint8)}

    def encode(self, call: TowerCall) -> Encoding:
        cells = yield from self.vision_model.encode(call)
        batch = feature_batch(call)
        return self.connector.modality_projection.proj(cells.flatten(1), batch).total()


def _bucketed_places(side: int) -> np.ndarray:
    """Idefics3 finds a patch's place from its fraction of the side, with float32's rounding.

    Unless the side is a power of two, some patches thereby get their neighbour's.
    """
    fractions = torch.arange(side, dtype=torch.float32) * (1 / torch.tensor(side))
    boundaries = torch.arange(1 / side, 1.0, 1 / side)
    return torch.bucketize(fractions, boundaries, right=True).numpy()
