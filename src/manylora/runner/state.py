"""The memory behind the layers' state: a pool of pages and a page table for each group of like
layers.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from manylora.config.engine import PAGE_TOKENS
from manylora.layers.layer import Layer
from manylora.layers.state import Paged, Recurrent, Shared
from manylora.runner.copies import upload
from manylora.runner.memory import Buffer
from manylora.scheduler.plan import TYPICAL_LENGTH, CacheChanges, Pool

_MAX_PAGES = 2**20


class _Group(NamedTuple):
    kind: Pool
    """Without its pages."""
    layers: list[Layer]
    page_bytes: int


class StateMemory:
    def __init__(self, model: nn.Module, rows: int, length: int, device: torch.device) -> None:
        self._length, self._device = length, device
        layers = [layer for layer in model.modules() if isinstance(layer, Layer)]
        self._declared = {layer: state for layer in layers if (state := layer.state())}
        members: dict[Pool, list[Layer]] = {}
        for layer, state in self._declared.items():
            if not isinstance(state, Shared):
                kind = (
                    Pool(0, state.window) if isinstance(state, Paged) else Pool(0, recurrent=True)
                )
                members.setdefault(kind, []).append(layer)
        kinds = sorted(members, key=lambda kind: (kind.recurrent, kind.window is not None))
        self._groups = [
            _Group(kind, members[kind], sum(map(self._page_bytes, members[kind]))) for kind in kinds
        ]
        self._tables = torch.zeros(
            len(kinds), rows, math.ceil(length / PAGE_TOKENS), dtype=torch.int32, device=device
        )

    def divide(self, nbytes: int, whole_length: bool = False) -> tuple[Pool, ...]:
        """With `whole_length`, room for the longest sequence comes before room for many."""
        length = min(self._length, TYPICAL_LENGTH)
        pools = self._divide(nbytes, length)
        if whole_length and longest_sequence(pools) < self._length:
            pools = self._divide(nbytes, self._length)
        return pools

    def _divide(self, nbytes: int, length: int) -> tuple[Pool, ...]:
        while True:
            shares = [group.kind.pages_for(length) for group in self._groups]
            one_sequence = sum(
                share * group.page_bytes for share, group in zip(shares, self._groups, strict=True)
            )
            if one_sequence <= nbytes or length <= PAGE_TOKENS:
                break
            length //= 2
        return tuple(
            group.kind._replace(pages=min(max(share, share * nbytes // one_sequence), _MAX_PAGES))
            for share, group in zip(shares, self._groups, strict=True)
        )

    def allocate(self, pools: tuple[Pool, ...]) -> None:
        given: dict[nn.Module, tuple[list[Tensor], Tensor]] = {}
        for pool, group, table in zip(pools, self._groups, self._tables, strict=True):
            allocate = self._allocate_states if pool.recurrent else self._allocate_pages
            given |= {
                layer: (own, table)
                for layer, own in zip(group.layers, allocate(group, pool), strict=True)
            }
        for layer, state in self._declared.items():
            layer.use_state(*given[state.layer if isinstance(state, Shared) else layer])

    def apply(self, changes: CacheChanges) -> None:
        if changes.pages:
            entries = np.array([(*place, page) for place, page in changes.pages.items()], np.int32)
            tables, rows, indices, pages = upload(entries.T, self._device)
            self._tables[tables, rows, indices] = pages
        for source, target in changes.copies:
            self._states[target].copy_(self._states[source])

    def _page_bytes(self, layer: Layer) -> int:
        if isinstance(state := self._declared[layer], Paged):
            return 2 * PAGE_TOKENS * math.prod(state.shape) * state.dtype.itemsize
        assert isinstance(state, Recurrent)
        return sum(map(math.prod, state.shapes)) * torch.float32.itemsize

    def _allocate_pages(self, group: _Group, pool: Pool) -> list[list[Tensor]]:
        caches = []
        for layer in group.layers:
            state = self._declared[layer]
            assert isinstance(state, Paged)
            buffer = Buffer(pool.pages * self._page_bytes(layer), state.dtype, self._device)
            caches.append([buffer.tensor.view(2, pool.pages * PAGE_TOKENS, *state.shape)])
        return caches

    def _allocate_states(self, group: _Group, pool: Pool) -> list[list[Tensor]]:
        """All layers' tensors of one sequence lie together, so that a snapshot is one copy."""
        self._states = Buffer(
            pool.pages * group.page_bytes, torch.float32, self._device
        ).tensor.view(pool.pages, -1)
        shapes = [
            state.shapes
            for layer in group.layers
            if isinstance(state := self._declared[layer], Recurrent)
        ]
        parts = iter(self._states.split([math.prod(shape) for own in shapes for shape in own], 1))
        return [[next(parts).unflatten(1, shape) for shape in own] for own in shapes]


def longest_sequence(pools: tuple[Pool, ...]) -> float:
    return min(
        (pool.pages * PAGE_TOKENS for pool in pools if not pool.recurrent and not pool.slides),
        default=math.inf,
    )
