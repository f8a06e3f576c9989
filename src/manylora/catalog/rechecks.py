"""When a loaded version is next compared with its source."""

import math
import time
from collections.abc import Hashable

from manylora.catalog.origins import Fetched, Origin
from manylora.sources.hub import HubSpec

REMOTE_SECONDS = 30.0
HUB_SPACING_SECONDS = 3.0
"""Between looks at the Hub, over all adapters: a fifth of what it allows a caller without a token.
"""
SAVE_SECONDS = 600.0
"""How long a trainer may take between the files of one checkpoint."""
FRESH_SECONDS = 30.0
"""For so long after its last new file, every request waits for a look at a folder.

A look costs it a thread's turn.
"""


class Rechecks:
    """For paths, which always stand for what lies there now."""

    def __init__(self) -> None:
        self._trusted_until: dict[Hashable, float] = {}
        self._needs_hub_slot: set[Hashable] = set()
        self._next_hub_slot = 0.0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._trusted_until

    def is_due(self, key: Hashable) -> bool:
        now = time.monotonic()
        if now >= self._trusted_until.get(key, 0.0) and key in self._needs_hub_slot:
            self._needs_hub_slot.remove(key)
            self._trusted_until[key] = slot = max(now, self._next_hub_slot)
            self._next_hub_slot = slot + HUB_SPACING_SECONDS
        return now >= self._trusted_until.get(key, 0.0)

    def checked(self, key: Hashable, origin: Origin) -> None:
        if origin.remote:
            hub = HubSpec.parse(origin.source)
            self._trusted_until[key] = (
                math.inf if hub and hub.names_a_commit else time.monotonic() + REMOTE_SECONDS
            )
            if hub:
                self._needs_hub_slot.add(key)

    def forget(self, key: Hashable) -> None:
        self._trusted_until.pop(key, None)
        self._needs_hub_slot.discard(key)


class Saves:
    """For names found in a source, whose folders a trainer may still have been writing."""

    def __init__(self) -> None:
        self._watched: dict[str, tuple[float, float]] = {}  # since when, and the next look

    def watch(self, name: str, origin: Origin) -> None:
        if isinstance(origin, Fetched) and (
            origin.remote or time.time() - origin.written_at < SAVE_SECONDS
        ):
            self._watched[name] = (now := time.monotonic()), now + origin.remote

    def is_due(self, name: str) -> bool:
        return name in self._watched and time.monotonic() >= self._watched[name][1]

    def looking(self, name: str, origin: Origin) -> None:
        """A folder is looked at for every request and then once a second, and a bucket ever more
        seldom.
        """
        since, now = self._watched[name][0], time.monotonic()
        if origin.remote:
            pause = max(1, (now - since) / 2)
        else:
            pause = (
                0
                if isinstance(origin, Fetched) and time.time() - origin.written_at < FRESH_SECONDS
                else 1
            )
        self._watched[name] = since, now + pause

    def unchanged(self, name: str) -> None:
        if name in self._watched and time.monotonic() - self._watched[name][0] > SAVE_SECONDS:
            self.forget(name)

    def forget(self, name: str) -> None:
        self._watched.pop(name, None)
