"""One replica as the router knows it, and the calls that keep that knowledge fresh."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from manylora.http.identity import ADAPTER_HEADER
from manylora.router.reports import Gauges, ReplicaListing, read_gauges, read_listing
from manylora.router.settings import FleetSettings

CONNECT_SECONDS = 3.0
_ASSUMED_SLOTS = 8

logger = logging.getLogger(__name__)


class ReplicaResponse(NamedTuple):
    status: int
    body: bytes
    content_type: str = "application/json"
    identity: str = ""
    """What a manylora replica has loaded, as NAME@DIGEST."""

    @property
    def digest(self) -> str | None:
        return self.identity.rpartition("@")[2] or None


class Unavailable(Exception):
    """A replica that cannot take requests. The message says why."""


class Silent(Unavailable):
    """A replica that neither answers nor refuses."""


class Replica:
    def __init__(self, url: str, session: aiohttp.ClientSession, settings: FleetSettings) -> None:
        self.url = url
        parsed = URL(url)
        self.host = parsed.host
        self.endpoint = f"{parsed.host_subcomponent}:{parsed.port}"
        self.up = False
        self.tried = False
        """Whether a first attempt to read it has ended, either way."""
        self.listing = ReplicaListing()
        self.gauges: Gauges | None = None
        self.resident: dict[str, None] = {}
        """Oldest first. A guess from recent traffic, unless `reports_residency`."""
        self.owed: dict[str, bool] = {}
        """Names whose last load or unload it may lack. True: it certainly does."""
        self.lacks: set[str] = set()
        """Names that it answered 404 to since its last listing."""
        self.problems: dict[str, str] = {}
        self.in_flight = 0
        self.requests: Counter[str] = Counter()
        """By the reason for the choice."""
        self.exchanges: set[asyncio.Timeout] = set()
        self.suspect = asyncio.Event()
        """Set to have it checked at once."""
        self.reading = asyncio.Lock()
        self._session = session
        self._settings = settings
        self._authorization = f"Bearer {settings.api_key}" if settings.api_key else None

    @property
    def reports_residency(self) -> bool:
        return self.gauges is not None and self.gauges.resident is not None

    def warn(self, topic: str, message: str | None) -> None:
        """Set or clear the standing problem on a topic. Only a change is logged."""
        if message is None:
            self.problems.pop(topic, None)
        elif self.problems.get(topic) != message:
            self.problems[topic] = message
            logger.warning("Replica %s: %s", self.url, message)

    def note_use(self, adapter: str) -> None:
        """Model the replica's LRU cache, for when it does not say what it holds."""
        self.resident.pop(adapter, None)
        self.resident[adapter] = None
        slots = (self.gauges and self.gauges.slots) or _ASSUMED_SLOTS
        while len(self.resident) > slots:
            del self.resident[next(iter(self.resident))]

    def abandon_exchanges(self) -> None:
        while self.exchanges:
            self.exchanges.pop().reschedule(0)

    async def check_health(self) -> None:
        status = (await self._get("/health")).status
        if status != 200:
            raise Unavailable(f"/health answers {status}")

    async def read_gauges(self, listing: ReplicaListing) -> Gauges | None:
        """None, with a warning, if the replica answers but its metrics are of no use."""
        answer = await self._get("/metrics")
        try:
            if answer.status != 200:
                raise ValueError(f"the status is {answer.status}")
            gauges = read_gauges(answer.body.decode(), native=listing.native)
        except ValueError as error:
            self.warn(
                "metrics",
                f"/metrics is unreadable ({error}). Its load is taken as the others' mean.",
            )
            return None
        blind = listing.adapters and gauges.active is None and gauges.resident is None
        missing = (
            "/metrics has no vllm:lora_requests_info. What it holds is guessed from this "
            "router's traffic."
        )
        self.warn("metrics", missing if blind else None)
        return gauges

    async def read_listing(self) -> ReplicaListing:
        adapters = await self._get("/v1/adapters")
        models = await self._get("/v1/models")
        if models.status in (401, 403):
            raise Unavailable(
                f"/v1/models answers {models.status}; pass the replica's key as --replica-api-key"
            )
        if models.status != 200:
            raise Unavailable(f"/v1/models answers {models.status}")
        try:
            listing = read_listing(models.body, adapters.body if adapters.status == 200 else None)
        except ValueError as error:
            raise Unavailable(f"its list of models is unreadable ({error})") from None
        if listing.partial:
            raise Unavailable(
                "--replica-api-key is a tenant's key there; give one of the replica's --api-key"
            )
        # The router's own lists would show one tenant another's.
        if listing.tenants and not self._settings.tenants:
            raise Unavailable("it has --tenants; give the router the same file")
        return listing

    async def post(
        self,
        path: str,
        body: bytes | AsyncIterator[bytes],
        headers: Mapping[str, str] | None = None,
    ) -> ReplicaResponse:
        """A call that may take as long as a download.

        Without `headers`, it is made with the router's key.
        A body in pieces is an upload, and is PUT.
        """
        try:
            async with asyncio.timeout(None) as exchange:
                self.exchanges.add(exchange)
                try:
                    return await self._call(
                        "POST" if isinstance(body, bytes) else "PUT", path, body, headers
                    )
                finally:
                    self.exchanges.discard(exchange)
        except TimeoutError:
            raise Silent("it stopped answering") from None

    async def _get(self, path: str) -> ReplicaResponse:
        try:
            async with asyncio.timeout(self._settings.probe_timeout):
                return await self._call("GET", path, None, None)
        except TimeoutError:
            raise Silent(f"no answer within {self._settings.probe_timeout:g} s") from None

    async def _call(
        self, method: str, path: str, body: Any, headers: Mapping[str, str] | None
    ) -> ReplicaResponse:
        if headers is None:
            headers = {"authorization": self._authorization} if self._authorization else {}
        if body:
            headers = {
                **headers,
                "content-type": "application/json" if method == "POST" else "application/x-tar",
            }
        try:
            async with self._session.request(
                method, self.url + path, data=body, headers=headers, allow_redirects=False
            ) as response:
                kind, identity = (
                    response.headers.get(name, "") for name in ("content-type", ADAPTER_HEADER)
                )
                return ReplicaResponse(response.status, await response.read(), kind, identity)
        except TimeoutError:
            raise
        except (aiohttp.ClientError, OSError) as error:
            raise Unavailable(describe(error)) from None


def describe(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientConnectorError) and not isinstance(
        error, aiohttp.ClientSSLError
    ):
        return f"cannot connect ({type(error.os_error).__name__})"
    return str(error) or type(error).__name__
