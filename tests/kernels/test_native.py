"""Compiling and caching the CPU's kernels, and the operations that work element by element."""

import math

import pytest
import torch
import torch.nn.functional as F

from manylora.errors import ConfigError
from manylora.kernels.cpu import elementwise
from manylora.kernels.functional import ACTIVATIONS
from manylora.kernels.interface import NormWeights
from manylora.kernels.native import compiler
from manylora.kernels.native.launch import launch, load
from tests.support.processors import processor  # noqa: F401

WIDTHS = (1, 7, 16, 33, 250)


def copy(b, source, target, count):
    for lanes in b.vectors(count):
        target[lanes] = source[lanes]


def copied(source, dtype):
    target = torch.full((len(source) + 1,), 7, dtype=dtype)
    launch(copy, 0, source=source, target=target, count=len(source))
    assert target[-1].float() == 7
    return target[:-1]


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Count them, from an empty cache. Reading the count forgets what this process has loaded."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiled = []
    compile_kernel = compiler.compile_kernel
    monkeypatch.setattr(
        compiler, "compile_kernel", lambda *given: compiled.append(given) or compile_kernel(*given)
    )

    def count():
        load.cache_clear()
        assert copied(torch.arange(21.0), torch.float32).tolist() == list(range(21))
        return len(compiled)

    return count


def test_a_kernel_is_compiled_once_unless_its_file_is_damaged(compilations, tmp_path):
    assert [compilations(), compilations()] == [1, 1]
    [stored] = (tmp_path / "manylora-kernels").iterdir()
    stored.write_bytes(stored.read_bytes()[:-100])
    assert [compilations(), compilations()] == [2, 2]


def test_releases_do_not_share_kernels(compilations, monkeypatch):
    assert compilations() == 1
    monkeypatch.setattr(compiler, "__version__", "other")
    assert compilations() == 2


def test_kernels_run_where_the_cache_cannot_be_written(compilations, tmp_path):
    (tmp_path / "manylora-kernels").write_text("not a folder")
    assert [compilations(), compilations()] == [1, 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_are_read_and_rounded_as_pytorch_does(processor, dtype):
    every = torch.arange(-(2**15), 2**15 - 1).short().view(dtype)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(copied(every, torch.float32), every.float(), **exactly)
    torch.manual_seed(0)
    floats = torch.cat([torch.randn(999), every.float() * (1 + torch.finfo(dtype).eps / 2)])
    if dtype == torch.float16 and not processor.has_float16:
        with pytest.raises(ConfigError, match="--dtype float32"):
            copied(floats, dtype)
    else:
        torch.testing.assert_close(copied(floats, dtype), floats.to(dtype), **exactly)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(processor, activation):
    torch.manual_seed(0)
    function = ACTIVATIONS[activation]
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e4, -95, 95, 1e4, math.nan])])
    ours = elementwise.activate(x[None], activation, gated=False)[0]
    expected = function(x.double()).float()
    torch.testing.assert_close(ours, expected, rtol=1e-6, atol=5e-7, equal_nan=True)
    for width in WIDTHS:
        x = torch.randn(3, 2 * width)
        expected = function(x[:, :width]) * x[:, width:]
        torch.testing.assert_close(elementwise.activate(x, activation, gated=True), expected)


@pytest.mark.parametrize("centered", [False, True])
def test_norms(processor, centered):
    torch.manual_seed(0)
    for width in WIDTHS[1:]:
        x = torch.randn(3, 4, width)[:, ::2] + 3
        residual = torch.randn(3, 2, width)
        weights = NormWeights(torch.randn(width), torch.randn(width), 0, 1e-3, centered)
        norm = F.layer_norm if centered else F.rms_norm
        expected = norm(x + residual, (width,), weights.weight, eps=1e-3) + weights.bias
        out, total = elementwise.norm(x, residual, weights)
        assert torch.equal(total, x + residual)
        torch.testing.assert_close(out, expected)


def test_e4m3_is_rounded_as_pytorch_does_and_saturates(processor):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    expected = halves.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    ours = copied(copied(halves, torch.float8_e4m3fn), torch.float32)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)
