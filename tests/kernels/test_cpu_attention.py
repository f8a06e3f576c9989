"""The CPU's attention of a span that takes several blocks, against the definition."""

import numpy as np
import pytest
import torch

from manylora.kernels.interface import Spans
from manylora.kernels.mixers.attention import AttentionWeights, cpu_spans

LENGTH, SIZE = 704, 8


@pytest.mark.parametrize(
    ("causal", "chunks"), [(True, [LENGTH]), (True, [100, 603, 1]), (False, [LENGTH])]
)
@pytest.mark.parametrize(
    ("window", "soft_cap"), [(40, None), (300, 2.0), (None, 2.0), (None, None)]
)
def test_long_spans_attend_in_bounded_blocks(causal, chunks, window, soft_cap):
    torch.manual_seed(0)
    query, key_value = torch.randn(LENGTH, 4, SIZE), torch.randn(2, LENGTH, 2, SIZE)
    cache, pages = (
        (torch.empty_like(key_value), torch.randperm(LENGTH // 16)[None])
        if chunks[1:]
        else (None, None)
    )
    shape = {"heads": 4, "kv_heads": 2, "head_size": SIZE, "scale": 0.5, "rotary": None}
    weights = AttentionWeights(
        **shape, causal=causal, window=window, soft_cap=soft_cap, cache=cache
    )
    parts, start = [], 0
    for count in chunks:
        attender = cpu_spans.Attender(
            Spans(np.array([0]), np.array([start]), np.array([count]), ()), pages, window
        )
        if cache is not None:
            cache[:, attender.written] = key_value[:, start : start + count]
        parts.append(
            attender.attend(
                query[start : start + count], key_value[:, start : start + count], weights
            )
        )
        assert all(mask.shape[2] <= cpu_spans._MASKED_QUERIES for mask in attender._masks.values())
        start += count

    key, value = key_value.repeat_interleave(2, 2)
    scores = torch.einsum("qhd,khd->hqk", query, key) * 0.5
    scores = torch.tanh(scores / soft_cap) * soft_cap if soft_cap else scores
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    hidden = (distance.abs() > (window or LENGTH)) | ((distance < 0) & causal)
    expected = torch.einsum(
        "hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value
    )
    torch.testing.assert_close(torch.cat(parts), expected)
