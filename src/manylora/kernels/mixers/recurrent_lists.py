"""The lists of work that all recurrent mixers share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from torch import Tensor

from manylora.kernels.cuda.lists import divide_up, spread
from manylora.kernels.cuda.mixer import CudaMixer, StepSize
from manylora.kernels.cuda.work import MixerWork
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import Spans
from manylora.kernels.mixers.launcher import MixerLauncher, table_arguments


class ChunkItem(NamedTuple):
    """`size` tokens at `offset` in their span: a chunk, or all of it."""

    token: Any
    row: Any
    position: Any
    size: Any
    offset: Any


CHUNK_ITEM = tl.constexpr(ChunkItem)


class RecurrentLists(NamedTuple):
    """Three lists of `ChunkItem`. An item of size 0 is padding."""

    singles: Any
    """The spans of one token."""
    chunks: Any
    """The other spans, in chunks."""
    prompts: Any
    """The same spans, whole."""


class RecurrentMixer(CudaMixer):
    def __init__(self, layers: Sequence[Any], workspace: Workspace) -> None:
        super().__init__(layers, workspace)
        self.chunk = 64 if workspace.arena.itemsize == 2 else 16
        """The tokens in a chunk, whose matrices must fit in shared memory."""

    def capacity(self, size: StepSize) -> RecurrentLists:
        singles = size.spans if self.workspace.paged else 0
        if not size.prompts:
            return RecurrentLists(singles, chunks=0, prompts=0)
        return RecurrentLists(singles, size.prompts + size.tokens // self.chunk, size.prompts)

    def list_work(self, spans: Spans, tokens: int) -> MixerWork:
        is_single = (spans.counts == 1) & self.workspace.paged
        singles = np.flatnonzero(is_single)
        longer = np.flatnonzero(~is_single)
        lists = RecurrentLists(
            singles=_list_whole(spans, singles),
            chunks=list_chunks(spans, longer, self.chunk),
            prompts=_list_whole(spans, longer),
        )
        return MixerWork(lists)


class RecurrentLauncher(MixerLauncher[RecurrentMixer]):
    @property
    def _lists(self) -> RecurrentLists:
        return RecurrentLists(*self._step.lists)


def page_arguments(pages: Tensor | None, page_table: Tensor | None) -> dict[str, Any]:
    """The arguments by which a kernel finds a sequence's page, if sequences have any."""
    return {"page_stride": 0 if pages is None else pages.stride(0), **table_arguments(page_table)}


def _list_whole(spans: Spans, chosen: np.ndarray) -> ChunkItem:
    return ChunkItem(
        token=spans.bounds[chosen],
        row=spans.rows[chosen],
        position=spans.starts[chosen],
        size=spans.counts[chosen],
        offset=np.zeros_like(chosen),
    )


def list_chunks(spans: Spans, chosen: np.ndarray, tokens: int) -> ChunkItem:
    if not len(chosen):
        return ChunkItem(*[chosen] * len(ChunkItem._fields))
    owners, index = spread(divide_up(spans.counts[chosen], tokens))
    span = chosen[owners]
    offset = index * tokens
    return ChunkItem(
        token=spans.bounds[span] + offset,
        row=spans.rows[span],
        position=spans.starts[span] + offset,
        size=np.minimum(spans.counts[span] - offset, tokens),
        offset=offset,
    )
