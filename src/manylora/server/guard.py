"""What every request passes before any route sees it: the API key, then the limits on its body."""

import asyncio
import hmac
from collections.abc import Collection

import numpy as np
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manylora.server.errors import error_response
from manylora.server.settings import HttpSettings
from manylora.server.uploads import impatient, is_upload

MAX_NESTING = 64
OPEN_PATHS = frozenset({"/health", "/ping", "/metrics", "/", "/page.css", "/page.js"})

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class _Refusal(Exception):
    """Holds a status and a message."""


def is_authorized(header: bytes, keys: Collection[str]) -> bool:
    """Whether an Authorization header holds one of the keys. With no keys, everyone is."""
    scheme, _, given = header.partition(b" ")
    matches = any(hmac.compare_digest(given.strip(), key.strip().encode()) for key in keys)
    return not keys or (scheme.lower() == b"bearer" and matches)


def nests_too_deep(body: bytes) -> bool:
    """Whether JSON text nests past the limit, found in linear time and without parsing it."""
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return False
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE)
    steps = np.frombuffer(marks, np.int8)
    quotes = steps == ord('"')
    outside_strings = ~(np.logical_xor.accumulate(quotes) | quotes)
    # The depth passes the limit long before a byte could wrap around upwards.
    return bool(steps[outside_strings].cumsum(dtype=np.int8).max(initial=0) > MAX_NESTING)


class Guard:
    """ASGI middleware. The app's first `receive()` gives the whole body; the next waits for a disconnect."""

    def __init__(self, app: ASGIApp, settings: HttpSettings, open_paths: Collection[str] = OPEN_PATHS) -> None:
        self._app = app
        self._settings = settings
        self._open_paths = open_paths
        self._pending = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Reads are never shed: health checks and scrapes matter most under load.
        weight = scope["method"] not in ("GET", "HEAD")
        self._pending += weight
        try:
            try:
                self._check_head(scope, weight)
                body = await self._read(receive) if weight and not is_upload(scope) else b""
            except _Refusal as refusal:
                return await error_response(*refusal.args)(scope, receive, send)
            if is_upload(scope):
                await self._app(scope, impatient(receive, self._settings.client_timeout), send)
            elif body is not None:
                await self._app(scope, _replay(body, receive), send)
        finally:
            self._pending -= weight

    def _check_head(self, scope: Scope, counts: bool) -> None:
        headers = dict(scope["headers"])
        is_open = not counts and scope["path"].removeprefix(scope.get("root_path", "")) in self._open_paths
        if not (is_open or is_authorized(headers.get(b"authorization", b""), self._settings.api_keys)):
            raise _Refusal(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
        if not is_upload(scope):
            self._check_size(int(headers.get(b"content-length", 0)))
        if counts and self._pending > (limit := self._settings.max_pending_requests):
            raise _Refusal(429, f"{limit} requests are pending, the most that --max-pending-requests allows. Retry.")

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise _Refusal(413, f"The body is over {limit} bytes. Split the request, or raise --max-body-bytes.")

    async def _read(self, receive: Receive) -> bytes | None:
        """The body, or None if the client left."""
        body = bytearray()
        try:
            async with asyncio.timeout(self._settings.client_timeout):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self._check_size(len(body))
                    if not message.get("more_body"):
                        break
                else:
                    return None
        except TimeoutError:
            seconds = self._settings.client_timeout
            raise _Refusal(408, f"The body did not arrive within {seconds:g} s (--client-timeout).") from None
        if nests_too_deep(whole := bytes(body)):
            raise _Refusal(400, f"The JSON body nests more than {MAX_NESTING} levels deep.")
        return whole


def _replay(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body, "more_body": False}]

    async def replayed() -> Message:
        if unread:
            return unread.pop()
        while (message := await receive())["type"] != "http.disconnect":
            pass
        return message

    return replayed
