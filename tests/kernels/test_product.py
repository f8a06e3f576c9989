import pytest
import torch

from manylora.kernels.cpu import product


@pytest.mark.parametrize("intel", [False, True])
@pytest.mark.parametrize("shape", [(1, 24), (40, 24), (2100, 1024)], ids=str)
def test_every_arrangement_gives_the_product(monkeypatch, intel, shape):
    monkeypatch.setattr(product, "_mkl_is_at_home", lambda: intel)
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(5, shape[1]),
        torch.randn(shape) * shape[1] ** -0.5,
        torch.randn(shape[0]),
    )
    expected = (x.double() @ weight.double().T + bias).float()
    torch.testing.assert_close(product.linear(x, product.arrange(weight), bias), expected)
