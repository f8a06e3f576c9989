"""The memory of the KV cache: a pool of pages and a page table for each group of like layers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from manylora.config.engine import PAGE_TOKENS
from manylora.layers.layer import Layer
from manylora.layers.state import Paged, Recurrent, Shared
from manylora.runner.copies import upload
from manylora.runner.memory import Buffer
from manylora.scheduler.plan import TYPICAL_LENGTH, CacheChanges, Pool, Replay

_MAX_PAGES = 2**20
"""The most pages in a pool, however much memory there is."""


class _LayerGroup(NamedTuple):
    """Layers that keep the same kind of state, and so share a page table."""

    kind: Pool
    """Describes their pool, but for its number of pages."""
    layers: list[Layer]
    page_bytes: int


class StateMemory:
    """Allocates the state that the model's layers declare, and hands each layer its part."""

    def __init__(self, model: nn.Module, rows: int, length: int, device: torch.device) -> None:
        self._length = length
        self._device = device
        self._declared: dict[Layer, Paged | Recurrent | Shared] = {}
        layers_by_kind: dict[Pool, list[Layer]] = {}
        for layer in model.modules():
            if not isinstance(layer, Layer):
                continue
            state = layer.state()
            if state:
                self._declared[layer] = state
            if isinstance(state, Paged):
                layers_by_kind.setdefault(Pool(0, state.window), []).append(layer)
            elif isinstance(state, Recurrent):
                layers_by_kind.setdefault(Pool(0, recurrent=True), []).append(layer)

        # Full attention comes first, then windows, and recurrent state last.
        kinds = sorted(layers_by_kind, key=lambda kind: (kind.recurrent, kind.window is not None))
        self._groups = []
        for kind in kinds:
            layers = layers_by_kind[kind]
            self._groups.append(_LayerGroup(kind, layers, sum(map(self._page_bytes, layers))))
        shape = (len(kinds), rows, math.ceil(length / PAGE_TOKENS))
        self._tables = torch.zeros(shape, dtype=torch.int32, device=device)

    def divide(self, nbytes: int, whole_length: bool = False) -> tuple[Pool, ...]:
        """Divide `nbytes` among the pools.

        With `whole_length`, room for the longest sequence comes before room for many.
        """
        length = min(self._length, TYPICAL_LENGTH)
        pools = self._divide(nbytes, length)
        if whole_length and longest_sequence(pools) < self._length:
            pools = self._divide(nbytes, self._length)
        return pools

    def _divide(self, nbytes: int, length: int) -> tuple[Pool, ...]:
        """Size the pools for sequences of `length`, or of less if not even one would fit."""
        while True:
            shares = [group.kind.pages_for(length) for group in self._groups]
            one_sequence = sum(
                share * group.page_bytes for share, group in zip(shares, self._groups, strict=True)
            )
            if one_sequence <= nbytes or length <= PAGE_TOKENS:
                break
            length //= 2
        pools = []
        for share, group in zip(shares, self._groups, strict=True):
            pages = max(share, share * nbytes // one_sequence)
            pools.append(group.kind._replace(pages=min(pages, _MAX_PAGES)))
        return tuple(pools)

    def allocate(self, pools: tuple[Pool, ...]) -> None:
        """Give every layer its tensors and its page table, in place of any earlier ones."""
        given: dict[nn.Module, tuple[list[Tensor], Tensor]] = {}
        for pool, group, table in zip(pools, self._groups, self._tables, strict=True):
            if pool.recurrent:
                tensors = self._allocate_states(group, pool)
            else:
                tensors = self._allocate_pages(group, pool)
            for layer, own in zip(group.layers, tensors, strict=True):
                given[layer] = (own, table)
        for layer, state in self._declared.items():
            owner = state.layer if isinstance(state, Shared) else layer
            layer.use_state(*given[owner])

    def apply(self, changes: CacheChanges, replay: Callable[[list[Replay]], None]) -> None:
        """Queue the updates of the page tables, and the replays and copies of recurrent states."""
        if changes.pages:
            entries = np.array([(*place, page) for place, page in changes.pages.items()], np.int32)
            tables, rows, indices, pages = upload(entries.T, self._device)
            self._tables[tables, rows, indices] = pages
        if changes.replays:
            replay(changes.replays)
        for source, destination in changes.copies:
            self._states[destination].copy_(self._states[source])

    def _page_bytes(self, layer: Layer) -> int:
        state = self._declared[layer]
        if isinstance(state, Paged):
            slots = PAGE_TOKENS // state.tokens_per_slot
            return state.parts * slots * math.prod(state.shape) * state.dtype.itemsize
        assert isinstance(state, Recurrent)
        return sum(map(math.prod, state.shapes)) * torch.float32.itemsize

    def _allocate_pages(self, group: _LayerGroup, pool: Pool) -> list[list[Tensor]]:
        caches = []
        for layer in group.layers:
            state = self._declared[layer]
            assert isinstance(state, Paged)
            buffer = Buffer(pool.pages * self._page_bytes(layer), state.dtype, self._device)
            caches.append([buffer.tensor.view(state.parts, -1, *state.shape)])
        return caches

    def _allocate_states(self, group: _LayerGroup, pool: Pool) -> list[list[Tensor]]:
        """Lay all layers' tensors of one sequence together, so that a snapshot is one copy."""
        buffer = Buffer(pool.pages * group.page_bytes, torch.float32, self._device)
        self._states = buffer.tensor.view(pool.pages, -1)
        by_layer = []
        start = 0
        for layer in group.layers:
            state = self._declared[layer]
            assert isinstance(state, Recurrent)
            tensors = []
            for shape in state.shapes:
                stop = start + math.prod(shape)
                tensors.append(self._states[:, start:stop].unflatten(1, shape))
                start = stop
            by_layer.append(tensors)
        return by_layer


def longest_sequence(pools: tuple[Pool, ...]) -> float:
    """Return the most tokens of one sequence that the pools hold, which may be infinite."""
    bounded = [pool for pool in pools if not pool.recurrent and not pool.slides]
    return min((pool.pages * PAGE_TOKENS for pool in bounded), default=math.inf)
