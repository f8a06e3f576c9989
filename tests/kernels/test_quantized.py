"""Products with packed weights against their definition: under the interpreter in float32, or
on a GPU.
"""

from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from manylora.kernels.cuda.linear import dense
from manylora.kernels.cuda.padding import new_input
from manylora.kernels.cuda.quantized import fp8, packed
from manylora.kernels.cuda.workspace import read_device_info
from manylora.kernels.formats import QuantizedMatrix
from manylora.kernels.formats.rounding import to_fp8, to_groups
from manylora.kernels.interface import launch
from tests.support.marks import WITHOUT_GPU

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
CARD = read_device_info(DEVICE)
OUTPUTS, INPUTS = (1040, 2112) if ON_GPU else (24, 416)
TOKENS = (1, 8, 9, 16, 17, 50, 100, 256, 400, 700) if ON_GPU else (3,)
SOME_TOKENS = (1, 100, 700) if ON_GPU else TOKENS
ERROR = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
"""Relative to a row's norm: a few roundings of the type."""
HALF = [pytest.param(dtype, marks=pytest.mark.gpu) for dtype in (torch.bfloat16, torch.float16)]


def random(*shape):
    return torch.randn(*shape, device=DEVICE)


def random_codes(kind, size, inputs=INPUTS):
    torch.manual_seed(0)
    codes = to_groups(random(OUTPUTS, inputs) * (0.2 + random(OUTPUTS, 1).abs()), kind, size)
    if codes.zeros is None:
        return codes
    zeros = torch.randint_like(codes.zeros, 16 if kind == "int4" else 256)
    return replace(codes, zeros=zeros, scales=codes.scales.half().float())


def error(ours, reference):
    return ((ours.float() - reference).norm(dim=1) / reference.norm(dim=1)).max().item()


def check(weight, codes, dtype, tokens=TOKENS):
    values, bias = codes.values(), random(len(codes)).to(dtype)
    assert (weight.dense() - values).norm() / values.norm() < ERROR[dtype]
    for count in tokens:
        x = random(count, values.shape[1]).to(dtype)
        assert error(y := weight.matmul(x, bias), x.float() @ values.T + bias) < ERROR[dtype], count
        assert not ON_GPU or torch.equal(y, weight.matmul(x, bias))


@pytest.mark.parametrize("dtype", [torch.float32, *HALF])
@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("int4", 128),
        ("int8", INPUTS),
        ("e4m3", 128),
        ("e2m1", 32),
        ("e2m1", 16),
        ("int4", 16),
        *[("nf4", 64), ("fp4", 64)] * ON_GPU,
    ],
)
def test_packed(kind, size, dtype):
    codes = random_codes(kind, size)
    weight = packed.pack(codes, dtype, CARD)
    assert weight.order is None and weight.group == min(size, 128)
    check(
        weight,
        codes,
        dtype,
        TOKENS if (kind, size) in (("int4", 128), ("nf4", 64), ("e2m1", 16)) else SOME_TOKENS,
    )


@pytest.mark.parametrize(("kind", "size"), [("int4", 128), ("e2m1", 16), ("e4m3", 128)])
@pytest.mark.parametrize("rows", [16, 32])
@WITHOUT_GPU
def test_hoppers_whole_chunks_through_pointers_and_a_descriptor(kind, size, rows):
    codes = random_codes(kind, size)
    weight = packed.pack(codes, torch.float32, CARD)
    tiles = weight.tilings[0]._replace(rows=rows)
    check(replace(weight, tilings=[tiles], has_warpgroups=True), codes, torch.float32, [35])


@pytest.mark.parametrize("dtype", [torch.float32, HALF[0]])
@pytest.mark.parametrize("kind", ["int4", "nf4"])
def test_groups_in_any_order_and_cut_anywhere(kind, dtype):
    """As GPTQ's desc_act leaves them on one rank of several, with that rank's padding."""
    codes = random_codes(kind, 128, 512)
    codes = replace(codes, groups=codes.groups[torch.randperm(512)])
    index = torch.cat([torch.arange(100, 300), torch.full((8,), -1)])
    cut = codes.columns(index)
    assert torch.equal(cut.values(), codes.values()[:, index] * (index >= 0).to(DEVICE))
    weight = packed.pack(cut, dtype, CARD)
    assert weight.order is not None
    check(weight, cut, dtype, SOME_TOKENS)


def test_groups_too_small_for_a_tile_are_not_packed():
    assert packed.pack(random_codes("e2m1", 8), torch.float32, CARD) is None


def test_every_e4m3_code_decodes_without_the_type():
    every = torch.tensor(
        [code for code in range(256) if code & 127 != 127] + [0, 0],
        dtype=torch.uint8,
        device=DEVICE,
    )
    codes = QuantizedMatrix(
        "e4m3",
        every.view(2, 128),
        torch.ones(2, 1, device=DEVICE),
        torch.zeros(128, dtype=torch.long),
    )
    assert torch.equal(packed.pack(codes, torch.float32, CARD).dense(), codes.values())


