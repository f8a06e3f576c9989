"""Adds each route's answers and the key to the document that FastAPI makes."""

from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from manylora.http.identity import ADAPTER_HEADER
from manylora.http.routes import ROUTES, Access, ApiRoute
from manylora.server.openapi import inference, service

ANSWERS: dict[str, Any] = {
    "chat": inference.ChatAnswer,
    "complete": inference.CompletionAnswer,
    "respond": inference.ResponsesAnswer,
    "create_message": inference.MessagesAnswer,
    "generate": inference.TokensAnswer,
    "embed": inference.EmbeddingAnswer,
    "classify": inference.ClassifyAnswer,
    "score": inference.ScoreAnswer,
    "rerank": inference.RerankAnswer,
    "rerank_as_cohere": inference.RerankAnswer,
    "tokenize": inference.TokenizeAnswer,
    "detokenize": inference.DetokenizeAnswer,
    "tokenizer_info": inference.TokenizerAnswer,
    "count_tokens": inference.InputTokens,
    "list_models": service.ModelsAnswer,
    "show_model": service.ModelEntry,
    "list_adapters": service.AdaptersAnswer,
    "show_adapter": service.AdapterAnswer,
    "list_changes": service.AuditAnswer,
    "usage": service.UsageAnswer,
    "pause": service.StatusAnswer,
    "resume": service.StatusAnswer,
    "reset_cache": service.StatusAnswer,
    "liveness": service.StatusAnswer,
    "is_paused": service.PausedAnswer,
    "version": service.VersionAnswer,
    "server_info": service.ServerAnswer,
}
"""The JSON that answers each name in `http/routes.py`."""
EVENTS: dict[str, Any] = {
    **{name: ANSWERS[name] for name in ("chat", "complete", "generate")},
    "respond": inference.ResponsesEvent,
    "create_message": inference.MessagesEvent,
}
"""The `data` of each event of a stream."""

_TAR = "application/x-tar"
_OTHER_MEDIA = {
    "text/plain": (
        *("load", "load_in_place", "upload", "unload", "delete"),
        *("clear_errors", "metrics"),
    ),
    "text/csv": ("usage",),
    _TAR: ("show_adapter",),
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "--api-key, or a tenant's key"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_IDENTITY = {"description": "What answered: NAME@DIGEST, or none", "schema": {"type": "string"}}
_TAGS = {Access.OPEN: "Without a key", Access.TENANT: "Any key", Access.OPERATOR: "Operator's key"}


def describe_app(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    kinds = [service.ErrorAnswer, *ANSWERS.values(), *EVENTS.values()]
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    media = {kind: {"schema": each} for kind, each in zip(kinds, references, strict=True)}
    document["components"]["schemas"] |= schemas
    document["components"]["securitySchemes"] = _KEYS
    for route in ROUTES:
        methods = document["paths"].get(route.path.replace(":path}", "}"), {})
        operation = methods.get(route.method.lower())
        if operation:
            _describe_route(operation, route, media)
    return document


def _describe_route(operation: dict[str, Any], route: ApiRoute, media: dict[Any, Any]) -> None:
    answer = ANSWERS.get(route.name)
    success: dict[str, Any] = {"description": "Success", "content": {}}
    if answer:
        success["content"]["application/json"] = media[answer]
    if route.name in EVENTS:
        success["content"]["text/event-stream"] = media[EVENTS[route.name]]
    for media_type, names in _OTHER_MEDIA.items():
        if route.name in names:
            success["content"][media_type] = {"schema": {"type": "string"}}
    if answer and answer.__module__ == inference.__name__:
        success["headers"] = {ADAPTER_HEADER: _IDENTITY}
    content = {"application/json": media[service.ErrorAnswer]}
    operation["responses"] = {
        "200": success,
        "4XX": {"description": "The request is refused, with the cause", "content": content},
        "5XX": {"description": "A fault. After a 503, retry", "content": content},
    }
    operation["tags"] = [_TAGS[route.access]]
    if route.access is not Access.OPEN:
        operation["security"] = [{name: []} for name in _KEYS]
    if route.name == "upload":
        archive = {"schema": {"type": "string", "format": "binary"}}
        operation["requestBody"] = {"required": True, "content": {_TAR: archive}}
