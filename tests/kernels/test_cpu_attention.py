"""The CPU's attention and recurrences against their definitions, in odd shapes, at each width."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from manylora.kernels.cpu import CpuKernels
from manylora.kernels.interface import LinearOutput, NormWeights, Spans
from manylora.kernels.mixers.attention import ATTENTION, AttentionWeights
from manylora.kernels.mixers.delta import DELTA, DeltaWeights
from manylora.kernels.mixers.mamba import MAMBA, MambaWeights
from tests.support.processors import processor  # noqa: F401
from tests.support.reference_kernels import ReferenceKernels

LENGTH = 208
CHUNKS = (70, 1, 5, 131, 1)


def step(starts, counts):
    spans = Spans(np.arange(len(counts)), np.array(starts), np.array(counts), ())
    return CpuKernels(spans, torch.from_numpy(spans.positions)), ReferenceKernels(spans)


def in_chunks(x, run):
    """Pass one sequence through `run(kernels, its tokens)`, over several steps."""
    starts = np.cumsum([0, *CHUNKS]).tolist()
    parts = zip(starts, x.split(CHUNKS), strict=False)
    return torch.cat([run(step([start], [len(part)])[0], part) for start, part in parts])


def attend(operations, qkv, weights):
    return operations.attend(operations.store(LinearOutput(qkv.clone()), weights), weights)


def random_layer(heads, kv_heads, size, pairs, **fields):
    angles = torch.rand(LENGTH, pairs) * 6
    rotary = torch.stack([angles.cos(), angles.sin()], 1)
    shape = {"heads": heads, "kv_heads": kv_heads, "head_size": size, "scale": size**-0.5}
    fields = {"causal": True, "window": None, "soft_cap": None} | fields
    weights = AttentionWeights(rotary=rotary, **shape, **fields)
    return weights, torch.randn(LENGTH, (heads * (1 + weights.gated) + 2 * kv_heads) * size)


@pytest.mark.parametrize("plain", [True, False])
def test_a_sequence_in_chunks_attends_as_a_whole(processor, plain):
    torch.manual_seed(0)
    for heads, kv_heads, size, pairs in (7, 1, 6, 3), (10, 2, 23, 5), (4, 1, 80, 40):
        fields = {"window": 75, "soft_cap": 2.0, "gated": True, "sinks": torch.randn(heads)}
        weights, qkv = random_layer(heads, kv_heads, size, pairs, **({} if plain else fields))
        expected = attend(step([0], [LENGTH])[1], qkv, weights)
        cache = torch.full((2, LENGTH, kv_heads, size), torch.nan)
        paged = replace(weights, cache=cache, page_table=torch.randperm(LENGTH // 16)[None].int())
        ours = in_chunks(qkv, lambda ours, part: attend(ours.mixer(ATTENTION), part, paged))  # noqa: B023
        torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("window", [None, 30])
def test_an_encoders_inputs_see_both_ways_and_not_each_other(processor, window):
    torch.manual_seed(0)
    weights, qkv = random_layer(3, 3, 21, 4, causal=False, window=window)
    ours, naive = step([0] * len(CHUNKS), CHUNKS)
    expected = attend(naive, qkv, weights)
    torch.testing.assert_close(attend(ours.mixer(ATTENTION), qkv, weights), expected)


def test_the_delta_rule_in_chunks(processor):
    torch.manual_seed(0)
    heads, key_heads, key_size, value_size = 6, 2, 21, 75
    channels = 2 * key_heads * key_size + heads * value_size
    weights = DeltaWeights(
        heads=heads,
        key_heads=key_heads,
        key_size=key_size,
        value_size=value_size,
        convolution=torch.randn(4, channels),
        rates=-torch.rand(heads),
        time_bias=torch.randn(heads),
        norm=NormWeights(torch.randn(value_size), None, 0, 1e-3, False),
        state=torch.full((2, heads, value_size, key_size), torch.nan),
        history=torch.full((2, 4, channels), torch.nan),
        page_table=torch.ones(1, 1, dtype=torch.int32),
    )
    x = torch.randn(LENGTH, channels + heads * (value_size + 2))
    ours = in_chunks(x, lambda ours, part: ours.mixer(DELTA).recur(LinearOutput(part), weights))
    expected = step([0], [LENGTH])[1].recur(LinearOutput(x), weights)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_mambas_scan_in_chunks(processor):
    torch.manual_seed(0)
    rates, skip = -torch.rand(6), torch.randn(6)
    pages, table = torch.full((2, 6, 5, 21), torch.nan), torch.ones(1, 1, dtype=torch.int32)
    sizes = {"heads": 6, "groups": 2, "head_size": 5, "state_size": 21, "time_limits": (0, 99)}
    weights = MambaWeights(
        **sizes, rates=rates, time_bias=0, skip=skip, norm=None, state=pages, page_table=table
    )
    x = torch.randn(LENGTH, 150)
    state, expected = 0, []
    for gate, value, b, c, time in (row.split([30, 30, 42, 42, 6]) for row in x):
        b, c = (each.view(2, 1, 21).repeat_interleave(3, 0) for each in (b, c))
        time, value = time.exp().log1p().view(6, 1, 1), value.view(6, 5, 1)
        state = state * (time * rates.view(6, 1, 1)).exp() + time * value * b
        out = (state * c).sum(2) + skip[:, None] * value[..., 0]
        expected.append(out.flatten() * gate * gate.sigmoid())

    def scan(kernels, part):
        return kernels.mixer(MAMBA).scan(LinearOutput(part), part[:, 30:144], weights)

    torch.testing.assert_close(in_chunks(x, scan), torch.stack(expected), atol=1e-4, rtol=1e-4)
