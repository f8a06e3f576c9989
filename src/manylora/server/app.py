"""The table of routes, and how their failures become answers."""

from collections.abc import Callable, Coroutine
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from manylora.errors import ManyloraError
from manylora.http.errors import error_response, response_for
from manylora.server.metrics.engine import CONTENT_TYPE
from manylora.server.routes import adapters, pooling, tokenize, trainers
from manylora.server.routes.anthropic import messages
from manylora.server.routes.openai import chat, completions, responses
from manylora.server.routes.route import Route, json_response
from manylora.server.routes.schemas import describe_invalid
from manylora.server.service import Service, service_of
from manylora.version import VLLM_API_VERSION, __version__

_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def create_app(service: Service) -> FastAPI:
    """The app expects to run behind `Guard`, as `Listener.serve` arranges."""
    # FastAPI's documentation pages fetch their scripts from outside.
    app = FastAPI(title="manylora", version=__version__, docs_url=None, redoc_url=None)
    app.state.service = service
    app.router.route_class = Route
    _add_routes(app.router)
    app.add_exception_handler(ManyloraError, _refused)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(HTTPException, _not_routed)
    app.add_exception_handler(Exception, _broken)
    return app


def _add_routes(router: APIRouter) -> None:
    routes: list[tuple[str, str, Callable[..., Any]]] = [
        ("GET", "/metrics", metrics),
        ("POST", "/v1/chat/completions", chat.chat),
        ("POST", "/v1/completions", completions.complete),
        ("POST", "/v1/responses", responses.respond),
        ("POST", "/v1/messages", messages.create),
        ("POST", "/v1/messages/count_tokens", messages.count_tokens),
        ("POST", "/v1/embeddings", pooling.embed),
        ("POST", "/classify", pooling.classify),
        *(("POST", path, pooling.score) for path in ("/score", "/v1/score")),
        *(("POST", path, pooling.rerank) for path in ("/rerank", "/v1/rerank")),
        ("POST", "/v2/rerank", pooling.rerank_as_cohere),
        ("POST", "/tokenize", tokenize.tokenize),
        ("POST", "/detokenize", tokenize.detokenize),
        ("GET", "/tokenizer_info", tokenize.tokenizer_info),
        ("GET", "/v1/models", adapters.list_models),
        ("GET", "/v1/models/{name:path}", adapters.show_model),
        ("GET", "/v1/adapters", adapters.list_adapters),
        ("POST", "/v1/load_lora_adapter", adapters.load),
        ("POST", "/v1/unload_lora_adapter", adapters.unload),
        ("PUT", "/v1/adapters/{name:path}", adapters.upload),
        *trainers.ROUTES,
        ("POST", "/v1/clear_adapter_errors", adapters.clear_errors),
        *(("GET", path, health) for path in ("/health", "/ping")),
        ("GET", "/version", show_version),
    ]
    errors: dict[int | str, Any] = {
        "4XX": {"description": '{"error": {"message", "type", "param", "code"}}'}
    }
    for method, path, endpoint in routes:
        router.add_api_route(path, endpoint, methods=[method], responses=errors)
    for path, name, media_type in (
        ("/", "index.html", "text/html"),
        ("/page.css", "page.css", "text/css"),
        ("/page.js", "page.js", "text/javascript"),
        ("/common.js", "common.js", "text/javascript"),
    ):
        router.add_api_route(path, _static(name, media_type), include_in_schema=False)


async def health(request: Request) -> Response:
    """An empty 200, or a 503 once the engine has died."""
    await service_of(request).engine.check_health()
    return Response()


async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    service = service_of(request)
    return Response(
        service.metrics.render(service.engine, service.base_names[0]), media_type=CONTENT_TYPE
    )


async def show_version(request: Request) -> Response:
    """`version` is the level of vLLM's API that is spoken, from which trainers choose features."""
    return json_response({"version": VLLM_API_VERSION, "manylora_version": __version__})


def _static(name: str, media_type: str) -> Callable[[], Coroutine[Any, Any, Response]]:
    content = (files("manylora.http") / "static" / name).read_bytes()

    async def send_file() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return send_file


async def _refused(request: Request, error: Exception) -> Response:
    return response_for(error)


async def _invalid(request: Request, error: Any) -> Response:
    return await _refused(request, describe_invalid(error.errors()))


async def _not_routed(request: Request, error: Any) -> Response:
    unknown = (
        f"There is no route {request.method} {request.scope['path']}; /openapi.json lists the "
        "routes."
    )
    response = error_response(
        error.status_code, unknown if error.status_code in (404, 405) else error.detail
    )
    response.headers.update(error.headers or {})
    return response


async def _broken(request: Request, error: Exception) -> Response:
    return error_response(
        500, f"manylora failed with {type(error).__name__}. The server's log has the details."
    )
