"""Attention's kernels on a CPU: rotating and storing, then single queries, and blocks of queries.

The last two pass over the keys a block at a time, and keep softmax's peak and mass as they go.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from manylora.config.engine import PAGE_TOKENS
from manylora.kernels.cpu.tile import HEIGHTS, PANEL, accumulate, plain_reader
from manylora.kernels.native.functions import exp, sigmoid, tanh

if TYPE_CHECKING:
    from manylora.kernels.native.builder import Builder
    from manylora.kernels.native.values import Pointer, Value

_KEYS = 60
"""The keys of a block: whole tiles, and few enough that a block stays in the first-level cache."""
_SINGLE_KEYS = 64
_NO_SINK = -1e30
"""Softmax starts from a sink. This one has no mass, but is finite, so that it can be subtracted."""


class _Layer:
    """Where one layer's queries, keys and values lie."""

    def __init__(self, heads: Pointer, width: Value, layer: Any, step: Any) -> None:
        self._heads = heads
        self._width = width
        self._layer = layer
        self._step = step
        self.group = layer.heads // layer.kv_heads
        self._query_width = layer.size * (2 if layer.gated else 1)
        if layer.cache is None:
            self._keys = heads + layer.heads * self._query_width
            self._stride = width
            self.to_values = layer.kv_heads * layer.size
        else:
            self._keys = layer.cache
            self._stride = layer.kv_heads * layer.size
            self.to_values = layer.slots * self._stride

    def query(self, token: Value, head: Value) -> Pointer:
        """Its gate, if it has one, follows it."""
        return self._heads + (token * self._width + head * self._query_width)

    def slot(self, token: Value, position: Value) -> Value:
        """Return where a token finds a position of its sequence."""
        if self._layer.cache is None:
            return token - self._step.positions[token] + position
        row = self._step.rows[token]
        page = self._layer.page_table[row * self._layer.pages + position // PAGE_TOKENS]
        return page * PAGE_TOKENS + position % PAGE_TOKENS

    def key(self, slot: Value, kv_head: Value) -> Pointer:
        """Its value lies `to_values` further on."""
        return self._keys + (slot * self._stride + kv_head * self._layer.size)

    def sink(self, b: Builder, head: Value) -> Value:
        if self._layer.sinks is None:
            return b.vector(_NO_SINK)
        return b.vector(self._layer.sinks[head]).at_least(_NO_SINK)

    def score(self, product: Value) -> Value:
        score = product * self._layer.scale
        if self._layer.soft_cap is None:
            return score
        return tanh(score / self._layer.soft_cap) * self._layer.soft_cap


def store_heads(
    b: Builder, heads: Pointer, width: Value, layer: Any, step: Any, stores: bool
) -> None:
    """Rotate the queries and the keys in place, and copy the keys and the values to the cache."""
    view = _Layer(heads, width, layer, step)
    for token in b.tasks(step.tokens):
        own_keys = view.query(token, layer.heads)
        # A layer that shares another's cache has only queries.
        kv_width = (width - layer.heads * layer.size * (1 + layer.gated)) // 2
        if layer.rotary is not None:
            angles = layer.rotary + step.rotary_positions[token] * 2 * layer.pairs
            for head in b.range(0, layer.heads):
                _rotate(b, view.query(token, head), angles, layer.pairs)
            for offset in b.range(0, kv_width, layer.size):
                _rotate(b, own_keys + offset, angles, layer.pairs)
        if stores:
            cached = view.key(view.slot(token, step.positions[token]), b.integer(0))
            for lanes in b.vectors(kv_width):
                cached[lanes] = own_keys[lanes]
                (cached + view.to_values)[lanes] = (own_keys + kv_width)[lanes]


def _rotate(b: Builder, head: Pointer, angles: Pointer, pairs: Value) -> None:
    for lanes in b.vectors(pairs):
        cos = angles[lanes]
        sin = (angles + pairs)[lanes]
        low = head[lanes]
        high = (head + pairs)[lanes]
        head[lanes] = low * cos - high * sin
        (head + pairs)[lanes] = high * cos + low * sin


def attend_singles(
    b: Builder, heads: Pointer, width: Value, out: Pointer, layer: Any, step: Any, work: Any
) -> None:
    """A vector holds part of one head. A few query heads share one reading of their keys."""
    view = _Layer(heads, width, layer, step)
    size = layer.size
    together = layer.heads_together
    pieces = view.group.ceil_div(together)
    slots = b.scratch(_SINGLE_KEYS, torch.int64)
    scores = [b.scratch(_SINGLE_KEYS) for _ in range(together)]
    mixes = [b.scratch(layer.size_bound) for _ in range(together)]
    for task in b.tasks(work.num_singles * layer.kv_heads * pieces):
        token = work.singles[task // pieces // layer.kv_heads]
        kv_head = task // pieces % layer.kv_heads
        # Past the end of the group, its last head is computed again.
        own_heads = [
            kv_head * view.group + (task % pieces * together + offset).at_most(view.group - 1)
            for offset in range(together)
        ]
        queries = [view.query(token, head) for head in own_heads]
        peaks = [b.variable(view.sink(b, head)) for head in own_heads]
        masses = [b.variable(b.vector(1 / b.lanes)) for _ in own_heads]
        for lanes in b.vectors(size):
            for mix in mixes:
                mix[lanes] = 0.0

        stop = work.last_keys[token] + 1
        for first in b.range(work.first_keys[token], stop, _SINGLE_KEYS):
            count = (stop - first).at_most(_SINGLE_KEYS)
            for index in b.range(0, count):
                slots[index] = view.slot(token, first + index)
                key = view.key(slots[index], kv_head)
                for offset in b.range(0, size, 64 // key.dtype.itemsize):
                    (key + offset).prefetch()
            for index in b.range(0, count):
                key = view.key(slots[index], kv_head)
                products = [b.accumulator() for _ in queries]
                for lanes in b.vectors(size):
                    (key + view.to_values + lanes.start).prefetch()
                    part = key[lanes]
                    for product, query in zip(products, queries, strict=True):
                        product += query[lanes] * part
                for own_scores, product in zip(scores, products, strict=True):
                    own_scores[index] = product.sum()

            fades = []
            for own_scores, peak, mass in zip(scores, peaks, masses, strict=True):
                highest = b.variable(peak)
                for start in b.range(0, count, b.lanes):
                    is_real = b.lane_numbers() < count - start
                    score = is_real.choose(view.score(own_scores[b.at(start)]), -math.inf)
                    own_scores[b.at(start)] = score
                    highest.set(highest.at_least(score))
                highest.set(highest.max())
                fades.append(exp(peak - highest))
                peak.set(highest)
                mass.set(mass * fades[-1])
                for start in b.range(0, count, b.lanes):
                    share = exp(own_scores[b.at(start)] - peak)
                    own_scores[b.at(start)] = share
                    mass += share

            for columns in b.strips(size, b.processor.accumulators // 6):
                totals = [
                    [b.variable(mix[lanes] * fade) for lanes in columns]
                    for mix, fade in zip(mixes, fades, strict=True)
                ]
                for index in b.range(0, count):
                    value = view.key(slots[index], kv_head) + view.to_values
                    parts = [value[lanes] for lanes in columns]
                    for own_scores, own_totals in zip(scores, totals, strict=True):
                        for total, part in zip(own_totals, parts, strict=True):
                            total += own_scores[index] * part
                for mix, own_totals in zip(mixes, totals, strict=True):
                    for lanes, total in zip(columns, own_totals, strict=True):
                        mix[lanes] = total

        for head, query, mix, mass in zip(own_heads, queries, mixes, masses, strict=True):
            for lanes in b.vectors(size):
                result = mix[lanes] / mass.sum()
                if layer.gated:
                    result *= sigmoid((query + size)[lanes])
                (out + (token * layer.heads + head) * size)[lanes] = result


def attend_blocks(
    b: Builder, heads: Pointer, width: Value, out: Pointer, layer: Any, step: Any, work: Any
) -> None:
    """A vector holds one number of several queries, so that both products are a panel's."""
    view = _Layer(heads, width, layer, step)
    size = layer.size
    queries = b.scratch(layer.size_bound * PANEL)
    mixes = b.scratch(layer.size_bound * PANEL)
    keys = b.scratch(_KEYS * layer.size_bound)
    values = b.scratch(_KEYS * layer.size_bound)
    scores = b.scratch(_KEYS * PANEL)
    peaks = b.scratch(PANEL)
    masses = b.scratch(PANEL)
    first_keys = b.scratch(PANEL, torch.int32)
    last_keys = b.scratch(PANEL, torch.int32)
    for task in b.tasks(work.num_blocks * layer.heads):
        head = task // work.num_blocks
        block = work.blocks + task % work.num_blocks * 2
        first_token = block[0]
        tokens = block[1]
        for column in b.range(0, PANEL):
            token = first_token + column.at_most(tokens - 1)
            first_keys[column] = work.first_keys[token]
            last_keys[column] = work.last_keys[token]
            query = view.query(token, head)
            for index in b.range(0, size):
                queries[index * PANEL + column] = query[index]
        for lanes in b.vectors(size * PANEL):
            mixes[lanes] = 0.0
        for lanes in b.vectors(PANEL):
            peaks[lanes] = view.sink(b, head)
            masses[lanes] = 1.0

        stop = last_keys[PANEL - 1] + 1
        for first in b.range(first_keys[0], stop, _KEYS):
            count = (stop - first).at_most(_KEYS)
            for index in b.range(0, count):
                key = view.key(view.slot(first_token, first + index), head // view.group)
                for lanes in b.vectors(size):
                    (keys + index * size)[lanes] = key[lanes]
                    (values + index * size)[lanes] = (key + view.to_values)[lanes]
                for lanes in b.vectors(PANEL):
                    (scores + index * PANEL)[lanes] = 0.0
            for tile in b.tiles(count, HEIGHTS):
                sums = [scores + index * PANEL for index in tile]
                rows = [keys + index * size for index in tile]
                accumulate(b, sums, rows, plain_reader(b, queries, 0, size), used=tokens)

            for lanes in map(b.at, b.range(0, tokens, b.lanes)):
                peak = b.variable(peaks[lanes])
                earliest = first_keys[lanes] - first
                latest = last_keys[lanes] - first
                for index in b.range(0, count):
                    is_seen = (earliest <= index) & (latest >= index)
                    own_scores = scores + index * PANEL
                    score = is_seen.choose(view.score(own_scores[lanes]), -math.inf)
                    own_scores[lanes] = score
                    peak.set(peak.at_least(score))
                fade = exp(peaks[lanes] - peak)
                mass = b.variable(masses[lanes] * fade)
                for index in b.range(0, count):
                    share = exp((scores + index * PANEL)[lanes] - peak)
                    (scores + index * PANEL)[lanes] = share
                    mass += share
                peaks[lanes] = peak
                masses[lanes] = mass
                for index in b.range(0, size):
                    (mixes + index * PANEL)[lanes] *= fade

            for tile in b.tiles(size, HEIGHTS):
                sums = [mixes + index * PANEL for index in tile]
                rows = [values + index for index in tile]
                accumulate(b, sums, rows, plain_reader(b, scores, 0, count), size, tokens)

        for column in b.range(0, tokens):
            token = first_token + column
            mix = keys  # free by now
            for index in b.range(0, size):
                mix[index] = mixes[index * PANEL + column]
            for lanes in b.vectors(size):
                result = mix[lanes] / masses[column]
                if layer.gated:
                    result *= sigmoid((view.query(token, head) + size)[lanes])
                (out + (token * layer.heads + head) * size)[lanes] = result
