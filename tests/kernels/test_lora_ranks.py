"""Triton's LoRA at ranks from 1 to 512 in one batch, in every shape of tile."""

import pytest
import torch

from manylora.kernels.cuda import lora_items
from manylora.kernels.cuda.linear.launcher import LinearLauncher
from manylora.kernels.cuda.lora.launcher import TUNED_SIZES
from manylora.kernels.cuda.lora.vocabulary import add_lora
from manylora.kernels.cuda.quantized import packed
from manylora.kernels.cuda.workspace import Workspace, read_device_info
from manylora.kernels.formats import Dense
from manylora.kernels.formats.rounding import to_groups
from manylora.kernels.interface import Group, LinearWeights
from manylora.kernels.table import Field
from tests.kernels.test_kernels import BENCHES, ON_GPU, Bench

RANKS = (1, 7, 8, 16, 17, 33, 64, 100, 256, 512) if ON_GPU else (1, 9, 33, 136)
INPUTS, WIDTH = (2048, 1040) if ON_GPU else (80, 40)


@pytest.fixture(params=BENCHES[1:])
def bench(request):
    torch.manual_seed(0)
    return Bench(*request.param)


def adapter(bench, *ranks):
    """One rank for each part, from the first site on."""
    entries = {}
    for site, rank in enumerate(ranks, 1):
        a = bench.random(rank, INPUTS, std=INPUTS**-0.5)
        b = bench.random(rank, WIDTH, std=rank**-0.5)
        entries[site] = {Field.RANK: rank, Field.A: a, Field.B: b}
    return entries


@pytest.mark.parametrize(
    ("tile", "is_large", "longest"),
    [
        (lora_items.FEW_ROWS, False, 6),
        pytest.param(lora_items.FEW_ROWS, False, 150, marks=pytest.mark.slow),
        (lora_items.MANY_ROWS, False, 18),
        (lora_items.SHARED, False, 66),
        pytest.param(lora_items.LARGE, False, 300, marks=pytest.mark.slow),
        (lora_items.LARGE, True, 34),
        (lora_items.LARGE_MID_RANK, True, 34),
        (lora_items.LARGE_HIGH_RANK, True, 66),
    ],
    ids=str,
)
def test_every_rank_in_one_batch(bench, tile, is_large, longest, monkeypatch):
    monkeypatch.setattr("manylora.kernels.cuda.work.lora_tile", lambda *_: tile)
    monkeypatch.setattr("manylora.kernels.cuda.workspace._SIDE_BY_SIDE", 0 if is_large else 1536)
    pairs = zip(RANKS, reversed(RANKS), strict=True)
    adapters = [None, *(adapter(bench, gate, up) for gate, up in pairs)]
    counts = [3, longest, *[1, 2, 5] * 3][: len(adapters)]
    kernels, naive = bench.kernels(counts, adapters)
    x = bench.random(sum(counts), INPUTS)
    weight = bench.random(2 * WIDTH, INPUTS, std=INPUTS**-0.5)
    ours = LinearWeights(Dense(weight), None, 1, (WIDTH, WIDTH))
    theirs = LinearWeights(Dense(weight.float()), None, 1, (WIDTH, WIDTH))

    expected = naive.linear(x.float(), theirs)
    bench.check(kernels.linear(x, ours).total(), expected.total())
    activated = kernels.activate(kernels.linear(x, ours), "silu", True)
    bench.check(activated, naive.activate(expected, "silu", True))
    moved = (expected.total() - x.float() @ weight.float().T).norm(dim=1) > 0.1
    assert moved.tolist() == [False] * 3 + [True] * sum(counts[1:])


@pytest.mark.slow
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("tokens", TUNED_SIZES)
def test_each_tuning_of_a_small_step(bench, tokens, has_bias, monkeypatch):
    monkeypatch.setattr("manylora.kernels.cuda.work.lora_tile", lambda *_: lora_items.FEW_ROWS)
    entries = adapter(bench, RANKS[1], RANKS[-2], RANKS[-1])
    if has_bias:
        entries[2] |= {Field.SCALE: torch.rand(WIDTH) + 0.5, Field.BIAS: torch.randn(WIDTH)}
    kernels, naive = bench.kernels([tokens], [entries])
    x = bench.random(tokens, INPUTS)
    weight = bench.random(3 * WIDTH, INPUTS, std=INPUTS**-0.5)
    ours = kernels.linear(x, LinearWeights(Dense(weight), None, 1, (WIDTH,) * 3))
    theirs = naive.linear(x.float(), LinearWeights(Dense(weight.float()), None, 1, (WIDTH,) * 3))
    assert (theirs.total() - x.float() @ weight.float().T).norm(dim=1).min() > 1
    bench.check(ours.total(), theirs.total())


def test_lora_may_start_before_the_base_product(bench, monkeypatch):
    monkeypatch.setattr(LinearLauncher, "_lora_starts_first", lambda *_: True)
    monkeypatch.delattr(LinearLauncher, "_with_lora_beside")
    kernels, naive = bench.kernels([2, 3], [None, adapter(bench, RANKS[-1])])
    x = bench.random(5, INPUTS)
    codes = to_groups(bench.random(WIDTH, INPUTS, std=INPUTS**-0.5), "int4", 16)
    weight = packed.pack(codes, x.dtype, read_device_info(x.device))
    ours = kernels.linear(x, LinearWeights(weight, None, 1, (WIDTH,)))
    theirs = naive.linear(x.float(), LinearWeights(Dense(codes.values()), None, 1, (WIDTH,)))
    bench.check(ours.total(), theirs.total())


@pytest.mark.parametrize(
    ("runs", "tile"),
    [
        ([(512, 8)] * 31 + [(512, 128)], lora_items.LARGE),
        ([(4096, 32)], lora_items.LARGE_MID_RANK),
        ([(512, 64), (512, 256)], lora_items.LARGE_HIGH_RANK),
        ([(2000, 64)] + [(1, 64)] * 200, lora_items.LARGE_MID_RANK),
    ],
)
def test_a_large_steps_tile_suits_its_average_token(runs, tile):
    sizes, ranks = torch.tensor(runs).numpy().T
    bounds = torch.tensor([0, *sizes.cumsum()]).numpy()
    assert lora_items.tile_for_ranks(lora_items.AdapterRuns(ranks * 0, ranks, bounds)) == tile


def test_lora_on_the_head(bench):
    entries = [None, *(adapter(bench, rank) for rank in RANKS)]
    (arena, residents), _ = bench.lay_out(entries)
    counts = [2, 18, *[1] * (len(RANKS) - 1)]
    x = bench.random(sum(counts), INPUTS)
    logits = torch.randn(len(x), WIDTH, device=bench.device)
    expected = logits.clone()
    groups = []
    for resident, own, count in zip(residents, entries, counts, strict=True):
        first = groups[-1].stop if groups else 0
        groups.append(Group(resident, first, first + count))
        if own:
            rows = slice(first, first + count)
            expected[rows] += x[rows].float() @ own[1][Field.A].float().T @ own[1][Field.B].float()
    assert (expected - logits)[2:].norm(dim=1).min() > 0.01

    weights = LinearWeights(Dense(bench.random(WIDTH, INPUTS)), None, 1, (WIDTH,))
    add_lora(Workspace(arena, rows=0, paged=False), logits, x, weights, groups)
    bench.check(logits, expected)
