"""What a layer keeps of a sequence between steps.

The runner sizes and allocates it from these declarations.
"""

from typing import NamedTuple

import torch
from torch import nn


class Paged(NamedTuple):
    """A tensor of [parts, slots, *shape], which grows with the sequence.

    With `window`, only the latest tokens' slots are needed.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    window: int | None
    parts: int = 2
    """Attention has keys and values."""
    tokens_per_slot: int = 1
    """It must divide a page's tokens."""


class Recurrent(NamedTuple):
    """Float32 tensors of these shapes, however long the sequence."""

    shapes: tuple[tuple[int, ...], ...]


class Shared(NamedTuple):
    """It reads an earlier layer's."""

    layer: nn.Module


State = Paged | Recurrent | Shared
