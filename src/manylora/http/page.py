"""The files of the status pages. The router has its own page, and shares the rest."""

from functools import cache
from importlib.resources import files
from pathlib import PurePosixPath

from starlette.responses import Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def page_response(path: str, package: str = "manylora.http") -> Response:
    """Answer with a file of the package's `static` folder. `path` is from the table of routes."""
    name = path.removeprefix("/") or "index.html"
    content = _read_file(package, name)
    return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[PurePosixPath(name).suffix])


@cache
def _read_file(package: str, name: str) -> bytes:
    return (files(package) / "static" / name).read_bytes()
