"""Who is calling, whether they may call this route, and whether there is room for one more of their
requests.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from manylora.errors import ForbiddenError, OverloadedError, UnauthorizedError
from manylora.http.settings import HttpSettings
from manylora.tenancy.caller import Caller, Rights
from manylora.tenancy.tenants import TenantFile, fingerprint

OPEN_PATHS = frozenset({"/health", "/ping", "/metrics", "/", "/page.css", "/page.js", "/common.js"})
OPERATOR = "(operator)"
RESERVED_REQUESTS = 16
"""A tenant may have this many unfinished even while others use up --max-pending-requests."""

_FAIRNESS_HEADERS = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
_STRANGER = Caller(tenant="(no key)", rights=Rights())
# Any other route is the operator's. These reach adapters only through the catalog, which checks
# each name.
_TENANT_ROUTES = re.compile(
    r"""
    GET\ (/v1/models(/.+)? | /v1/adapters | /tokenizer_info | /version | /liveness | /server_info | /openapi\.json)
    | POST\ (
        /v1/(chat/completions | completions | responses | messages(/count_tokens)? | embeddings)
        | /inference/v1/generate | /classify | /pooling | (/v1)?/score | (/v[12])?/rerank | /tokenize | /detokenize
        | (/v1 | /skyrl/v1)?/(un)?load_lora_adapter | /v1/clear_adapter_errors
    )
    | PUT\ /v1/adapters/.+
    """,
    re.VERBOSE,
)


def key_in(headers: Mapping[str, str]) -> str:
    """OpenAI's clients send a bearer token, and Anthropic's a header of their own."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return (token if scheme.lower() == "bearer" else headers.get("x-api-key", "")).strip()


def is_for_tenants(method: str, path: str) -> bool:
    return bool(_TENANT_ROUTES.fullmatch(f"{method} {path.rstrip('/')}"))


class Gate:
    def __init__(self, settings: HttpSettings, open_paths: Collection[str] = OPEN_PATHS) -> None:
        self._limit, self._open_paths = settings.max_pending_requests, open_paths
        self._keys = set(map(fingerprint, settings.api_keys))
        self._tenants = TenantFile(settings.tenants) if settings.tenants else None
        self._pending = 0
        self._pending_of: Counter[str] = Counter()

    @contextlib.contextmanager
    def admit(self, method: str, path: str, headers: Mapping[str, str]) -> Iterator[Caller]:
        """The request counts as unfinished for as long as the block runs."""
        reads = method in ("GET", "HEAD")
        caller = self._identify(headers)
        if reads and path in self._open_paths:
            caller = caller or (_STRANGER if self._tenants else Caller())
        elif caller is None:
            raise UnauthorizedError(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            )
        elif caller.rights and not is_for_tenants(method, path):
            raise ForbiddenError(
                f"{method} {path[:200]} is not a route for tenants. It needs a key from --api-key."
            )
        if not reads:  # Reads are never shed: health checks and scrapes matter most under load.
            if caller.tenant and self._pending_of[caller.tenant] < RESERVED_REQUESTS:
                caller = replace(caller, is_quiet=True)
            self._check_room(caller)
        self._pending += not reads
        self._pending_of[caller.tenant] += not reads
        try:
            yield caller
        finally:
            self._pending -= not reads
            self._pending_of[caller.tenant] -= not reads

    def _identify(self, headers: Mapping[str, str]) -> Caller | None:
        key = key_in(headers)
        if self._tenants:
            return self._tenants.find(key) or (
                Caller(tenant=OPERATOR) if fingerprint(key) in self._keys else None
            )
        if self._keys and fingerprint(key) not in self._keys:
            return None
        return Caller(fairness_id=next(filter(None, map(headers.get, _FAIRNESS_HEADERS)), "")[:256])

    def _check_room(self, caller: Caller) -> None:
        own = self._pending_of[caller.tenant]
        if caller.rights and (cap := caller.rights.max_requests) is not None and own >= cap:
            raise OverloadedError(
                f"This key may have {cap} requests unfinished, and has that many. Retry."
            )
        if self._pending >= self._limit and not caller.is_quiet:
            raise OverloadedError(
                f"{self._limit} requests are pending, the most that --max-pending-requests "
                "allows. Retry."
            )
