"""The console's files, which the server and the router both serve."""

import html
from functools import cache
from pathlib import Path

from starlette.responses import Response
from starlette.types import Scope

from manylora.http.errors import error_response
from manylora.http.routes import CONSOLE_PREFIX, path_of

_FOLDER = Path(__file__).parent / "static"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src data:; base-uri 'self'; frame-ancestors 'none'; "
        "form-action 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_BASE = '<base href="./">'


def page_response(scope: Scope) -> Response:
    name = path_of(scope).removeprefix(CONSOLE_PREFIX).strip("/") or "index.html"
    text = _read_files().get(name)
    if text is None:
        return error_response(404, "The console has no such file.")
    root = scope.get("root_path")
    if root:  # the page's address may lack the final slash that relative links need
        text = text.replace(_BASE, f'<base href="{html.escape(root)}/">')
    return Response(text, headers=_HEADERS, media_type=_MEDIA_TYPES[Path(name).suffix])


@cache
def _read_files() -> dict[str, str]:
    paths = [path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES]
    return {path.relative_to(_FOLDER).as_posix(): path.read_text("utf-8") for path in paths}
