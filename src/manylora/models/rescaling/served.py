"""The rescaled base's tensors, with the values that are served."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from manylora.kernels.formats import Matrix, QuantizedMatrix
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.sites import Site
from manylora.weights.stacks import is_fused, read_fused, single


def matrices(checkpoint: Checkpoint, site: Site) -> Iterator[Matrix]:
    """A site's matrix as [outputs, inputs], or each expert's in turn."""
    if not site.experts:
        yield _matrix(checkpoint, site)
    elif checkpoint.has(f"{single(checkpoint, site, 0).name}.weight"):
        for expert in range(site.experts):
            yield _matrix(checkpoint, single(checkpoint, site, expert))
    else:
        yield from _fused_matrices(checkpoint, site)


def rows(matrix: Matrix, start: int, stop: int) -> Tensor:
    """The values of those rows, in float32."""
    if isinstance(matrix, QuantizedMatrix):
        return matrix.rows(torch.arange(start, stop)).values().float()
    return matrix[start:stop].float()


def _matrix(checkpoint: Checkpoint, site: Site) -> Matrix:
    codes = checkpoint.codes(site)
    if codes is not None:
        return codes
    weight = checkpoint.weight(site)[:]
    return weight.T if site.transposed else weight


def _fused_matrices(checkpoint: Checkpoint, site: Site) -> Iterator[Matrix]:
    path, _, part = site.name.rpartition(".")
    name = site.name
    sites = [site]
    if part != "down_proj" and not is_fused(checkpoint, name):
        name = f"{path}.gate_up_proj"
        sites = [replace(site, name=f"{path}.{half}") for half in ("gate_proj", "up_proj")]
    for parts in read_fused(checkpoint, name, sites, torch.device("cpu")):
        yield parts[-1] if part == "up_proj" else parts[0]
