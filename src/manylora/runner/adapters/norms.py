"""DoRA's norms, from the weights that a GPU holds already.

The reader may be in a process with no GPU. So it lays a few sites' factors end to end, and hands
them to a function that measures them.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from manylora.adapters.tensors.files import is_finite
from manylora.weights.sites import DoraFactors

_BATCH_ELEMENTS = 2**22
"""A batch ends once it has this many values, so that its copy on the GPU stays small."""


class NormBatch(NamedTuple):
    ranks: Mapping[str, int]
    """By site."""
    factors: Tensor
    """The tensors of each site's `DoraFactors`, flat and in the model's dtype."""


class NormsWanted(NamedTuple):
    """Announces a batch to another process. The bytes of its factors follow."""

    ranks: Mapping[str, int]
    nbytes: int


Measure = Callable[[NormBatch], Tensor]
"""Returns the sites' norms end to end, on the CPU. One that it could not measure is not finite."""


class NormMeter(Protocol):
    @property
    def sites(self) -> frozenset[str]:
        """The sites that it can measure."""

    def measure(self, batch: NormBatch) -> Tensor:
        """A `Measure` that any thread may call."""


def measure_in_batches(
    measure: Measure, known: frozenset[str], dtype: torch.dtype, sites: Mapping[str, DoraFactors]
) -> dict[str, Tensor]:
    """The norms of those sites that `measure` knows, and could measure."""
    norms: dict[str, Tensor] = {}
    for batch in _batches({name: own for name, own in sites.items() if name in known}):
        ranks = {name: len(own.a) for name, own in batch.items()}
        flat = [tensor.to(dtype).flatten() for own in batch.values() for tensor in own]
        measured = measure(NormBatch(ranks, torch.cat(flat)))
        if is_finite(measured):
            outputs = [len(own.b) for own in batch.values()]
            norms.update(zip(batch, measured.split(outputs), strict=True))
    return norms


def _batches(sites: Mapping[str, DoraFactors]) -> Iterator[dict[str, DoraFactors]]:
    batch = {}
    size = 0
    for name, own in sites.items():
        batch[name] = own
        size += sum(tensor.numel() for tensor in own)
        if size >= _BATCH_ELEMENTS:
            yield batch
            batch = {}
            size = 0
    if batch:
        yield batch
