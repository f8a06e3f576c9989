"""Gives images their features: from the cache of encodings, or else from the tower."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from manylora.kernels.table import Layout, Resident, StageChanges
from manylora.layers import Attention
from manylora.models.towers.tower import Encoding, Tower
from manylora.protocol import PromptImage
from manylora.runner.backends.interface import Backend, TowerBatches
from manylora.runner.copies import pin_pieces
from manylora.runner.images.budgets import ImageBudgets
from manylora.runner.images.call import DeviceCall
from manylora.weights.context import LoadContext


class EncodingKey(NamedTuple):
    identity: bytes
    owner: tuple[str, str]
    vision_digest: bytes
    """Empty for the base model, and for every adapter that leaves the tower alone."""


class WantedImage(NamedTuple):
    image: PromptImage
    owner: tuple[str, str]
    adapter: Resident | None

    @property
    def key(self) -> EncodingKey:
        digest = self.adapter.layout.vision_digest if self.adapter else b""
        return EncodingKey(self.image.identity, self.owner, digest)


@dataclass
class _PausedEncoding:
    wanted: WantedImage
    encoding: Encoding
    num_blocks_done: int = 0

    def serves(self, wanted: WantedImage) -> bool:
        """It holds its adapter's place in the arena, so it is void once the adapter has moved."""
        key = wanted.key
        has_same_place = not key.vision_digest or wanted.adapter is self.wanted.adapter
        return key == self.wanted.key and has_same_place


class Encoder:
    """Under tensor parallelism, every rank is asked the same, and so makes the same calls."""

    def __init__(
        self, tower: Tower, budgets: ImageBudgets, backend: Backend, context: LoadContext
    ) -> None:
        self.num_encoded = 0
        """How many images the tower has run over."""
        self._tower = tower
        self._budgets = budgets
        self._backend = backend
        self._context = context
        self._cache: OrderedDict[EncodingKey, Tensor] = OrderedDict()
        self._cached_bytes = 0
        self._paused: _PausedEncoding | None = None
        self._num_blocks = sum(isinstance(layer, Attention) for layer in tower.modules())

    def start(self, arena: Tensor) -> None:
        pin_pieces(self._context.device)
        self._batches = self._backend.start_tower(
            self._tower, arena, partial(self.run_every_kernel, arena)
        )

    def run_every_kernel(self, arena: Tensor, batches: TowerBatches) -> None:
        """Encode a blank image with each kind of adapter."""
        arrays = self._tower.blank_image()
        ranges = ((0, self._tower.count_features(arrays)),)
        image = PromptImage(identity=b"", ranges=ranges, arrays=arrays)
        adapters = [None, _empty_adapter(arena, extras=False), _empty_adapter(arena, extras=True)]
        for adapter in adapters:
            _finish(self._tower.encode(DeviceCall([image], [adapter], batches, self._context)))

    def has_features(self, wanted: WantedImage) -> bool:
        return wanted.key in self._cache

    def has_begun(self, wanted: WantedImage) -> bool:
        return self._paused is not None and self._paused.serves(wanted)

    def advance(self, wanted: WantedImage, share: float) -> None:
        """Run this share of the tower's blocks over an image. One image at a time stays paused."""
        if self.has_features(wanted):
            return
        if self._paused is None or not self._paused.serves(wanted):
            self._paused = _PausedEncoding(wanted, self._begin([wanted]))
        paused = self._paused
        while paused.num_blocks_done < int(share * self._num_blocks):
            next(paused.encoding)
            paused.num_blocks_done += 1

    def encode(self, wanted: Sequence[WantedImage]) -> Iterator[tuple[int, Tensor]]:
        """Yield the index and the features of each image, in any order.

        Only the cache holds on to features, so the caller should copy each before the next.
        """
        missing: dict[EncodingKey, list[int]] = {}
        for index, each in enumerate(wanted):
            key = each.key
            if key in self._cache:
                self._cache.move_to_end(key)
                yield index, self._cache[key]
            else:
                missing.setdefault(key, []).append(index)

        for group, encoding in self._calls([wanted[indices[0]] for indices in missing.values()]):
            self.num_encoded += len(group)
            sizes = [each.image.num_features for each in group]
            for each, features in zip(group, _finish(encoding).split(sizes), strict=True):
                self._keep(each.key, features)
                for index in missing[each.key]:
                    yield index, features

    def _calls(self, wanted: Sequence[WantedImage]) -> Iterator[tuple[list[WantedImage], Encoding]]:
        """Divide the images among as few calls of the tower as its memory allows."""
        group: list[WantedImage] = []
        num_features = 0
        for each in wanted:
            if self._paused and self._paused.serves(each):
                encoding = self._paused.encoding
                self._paused = None
                yield [each], encoding
                continue
            if group and num_features + each.image.num_features > self._budgets.call_features:
                yield group, self._begin(group)
                group = []
                num_features = 0
            group.append(each)
            num_features += each.image.num_features
        if group:
            yield group, self._begin(group)

    def _begin(self, group: Sequence[WantedImage]) -> Encoding:
        images = [each.image for each in group]
        adapters = [each.adapter for each in group]
        return self._tower.encode(DeviceCall(images, adapters, self._batches, self._context))

    def _keep(self, key: EncodingKey, features: Tensor) -> None:
        self._cached_bytes += features.nbytes
        while self._cache and self._cached_bytes > self._budgets.cache_bytes:
            _, oldest = self._cache.popitem(last=False)
            self._cached_bytes -= oldest.nbytes
        self._cache[key] = features.clone()  # a view would keep the whole call's features alive


def _finish(encoding: Encoding) -> Tensor:
    while True:
        try:
            next(encoding)
        except StopIteration as end:
            return end.value


def _empty_adapter(arena: Tensor, extras: bool) -> Resident:
    """An adapter that claims to change the tower, and whose table is the arena's empty one."""
    changes = StageChanges(rank=1, extras=extras)
    layout = Layout(
        table=np.zeros(0),
        rank=0,
        extras=False,
        attachments={},
        settings=None,
        vision={"tower": changes, "projector": changes},
    )
    return Resident(arena, 0, layout)
