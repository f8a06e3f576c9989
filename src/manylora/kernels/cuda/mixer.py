"""What the GPU backend needs from a kind of token mixer."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from manylora.kernels.cuda.lists import ITEM
from manylora.kernels.cuda.work import MixerWork, Sections
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import Launch, MixerKind, Spans


class StepSize(NamedTuple):
    """The most that a step of some capacity may hold."""

    tokens: int
    spans: int
    prompts: int
    """The spans that have several tokens, or all of them if there is no cache."""
    has_adapters: bool
    verifies: bool


class MixerStep(NamedTuple):
    """What a mixer launches one step's kernels from."""

    tokens: int
    """The step's tokens, with its padding."""
    sections: Sections
    lists: Sequence[Tensor]
    """The mixer's own lists, padded with zeros to its capacity."""
    host_plan: Any
    adapters: Tensor | None
    """Each token's adapter, if some adapter does more than plain LoRA."""
    launch: Launch


def count_items(section: Tensor) -> int:
    """Return how many items a list has room for."""
    return len(section) // ITEM


class CudaMixer:
    """Serves all of a model's layers of one kind. `layers` has their weights.

    What it launches may depend only on a step's capacity, since CUDA graphs replay it.
    """

    multiplications_per_key = 0
    """What one more token of context costs a prompt's token, over all its layers."""

    def __init__(self, layers: Sequence[Any], workspace: Workspace) -> None:
        self.layers = layers
        self.workspace = workspace

    def capacity(self, size: StepSize) -> tuple[int, ...]:
        """Return the most items that each of its lists can have in a step of this size."""
        return ()

    def list_work(self, spans: Spans, tokens: int) -> MixerWork:
        """List the work for these spans, in a step that is padded to `tokens`."""
        return MixerWork(())

    def operations(self, step: MixerStep) -> Any:
        """Return the object whose methods the layers call in this step."""
        raise NotImplementedError

    def warm_up(self, step_tokens: int, length: int) -> None:
        """Prepare whatever an idle step does not reach, for steps and sequences this long."""

    def extra_bytes(self) -> int:
        """Return the memory that a busy step takes beyond what an idle one does."""
        return 0


def start_mixers(
    layers: Mapping[MixerKind, Sequence[Any]], workspace: Workspace
) -> dict[MixerKind, CudaMixer]:
    """Make a mixer for each kind, given the weights of its layers."""
    return {
        kind: pkgutil.resolve_name(kind.cuda)(weights, workspace)
        for kind, weights in layers.items()
    }
