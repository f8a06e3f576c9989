"""Decides who is calling, and whether they may call this route."""

from collections.abc import Mapping

from starlette.types import Scope

from manylora.errors import ForbiddenError, UnauthorizedError
from manylora.http.routes import Access, access_of
from manylora.http.settings import HttpSettings
from manylora.tenancy.caller import OPERATOR, Caller, Names, Rights
from manylora.tenancy.tenants import TenantFile, fingerprint

_CALLER_KEY = "manylora.caller"
"""Where the guard leaves the caller in a request's scope."""
_NO_KEY = (b"x-manylora-no-key", b"1")
"""A host such as Ray Serve passes on a request's headers, but not the rest of its scope."""

_OPERATOR_AMONG_TENANTS = Caller(tenant="(operator)", rights=None)
_GUEST = Caller(rights=Rights(adapters=Names(["*"])))
_FAIRNESS_HEADERS = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
_STRANGER = Caller(tenant="(no key)", rights=Rights())
_MAX_FAIRNESS_ID_LENGTH = 256


def key_in(headers: Mapping[str, str]) -> str:
    """OpenAI's clients send a bearer token, and Anthropic's a header of their own."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    return headers.get("x-api-key", "").strip()


def note_caller(scope: Scope, caller: Caller) -> None:
    scope[_CALLER_KEY] = caller
    if caller is _STRANGER:
        scope["headers"] = [*scope["headers"], _NO_KEY]


def caller_in(scope: Scope) -> Caller:
    """Return who the guard has found the caller to be.

    A host may check keys elsewhere, and call the app with no guard. Its callers may then use any
    adapter, but change none and see no path.
    """
    if _CALLER_KEY in scope:
        return scope[_CALLER_KEY]
    return _STRANGER if _NO_KEY in scope["headers"] else _GUEST


class Keys:
    """The operator's keys and the tenants'."""

    def __init__(self, settings: HttpSettings) -> None:
        self._operator_keys = {fingerprint(key) for key in settings.api_keys}
        self._tenants = TenantFile(settings.tenants) if settings.tenants else None
        self._operator = _OPERATOR_AMONG_TENANTS if self._tenants else OPERATOR
        self._open_metrics = settings.open_metrics

    async def refresh(self, headers: Mapping[str, str]) -> None:
        """Wait for any change to the tenants file, if this request's key could be a tenant's."""
        if self._tenants is None:
            return
        key = key_in(headers)
        if key and fingerprint(key) not in self._operator_keys:
            await self._tenants.refresh()

    def authorize(self, method: str, path: str, headers: Mapping[str, str]) -> Caller:
        caller = self._identify(headers)
        access = access_of(method, path)
        if caller is None:
            if access is not Access.OPEN:
                raise UnauthorizedError(
                    "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                )
            if self._open_metrics and path == "/metrics":
                return self._operator
            return _STRANGER
        if caller.rights and access is Access.OPERATOR:
            raise ForbiddenError(
                f"{method} {path[:200]} is not a route for tenants. It needs a key from --api-key."
            )
        return caller

    def tenant_of(self, headers: Mapping[str, str]) -> str:
        """Name the tenant of a request, even of one that is refused."""
        caller = self._identify(headers)
        return caller.tenant if caller else ""

    def _identify(self, headers: Mapping[str, str]) -> Caller | None:
        """Return the caller, or None if a key is needed and this is not one."""
        key = key_in(headers)
        if self._tenants:
            tenant = self._tenants.find(key)
            if tenant is None and fingerprint(key) in self._operator_keys:
                return self._operator
            return tenant
        if self._operator_keys and fingerprint(key) not in self._operator_keys:
            return None
        return Caller(rights=None, fairness_id=_fairness_id(headers))


def _fairness_id(headers: Mapping[str, str]) -> str:
    """Without a tenants file, a gateway may say whose share a request counts against."""
    for name in _FAIRNESS_HEADERS:
        if headers.get(name):
            return headers[name][:_MAX_FAIRNESS_ID_LENGTH]
    return ""
