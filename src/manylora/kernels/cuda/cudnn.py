"""cuDNN's attention for the start of a long prompt, where it takes a third less time than the paged kernel."""

import logging
import warnings
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from manylora.kernels.cuda.work import LONG_GRAIN, LONG_PROMPT
from manylora.kernels.interface import AttentionWeights

logger = logging.getLogger(__name__)

_LONGEST = 16384


def attend(qkv: Tensor, weights: AttentionWeights) -> Tensor:
    heads = qkv.view(1, len(qkv), -1, weights.head_size).transpose(1, 2)
    query, key, value = heads.split([weights.heads, weights.kv_heads, weights.kv_heads], 1)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=weights.scale, enable_gqa=True)
    return out[0].transpose(0, 1).flatten(1)


def prepare(attentions: Sequence[AttentionWeights], tokens: int, like: Tensor) -> int:
    """Have cuDNN plan every length now, on the thread that will run steps. Returns the longest, or 0."""
    if not attentions or any(a.gated or a.sinks is not None or not a.stores for a in attentions):
        return 0
    first = attentions[0]
    kinds = {(a.heads, a.kv_heads, a.head_size, a.causal, a.reach, a.soft_cap) for a in attentions}
    suits = kinds == {(first.heads, first.kv_heads, first.head_size, True, None, None)} and like.itemsize == 2
    suits = suits and not first.caches_fp8
    if not suits or tokens < LONG_PROMPT or torch.cuda.get_device_capability(like.device) < (9, 0):
        return 0
    lengths = range(LONG_PROMPT, min(tokens, _LONGEST) + 1, LONG_GRAIN)
    qkv = like.new_zeros(lengths[-1], (first.heads + 2 * first.kv_heads) * first.head_size)
    try:
        with warnings.catch_warnings(action="ignore"):
            for length in lengths:
                attend(qkv[:length], first)
    except RuntimeError as error:
        logger.info("Long prompts use the paged kernel, since cuDNN does not take this model: %s", error)
        return 0
    return lengths[-1]
