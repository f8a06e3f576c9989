"""Bit masks over logits: the CPU's version, and the Triton one under the interpreter or on a GPU."""

import numpy as np
import pytest
import torch

from manylora.kernels.cpu.sampling import mask as cpu_mask
from manylora.kernels.cuda.masks import mask

WITHOUT_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles for the GPU here")


@pytest.mark.parametrize("spare_words", [-3, 0, 2])
@pytest.mark.parametrize(
    ("apply", "device", "width"),
    [
        pytest.param(cpu_mask, "cpu", 5001, id="cpu"),
        pytest.param(mask, "cpu", 5001, id="interpreted", marks=WITHOUT_GPU),
        pytest.param(mask, "cuda", 151_937, id="cuda", marks=pytest.mark.gpu),
    ],
)
def test_only_tokens_whose_bit_is_set_are_kept(apply, device, width, spare_words):
    rows, words = [3, 0, 2], -(-width // 32) + spare_words
    bits = np.random.default_rng(0).random((len(rows), 32 * words)) < [[0.5], [0.001], [0.999]]
    masks = torch.from_numpy(np.packbits(bits, axis=1, bitorder="little").view(np.int32))
    expected = (logits := torch.randn(5, width)).clone()
    for row, own in zip(rows, bits, strict=True):
        expected[row, np.setdiff1d(np.arange(width), own.nonzero())] = -torch.inf
    apply(logits := logits.to(device), torch.tensor(rows, dtype=torch.int32, device=device), masks.to(device))
    assert torch.equal(logits.cpu(), expected)
