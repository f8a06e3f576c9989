"""How widths divide among tensor-parallel ranks, and the collectives that join them again."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from manylora.errors import ConfigError


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks of torch.distributed's default group."""

    rank: int = 0
    size: int = 1

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x)
        return torch.cat(parts, 1)

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite x with the first rank's."""
        if self.size > 1:
            dist.broadcast(x, 0)
        return x

    def least(self, value: int, device: torch.device) -> int:
        if self.size > 1:
            values = torch.tensor([value], device=device)
            dist.all_reduce(values, dist.ReduceOp.MIN)
            return int(values)
        return value


class Cut(NamedTuple):
    """A rank's share of a segment: `width` places, of which those from start to stop are real and
    the rest zero.
    """

    start: int
    stop: int
    width: int


@dataclass(frozen=True)
class Width:
    """A layer's inputs or outputs.

    Add widths where a checkpoint stores several projections as one.
    """

    segments: tuple[tuple[int, Callable[[Ranks], Cut]], ...]
    divided: bool = True
    order: tuple[int, ...] = ()
    """Where the checkpoint has each of its places, if it interleaves the segments."""

    @staticmethod
    def of(width: "int | Width") -> "Width":
        if isinstance(width, Width):
            return width
        return Width(((width, lambda _: Cut(0, width, width)),), divided=False)

    def __add__(self, other: "Width") -> "Width":
        return Width(self.segments + other.segments)

    def interleaved(self, count: int) -> "Width":
        """This width, for a checkpoint that has `count` runs, each with a part of every segment."""
        sizes = [size // count for size, _ in self.segments]
        runs = torch.arange(self.whole).view(count, -1)
        order = torch.cat([segment.flatten() for segment in runs.split(sizes, 1)])
        return replace(self, order=tuple(order.tolist()))

    @property
    def whole(self) -> int:
        return sum(size for size, _ in self.segments)

    def local(self, ranks: Ranks) -> int:
        return sum(cut(ranks).width for _, cut in self.segments)

    def take(self, tensor: Any, dim: int, ranks: Ranks) -> Tensor:
        """This rank's share of a tensor, or of anything that slices like one and reads only what is
        asked for.
        """
        if self.order:
            stored = tensor[:]
            tensor = stored.index_select(dim, torch.tensor(self.order, device=stored.device))
        if ranks.size == 1 or not self.divided:
            return tensor[:]
        pieces = []
        offset = 0
        for size, cut in self.segments:
            start, stop, width = cut(ranks)
            real = max(0, min(stop, size) - start)
            start = offset + (start if real else 0)
            piece = tensor[(slice(None),) * dim + (slice(start, start + max(real, 1)),)].narrow(
                dim, 0, real
            )
            pieces += [
                piece,
                piece.new_zeros(*piece.shape[:dim], width - real, *piece.shape[dim + 1 :]),
            ]
            offset += size
        return torch.cat(pieces, dim)


def split(size: int) -> Width:
    """A width that ranks share evenly, such as a feed-forward layer's."""

    def cut(ranks: Ranks) -> Cut:
        width = math.ceil(size / ranks.size)
        return Cut(ranks.rank * width, (ranks.rank + 1) * width, width)

    return Width(((size, cut),))


@dataclass(frozen=True)
class Heads:
    """Attention heads. Ranks take whole KV groups, padded with zeros, or share a KV head when there
    are too few.
    """

    count: int
    kv_count: int
    size: int

    @property
    def query(self) -> Width:
        return Width(((self.count * self.size, lambda ranks: self._cuts(ranks)[0]),))

    @property
    def key_value(self) -> Width:
        return Width(((self.kv_count * self.size, lambda ranks: self._cuts(ranks)[1]),))

    def sharers(self, ranks: Ranks) -> int:
        """How many neighbouring ranks share each KV head."""
        return max(1, ranks.size // self.kv_count)

    def _cuts(self, ranks: Ranks) -> tuple[Cut, Cut]:
        if self.count % self.kv_count:
            raise ConfigError(
                f"{self.count} attention heads do not divide into {self.kv_count} KV groups."
            )
        if ranks.size > self.count:
            raise ConfigError(
                f"{ranks.size} tensor-parallel ranks cannot share {self.count} attention heads. "
                f"Use a tensor_parallel_size of {self.count} or less, and data parallelism beyond "
                "it."
            )
        group = self.count // self.kv_count
        copies = self.sharers(ranks)
        owner, copy = divmod(ranks.rank, copies)
        kv_heads = math.ceil(self.kv_count / ranks.size)
        heads = kv_heads * math.ceil(group / copies)
        kv_start = owner * kv_heads
        kv_stop = (owner + 1) * kv_heads
        start = kv_start * group + copy * heads
        query = start, min(start + heads, kv_stop * group), heads
        return Cut(*(n * self.size for n in query)), Cut(
            *(n * self.size for n in (kv_start, kv_stop, kv_heads))
        )
