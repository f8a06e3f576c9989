"""A layer with weights declares its sites, loads the base's tensors, and packs an adapter's."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from manylora.kernels.table import Entry, Field
from manylora.layers.state import State
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.sites import Change, HeldMatrix, Site


class Layer(nn.Module):
    optional = False
    """Whether the checkpoint may lack this layer's weights. Each adapter must then bring them."""

    def sites(self, path: str) -> Sequence[Site]:
        """The modules of the transformers model that this layer, found at `path`, stands for."""
        raise NotImplementedError

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        """Read this rank's share. `first` is the index of the first site in an adapter's table."""
        raise NotImplementedError

    def pack(self, part: int, change: Change) -> Entry:
        """This rank's share of a change to the layer's site number `part`."""
        raise NotImplementedError

    def held_matrix(self, part: int) -> HeldMatrix | None:
        """The loaded matrix of the layer's site number `part`, if this rank has all of it."""
        return None

    def state(self) -> State | None:
        """What the loaded layer keeps of a sequence between steps, if anything."""
        return None

    def use_state(self, tensors: Sequence[Tensor], page_table: Tensor) -> None:
        """Take the memory for that state. Pooling runs each input whole, and gives none."""
        raise NotImplementedError


def open_tensor(checkpoint: Checkpoint, site: Site, tensor: str) -> Any:
    """A site's weight or bias as it is served, and laid out as an unquantized checkpoint has it."""
    if tensor == "bias" or site.kind == "norm":
        return checkpoint.open(f"{site.name}.{tensor}", (site.outputs,))
    codes = checkpoint.codes(site)
    if codes is None:
        return checkpoint.weight(site)
    return codes.values().T if site.transposed else codes.values()


def scaled_b(change: Change) -> Tensor:
    """B as the kernels want it, [rank, outputs], with DoRA's scale folded in."""
    assert change.b is not None
    if change.scale is None:
        return change.b.T
    return (change.b.float() * change.scale.float()[:, None]).T


def replaced_rows(change: Change) -> tuple[Tensor | None, Tensor | None]:
    """An embedding's or a head's own rows, and their ids unless they are the whole matrix."""
    if change.weight is None:
        return change.rows, change.row_ids
    if change.rows is None or change.row_ids is None:
        return change.weight, None
    return change.weight.float().index_copy(0, change.row_ids.long(), change.rows.float()), None


def present(entry: dict[Field, Tensor | int | None]) -> dict[Field, Tensor | int]:
    return {name: value for name, value in entry.items() if value is not None}
