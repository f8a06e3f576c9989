"""A `Linear` on its own."""

import pytest
import torch

from manylora.layers import Linear
from manylora.runner.backends.cpu import CpuBackend
from manylora.weights.checkpoint import Checkpoint, RandomCheckpoint
from manylora.weights.context import LoadContext
from manylora.weights.quantization.config import QuantConfig
from manylora.weights.sharding import Ranks


@pytest.fixture
def default_is_bfloat16():
    """As a trainer that shares the engine's process may set it."""
    torch.set_default_dtype(torch.bfloat16)
    yield
    torch.set_default_dtype(torch.float32)


def test_a_bias_is_not_rounded_to_the_default_dtype_of_the_process(default_is_bfloat16):
    cpu = torch.device("cpu")
    checkpoint = Checkpoint(RandomCheckpoint(0, cpu, torch.float32), QuantConfig())
    context = LoadContext(cpu, torch.float32, Ranks(), max_positions=16, matmul=CpuBackend.matmul)
    layer = Linear(8, 16, bias=True)
    layer.load(layer.sites("proj"), 0, checkpoint, context)
    assert torch.equal(layer.weights.bias, checkpoint.open("proj.bias", (16,)))
