"""Decides whether there is room for a request."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from manylora.errors import OverloadedError
from manylora.http.access import Keys
from manylora.http.routes import FanOut, find_route
from manylora.http.settings import HttpSettings
from manylora.tenancy.caller import Caller

RESERVED_REQUESTS = 16
"""A tenant may have this many unfinished even while others use up --max-pending-requests."""


@dataclass
class _Pending:
    total: int = 0
    by_tenant: Counter[str] = field(default_factory=Counter)


class Gate:
    """Admits requests by their key and route, and counts those that are unfinished."""

    def __init__(self, settings: HttpSettings) -> None:
        self.keys = Keys(settings)
        self._max_pending = settings.max_pending_requests
        self._requests = _Pending()
        self._control_calls = _Pending()
        """Counted apart, since the requests that a pause holds end only after such a call."""

    @contextlib.contextmanager
    def admit(self, method: str, path: str, headers: Mapping[str, str]) -> Iterator[Caller]:
        """The request counts as unfinished for as long as the block runs."""
        caller = self.keys.authorize(method, path, headers)
        if method in ("GET", "HEAD"):
            # Reads are never shed: health checks and scrapes matter most under load.
            yield caller
            return

        route = find_route(method, path)
        is_control = route is not None and route.fan_out is not FanOut.ONE
        pending = self._control_calls if is_control else self._requests
        if caller.tenant and pending.by_tenant[caller.tenant] < RESERVED_REQUESTS:
            caller = replace(caller, is_quiet=True)
        self._check_room(caller, pending)
        if caller.allowance and not is_control:  # a tenant over its rate can still roll back
            caller.allowance.spend_request()
        pending.total += 1
        pending.by_tenant[caller.tenant] += 1
        try:
            yield caller
        finally:
            pending.total -= 1
            pending.by_tenant[caller.tenant] -= 1

    def _check_room(self, caller: Caller, pending: _Pending) -> None:
        cap = caller.rights.max_requests if caller.rights else None
        if cap is not None and pending.by_tenant[caller.tenant] >= cap:
            raise OverloadedError(
                f"This key may have {cap} requests unfinished, and has that many. Retry."
            )
        if pending.total >= self._max_pending and not caller.is_quiet:
            raise OverloadedError(
                f"{self._max_pending} requests are pending, the most that --max-pending-requests "
                "allows. Retry."
            )
