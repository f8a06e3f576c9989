"""Where replicas come from. A source is an async iterator that yields its whole set of URLs at each
change.
"""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable, Collection, Sequence

from yarl import URL

from manylora.errors import ConfigError

Source = AsyncIterator[Collection[str]]

_DNS_SECONDS = 5.0

logger = logging.getLogger(__name__)


def replica_url(text: str) -> str:
    """One spelling for each replica, because routers agree by hashing it.

    An OpenAI base URL's /v1 is dropped.
    """
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
        valid = (
            url.scheme in ("http", "https")
            and url.host
            and url.port
            and not set(url.host) & set(" ,;")
        )
    except ValueError:
        valid = False
    if not valid or url.user or url.password or url.query_string or url.fragment:
        shown = text.rpartition("@")[2]
        raise ConfigError(
            f"{shown!r} is not a replica's URL. Write it as http://HOST:PORT, with no key or query."
        )
    return endpoint_url(url.host or "", url.port or 0, url.scheme) + url.raw_path.rstrip(
        "/"
    ).removesuffix("/v1")


def endpoint_url(host: str, port: int, scheme: str = "http") -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


async def fixed(urls: Collection[str]) -> Source:
    yield urls


async def resolved(url: str, seconds: float = _DNS_SECONDS) -> Source:
    """One replica for each address of the URL's host.

    A failed look-up keeps the last ones; probes drop the dead.
    """
    parts = URL(url)
    urls: set[str] = set()
    failing = False
    while True:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                parts.host, parts.port, type=socket.SOCK_STREAM
            )
        except (OSError, UnicodeError) as error:
            if not failing:
                logger.warning(
                    "Cannot resolve %s: %s. Trying again every %g s.", parts.host, error, seconds
                )
            failing = True
        else:
            # A dual-stack pod has an address of each family, and must count once.
            found = [entry for entry in found if entry[0] == socket.AF_INET] or found
            hosts = {str(entry[4][0]) for entry in found}
            urls = {
                endpoint_url(host, parts.port or 0, parts.scheme) + parts.raw_path.rstrip("/")
                for host in hosts
            }
            failing = False
        yield urls
        await asyncio.sleep(seconds)


async def follow(sources: Sequence[Source], set_members: Callable[[set[str]], None]) -> None:
    """Report the union of the sources at each change, from when all have spoken."""
    latest: dict[int, Collection[str]] = {}

    async def read(index: int, source: Source) -> None:
        async for urls in source:
            latest[index] = urls
            if len(latest) == len(sources):
                set_members({url for urls in latest.values() for url in urls})

    async with asyncio.TaskGroup() as tasks:
        for index, source in enumerate(sources):
            tasks.create_task(read(index, source))
