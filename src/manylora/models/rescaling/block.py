"""The scales within one transformer block.

Rescaling divides the outputs of a norm or of a matrix, and multiplies the columns of the matrices
that read them. Which reads which differs among architectures and recipes, so it is taken from the
weights: a few rows of each matrix are fitted to the original's under each scale that the block
offers, and the best fit wins.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from manylora.models.rescaling import served
from manylora.models.rescaling.fit import RowFit, fit_rows, is_cast_of, spread
from manylora.models.rescaling.original import MismatchError, Original
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.sites import Site

_PROBED_ROWS = 32
_PROBED_EXPERTS = 4
_MAX_ERROR = 0.5
"""Three bits leave about 0.25."""
_MIN_HEAD_SIZE = 8
_NEGLIGIBLE = 0.02
"""Scales that are this near 1, beyond their noise, need no reader."""


class _Producer(NamedTuple):
    """A site whose outputs differ from the original's."""

    site: Site
    scales: Tensor
    """[experts or 1, outputs]"""
    noise: float


class _Link(NamedTuple):
    """One way in which a matrix may read a producer."""

    producer: str
    outputs: Tensor
    inputs: Tensor


class BlockScales:
    """Recovers one block's scales, or raises MismatchError.

    `inputs` and `outputs` hold them by site, as [experts or 1, channels].
    """

    def __init__(self, sites: Sequence[Site], checkpoint: Checkpoint, original: Original) -> None:
        self._checkpoint = checkpoint
        self._original = original
        self._producers: list[_Producer] = []
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        for site in sites:
            if site.kind == "norm":
                self._compare_norm(site)
        for site in sites:  # in the model's order, where a matrix comes before its readers
            if site.kind in ("linear", "experts"):
                self._compare_matrix(site)
        self._scale_routers(sites)
        for producer in self._producers:
            is_read = producer.site.name in self.outputs
            if not is_read and spread(producer.scales) > 2 * producer.noise + _NEGLIGIBLE:
                raise MismatchError(
                    f"{producer.site.name} differs in a way that no later matrix undoes"
                )

    def _compare_norm(self, site: Site) -> None:
        names = [f"{site.name}.weight"]
        if site.bias:
            names.append(f"{site.name}.bias")
        ours = torch.stack(
            [self._checkpoint.open(name, (site.outputs,))[:].float() for name in names]
        )
        theirs = torch.stack([self._original.vector(name, site.outputs) for name in names])
        if is_cast_of(ours, theirs):
            return
        ours[0] += site.offset
        theirs[0] += site.offset
        scales = (ours * theirs).sum(0) / theirs.square().sum(0)
        scales = torch.where(scales.isfinite() & (scales > 0), scales, torch.nan)
        self._producers.append(_Producer(site, scales[None], 0.0))

    def _compare_matrix(self, site: Site) -> None:
        # The last rows, since those are the values' or up's where several matrices are fused.
        start = max(0, site.outputs - _PROBED_ROWS)
        probed = list(islice(served.matrices(self._checkpoint, site), _PROBED_EXPERTS))
        ours = torch.stack([served.rows(matrix, start, site.outputs) for matrix in probed])
        theirs = torch.stack(
            [self._original.matrix(site, expert, start) for expert in range(len(probed))]
        )

        columns = torch.ones(1, site.inputs)
        best = fit_rows(ours, theirs, columns)
        chosen = None
        for link in self._links(site):
            fit = fit_rows(ours, theirs, link.inputs[: len(probed), None])
            if fit.error < best.error:
                best = fit
                chosen = link
        if not best.error < _MAX_ERROR:
            raise MismatchError(f"{site.name} differs by more than rescaling and rounding explain")
        if chosen:
            columns = chosen.inputs
            self.inputs[site.name] = columns.nan_to_num(1.0)
            self.outputs[chosen.producer] = chosen.outputs
        if spread(best.scales) > best.noise:
            scales = torch.stack([fit.scales for fit in self._fit_whole(site, columns)])
            self._producers.append(_Producer(site, scales, best.noise))

    def _fit_whole(self, site: Site, columns: Tensor) -> Iterator[RowFit]:
        for expert, matrix in enumerate(served.matrices(self._checkpoint, site)):
            ours = served.rows(matrix, 0, site.outputs)
            yield fit_rows(
                ours, self._original.matrix(site, expert, 0), columns[expert % len(columns)]
            )

    def _links(self, reader: Site) -> Iterator[_Link]:
        for site, scales, _ in self._producers:
            inverse = 1 / scales
            if site.experts and not reader.experts:
                continue
            if site.outputs == reader.inputs:
                yield _Link(site.name, scales, inverse)
            elif site.kind != "linear":
                continue
            elif site.outputs > reader.inputs:  # the last part of a fused matrix
                own = scales.clone()
                own[:, : -reader.inputs] = 1.0
                yield _Link(site.name, own, inverse[:, -reader.inputs :])
            elif reader.inputs % site.outputs == 0:  # values that several heads share
                for size in range(_MIN_HEAD_SIZE, site.outputs + 1):
                    if site.outputs % size == 0:
                        heads = inverse.view(-1, size).repeat_interleave(
                            reader.inputs // site.outputs, 0
                        )
                        yield _Link(site.name, scales, heads.view(1, -1))

    def _scale_routers(self, sites: Sequence[Site]) -> None:
        """A router reads what its experts do, even where the recipe left its own columns as they
        were.
        """
        for experts in sites:
            if (
                experts.experts
                and experts.name.endswith(".up_proj")
                and experts.name in self.inputs
            ):
                mixture = experts.name.rsplit(".", 2)[0]
                for site in sites:
                    is_beside = site.name.rpartition(".")[0] == mixture
                    is_router = site.kind == "linear" and not site.quantizes
                    if is_beside and is_router and site.inputs == experts.inputs:
                        self.inputs.setdefault(site.name, self.inputs[experts.name])
