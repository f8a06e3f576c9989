"""cuDNN's attention for most of a long prompt's work, where it is faster than the paged kernel.

It takes the opening of a sequence whole. For later queries it takes the keys that a whole block of
them sees, and the paged kernel goes on from that result to the remaining keys.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from manylora.config.engine import PAGE_TOKENS
from manylora.kernels.cuda.work import GRAIN, OPENINGS, PREFIXES, Prefix
from manylora.kernels.cuda.workspace import DeviceInfo
from manylora.kernels.interface import AttentionWeights

logger = logging.getLogger(__name__)


def suits(weights: AttentionWeights, device_info: DeviceInfo, like: Tensor) -> bool:
    plain = weights.causal and weights.stores and not weights.gated and not weights.caches_fp8
    plain = plain and weights.window is None and weights.soft_cap is None and weights.sinks is None
    return plain and device_info.capability >= 90 and like.itemsize == 2


def seed(
    out: Tensor, seeds: Tensor, qkv: Tensor, prefix: Prefix, weights: AttentionWeights
) -> None:
    queries, keys, values = _split(qkv, weights)
    out = out.view(queries.shape)
    if prefix.opening:
        own = slice(prefix.token, prefix.token + prefix.opening)
        out[own] = _attend(queries[own], keys[own], values[own], weights.scale, causal=True)[0]
    if not prefix.blocks:
        return
    longest = prefix.blocks[-1][1]
    if weights.cache is None or weights.page_table is None:
        keys, values = (each[prefix.token :][:longest].contiguous() for each in (keys, values))
    else:
        pages = weights.page_table[prefix.row, : longest // PAGE_TOKENS]
        keys, values = (
            each.unflatten(0, (-1, PAGE_TOKENS)).index_select(0, pages).flatten(0, 1)
            for each in weights.cache
        )
    for token, seen in prefix.blocks:
        block = slice(token, token + GRAIN)
        out[block], seeds[block] = _attend(
            queries[block], keys[:seen], values[:seen], weights.scale, causal=False
        )


def _split(qkv: Tensor, weights: AttentionWeights) -> Sequence[Tensor]:
    return qkv.view(len(qkv), -1, weights.head_size).split(
        [weights.heads, weights.kv_heads, weights.kv_heads], 1
    )


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """Tensors are [tokens, heads, size]. The public function does not return the log of softmax's
    denominator.
    """
    batches = (each[None].transpose(1, 2) for each in (queries, keys, values))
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

    Returns the most queries and keys.
    """
    kinds = {
        (a.heads, a.kv_heads, a.head_size, a.scale): a
        for a in attentions
        if suits(a, device_info, like)
    }
    openings = [tokens for tokens in OPENINGS if tokens <= min(step_tokens, length)]
    prefixes = [
        tokens for tokens in PREFIXES if tokens + GRAIN <= length and step_tokens >= 2 * GRAIN
    ]
    if not kinds:
        return 0, 0
    try:
        for kind in kinds.values():
            qkv = like.new_zeros(
                max(openings, default=GRAIN), (kind.heads + 2 * kind.kv_heads) * kind.head_size
            )
            queries, keys, values = _split(qkv, kind)
            for tokens in openings:
                _attend(queries[:tokens], keys[:tokens], values[:tokens], kind.scale, causal=True)
            for tokens in prefixes:
                keys = like.new_zeros(tokens, kind.kv_heads, kind.head_size)
                _attend(queries[:GRAIN], keys, keys, kind.scale, causal=False)
    except RuntimeError as error:
        logger.info(
            "Long prompts use the paged kernel alone, since cuDNN does not take this model: %s",
            error,
        )
        return 0, 0
    return max(openings, default=0), max(prefixes, default=0)


def gathered_bytes(
    attentions: Sequence[AttentionWeights], device_info: DeviceInfo, keys: int, like: Tensor
) -> int:
    widths = (
        2 * each.kv_heads * each.head_size for each in attentions if suits(each, device_info, like)
    )
    return keys * max(widths, default=0) * like.itemsize
