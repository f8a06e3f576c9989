"""The one table of routes, which admission, the server, the router and the Envoy picker all read.

A new route is a row here, and an endpoint of the same name in `server/app.py`.
"""

import enum
from typing import NamedTuple

from starlette.types import Scope

LOAD_PATH = "/v1/load_lora_adapter"
UNLOAD_PATH = "/v1/unload_lora_adapter"
UPLOAD_PREFIX = "/v1/adapters/"
MODEL_PREFIX = "/v1/models/"
CONSOLE_PREFIX = "/console/"
OFFER_PATH = "/v1/registry/offer"
FILES_PATH = "/v1/registry/files"
FOLLOW_PATH = "/v1/registry/follow"

_NAME = "{name:path}"


class Access(enum.Enum):
    """Who may call a route when keys are checked. A path that is not listed is the operator's."""

    OPEN = enum.auto()
    """Anyone, without a key."""
    TENANT = enum.auto()
    """Any key. The route must reach adapters only through the catalog, which checks each name."""
    OPERATOR = enum.auto()
    """Only a key from --api-key."""


class FanOut(enum.Enum):
    """What the router does with a call. A path that is not listed goes to one replica."""

    ONE = enum.auto()
    """It relays the call to one replica."""
    BROADCAST = enum.auto()
    """It posts the body, without the query, to every replica that is up, and expects a 200."""
    ROLLOUT = enum.auto()
    """It changes an adapter in its registry, and brings every replica into line."""
    MERGED = enum.auto()
    """It answers from the replicas' listings."""
    REGISTRY = enum.auto()
    """It answers for the fleet, from its registry."""
    INTERNAL = enum.auto()
    """It makes such calls to replicas, and takes none from clients."""
    LOCAL = enum.auto()
    """It answers for itself, as each replica does."""


class Dialect(enum.Enum):
    """The format in which a route's clients expect an error."""

    OPENAI = enum.auto()
    RESPONSES = enum.auto()
    """OpenAI's bodies, but named events."""
    ANTHROPIC = enum.auto()


class ApiRoute(NamedTuple):
    method: str
    path: str
    name: str
    """The endpoint that answers it. Several paths may share one."""
    access: Access
    fan_out: FanOut = FanOut.ONE
    dialect: Dialect = Dialect.OPENAI
    router_only: bool = False


