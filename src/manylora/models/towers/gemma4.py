"""Gemma 4's tower, and the embedder that stands in its place in Gemma 4 12B."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manylora.layers import (
    Activation,
    Attention,
    Batch,
    Heads,
    LayerNorm,
    Linear,
    LinearOutput,
    RMSNorm,
    split,
)
from manylora.layers.vector import Scalar, Vector
from manylora.models.towers.blocks import Named, rotated_head_size
from manylora.models.towers.patches import StackedTables, axial_angles, rotary_frequencies
from manylora.models.towers.tower import (
    Arrays,
    Encoding,
    Tower,
    TowerCall,
    expect,
    feature_batch,
    misfit,
)
from manylora.weights.sharding import Width

_USUAL_FEATURES = 280
_MOST_FEATURES = 1120
_LAYER_NORM_EPS = 1e-5


class ClippedLinear(nn.Module):
    """The small models clamp each product's inputs and outputs. LoRA lies between the clamps."""

    def __init__(self, vision: Any, inputs: int | Width, outputs: int | Width) -> None:
        super().__init__()
        self.linear = Linear(inputs, outputs)
        self._clips = vision.use_clipped_linears
        if self._clips:
            self.input_min = Scalar()
            self.input_max = Scalar()
            self.output_min = Scalar()
            self.output_max = Scalar()

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if not self._clips:
            return self.linear(x, batch).total()
        y = self.linear(x.clamp(self.input_min.value, self.input_max.value), batch).total()
        return y.clamp(self.output_min.value, self.output_max.value)


class PatchAttention(nn.Module):
    def __init__(self, vision: Any) -> None:
        super().__init__()
        width = vision.hidden_size
        heads = Heads(vision.num_attention_heads, vision.num_key_value_heads, vision.head_dim)
        self._head_size = heads.size
        self._eps = vision.rms_norm_eps
        self.q_proj = ClippedLinear(vision, width, heads.query)
        self.k_proj = ClippedLinear(vision, width, heads.key_value)
        self.v_proj = ClippedLinear(vision, width, heads.key_value)
        self.q_norm = RMSNorm(heads.size, self._eps)
        self.k_norm = RMSNorm(heads.size, self._eps)
        self.attention = Attention(heads, causal=False, scale=1.0)
        self.o_proj = ClippedLinear(vision, heads.query, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        query = self._paired(self.q_norm.each(self.q_proj(x, batch), batch))
        key = self._paired(self.k_norm.each(self.k_proj(x, batch), batch))
        value_heads = self.v_proj(x, batch).unflatten(1, (-1, self._head_size))
        value = _unweighted_norm(value_heads, self._eps).flatten(1)
        qkv = LinearOutput(torch.cat([query, key, value], 1))
        return self.o_proj(self.attention(qkv, batch), batch)

    def _paired(self, heads: Tensor) -> Tensor:
        """Each axis rotates within its own half of a head, where our kernels pair the halves.

        Swapping the middle quarters of queries and keys alike leaves their products unchanged.
        """
        quarters = heads.view(len(heads), -1, 2, 2, self._head_size // 4)
        return quarters.transpose(2, 3).flatten(1)


class PatchFeedForward(nn.Module):
    def __init__(self, vision: Any) -> None:
        super().__init__()
        inner = split(vision.intermediate_size)
        self.gate_proj = ClippedLinear(vision, vision.hidden_size, inner)
        self.up_proj = ClippedLinear(vision, vision.hidden_size, inner)
        self.activation = Activation(vision.hidden_activation)
        self.down_proj = ClippedLinear(vision, inner, vision.hidden_size)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        gate = LinearOutput(self.gate_proj(x, batch))
        inner = self.activation(gate, batch, times=self.up_proj(x, batch))
        return self.down_proj(inner, batch)


class PatchBlock(nn.Module):
    def __init__(self, vision: Any) -> None:
        super().__init__()
        width = vision.hidden_size
        eps = vision.rms_norm_eps
        self.input_layernorm = RMSNorm(width, eps)
        self.self_attn = PatchAttention(vision)
        self.post_attention_layernorm = RMSNorm(width, eps)
        self.pre_feedforward_layernorm = RMSNorm(width, eps)
        self.mlp = PatchFeedForward(vision)
        self.post_feedforward_layernorm = RMSNorm(width, eps)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x, batch), batch)
        x = self.post_attention_layernorm.onto(attended, x, batch)
        hidden = self.mlp(self.pre_feedforward_layernorm(x, batch), batch)
        return self.post_feedforward_layernorm.onto(hidden, x, batch)


def _unweighted_norm(x: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x.float(), x.shape[-1:], None, eps).to(x.dtype)


