"""Decides whether there is room for a request."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from manylora.errors import OverloadedError
from manylora.http.access import Keys
from manylora.http.settings import HttpSettings
from manylora.tenancy.caller import Caller

RESERVED_REQUESTS = 16
"""A tenant may have this many unfinished even while others use up --max-pending-requests."""


class Gate:
    """Admits requests by their key and route, and counts those that are unfinished."""

    def __init__(self, settings: HttpSettings) -> None:
        self._max_pending = settings.max_pending_requests
        self.keys = Keys(settings)
        self._pending = 0
        self._pending_by_tenant: Counter[str] = Counter()

    @contextlib.contextmanager
    def admit(self, method: str, path: str, headers: Mapping[str, str]) -> Iterator[Caller]:
        """The request counts as unfinished for as long as the block runs."""
        caller = self.keys.authorize(method, path, headers)
        if method in ("GET", "HEAD"):
            # Reads are never shed: health checks and scrapes matter most under load.
            yield caller
            return

        if caller.tenant and self._pending_by_tenant[caller.tenant] < RESERVED_REQUESTS:
            caller = replace(caller, is_quiet=True)
        self._check_room(caller)
        self._pending += 1
        self._pending_by_tenant[caller.tenant] += 1
        try:
            yield caller
        finally:
            self._pending -= 1
            self._pending_by_tenant[caller.tenant] -= 1

    def _check_room(self, caller: Caller) -> None:
        cap = caller.rights.max_requests if caller.rights else None
        if cap is not None and self._pending_by_tenant[caller.tenant] >= cap:
            raise OverloadedError(
                f"This key may have {cap} requests unfinished, and has that many. Retry."
            )
        if self._pending >= self._max_pending and not caller.is_quiet:
            raise OverloadedError(
                f"{self._max_pending} requests are pending, the most that --max-pending-requests "
                "allows. Retry."
            )
