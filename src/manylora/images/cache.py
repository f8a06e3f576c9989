"""Prepared images, kept because a chat sends all of its images again with each turn."""

from collections import OrderedDict
from collections.abc import Hashable

from manylora.images.pipeline import TowerInput


class ImageCache:
    """Drops the least recently used. It is used on the event loop only."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._entries: OrderedDict[Hashable, list[TowerInput]] = OrderedDict()

    def get(self, key: Hashable) -> list[TowerInput] | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key]

    def put(self, key: Hashable, inputs: list[TowerInput]) -> None:
        if key in self._entries:
            return
        self._entries[key] = inputs
        self._room -= _size(inputs)
        while self._room < 0:
            _, dropped = self._entries.popitem(last=False)
            self._room += _size(dropped)


def _size(inputs: list[TowerInput]) -> int:
    return sum(array.nbytes for each in inputs for array in each.arrays.values())