class PaddedPatchTower(Tower):
    """The processor gives each patch with its column and row, and pads with patches at -1."""

    usual_features = _USUAL_FEATURES
    most_features = _MOST_FEATURES

    def __init__(self, config: Any, patch: int, merge: int, table_rows: int) -> None:
        super().__init__(config)
        self.patch_values = 3 * patch**2
        self.patches_per_feature = merge**2
        self.table_rows = table_rows
        self.has_two_way_images = config.text_config.use_bidirectional_attention == "vision"
        self._merge = merge

    def count_features(self, arrays: Arrays) -> int:
        padded = expect(arrays, "image_position_ids", 1, None, 2)[0]
        expect(arrays, "pixel_values", 1, len(padded), self.patch_values)
        positions = padded[(padded != -1).any(1)]
        if not len(positions) or positions.min() < 0 or positions.max() >= self.table_rows:
            raise misfit(f"image_position_ids are not from 0 to {self.table_rows - 1}")
        if (np.bincount(self._cells(positions)) != self.patches_per_feature).any():
            raise misfit(f"its patches are not whole {self._merge} by {self._merge} cells")
        return len(positions) // self.patches_per_feature

    def blank_image(self) -> Arrays:
        return {
            "pixel_values": np.zeros((1, self.patches_per_feature, self.patch_values), np.uint8),
            "image_position_ids": np.indices((self._merge, self._merge)).T.reshape(1, -1, 2),
        }

    def _cells(self, positions: np.ndarray) -> np.ndarray:
        columns, rows = (positions // self._merge).T
        return rows * (columns.max() + 1) + columns

    def _patches(self, call: TowerCall, *, centred: bool) -> tuple[Tensor, np.ndarray]:
        """Return the real patches, cell by cell, and their positions. Centred ones span -1 to 1."""
        patches = []
        positions = []
        for image in call.images:
            padded = image.arrays["image_position_ids"][0]
            real = np.flatnonzero(padded[:, 0] >= 0)
            order = real[np.argsort(self._cells(padded[real]), kind="stable")]
            array = image.arrays["pixel_values"][0, order].reshape(len(order), -1, 3)
            if centred:
                scale = tuple(2 * value for value in image.scale)
                shift = tuple(2 * value - 1 for value in image.shift)
                image = replace(image, scale=scale, shift=shift)  # type: ignore[arg-type]
            patches.append(call.pixels(image, array, colour_dim=2))
            positions.append(padded[order].astype(np.int64))
        return torch.cat(patches).flatten(1), np.concatenate(positions)

    def _project(self, x: Tensor, projection: Linear, call: TowerCall) -> Tensor:
        batch = feature_batch(call)
        normed = _unweighted_norm(x, self.config.vision_config.rms_norm_eps)
        return projection(normed, batch).total()


class Gemma4Tower(PaddedPatchTower):
    projectors = ("embed_vision",)

    def __init__(self, config: Any) -> None:
        vision = config.vision_config
        super().__init__(
            config, vision.patch_size, vision.pooling_kernel_size, vision.position_embedding_size
        )
        width = vision.hidden_size
        self._frequencies = rotary_frequencies(vision, rotated_head_size(vision.head_dim, 1) // 4)
        blocks = nn.ModuleList(PatchBlock(vision) for _ in range(vision.num_hidden_layers))
        self.vision_tower: Any = Named(
            patch_embedder=Named(
                input_proj=Linear(self.patch_values, width),
                position_embedding_table=StackedTables(2, self.table_rows, width),
            ),
            encoder=Named(layers=blocks),
        )
        if vision.standardize:
            self.vision_tower.std_bias = Vector(width)
            self.vision_tower.std_scale = Vector(width)
        self.embed_vision: Any = Named(embedding_projection=Linear(width, self.width))

    def attends_both_ways(self, layer: Attention) -> bool:
        return self.has_two_way_images and layer.window is not None

    def encode(self, call: TowerCall) -> Encoding:
        tower = self.vision_tower
        patches, positions = self._patches(call, centred=True)
        lengths = [[image.num_features * self.patches_per_feature] for image in call.images]
        batch = call.batch("tower", lengths, axial_angles(call, positions, self._frequencies))

        columns, rows = call.upload(positions.T)
        table = tower.patch_embedder.position_embedding_table
        places = table(columns, batch) + table(self.table_rows + rows, batch)
        x = tower.patch_embedder.input_proj(patches, batch).total() + places
        for block in tower.encoder.layers:
            x = block(x, batch)
            yield

        pooled = x.unflatten(0, (-1, self.patches_per_feature)).mean(1).float() * x.shape[1] ** 0.5
        if self.config.vision_config.standardize:
            pooled = (pooled - tower.std_bias.values) * tower.std_scale.values
        return self._project(pooled.to(x.dtype), self.embed_vision.embedding_projection, call)


class Gemma4UnifiedTower(PaddedPatchTower):
    """It has no blocks: each large patch becomes a feature by itself."""

    projectors = ("embed_vision.multimodal_embedder",)

    def __init__(self, config: Any) -> None:
        vision = config.vision_config
        super().__init__(config, vision.model_patch_size, 1, vision.mm_posemb_size)
        width = vision.mm_embed_dim
        projection = Linear(vision.output_proj_dims, self.width)
        self.embed_vision: Any = Named(
            patch_ln1=LayerNorm(self.patch_values, _LAYER_NORM_EPS),
            patch_dense=Linear(self.patch_values, width, bias=True),
            patch_ln2=LayerNorm(width, _LAYER_NORM_EPS),
            pos_embedding=StackedTables(self.table_rows, 2, width),
            pos_norm=LayerNorm(width, _LAYER_NORM_EPS),
            multimodal_embedder=Named(embedding_projection=projection),
        )
        if self.has_two_way_images:
            # In this model alone, transformers lets a token look back over its image beyond the
            # window, where those keys are no longer kept.
            self.exact_features = config.text_config.sliding_window

    def attends_both_ways(self, layer: Attention) -> bool:
        """As in transformers' `forward`, which training calls, the global layers do so too."""
        return self.has_two_way_images

    def encode(self, call: TowerCall) -> Encoding:
        embedder = self.embed_vision
        patches, positions = self._patches(call, centred=False)
        batch = call.batch("tower", [[image.num_features] for image in call.images])
        x = embedder.patch_dense(embedder.patch_ln1(patches, batch), batch)
        columns, rows = call.upload(positions.T)
        table = embedder.pos_embedding
        places = table(2 * columns, batch) + table(2 * rows + 1, batch)
        x = embedder.pos_norm(embedder.patch_ln2(x, batch), batch, places)
        yield
        return self._project(x, embedder.multimodal_embedder.embedding_projection, call)
