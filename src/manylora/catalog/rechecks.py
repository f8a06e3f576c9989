"""When a path is next compared with what was loaded from it."""

import math
import time
from collections.abc import Callable, Hashable

from manylora.catalog.origins import Fetched, Origin
from manylora.errors import ManyloraError
from manylora.sources.fetch import Fetcher
from manylora.sources.hub import HubSpec
from manylora.sources.saves import SaveState
from manylora.sources.spec import Source, SourceKind

REMOTE_SECONDS = 30.0
"""How long an adapter from S3 or the Hub is served without a check of its source."""
HUB_SPACING_SECONDS = 3.0
"""The time between any two checks of the Hub, which uses a fifth of its quota without a token."""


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
        if not isinstance(origin, Fetched) or not origin.source.is_remote:
            return
        hub = HubSpec.parse(origin.source.text)
        if hub and hub.names_a_commit:
            self._trusted_until[key] = math.inf
        else:
            self._trusted_until[key] = time.monotonic() + REMOTE_SECONDS
        if hub:
            self._needs_hub_slot.add(key)

    def forget(self, key: Hashable) -> None:
        self._trusted_until.pop(key, None)
        self._needs_hub_slot.discard(key)


def watch_folder(fetcher: Fetcher, source: Source) -> Callable[[], bool] | None:
    """Return a function that says whether a folder has changed since now. Both block."""
    if source.kind is not SourceKind.FOLDER:
        return None

    def look() -> SaveState | str | None:
        try:
            return fetcher.save_state(source.place)
        except ManyloraError as error:
            return str(error)

    before = look()
    return lambda: look() != before
