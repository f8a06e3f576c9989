import threading
from collections import OrderedDict
from collections.abc import Callable

from manylora.runner.adapters.reader import Packed


class HostTier:
    """Packed adapters within a byte budget, least recently used first out.

    Any thread may call it.
    """

    def __init__(self, budget: int, on_evict: Callable[[str], None]) -> None:
        self._budget, self._on_evict = budget, on_evict
        self._packed: OrderedDict[str, Packed] = OrderedDict()
        self._used = 0
        self._lock = threading.Lock()

    def __contains__(self, digest: str) -> bool:
        return digest in self._packed

    def get(self, digest: str) -> Packed | None:
        with self._lock:
            if packed := self._packed.get(digest):
                self._packed.move_to_end(digest)
            return packed

    def put(self, packed: Packed) -> None:
        evicted = []
        with self._lock:
            if (
                packed.adapter.ref.digest not in self._packed
                and packed.adapter.nbytes <= self._budget
            ):
                self._packed[packed.adapter.ref.digest] = packed
                self._used += packed.adapter.nbytes
            while self._used > self._budget:
                digest, oldest = self._packed.popitem(last=False)
                self._used -= oldest.adapter.nbytes
                evicted.append(digest)
        for digest in evicted:
            self._on_evict(digest)

    def remove(self, digest: str) -> Packed | None:
        with self._lock:
            if packed := self._packed.pop(digest, None):
                self._used -= packed.adapter.nbytes
            return packed
