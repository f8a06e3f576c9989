"""What a layer keeps of a sequence between steps.

The runner sizes and allocates it from these declarations.
"""

from typing import NamedTuple

import torch
from torch import nn


class Paged(NamedTuple):
    """A key and a value of this shape for each token.

    With `window`, only the latest tokens' are needed.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    window: int | None


class Recurrent(NamedTuple):
    """Float32 tensors of these shapes, however long the sequence."""

    shapes: tuple[tuple[int, ...], ...]


class Shared(NamedTuple):
    """It reads an earlier layer's."""

    layer: nn.Module


State = Paged | Recurrent | Shared
