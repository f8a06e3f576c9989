"""The bytes behind an image's URL: its own, or those on a host or in a folder that is allowed."""

import asyncio
import os
import stat
import string
from base64 import b64decode
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urljoin, urlsplit

from yarl import URL

from manylora.errors import ConfigError, RequestError
from manylora.images.budget import ImageBudget
from manylora.version import __version__

if TYPE_CHECKING:
    import aiohttp

_MAX_REDIRECTS = 3
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_HEADERS = (("Accept-Encoding", "identity"), ("User-Agent", f"manylora/{__version__}"))
_DATA_URL = "Send it as data:image/png;base64,..."
_ESCAPED = "+/= \r\n"
"""The characters of base64 text that a URL may have as escapes."""


def is_inline(url: str) -> bool:
    return url[:5].lower() == "data:"


def is_remote(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


class ImageUrls:
    def __init__(
        self, hosts: Sequence[str], folder: str | None, max_bytes: int, timeout: float
    ) -> None:
        self._hosts = frozenset(map(_host_and_port, hosts))
        self._folder = os.path.expanduser(folder) if folder else None
        self._max_bytes = max_bytes
        self._timeout = timeout
        if self._folder and not os.path.isdir(self._folder):
            raise ConfigError(f"allowed_local_media_path is {folder!r}, which is not a folder.")

    def read(self, url: str) -> bytes:
        """Read a URL that is not remote. This blocks."""
        if is_inline(url):
            data = _data_of(url)
        elif url[:5].lower() == "file:":
            data = self._read_file(url)
        else:
            raise RequestError(f"Its URL must begin with data:, https: or file:. {_DATA_URL}")
        self._check_size(len(data))
        return data

    async def download(self, url: str, budget: ImageBudget) -> bytes:
        """Errors say nothing of a host's answer but its status, since the client may not see it."""
        import aiohttp  # it would add 0.15 s to every start

        try:
            # With no proxy from the environment and no inflating, the limits hold as they stand.
            async with (
                asyncio.timeout(self._timeout),
                aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False) as session,
            ):
                return await self._follow(session, url, budget)
        except TimeoutError:
            raise RequestError(
                f"It did not arrive within {self._timeout:g} s. {_DATA_URL}, or raise "
                "--image-fetch-timeout."
            ) from None
        except RequestError:
            raise
        except (aiohttp.ClientError, ValueError) as error:
            raise RequestError(
                f"It cannot be downloaded ({type(error).__name__}). Check its URL."
            ) from None

    async def _follow(
        self, session: "aiohttp.ClientSession", url: str, budget: ImageBudget
    ) -> bytes:
        target = self._allowed(url, "It is on")
        for _ in range(_MAX_REDIRECTS + 1):
            async with session.get(target, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await self._receive(response, budget)
                url = urljoin(url, response.headers["Location"])
            target = self._allowed(url, "Its URL redirects to")
        raise RequestError(
            f"Its URL redirects more than {_MAX_REDIRECTS} times. Give the last one."
        )

    async def _receive(self, response: "aiohttp.ClientResponse", budget: ImageBudget) -> bytes:
        if response.status != HTTPStatus.OK:
            raise RequestError(f"Its host answered {response.status}. Check its URL.")
        self._check_size(response.content_length or 0)
        data = bytearray()
        async for piece in response.content.iter_any():
            data += piece
            self._check_size(len(data))
            budget.spend_bytes(len(piece))
        return bytes(data)

    def _allowed(self, text: str, subject: str) -> URL:
        """The URL with its escapes as they were written, since a signature may cover them."""
        url = URL(text)
        is_named = not self._hosts.isdisjoint([(url.raw_host, None), (url.raw_host, url.port)])
        if url.scheme not in ("http", "https") or not is_named:
            raise RequestError(
                f"{subject} {url.host_port_subcomponent!r:.100}, which --allowed-media-domains "
                f"does not name. {_DATA_URL}, or have that host named."
            )
        written = urlsplit(quote(text, safe=string.punctuation))
        return URL.build(
            scheme=url.scheme,
            authority=url.raw_authority,
            path=written.path,
            query_string=written.query,
            encoded=True,
        )

    def _read_file(self, url: str) -> bytes:
        if not self._folder:
            raise RequestError(
                f"Files are read only if --allowed-local-media-path names a folder. {_DATA_URL}"
            )
        # One message, so that it does not tell which files exist.
        refusal = RequestError(
            "It is not a readable file under --allowed-local-media-path. Give file:// and the "
            "whole path of one."
        )
        try:
            parts = urlsplit(url)
            path = Path(os.path.realpath(unquote(parts.path)))
            is_inside = path.is_relative_to(os.path.realpath(self._folder))
            if parts.netloc not in ("", "localhost") or not is_inside:
                raise refusal
            if not stat.S_ISREG(path.stat().st_mode):  # a pipe would never open
                raise refusal
            with path.open("rb") as file:
                return file.read(self._max_bytes + 1)
        except (OSError, ValueError):
            raise refusal from None

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise RequestError(
                f"It has over {self._max_bytes:,} bytes. Send a smaller one, or raise "
                "--max-image-bytes."
            )


def _data_of(url: str) -> bytes:
    header, _, payload = url.partition(",")
    media_type = header[5:].lower()
    if media_type.startswith(("audio/", "video/")):
        raise RequestError("It is audio or video, which is not supported. Send text and images.")
    if not media_type.endswith(";base64"):
        raise RequestError(f"Its data: URL is not in base64. {_DATA_URL}")
    try:
        # Browsers also take line breaks, escapes and a lack of padding. To split the text at
        # millions of those, as `unquote` would, holds the interpreter's lock for seconds.
        if "%" in payload:
            for character in _ESCAPED:
                escape = quote(character, safe="")
                payload = payload.replace(escape, character).replace(escape.lower(), character)
        encoded = payload.encode().translate(None, string.whitespace.encode()).rstrip(b"=")
        return b64decode(encoded + b"=" * (-len(encoded) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise RequestError("Its base64 is damaged or cut off. Encode the file again.") from None


def _host_and_port(entry: str) -> tuple[str, int | None]:
    try:
        url = URL(f"//{entry}")
        if url.raw_host and not any(mark in entry for mark in "/*,@? "):
            return url.raw_host, url.explicit_port
    except ValueError:
        pass
    raise ConfigError(
        f"allowed_media_domains has {entry!r}; name each host by itself, such as cdn.example.com "
        "or localhost:9000."
    )
