"""Marks that many tests share."""

import pytest
import torch

WITHOUT_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="runs on the GPU here")


def quick(names, *chosen):
    """The names as parameters, of which all but the chosen are slow."""
    return [pytest.param(name, marks=() if name in chosen else pytest.mark.slow) for name in names]
