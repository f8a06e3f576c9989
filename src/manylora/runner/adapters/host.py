"""The adapters that are kept in host memory, ready to be copied to the device."""

import threading
from collections import OrderedDict
from collections.abc import Callable

from manylora.runner.adapters.reader import PackedAdapter


class HostTier:
    """Packed adapters within a byte budget, least recently used first out.

    Any thread may call it.
    """

    def __init__(self, budget: int, on_evict: Callable[[str], None]) -> None:
        self._budget = budget
        self._on_evict = on_evict
        self._packed: OrderedDict[str, PackedAdapter] = OrderedDict()
        self._used = 0
        self._lock = threading.Lock()

    def __contains__(self, digest: str) -> bool:
        return digest in self._packed

    def get(self, digest: str) -> PackedAdapter | None:
        with self._lock:
            packed = self._packed.get(digest)
            if packed:
                self._packed.move_to_end(digest)
            return packed

    def put(self, packed: PackedAdapter) -> None:
        """Keep an adapter, unless it alone is over the budget."""
        digest = packed.adapter.ref.digest
        evicted = []
        with self._lock:
            if digest not in self._packed and packed.adapter.nbytes <= self._budget:
                self._packed[digest] = packed
                self._used += packed.adapter.nbytes
            while self._used > self._budget:
                _, oldest = self._packed.popitem(last=False)
                self._used -= oldest.adapter.nbytes
                evicted.append(oldest.adapter.ref.digest)
        for digest in evicted:
            self._on_evict(digest)

    def remove(self, digest: str) -> PackedAdapter | None:
        with self._lock:
            packed = self._packed.pop(digest, None)
            if packed:
                self._used -= packed.adapter.nbytes
            return packed
