"""Bounds what tenants' uploads take of the disk while they are still arriving."""

import contextlib
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from manylora.errors import QuotaError
from manylora.registry.edits import check_stored_bytes
from manylora.tenancy.caller import Caller

_RESERVED_SHARE = 0.1
"""This last part of a disk is only for tenants that store less than is left."""


class UploadQuotas:
    def __init__(self) -> None:
        self._arriving: Counter[str] = Counter()
        """By tenant, the bytes of its unfinished uploads."""
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def upload(
        self, caller: Caller, stored: Callable[[], int], draft: Path
    ) -> Iterator[Callable[[int], None]]:
        """Give a function with which any thread takes room for more bytes, or is refused.

        `stored` says how much of the tenant's stays in the registry if this upload is accepted.
        """
        taken = 0

        def take(size: int) -> None:
            nonlocal taken
            if caller.rights is None:
                return
            with self._lock:
                held = stored() + self._arriving[caller.tenant]
                check_stored_bytes(caller, held + size)
                _check_disk(draft, held, size)
                self._arriving[caller.tenant] += size
                taken += size

        try:
            yield take
        finally:
            with self._lock:
                self._arriving[caller.tenant] -= taken


def _check_disk(folder: Path, held: int, size: int) -> None:
    disk = shutil.disk_usage(folder)
    left = disk.free - size
    if left < disk.total * _RESERVED_SHARE and left < held:
        raise QuotaError(
            "The server's disk is nearly full, and this key's tenant stores more than is left for "
            "the others. Unload an adapter, or ask the server's operator."
        )
