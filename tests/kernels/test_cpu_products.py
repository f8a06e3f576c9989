"""The CPU's products against their definition, in every format and at each vector width."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from manylora.kernels import onednn, table
from manylora.kernels.cpu import CpuKernels
from manylora.kernels.cpu.panels import pack_plain, pack_quantized
from manylora.kernels.formats import Dense, QuantizedMatrix
from manylora.kernels.formats.rounding import to_groups
from manylora.kernels.interface import Group, LinearWeights, Spans
from manylora.kernels.table import BLOCK, Field, Layout, Resident
from tests.support.processors import processor  # noqa: F401

TOKENS = (1, 2, 3, 4, 5, 13, 201)


def shapes(rng):
    """Outputs and inputs: the least, several chunks and panels, and odd ones."""
    return [(1, 1), (130, 1100), *rng.integers(2, 200, (3, 2)).tolist()]


def assert_close(ours, expected, tolerance=2e-6):
    assert (ours.double() - expected).abs().max() <= tolerance * expected.abs().max().clamp(min=1)


def check_products(weight, values):
    outputs, inputs = values.shape
    bias = torch.randn(outputs)
    for tokens in TOKENS:
        x = torch.randn(tokens, inputs)
        assert_close(weight.matmul(x, bias), x.double() @ values.double().T + bias)
    torch.testing.assert_close(weight.dense(), values, rtol=2e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_floats_stay_as_stored(processor, dtype):
    torch.manual_seed(0)
    for shape in shapes(np.random.default_rng(0)):
        stored = torch.randn(shape).to(dtype)
        weight = pack_plain(stored, torch.float32)
        assert weight.codes.dtype == dtype
        check_products(weight, stored.float())


def quantized(form, shape, rng):
    kind, _, variant = form.partition(" ")
    size = int(rng.choice([7, 16, 32, 600]))
    matrix = to_groups(torch.randn(shape), kind, size)
    if variant == "2 bits":
        return replace(matrix, codes=matrix.codes % 4, zeros=torch.randint_like(matrix.zeros, 4))
    if variant == "shuffled with zeros":
        zeros = torch.randint_like(matrix.zeros, 16 if kind == "int4" else 256)
        groups = matrix.groups[torch.randperm(shape[1])]
        return replace(matrix, zeros=zeros, groups=groups, scales=matrix.scales.half().float())
    if variant == "with a global scale":
        row_scales = torch.rand(shape[0]) + 0.5
        scales = matrix.scales.to(torch.float8_e4m3fn).float() * row_scales[:, None]
        return replace(matrix, scales=scales, row_scales=row_scales)
    return matrix


@pytest.mark.parametrize(
    "form",
    [
        "e4m3",
        "int8",
        "int4",
        "nf4",
        "int4 2 bits",
        "int4 shuffled with zeros",
        "e2m1 with a global scale",
        pytest.param("int8 shuffled with zeros", marks=pytest.mark.slow),
        pytest.param("fp4", marks=pytest.mark.slow),
    ],
)
def test_codes_stay_packed(processor, form):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    for shape in shapes(rng)[1:]:
        matrix = quantized(form, shape, rng)
        check_products(pack_quantized(matrix, torch.float32), matrix.values())


def test_every_e4m3_code_is_exact(processor):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    matrix = QuantizedMatrix("e4m3", codes[:, None], torch.rand(254, 1), torch.zeros(1).long())
    product = pack_quantized(matrix, torch.float32).matmul(torch.ones(1, 1))
    assert torch.equal(product, matrix.values().T)


@pytest.mark.parametrize(
    ("kind", "size", "scale_dtype", "stored_bits"),
    [
        ("int8", 1024, torch.bfloat16, 8),
        ("int4", 128, torch.float16, 4 + 16 / 128),
        ("nf4", 64, torch.float32, 4 + 8 / 64),
        ("e2m1", 32, torch.bfloat16, 4 + 8 / 32),
    ],
)
def test_memory_is_near_the_stored_size(kind, size, scale_dtype, stored_bits):
    matrix = to_groups(torch.randn(1024, 1024), kind, size)
    matrix = replace(matrix, scales=matrix.scales.to(scale_dtype).float())
    held = vars(pack_quantized(matrix, torch.float32)).values()
    nbytes = sum(tensor.nbytes for tensor in held if isinstance(tensor, torch.Tensor))
    assert nbytes < 1.15 * 1024 * 1024 * stored_bits / 8


def random_step(rng, inputs, widths, dtype):
    """Spans with adapters of random ranks, and what each does to its rows of a base product."""
    counts = rng.choice([1, 1, 2, 5, 37], 5)
    spans = Spans(np.arange(5), np.zeros(5, int), counts, [Group(None, 0, 1)])
    x = torch.randn(spans.tokens, inputs).to(dtype)
    scale = torch.ones(spans.tokens, sum(widths), dtype=torch.double)
    update = torch.zeros_like(scale)
    arena = torch.full((2**21,), torch.nan, dtype=dtype)
    start = 1
    for index in range(1, 5):
        rows = slice(*spans.bounds[index : index + 2])
        entries = {}
        for site, width in enumerate(widths):
            columns = slice(sum(widths[:site]), sum(widths[: site + 1]))
            rank = int(rng.choice([0, 1, 3, 16, 35]))
            a = (torch.randn(rank, inputs) / inputs**0.5).to(dtype)
            b = torch.randn(rank, width).to(dtype)
            update[rows, columns] = x[rows].double() @ a.double().T @ b.double()
            entries[site] = {Field.RANK: rank, Field.A: a, Field.B: b} if rank else {}
            if index == 4:
                entries[site] |= {Field.SCALE: torch.rand(width), Field.BIAS: torch.randn(width)}
                scale[rows, columns] = entries[site][Field.SCALE].double()
                update[rows, columns] += entries[site][Field.BIAS]
        buffer, placed, _ = table.pack(entries, {}, len(widths), dtype)
        arena[start * BLOCK :][: len(buffer)] = buffer
        rank = int(placed[:, Field.RANK].max())
        layout = Layout(table=placed, rank=rank, extras=index == 4, attachments={}, settings=None)
        spans.groups.append(Group(Resident(arena, start, layout), index, index + 1))
        start += len(buffer) // BLOCK
    return spans, x, scale, update


@pytest.fixture
def restored_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("dtype", "pack", "tolerance"),
    [
        (torch.float32, pack_plain, 2e-6),
        (torch.bfloat16, lambda weight, _: Dense(onednn.arrange(weight)), 1e-2),
    ],
    ids=["in one call", "after oneDNN"],
)
def test_each_row_gets_its_own_adapter(processor, restored_threads, dtype, pack, tolerance):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    for inputs, widths in (3, (1,)), (70, (24, 7, 65)), (129, (530, 64)), (64, (5, 6, 7, 80)):
        spans, x, scale, update = random_step(rng, inputs, widths, dtype)
        weight = torch.randn(sum(widths), inputs).to(dtype)
        weights = LinearWeights(pack(weight, dtype), None, 0, widths)
        kernels = CpuKernels(spans, torch.from_numpy(spans.positions))
        expected = x.double() @ weight.double().T * scale + update
        torch.set_num_threads(1)
        alone = kernels.linear(x, weights).total()
        assert_close(alone, expected, tolerance)
        torch.set_num_threads(3)
        shared = kernels.linear(x, weights).total()
        assert_close(shared, expected, tolerance)
        if pack is pack_plain:  # on some processors oneDNN splits its sums among threads
            assert torch.equal(shared, alone)