@pytest.mark.parametrize("dtype", HALF if ON_GPU else [torch.float16])
@pytest.mark.parametrize("outputs", [24, 1040 if ON_GPU else 72])
def test_dense(outputs, dtype):
    if ON_GPU and not CARD.overlaps:
        pytest.skip("needs Hopper")
    weight, bias = random(outputs, INPUTS).to(dtype), random(outputs).to(dtype)
    for count in TOKENS[:6]:
        plan = dense.plan(
            x := random(count, INPUTS).to(dtype), weight, bias, CARD._replace(capability=90)
        )
        assert plan.grid[1] > 1
        assert (
            error(plan.product(launch).total(), x.float() @ weight.float().T + bias) < ERROR[dtype]
        ), count


@pytest.mark.parametrize("dtype", HALF[:1] if ON_GPU else [torch.float16])
@pytest.mark.parametrize(("count", "covered"), [(80, 128), (160, 256)])
def test_spare_rows_are_read_and_change_nothing(count, covered, dtype):
    if ON_GPU and not CARD.overlaps:
        pytest.skip("needs Hopper")
    hopper = CARD._replace(capability=90)
    codes = random_codes("int4", 128)
    values = codes.values()
    x = new_input(values.to(dtype), count, INPUTS)
    x._base.fill_(torch.nan)
    x.normal_()
    plans = [dense.plan(x, values.to(dtype), None, hopper)]
    if ON_GPU:
        plans.append(packed.pack(codes, dtype, hopper).plan(x, None))
    for plan in plans:
        assert plan.arguments["x"].shape == [covered, INPUTS]
        assert error(plan.product(launch).total(), x.float() @ values.T) < ERROR[dtype]


def fp8_weight(in_blocks, dtype):
    codes = random_codes("e4m3", 128) if in_blocks else to_fp8(random_codes("e4m3", 128).values())
    codes = replace(codes, rounds_inputs=True).rows(torch.arange(OUTPUTS // 16 * 16))
    if ON_GPU and CARD.capability < 89:
        pytest.skip("this card has no FP8 type")
    return codes, fp8.pack(codes, dtype, CARD if ON_GPU else CARD._replace(capability=89))


@pytest.mark.parametrize("dtype", HALF if ON_GPU else [torch.float16])
@pytest.mark.parametrize("in_blocks", [False, True])
def test_fp8(in_blocks, dtype):
    codes, weight = fp8_weight(in_blocks, dtype)
    values, bias = codes.values(), random(len(codes)).to(dtype)
    assert error(weight.dense(), values) < ERROR[dtype]
    for count in TOKENS:
        x = to_fp8(random(count, INPUTS) * random(count, 1))
        rounded = fp8.Fp8Activations(x.codes.view(torch.float8_e4m3fn), x.scales)
        assert error(weight.multiply(rounded, bias), x.values() @ values.T + bias) < ERROR[dtype], (
            count
        )


@pytest.mark.parametrize("in_blocks", [False, True])
def test_fp8_expands_without_a_copy_in_float32(in_blocks):
    codes, weight = fp8_weight(in_blocks, torch.bfloat16)

    class NothingLarger(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert not torch.is_tensor(result) or result.nbytes <= 2 * weight.codes.nbytes
            return result

    with NothingLarger():
        values = weight.dense()
    assert torch.equal(values, codes.values().bfloat16())


@pytest.mark.gpu
def test_no_token_changes_the_fp8_rounding_of_another():
    codes, weight = fp8_weight(False, torch.bfloat16)
    x = random(700, INPUTS).bfloat16()
    x[1:] *= 1000
    alone = weight.matmul(x[:1]).float()
    assert (
        error(alone, to_fp8(x[:1]).values() @ codes.values().T)
        < 0.01
        < error(alone, x[:1].float() @ codes.values().T)
    )
    for count in TOKENS:
        assert error(weight.matmul(x[:count])[:1], alone) < 0.004


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.add_(1),
        lambda x: x[0].zero_(),
        lambda x: x.__setitem__(0, 1),
        lambda x: torch.neg(x + 1, out=x),
        lambda x: torch.cat([x, x]),
        lambda x: x.numpy(),
    ],
)
def test_any_operation_drops_a_tensors_fp8_copy(use):
    tensor = torch.ones(2, 16)
    rounded = fp8.Fp8Activations.empty_like(tensor)
    x = fp8.with_fp8_copy(tensor, *rounded)
    assert fp8.split_fp8_copy(x)[1].codes is rounded.codes
    assert not isinstance(use(x), fp8.WithFp8Copy)
    plain, copy = fp8.split_fp8_copy(x)
    assert plain is tensor and copy is None
