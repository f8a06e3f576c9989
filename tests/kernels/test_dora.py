"""DoRA's kernel against its definition, for each form of weight."""

from dataclasses import replace

import pytest
import torch

from manylora.kernels.cuda.quantized import fp8, packed
from manylora.kernels.cuda.workspace import read_device_info
from manylora.kernels.formats import Dense, Joined
from manylora.kernels.formats.rounding import to_fp8, to_groups
from manylora.runner.adapters import norms
from manylora.runner.backends.cuda.norms import GpuNormMeter
from manylora.weights.sites import DoraFactors, HeldMatrix
from tests.support.marks import WITHOUT_GPU

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CARD = read_device_info(DEVICE)._replace(capability=90)


def weight_of(form, matrix, dtype):
    """A weight in that form, and its values."""
    if form == "dense":
        return Dense(matrix.to(dtype)), matrix.to(dtype).float()
    if form.startswith("fp8"):
        codes = to_fp8(matrix) if form == "fp8" else to_groups(matrix, "e4m3", 128)
        return fp8.pack(replace(codes, rounds_inputs=True), torch.float16, CARD), codes.values()
    codes = to_groups(matrix, "e2m1", 16) if form == "nvfp4" else to_groups(matrix, "int4", 32)
    if form == "desc_act":
        codes = replace(codes, groups=codes.groups[torch.randperm(len(codes.groups))])
    return packed.pack(codes, dtype, CARD), codes.values()


@pytest.mark.parametrize(
    ("dtype", "error"),
    [
        pytest.param(torch.float32, 1e-5, marks=WITHOUT_GPU),
        pytest.param(torch.bfloat16, 4e-3, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("form", ["dense", "fp8", "fp8 blocks", "int4", "nvfp4", "desc_act"])
def test_each_form_of_weight(form, dtype, error):
    torch.manual_seed(0)
    weight, values = weight_of(form, torch.randn(48, 160, device=DEVICE), dtype)
    order = torch.randperm(40)
    joined = Joined([Dense(values[:5].to(dtype)), weight])
    matrices = {
        "whole": HeldMatrix(weight, range(48)),
        "part": HeldMatrix(joined, range(13, 53), tuple(order.tolist())),
    }
    rows = {"whole": values.cpu(), "part": values.cpu()[8:][order.argsort()]}
    factors = {
        "whole": DoraFactors(torch.randn(3, 160), torch.randn(48, 3), torch.ones(160)),
        "part": DoraFactors(torch.randn(20, 160), torch.randn(40, 20) / 4, torch.rand(160)),
    }
    meter = GpuNormMeter(matrices, DEVICE)
    meter.warm_up(dtype)
    ours = norms.measure_in_batches(meter.measure, meter.sites, dtype, factors)
    for name, own in factors.items():
        a, b, columns = (tensor.to(dtype).float() for tensor in own)
        expected = (rows[name] * columns + b @ a).norm(dim=1)
        assert torch.allclose(ours[name], expected, rtol=error), name
