"""The layers that models are built from.

A model made of them gets adapters and tensor parallelism unasked.
"""

from manylora.kernels.interface import LinearOutput
from manylora.layers.attention import Attention
from manylora.layers.batch import Batch
from manylora.layers.embedding import Embedding
from manylora.layers.experts import Experts, Router
from manylora.layers.head import Head
from manylora.layers.linear import Activation, Linear
from manylora.layers.norm import LayerNorm, RMSNorm
from manylora.layers.rotary import Rotary
from manylora.layers.vector import Vector
from manylora.weights.sharding import Heads, split

__all__ = [
    "Activation",
    "Attention",
    "Batch",
    "Embedding",
    "Experts",
    "Head",
    "Heads",
    "LayerNorm",
    "Linear",
    "LinearOutput",
    "RMSNorm",
    "Rotary",
    "Router",
    "Vector",
    "split",
]
