"""The Triton kernels of the newer mixers beside the CPU's, which the families' tests hold to
transformers. Sizes here are odd, or on a GPU the published ones.
"""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from manylora.kernels.interface import LinearOutput, NormWeights
from manylora.kernels.mixers.convolution import CONVOLUTION, ConvolutionWeights
from manylora.kernels.mixers.indexer import INDEXER, IndexerWeights
from manylora.kernels.mixers.mamba import MAMBA, MambaWeights
from manylora.kernels.mixers.sparse_attention import SPARSE_ATTENTION, SparseAttentionWeights
from tests.kernels.test_kernels import BENCHES, ON_GPU, Bench, attention_weights, bench  # noqa: F401

pytestmark = pytest.mark.parametrize("bench", BENCHES[1:], indirect=True)
STEPS = [[1, 2, 200 if ON_GPU else 19], [70 if ON_GPU else 5, 1, 1]]
KEPT = pytest.mark.parametrize("kept", [True, False], ids=["in steps", "whole"])


def moved(value, device, dtype=None):
    """A copy of a tensor, a norm or a mixer's weights. `dtype` is for caches alone."""
    if isinstance(value, torch.Tensor):
        return value.to(device, dtype, copy=True)
    if isinstance(value, NormWeights):
        return value._replace(weight=value.weight.to(device))
    if not hasattr(value, "page_table"):
        return value
    fields = {name: moved(each, device) for name, each in vars(value).items()}
    if fields.get("cache") is not None:
        fields["cache"] = fields["cache"].to(dtype)
    return replace(value, **fields)


def run_steps(bench, kind, weights, steps, call, *widths):
    """Yield both sides' results for each step, with its positions. Inputs have those widths."""
    on_device = moved(weights, bench.device, bench.dtype)
    cpu = Bench("cpu", torch.float32, triton=False)
    starts = np.zeros(len(steps[0]), int)
    for counts in steps:
        paged = weights.page_table is not None
        ours, _ = bench.kernels(counts, None, starts.tolist(), {kind: on_device}, paged)
        theirs, _ = cpu.kernels(counts, None, starts.tolist())
        inputs = [bench.random(sum(counts), width) for width in widths]
        expected = call(
            theirs.mixer(kind), weights, *(moved(x, "cpu", torch.float32) for x in inputs)
        )
        yield call(ours.mixer(kind), on_device, *inputs).cpu(), expected, theirs.spans.positions
        starts += counts


def pages(*shape):
    return torch.full((3, *shape), torch.nan)


def page_table(per_row):
    return torch.randperm(3 * per_row).int().view(3, per_row)


def norm(width):
    return NormWeights(torch.rand(width) + 0.5, None, 0, 1e-6, False)


@pytest.mark.parametrize(("gated", "taps"), [(True, 7), (False, 4)])
def test_convolve(bench, gated, taps):
    channels = 2048 if ON_GPU else 70
    weights = ConvolutionWeights(
        taps=torch.randn(taps, channels),
        bias=None if gated else torch.randn(channels),
        gated=gated,
        first=0 if gated else 8,
        history=pages(taps, channels),
        page_table=page_table(1),
    )

    def convolve(mixer, weights, x):
        return mixer.convolve(LinearOutput(x), weights)

    for ours, expected, _ in run_steps(bench, CONVOLUTION, weights, STEPS, convolve, 3 * channels):
        bench.check(ours, expected)


@KEPT
def test_mamba(bench, kept):
    heads, groups, size, state = (16, 2, 64, 128) if ON_GPU else (2, 1, 80, 24)
    weights = MambaWeights(
        heads=heads,
        groups=groups,
        head_size=size,
        state_size=state,
        rates=-torch.logspace(-2, 1, heads),
        time_bias=torch.linspace(-7, 1, heads),
        time_limits=(0.0, math.inf),
        skip=torch.randn(heads),
        norm=norm(heads * size),
        state=pages(heads, size, state) if kept else None,
        page_table=page_table(1) if kept else None,
    )
    channels = heads * size + 2 * groups * state

    def scan(mixer, weights, x, convolved):
        return mixer.norm(mixer.scan(LinearOutput(x), convolved, weights), weights, None)

    widths = heads * size + channels + heads, channels
    for ours, expected, _ in run_steps(bench, MAMBA, weights, STEPS[: 1 + kept], scan, *widths):
        bench.check(ours, expected, 3)


@KEPT
def test_the_indexer_chooses_the_earlier_of_equal_groups(bench, kept, monkeypatch):
    """With one head, half of the scores are zero, and some of those are chosen."""
    monkeypatch.setattr("manylora.kernels.mixers.indexer.cuda._SCORES", 2048 if ON_GPU else 8)
    top, length, size = (512, 9000, 128) if ON_GPU else (7, 46, 24)
    angles = torch.rand(length + 16, 4) * 6
    weights = IndexerWeights(
        heads=4 if ON_GPU else 1,
        head_size=size,
        group_size=4,
        top=top,
        query_norm=norm(size),
        key_norm=norm(size),
        rotary=torch.stack([angles.cos(), angles.sin()], 1),
    )
    if kept:
        table = page_table(length // 16 + 1)
        cache = torch.full((4 * table.numel(), weights.slot_size), torch.nan)
        weights = replace(weights, cache=cache, page_table=table)

    def select(mixer, weights, x):
        return mixer.select(LinearOutput(x), weights).sort().values

    steps = [[2, length - 3, 1], [1, 1, 3], [1, 2, 1]] if kept else [[2, length, 1]]
    width = (weights.heads + 1) * size
    for ours, expected, positions in run_steps(bench, INDEXER, weights, steps, select, width):
        is_sparse = positions >= weights.dense_tokens
        assert is_sparse.any()
        for own, wanted in zip(ours[is_sparse], expected[is_sparse], strict=True):
            # In 16 bits, nearly equal scores fall either way.
            assert torch.isin(wanted, own).float().mean() >= (0.97 if ON_GPU else 1)


@KEPT
def test_sparse_attention(bench, kept):
    top, length, size = (512, 2200, 256) if ON_GPU else (3, 22, 24)
    plain = attention_weights(heads=6, head_size=size, scale=size**-0.5, gated=True)
    weights = SparseAttentionWeights(**vars(plain), group_size=4, dense_tokens=4 * top + 3)
    if kept:
        table = page_table(length // 16 + 1)
        cache = torch.full((2, 16 * table.numel(), 2, size), torch.nan)
        weights = replace(weights, cache=cache, page_table=table)

    def attend(mixer, weights, x):
        """Each token leaves out the second group, and all but the first `top`."""
        chosen = torch.tensor([0, *range(2, top + 1)], dtype=torch.int32, device=x.device)
        heads = mixer.store(LinearOutput(x), weights)
        return mixer.attend_to(heads, chosen.repeat(len(x), 1), weights)

    steps = [[2, length - 3, 1], [1, 1, 3]] if kept else [[2, length, 1]]
    for ours, expected, _ in run_steps(bench, SPARSE_ATTENTION, weights, steps, attend, 16 * size):
        bench.check(ours, expected)
