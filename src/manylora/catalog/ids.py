"""vLLM's integer ids for adapters. They are only labels: an id may stand for many paths, and a path have many ids."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Ids(Generic[K]):
    def __init__(self) -> None:
        self.keys: OrderedDict[int, dict[K, None]] = OrderedDict()
        """What each id has stood for. In both orders, the latest used is last."""
        self._ids: dict[K, set[int]] = {}

    def note(self, number: int, key: K) -> None:
        keys = self.keys.setdefault(number, {})
        self.keys.move_to_end(number)
        keys.pop(key, None)
        keys[key] = None
        self._ids.setdefault(key, set()).add(number)

    def remove(self, number: int) -> list[K]:
        """Returns the keys that it leaves with no id."""
        keys = self.keys.pop(number, {})
        for key in keys:
            self._ids[key].remove(number)
            if not self._ids[key]:
                del self._ids[key]
        return [key for key in keys if key not in self._ids]

    def forget(self, key: K) -> None:
        for number in self._ids.pop(key, ()):
            del self.keys[number][key]
            if not self.keys[number]:
                del self.keys[number]
