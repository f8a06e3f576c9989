"""Decides who is calling, whether they may call this route, and whether there is room."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from manylora.errors import ForbiddenError, OverloadedError, UnauthorizedError
from manylora.http.routes import Access, access_of
from manylora.http.settings import HttpSettings
from manylora.tenancy.caller import Caller, Rights
from manylora.tenancy.tenants import TenantFile, fingerprint

OPERATOR = "(operator)"
RESERVED_REQUESTS = 16
"""A tenant may have this many unfinished even while others use up --max-pending-requests."""

_FAIRNESS_HEADERS = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
_STRANGER = Caller(tenant="(no key)", rights=Rights())
_MAX_FAIRNESS_ID_LENGTH = 256


def key_in(headers: Mapping[str, str]) -> str:
    """OpenAI's clients send a bearer token, and Anthropic's a header of their own."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    return headers.get("x-api-key", "").strip()


class Gate:
    """Admits requests by their key and route, and counts those that are unfinished."""

    def __init__(self, settings: HttpSettings) -> None:
        self._max_pending = settings.max_pending_requests
        self._operator_keys = {fingerprint(key) for key in settings.api_keys}
        self._tenants = TenantFile(settings.tenants) if settings.tenants else None
        self._pending = 0
        self._pending_by_tenant: Counter[str] = Counter()

    @contextlib.contextmanager
    def admit(self, method: str, path: str, headers: Mapping[str, str]) -> Iterator[Caller]:
        """The request counts as unfinished for as long as the block runs."""
        caller = self._authorize(method, path, headers)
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

    def _authorize(self, method: str, path: str, headers: Mapping[str, str]) -> Caller:
        caller = self._identify(headers)
        access = access_of(method, path)
        if caller is None:
            if access is not Access.OPEN:
                raise UnauthorizedError(
                    "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                )
            return _STRANGER if self._tenants else Caller()
        if caller.rights and access is Access.OPERATOR:
            raise ForbiddenError(
                f"{method} {path[:200]} is not a route for tenants. It needs a key from --api-key."
            )
        return caller

    def _identify(self, headers: Mapping[str, str]) -> Caller | None:
        """Return the caller, or None if a key is needed and this is not one."""
        key = key_in(headers)
        if self._tenants:
            tenant = self._tenants.find(key)
            if tenant is None and fingerprint(key) in self._operator_keys:
                return Caller(tenant=OPERATOR)
            return tenant
        if self._operator_keys and fingerprint(key) not in self._operator_keys:
            return None
        return Caller(fairness_id=_fairness_id(headers))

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


def _fairness_id(headers: Mapping[str, str]) -> str:
    """Without a tenants file, a gateway may say whose share a request counts against."""
    for name in _FAIRNESS_HEADERS:
        if headers.get(name):
            return headers[name][:_MAX_FAIRNESS_ID_LENGTH]
    return ""
