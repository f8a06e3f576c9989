"""The memory and the time that a vision tower takes, worked out from its layers' shapes."""

from typing import NamedTuple

import torch
from torch import nn

from manylora.layers import Attention, Experts, Linear
from manylora.models.towers.tower import Tower
from manylora.runner.backends.interface import GRAPH_FEATURES
from manylora.scheduler.plan import ImageRules, Limits, Readout

_CALL_SHARE = 1 / 8
"""By default, one call of the tower may take this share of the memory that the weights leave."""
_CALL_PATCHES = 16384
"""Small images share a call up to this many patches, which is enough to fill any GPU."""
_WIDEST_COPIES = 4
"""A call holds up to this many times its widest product's input and output, with fragmentation."""
_CACHE_SHARE = 1 / 64
_MOST_CACHE_BYTES = 2**30
"""The cache of encodings grows to that share and this size, or to two of the largest images."""
_POOLED_FEATURES = 16384
"""A step of whole inputs holds this many features, or two of the largest images."""
_TOWER_SLOWDOWN = 2
"""A tower is narrow, so it multiplies at about half of the decoder's rate."""
_ATTENTION_SLOWDOWN = 3
"""Its attention is slower yet, since the kernel pads heads of 72 or 80 values to 128."""


class ImageBudgets(NamedTuple):
    max_features: int
    """The most features of one image."""
    call_features: int
    """The most features that one call of the tower makes."""
    call_bytes: int
    cache_bytes: int
    feature_bytes: int

    def step_features(self, limits: Limits) -> int:
        """Return the most features in a step. One of whole inputs is as long as the context."""
        if limits.readout is Readout.LAST_TOKEN:
            return limits.step_tokens
        return min(limits.step_tokens, max(_POOLED_FEATURES, 2 * self.max_features))

    def kept_bytes(self, limits: Limits) -> int:
        """Return the memory of the features that outlive a call."""
        features = self.step_features(limits) + min(limits.step_tokens, GRAPH_FEATURES)
        return self.cache_bytes + features * self.feature_bytes


def shrinking_budgets(
    tower: Tower, wanted: int | None, spare: int, dtype: torch.dtype
) -> list[ImageBudgets]:
    """Return the budgets for `spare` bytes, then smaller ones."""
    return [_divide(tower, wanted, int(spare * share), dtype) for share in (1, 1 / 2, 1 / 4, 0)]


def _divide(tower: Tower, wanted: int | None, spare: int, dtype: torch.dtype) -> ImageBudgets:
    """Size the tower's work for `spare` bytes, or for images of `wanted` features."""
    feature_bytes = tower.depth * tower.width * dtype.itemsize
    widest = max(rows * sum(linear.weights.weight.shape) for linear, rows in _linears(tower))
    bytes_in_call = _WIDEST_COPIES * widest * dtype.itemsize + 2 * feature_bytes
    affordable = int(_CALL_SHARE * spare / bytes_in_call)

    max_features = wanted or max(tower.usual_features, min(tower.most_features, affordable))
    if tower.exact_features:
        max_features = min(max_features, tower.exact_features)
    call_features = max(max_features, min(_CALL_PATCHES // tower.patches_per_feature, affordable))
    cache_bytes = min(int(_CACHE_SHARE * spare), _MOST_CACHE_BYTES)
    return ImageBudgets(
        max_features=max_features,
        call_features=call_features,
        call_bytes=call_features * bytes_in_call,
        cache_bytes=max(cache_bytes, 2 * max_features * feature_bytes),
        feature_bytes=feature_bytes,
    )


def image_rules(tower: Tower, decoder: nn.Module) -> ImageRules:
    """Describe the model's images to the scheduler, with their cost in tokens of a prompt."""
    per_token = 0
    two_way = False
    for layer in decoder.modules():
        if isinstance(layer, Linear):
            per_token += layer.weights.weight.shape.numel()
        elif isinstance(layer, Experts):
            per_token += 3 * layer.weights.top * layer.weights.hidden * layer.weights.width
        elif isinstance(layer, Attention):
            two_way |= layer.two_way_images

    products = sum(rows * linear.weights.weight.shape.numel() for linear, rows in _linears(tower))
    per_feature = _TOWER_SLOWDOWN * products
    attentions = [layer.weights for layer in tower.modules() if isinstance(layer, Attention)]
    per_key = 2 * _ATTENTION_SLOWDOWN * sum(layer.heads * layer.head_size for layer in attentions)
    per_pair = 0
    if tower.tile_patches:
        per_feature += per_key * tower.patches_per_feature * tower.tile_patches
    else:
        per_pair = per_key * tower.patches_per_feature**2
    return ImageRules(two_way, tower.grid_merge, per_feature / per_token, per_pair / per_token)


def _linears(tower: Tower) -> list[tuple[Linear, int]]:
    """Each linear layer, and the rows that it multiplies for one feature."""
    return [
        (layer, tower.patches_per_feature if sites[0].stage == "tower" else 1)
        for layer, sites in tower.layers_and_sites()
        if isinstance(layer, Linear)
    ]
