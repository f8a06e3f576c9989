"""Masks, cut-offs and logprobs: the CPU's versions, and the Triton ones under the interpreter or on
a GPU.
"""

from unittest import mock

import numpy as np
import pytest
import torch

from manylora.kernels.cpu import sampling as cpu
from manylora.kernels.cuda.sampling import sample as sampling
from manylora.kernels.cuda.sampling.logprob_stats import logprob_stats
from manylora.kernels.cuda.sampling.masks import mask

WITHOUT_GPU = pytest.mark.skipif(
    torch.cuda.is_available(), reason="Triton compiles for the GPU here"
)


def versions(on_cpu, in_triton):
    return pytest.mark.parametrize(
        ("apply", "device", "width"),
        [
            pytest.param(on_cpu, "cpu", 9001, id="cpu"),
            pytest.param(in_triton, "cpu", 9001, id="interpreted", marks=WITHOUT_GPU),
            pytest.param(in_triton, "cuda", 151_937, id="cuda", marks=pytest.mark.gpu),
        ],
    )


@pytest.mark.parametrize("spare_words", [-3, 0, 2])
@versions(cpu.mask, mask)
def test_only_tokens_whose_bit_is_set_are_kept(apply, device, width, spare_words):
    rows, words = [3, 0, 2], -(-width // 32) + spare_words
    bits = np.random.default_rng(0).random((len(rows), 32 * words)) < [[0.5], [0.001], [0.999]]
    masks = torch.from_numpy(np.packbits(bits, axis=1, bitorder="little").view(np.int32))
    expected = (logits := torch.randn(5, width)).clone()
    for row, own in zip(rows, bits, strict=True):
        expected[row, np.setdiff1d(np.arange(width), own.nonzero())] = -torch.inf
    apply(
        logits := logits.to(device),
        torch.tensor(rows, dtype=torch.int32, device=device),
        masks.to(device),
    )
    assert torch.equal(logits.cpu(), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@versions(cpu.logprob_stats, logprob_stats)
def test_standings_give_each_tokens_logprob_and_rank(apply, device, width):
    logits = torch.randn(6, width, generator=torch.Generator().manual_seed(0)) * 4
    logits[1] += 3000
    logits[2, 1::2], logits[3, 7], logits[4, 7], logits[5] = (
        -torch.inf,
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    tokens = torch.tensor([width - 1, logits[1].argmax(), 8, 3, 3, -1], dtype=torch.int32)
    own, rank, peak, log_mass = apply(logits.to(device), tokens.to(device)).cpu().T
    expected = logits.double().log_softmax(1)[range(6), tokens]
    torch.testing.assert_close(
        own - peak - log_mass, expected.float(), atol=1e-5, rtol=0, equal_nan=True
    )
    order = logits[:3].argsort(1, descending=True)
    assert rank[:3].tolist() == ((order == tokens[:3, None]).nonzero()[:, 1] + 1).tolist()


def rows_to_cut(width):
    noise = torch.randn(width, generator=torch.Generator().manual_seed(0))
    steep = 0.3 * noise - 1.2 * noise.roll(1).argsort().add(1).log()
    one_lane = noise.index_add(
        0, lane := torch.arange(5, width, 8192), torch.full(lane.shape, 12.0)
    )
    few = noise.where(noise.roll(1) > 3.3, -torch.inf)
    return torch.stack(
        [noise, steep, noise.sort().values, noise.bfloat16().float(), 0 * noise, one_lane, few]
    )


@pytest.mark.parametrize(
    "cut", [(0, 0.9, 0), (0, 0.3, 0), (7, 1, 0), (9000, 0.8, 0), (50, 0.9, 0.02)], ids=str
)
@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=[WITHOUT_GPU, pytest.mark.slow]),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_cut_off_is_that_of_a_sort_however_poor_the_guesses(device, cut):
    logits, (top_k, top_p, min_p) = rows_to_cut(70_001), cut
    knobs = torch.tensor([[0.7, *cut, 0.5, 1]] * len(logits), device=device)
    sampling.sample(logits.to(device), knobs)
    for row, lowest in zip(logits.double(), knobs[:, -1].tolist(), strict=True):
        mass = ((row - row.max()) / 0.7).exp()
        mass *= (mass >= min_p) & (mass >= mass.topk(top_k or len(row)).values[-1])
        shares = mass / mass.sum()
        assert (
            shares[row > lowest].sum() < top_p + 1e-6 and shares[row >= lowest].sum() > top_p - 1e-6
        )
        assert shares[row == lowest].sum() > 0


@WITHOUT_GPU
def test_top_p_reads_a_row_only_a_few_times():
    blocks = 4
    with mock.patch.object(sampling, "_masses", wraps=sampling._masses) as reads:
        sampling.sample(
            rows_to_cut(blocks * 8192)[:2], torch.tensor([[0.7, 0, 0.9, 0, 0.5, 0]] * 2)
        )
    assert 2 <= reads.call_count / blocks / 2 <= 5  # bisection takes about 15
