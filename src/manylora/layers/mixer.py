"""What the layers through which tokens reach each other have in common."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from manylora.kernels.interface import LinearOutput, MixerKind
from manylora.layers.batch import Batch
from manylora.layers.layer import Layer
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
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
    """Its `forward` takes its operations from `batch.kernels.mixer`.

    The layers that it is given must be attributes of the parent module, assigned before it. It
    keeps them in tuples, so that they are not taken for child modules.
    """

    kind: ClassVar[MixerKind]
    weights: Any

    def sites(self, path: str) -> Sequence[Site]:
        return ()

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        self.weights = self._gather(context)

    def _gather(self, context: LoadContext) -> Any:
        """Return what its kernels need, from the layers that it was given."""
        raise NotImplementedError

    def size(self, itemsize: int) -> MixerSize:
        """Return its size where a value takes `itemsize` bytes. It need not be loaded."""
        raise NotImplementedError


class RecurrentLayer(Mixer):
    """Keeps its inputs in a step with drafts, to advance its earlier state by those that stood."""

    kept_rows: Tensor
    """Where the step's tokens are kept, among twice as many rows. The runner sets it."""
    _inputs: tuple[Tensor, ...] = ()

    def advance(self, batch: Batch, x: LinearOutput, *more: Tensor) -> Tensor:
        """Advance the state by the step's tokens, and return their outputs."""
        raise NotImplementedError

    def forward(self, batch: Batch, x: LinearOutput, *more: Tensor) -> Tensor:
        if not batch.verifies:
            return self.advance(batch, x, *more)
        inputs = x.total(), *more
        if not self._inputs:  # made once, since CUDA graphs hold on to them
            num_rows = 2 * len(self.kept_rows)
            self._inputs = tuple(each.new_zeros(num_rows, each.shape[1]) for each in inputs)
        for kept, each in zip(self._inputs, inputs, strict=True):
            kept.index_copy_(0, self.kept_rows[: len(each)], each)
        return self.advance(batch, LinearOutput(inputs[0]), *more)

    def replay(self, batch: Batch) -> None:
        """Advance by kept inputs. The batch's token ids are their indices."""
        x, *more = (kept.index_select(0, batch.token_ids) for kept in self._inputs)
        self.advance(batch, LinearOutput(x), *more)


def mixer_weights(model: nn.Module) -> dict[MixerKind, list[Any]]:
    """Return the weights of a loaded model's mixers, by their kind."""
    by_kind: dict[MixerKind, list[Any]] = {}
    for layer in model.modules():
        if isinstance(layer, Mixer):
            by_kind.setdefault(layer.kind, []).append(layer.weights)
    return by_kind
