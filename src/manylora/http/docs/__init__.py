"""/docs: Swagger UI over /openapi.json. Its own files come from the fastapi-offline package."""

from functools import cache
from importlib.resources import files

from starlette.responses import RedirectResponse, Response

from manylora.http.errors import error_response

_FILES = {
    "/docs": ("manylora.http.docs", "viewer.html", "text/html"),
    "/docs/viewer.js": ("manylora.http.docs", "viewer.js", "text/javascript"),
    "/docs/swagger.js": ("fastapi_offline", "static/swagger-ui-bundle.js", "text/javascript"),
    "/docs/swagger.css": ("fastapi_offline", "static/swagger-ui.css", "text/css"),
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src data:; style-src 'self' 'unsafe-inline'; "
        "frame-ancestors 'none'; form-action 'none'"
    ),
    "x-content-type-options": "nosniff",
}


def docs_response(path: str) -> Response:
    if path == "/docs/":  # the page's links are relative
        return RedirectResponse("../docs")
    if path not in _FILES:
        return error_response(404, "There is no such file. The page is at /docs.")
    package, name, media_type = _FILES[path]
    return Response(_read_file(package, name), headers=_HEADERS, media_type=media_type)


@cache
def _read_file(package: str, name: str) -> bytes:
    return (files(package) / name).read_bytes()
