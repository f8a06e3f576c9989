"""cuDNN's attention for most of a long prompt's work, where it is faster than the paged kernel.

It takes the opening of a sequence whole. For later queries it takes the keys that a whole block of
them sees, and the paged kernel goes on from that result to the remaining keys.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from manylora.config.engine import PAGE_TOKENS
from manylora.kernels.cuda.workspace import DeviceInfo
from manylora.kernels.mixers.attention import AttentionWeights
from manylora.kernels.mixers.attention.lists import GRAIN, OPENINGS, PREFIXES, Prefix

logger = logging.getLogger(__name__)


def suits(weights: AttentionWeights, device_info: DeviceInfo, like: Tensor) -> bool:
    """Whether this is plain causal attention in 16 bits, on Hopper or later."""
    if device_info.capability < 90 or like.itemsize != 2:
        return False
    if not weights.causal or not weights.stores or weights.gated or weights.caches_fp8:
        return False
    return weights.window is None and weights.has_plain_scores


def seed(
    out: Tensor, seeds: Tensor, qkv: Tensor, prefix: Prefix, weights: AttentionWeights
) -> None:
    """Write cuDNN's share of one span into `out`, and its log-sum-exps into `seeds`."""
    queries, keys, values = _split(qkv, weights)
    out = out.view(queries.shape)
    if prefix.opening:
        own = slice(prefix.token, prefix.token + prefix.opening)
        out[own], _ = _attend(queries[own], keys[own], values[own], weights.scale, causal=True)
    if not prefix.blocks:
        return
    _, most_keys = prefix.blocks[-1]
    if weights.cache is None or weights.page_table is None:
        earlier = slice(prefix.token, prefix.token + most_keys)
        keys = keys[earlier].contiguous()
        values = values[earlier].contiguous()
    else:
        pages = weights.page_table[prefix.row, : most_keys // PAGE_TOKENS]
        keys = _gather(weights.cache[0], pages)
        values = _gather(weights.cache[1], pages)
    for token, num_keys in prefix.blocks:
        block = slice(token, token + GRAIN)
        out[block], seeds[block] = _attend(
            queries[block], keys[:num_keys], values[:num_keys], weights.scale, causal=False
        )


def _gather(cache: Tensor, pages: Tensor) -> Tensor:
    """A contiguous copy of the tokens in those pages."""
    return cache.unflatten(0, (-1, PAGE_TOKENS)).index_select(0, pages).flatten(0, 1)


def _split(qkv: Tensor, weights: AttentionWeights) -> Sequence[Tensor]:
    heads = qkv.view(len(qkv), -1, weights.head_size)
    return heads.split([weights.heads, weights.kv_heads, weights.kv_heads], 1)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """The output and the log of softmax's denominator, for tensors of [tokens, heads, size]."""
    batches = (each[None].transpose(1, 2) for each in (queries, keys, values))
    # The public function does not return the denominator.
    y, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *batches, None, True, 0, causal, scale=scale
    )
    return y[0].transpose(0, 1), log_sums.view(queries.shape[1], -1).T


def prepare(
    attentions: Sequence[AttentionWeights],
    device_info: DeviceInfo,
    step_tokens: int,
    length: int,
    like: Tensor,
) -> tuple[int, int]:
    """Have cuDNN plan every length now, on the thread that will run steps.

    Returns the most queries and the most keys that it is then ready for.
    """
    by_shape = {}
    for layer in attentions:
        if suits(layer, device_info, like):
            by_shape[layer.heads, layer.kv_heads, layer.head_size, layer.scale] = layer
    if not by_shape:
        return 0, 0
    openings = [tokens for tokens in OPENINGS if tokens <= min(step_tokens, length)]
    prefixes = []
    if step_tokens >= 2 * GRAIN:
        prefixes = [tokens for tokens in PREFIXES if tokens + GRAIN <= length]
    try:
        for layer in by_shape.values():
            _run_every_length(layer, openings, prefixes, like)
    except RuntimeError as error:
        logger.info(
            "Long prompts use the paged kernel alone, since cuDNN does not take this model: %s",
            error,
        )
        return 0, 0
    return max(openings, default=0), max(prefixes, default=0)


def _run_every_length(
    layer: AttentionWeights, openings: Sequence[int], prefixes: Sequence[int], like: Tensor
) -> None:
    width = (layer.heads + 2 * layer.kv_heads) * layer.head_size
    qkv = like.new_zeros(max(openings, default=GRAIN), width)
    queries, keys, values = _split(qkv, layer)
    for tokens in openings:
        _attend(queries[:tokens], keys[:tokens], values[:tokens], layer.scale, causal=True)
    for tokens in prefixes:
        keys = like.new_zeros(tokens, layer.kv_heads, layer.head_size)
        _attend(queries[:GRAIN], keys, keys, layer.scale, causal=False)


def gathered_bytes(
    attentions: Sequence[AttentionWeights], device_info: DeviceInfo, keys: int, like: Tensor
) -> int:
    """The memory that one layer's copy of that many cached keys and values takes."""
    suited = [layer for layer in attentions if suits(layer, device_info, like)]
    width = max((2 * layer.kv_heads * layer.head_size for layer in suited), default=0)
    return keys * width * like.itemsize
