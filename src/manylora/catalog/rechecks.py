"""When a loaded version is next compared with its source."""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass

from manylora.catalog.origins import Fetched, Origin
from manylora.sources.hub import HubSpec

REMOTE_SECONDS = 30.0
"""How long an adapter from S3 or the Hub is served without a check of its source."""
HUB_SPACING_SECONDS = 3.0
"""The time between any two checks of the Hub, which uses a fifth of its quota without a token."""
SAVE_SECONDS = 600.0
"""How long a trainer may take between the files of one checkpoint."""
FRESH_SECONDS = 30.0
"""For so long after a folder's last new file, every request waits for a check of the folder.

That costs the request a wait for a thread, so an older folder is checked only once a second.
"""


class PathChecks:
    """Times the checks of paths, which always stand for what lies there now.

    A folder is checked for every request.
    """

    def __init__(self) -> None:
        self._trusted_until: dict[Hashable, float] = {}
        self._needs_hub_slot: set[Hashable] = set()
        self._next_hub_slot = 0.0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._trusted_until

    def is_due(self, key: Hashable) -> bool:
        now = time.monotonic()
        if now < self._trusted_until.get(key, 0.0):
            return False
        if key not in self._needs_hub_slot:
            return True
        self._needs_hub_slot.remove(key)
        slot = max(now, self._next_hub_slot)
        self._trusted_until[key] = slot
        self._next_hub_slot = slot + HUB_SPACING_SECONDS
        return now >= slot

    def checked(self, key: Hashable, origin: Origin) -> None:
        if not origin.remote:
            return
        hub = HubSpec.parse(origin.source)
        if hub and hub.names_a_commit:
            self._trusted_until[key] = math.inf
        else:
            self._trusted_until[key] = time.monotonic() + REMOTE_SECONDS
        if hub:
            self._needs_hub_slot.add(key)

    def forget(self, key: Hashable) -> None:
        self._trusted_until.pop(key, None)
        self._needs_hub_slot.discard(key)


@dataclass
class _Watch:
    since: float
    next_check: float


class SaveChecks:
    """Times the checks of names from a source, whose folders a trainer may still be writing."""

    def __init__(self) -> None:
        self._watches: dict[str, _Watch] = {}

    def watch(self, name: str, origin: Origin) -> None:
        if not isinstance(origin, Fetched):
            return
        now = time.monotonic()
        if origin.remote:
            self._watches[name] = _Watch(since=now, next_check=now + 1)
        elif time.time() - origin.written_at < SAVE_SECONDS:
            self._watches[name] = _Watch(since=now, next_check=now)

    def is_due(self, name: str) -> bool:
        return name in self._watches and time.monotonic() >= self._watches[name].next_check

    def schedule_next(self, name: str, origin: Origin) -> None:
        watch = self._watches[name]
        now = time.monotonic()
        if origin.remote:  # each listing of a bucket is billed, so the intervals grow
            interval = max(1, (now - watch.since) / 2)
        elif isinstance(origin, Fetched) and time.time() - origin.written_at < FRESH_SECONDS:
            interval = 0
        else:
            interval = 1
        watch.next_check = now + interval

    def unchanged(self, name: str) -> None:
        """Stop watching a name that has not changed for as long as a save may take."""
        if name in self._watches and time.monotonic() - self._watches[name].since > SAVE_SECONDS:
            self.forget(name)

    def forget(self, name: str) -> None:
        self._watches.pop(name, None)
