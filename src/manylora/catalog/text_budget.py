"""Bounds the memory that uploaded tokenizers and templates take in the front end."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Mapping

from manylora.catalog.version import Version

MIN_BYTES = 64 * 2**20
"""Room for a few of the largest tokenizers."""


class TextBudget:
    """Counts the bytes of versions' text files, those that several share only once."""

    def __init__(self) -> None:
        self.max_bytes = MIN_BYTES
        self._used = 0
        self._versions: OrderedDict[Version, Mapping[Hashable, int]] = OrderedDict()
        self._users: Counter[Hashable] = Counter()

    def add(self, version: Version) -> None:
        """A version by path is passed over: it might be the last copy, and cannot be dropped."""
        if version.text_sizes is None:
            return
        self._versions[version] = version.text_sizes
        for key, size in version.text_sizes.items():
            if not self._users[key]:
                self._used += size
            self._users[key] += 1

    def touch(self, version: Version) -> None:
        if version in self._versions:
            self._versions.move_to_end(version)

    def remove(self, version: Version) -> None:
        for key, size in self._versions.pop(version, {}).items():
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._used -= size

    def excess(self) -> Iterator[Version]:
        """Yield idle versions, least recently used first, until enough have been removed."""
        if self._used <= self.max_bytes:
            return
        for version in list(self._versions)[:-1]:  # the newest has yet to meet its request
            if self._used <= self.max_bytes:
                return
            if not version.is_held:
                yield version
