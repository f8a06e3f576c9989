"""The routes that report on the server itself."""

from fastapi import Request, Response

from manylora.http.docs import docs_response
from manylora.http.routes import path_of
from manylora.server.base_name import public_name
from manylora.server.metrics.engine import CONTENT_TYPE
from manylora.server.routes.route import json_response
from manylora.server.service import CallerOf, service_of
from manylora.version import VLLM_API_VERSION, __version__


async def health(request: Request) -> Response:
    """An empty 200, or a 503 once the engine has died."""
    await service_of(request).engine.check_health()
    return Response()


async def metrics(request: Request, caller: CallerOf) -> Response:
    """Prometheus metrics."""
    service = service_of(request)
    name = service.base_names[0]
    if caller.rights and name == service.engine.args.model:
        name = public_name(name)
    return Response(service.metrics.render(service.engine, name, caller), media_type=CONTENT_TYPE)


async def show_docs(request: Request) -> Response:
    return docs_response(path_of(request.scope))


async def show_version(request: Request) -> Response:
    """`version` is the level of vLLM's API that is spoken, from which trainers choose features."""
    return json_response({"version": VLLM_API_VERSION, "manylora_version": __version__})