ROUTES = (
    # Generation
    ApiRoute("POST", "/v1/chat/completions", "chat", Access.TENANT),
    ApiRoute("POST", "/v1/completions", "complete", Access.TENANT),
    ApiRoute("POST", "/v1/responses", "respond", Access.TENANT, dialect=Dialect.RESPONSES),
    ApiRoute("POST", "/v1/messages", "create_message", Access.TENANT, dialect=Dialect.ANTHROPIC),
    ApiRoute("POST", "/inference/v1/generate", "generate", Access.TENANT),
    # Pooling
    ApiRoute("POST", "/v1/embeddings", "embed", Access.TENANT),
    ApiRoute("POST", "/classify", "classify", Access.TENANT),
    ApiRoute("POST", "/score", "score", Access.TENANT),
    ApiRoute("POST", "/v1/score", "score", Access.TENANT),
    ApiRoute("POST", "/rerank", "rerank", Access.TENANT),
    ApiRoute("POST", "/v1/rerank", "rerank", Access.TENANT),
    ApiRoute("POST", "/v2/rerank", "rerank_as_cohere", Access.TENANT),
    # Tokenizing
    ApiRoute("POST", "/tokenize", "tokenize", Access.TENANT),
    ApiRoute("POST", "/detokenize", "detokenize", Access.TENANT),
    ApiRoute("GET", "/tokenizer_info", "tokenizer_info", Access.TENANT),
    ApiRoute(
        "POST",
        "/v1/messages/count_tokens",
        "count_tokens",
        Access.TENANT,
        dialect=Dialect.ANTHROPIC,
    ),
    # Adapters
    ApiRoute("GET", "/v1/models", "list_models", Access.TENANT, FanOut.MERGED),
    ApiRoute("GET", MODEL_PREFIX + _NAME, "show_model", Access.TENANT, FanOut.MERGED),
    ApiRoute("GET", "/v1/adapters", "list_adapters", Access.TENANT),
    ApiRoute("GET", UPLOAD_PREFIX + _NAME, "show_adapter", Access.TENANT),
    ApiRoute("GET", "/v1/audit", "list_changes", Access.TENANT, FanOut.REGISTRY),
    ApiRoute("GET", "/v1/usage", "usage", Access.TENANT, FanOut.REGISTRY),
    ApiRoute("POST", LOAD_PATH, "load", Access.TENANT, FanOut.ROLLOUT),
    ApiRoute("POST", UNLOAD_PATH, "unload", Access.TENANT, FanOut.ROLLOUT),
    ApiRoute("PUT", UPLOAD_PREFIX + _NAME, "upload", Access.TENANT, FanOut.ROLLOUT),
    ApiRoute("DELETE", UPLOAD_PREFIX + _NAME, "delete", Access.TENANT, FanOut.ROLLOUT),
    ApiRoute("POST", "/load_lora_adapter", "load_in_place", Access.TENANT, FanOut.ROLLOUT),
    ApiRoute("POST", "/skyrl/v1/load_lora_adapter", "load_in_place", Access.TENANT, FanOut.ROLLOUT),
    ApiRoute("POST", "/v1/clear_adapter_errors", "clear_errors", Access.TENANT, FanOut.BROADCAST),
    # A router's calls to a replica
    ApiRoute("POST", OFFER_PATH, "take_offer", Access.OPERATOR, FanOut.INTERNAL),
    ApiRoute("PUT", FILES_PATH, "take_files", Access.OPERATOR, FanOut.INTERNAL),
    ApiRoute("GET", FILES_PATH, "send_files", Access.OPERATOR, FanOut.INTERNAL),
    ApiRoute("POST", FOLLOW_PATH, "follow", Access.OPERATOR, FanOut.INTERNAL),
    # Control of the engine, for trainers
    ApiRoute("POST", "/pause", "pause", Access.OPERATOR, FanOut.BROADCAST),
    ApiRoute("POST", "/resume", "resume", Access.OPERATOR, FanOut.BROADCAST),
    ApiRoute("GET", "/is_paused", "is_paused", Access.OPERATOR),
    ApiRoute("POST", "/reset_prefix_cache", "reset_cache", Access.OPERATOR, FanOut.BROADCAST),
    # Status
    ApiRoute("GET", "/health", "health", Access.OPEN, FanOut.LOCAL),
    ApiRoute("GET", "/ping", "health", Access.OPEN, FanOut.LOCAL),
    ApiRoute("GET", "/metrics", "metrics", Access.OPEN, FanOut.LOCAL),
    ApiRoute("GET", "/liveness", "liveness", Access.TENANT),
    ApiRoute("GET", "/version", "version", Access.TENANT),
    ApiRoute("GET", "/server_info", "server_info", Access.TENANT),
    ApiRoute("GET", "/openapi.json", "openapi", Access.TENANT),
    ApiRoute("GET", "/v1/placement", "placement", Access.OPERATOR, FanOut.LOCAL, router_only=True),
    ApiRoute("GET", "/docs" + _NAME, "docs", Access.OPEN, FanOut.LOCAL),
    # The console
    ApiRoute("GET", "/", "page", Access.OPEN, FanOut.LOCAL),
    ApiRoute("GET", CONSOLE_PREFIX + _NAME, "page", Access.OPEN, FanOut.LOCAL),
    ApiRoute("GET", "/v1/console/status", "console_status", Access.TENANT, FanOut.LOCAL),
    ApiRoute("GET", "/v1/console/search", "console_search", Access.TENANT, FanOut.LOCAL),
    ApiRoute("GET", "/v1/console/adapter", "console_adapter", Access.TENANT, FanOut.LOCAL),
)

_BY_METHOD_AND_PATH = {(route.method, route.path): route for route in ROUTES}
_ENDING_IN_NAME = [route for route in ROUTES if route.path.endswith(_NAME)]


def find_route(method: str, path: str) -> ApiRoute | None:
    """Look up a call by its decoded path, without the root path. Trailing slashes are ignored."""
    if method == "HEAD":
        method = "GET"
    path = path.rstrip("/") or "/"
    route = _BY_METHOD_AND_PATH.get((method, path))
    if route is not None:
        return route
    if "\n" in path:  # the server would drop a final one, and so read another name than the router
        return None
    for route in _ENDING_IN_NAME:
        if route.method == method and path.startswith(route.path.removesuffix(_NAME)):
            return route
    return None


def access_of(method: str, path: str) -> Access:
    route = find_route(method, path)
    if route is None:
        return Access.OPERATOR
    if route.access is Access.OPEN and path != route.path and route not in _ENDING_IN_NAME:
        return Access.OPERATOR  # only the exact path needs no key
    return route.access


def dialect_of(path: str) -> Dialect:
    """An API's dialect also holds for wrong methods, and for unknown paths below its own."""
    for route in ROUTES:
        if route.dialect is not Dialect.OPENAI and f"{path}/".startswith(f"{route.path}/"):
            return route.dialect
    return Dialect.OPENAI


def is_upload(method: str, path: str) -> bool:
    route = find_route(method, path)
    return route is not None and route.method == "PUT"


def path_of(scope: Scope) -> str:
    """Return a request's path without the root path."""
    return scope["path"].removeprefix(scope.get("root_path", ""))
