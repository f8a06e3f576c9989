"""What the layers through which tokens reach each other have in common."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from torch import nn

from manylora.kernels.interface import MixerKind
from manylora.layers.layer import Layer
from manylora.weights.sites import Site


class MixerSize(NamedTuple):
    """A mixer's size over all ranks, from which a benchmark works out the limit of its speed."""

    width: int
    """The mean of the widths of all queries and of all outputs; or the values in its state."""
    kept_bytes: int
    """For each token; or for each sequence, if it is recurrent."""
    window: int | None = None
    recurrent: bool = False


class Mixer(Layer):
    """Its `forward` takes its operations from `batch.kernels.mixer`."""

    kind: ClassVar[MixerKind]
    weights: Any

    def sites(self, path: str) -> Sequence[Site]:
        return ()

    def size(self, itemsize: int) -> MixerSize:
        """Return its size where a value takes `itemsize` bytes. It need not be loaded."""
        raise NotImplementedError


def mixer_weights(model: nn.Module) -> dict[MixerKind, list[Any]]:
    """Return the weights of a loaded model's mixers, by their kind."""
    by_kind: dict[MixerKind, list[Any]] = {}
    for layer in model.modules():
        if isinstance(layer, Mixer):
            by_kind.setdefault(layer.kind, []).append(layer.weights)
    return by_kind
