"""The server's app: an endpoint for each route of the table, and how failures become answers."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from manylora.errors import ManyloraError
from manylora.http.access import caller_in
from manylora.http.errors import error_response, response_for, response_for_bug
from manylora.http.routes import ROUTES, ApiRoute, FanOut
from manylora.server.openapi.document import describe_app
from manylora.server.routes import (
    adapters,
    console,
    listings,
    mirror,
    pooling,
    status,
    tokenize,
    trainers,
    usage,
)
from manylora.server.routes.anthropic import messages
from manylora.server.routes.openai import chat, completions, responses
from manylora.server.routes.route import JsonRoute
from manylora.server.routes.schemas import describe_invalid
from manylora.server.service import Service
from manylora.version import __version__

ENDPOINTS: dict[str, Callable[..., Any]] = {
    "chat": chat.chat,
    "complete": completions.complete,
    "respond": responses.respond,
    "create_message": messages.create,
    "generate": trainers.generate,
    "embed": pooling.embed,
    "classify": pooling.classify,
    "score": pooling.score,
    "rerank": pooling.rerank,
    "rerank_as_cohere": pooling.rerank_as_cohere,
    "tokenize": tokenize.tokenize,
    "detokenize": tokenize.detokenize,
    "tokenizer_info": tokenize.tokenizer_info,
    "count_tokens": messages.count_tokens,
    "list_models": listings.list_models,
    "show_model": listings.show_model,
    "list_adapters": listings.list_adapters,
    "show_adapter": listings.show_adapter,
    "list_changes": listings.list_changes,
    "usage": usage.show_usage,
    "load": adapters.load,
    "unload": adapters.unload,
    "delete": adapters.delete,
    "upload": adapters.upload,
    "load_in_place": trainers.load_in_place,
    "clear_errors": adapters.clear_errors,
    "take_offer": mirror.take_offer,
    "take_files": mirror.take_files,
    "send_files": mirror.send_files,
    "follow": mirror.follow,
    "pause": trainers.pause,
    "resume": trainers.resume,
    "is_paused": trainers.is_paused,
    "reset_cache": trainers.reset_prefix_cache,
    "health": status.health,
    "metrics": status.metrics,
    "liveness": trainers.liveness,
    "version": status.show_version,
    "docs": status.show_docs,
    "server_info": trainers.server_info,
    "page": console.send_file,
    "console_status": console.show_status,
    "console_search": console.search_adapters,
    "console_adapter": console.show_adapter,
}
"""The function that answers each name in `http/routes.py`."""


def create_app(service: Service) -> FastAPI:
    """The app expects to run behind `Guard`, as `HttpListener.serve` arranges."""
    # FastAPI's own documentation pages fetch their scripts from outside.
    app = FastAPI(title="manylora", version=__version__, docs_url=None, redoc_url=None)
    app.openapi = cache(partial(describe_app, app))  # type: ignore[method-assign]
    app.state.service = service
    app.router.route_class = JsonRoute
    for route in ROUTES:
        if route.router_only or route.name == "openapi":  # FastAPI has added its own schema
            continue
        app.add_api_route(
            route.path,
            ENDPOINTS[route.name],
            methods=[route.method],
            responses={"4XX": {}},  # or FastAPI would describe a 422, which is never sent
            include_in_schema=_is_documented(route),
        )
    app.add_exception_handler(ManyloraError, _on_refusal)
    app.add_exception_handler(RequestValidationError, _on_invalid_body)
    app.add_exception_handler(HTTPException, _on_http_error)
    app.add_exception_handler(Exception, _on_bug)
    return app


def _is_documented(route: ApiRoute) -> bool:
    """The pages' routes and a router's calls are no API: they may change in any release."""
    is_for_page = route.name in ("page", "docs") or route.name.startswith("console_")
    return not is_for_page and route.fan_out is not FanOut.INTERNAL


async def _on_refusal(request: Request, error: Any) -> Response:
    return response_for(error, caller_in(request.scope))


async def _on_invalid_body(request: Request, error: Any) -> Response:
    return response_for(describe_invalid(error.errors()))


async def _on_http_error(request: Request, error: Any) -> Response:
    message = error.detail
    if error.status_code in (404, 405):
        call = f"{request.method} {request.scope['path']}"
        message = f"There is no route {call}; /openapi.json lists the routes."
    response = error_response(error.status_code, message)
    response.headers.update(error.headers or {})
    return response


async def _on_bug(request: Request, error: Exception) -> Response:
    return response_for_bug(error)
