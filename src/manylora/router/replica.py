"""One replica as the router knows it, and the calls that keep that knowledge fresh."""

import asyncio
import contextlib
import json
import logging
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

import aiohttp
from yarl import URL

from manylora.errors import ManyloraError, NotFoundError
from manylora.http.identity import ADAPTER_HEADER
from manylora.registry.mirror import NameCopy
from manylora.router.reports import (
    Gauges,
    ReplicaListing,
    read_gauges,
    read_listing,
    read_tenant_tokens,
)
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
    def may_pass(self) -> bool:
        """Whether the same call may succeed later."""
        return self.status == 429 or self.status >= 500

    @property
    def message(self) -> str:
        try:
            return str(json.loads(self.body)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            return f"{self.status} {self.body[:200].decode(errors='replace')}"

    def check(self) -> None:
        if self.status != 200:
            raise Refused(self.message)


class Refused(Exception):
    """A replica has answered one of the router's own calls with an error."""


class Unavailable(Exception):
    """A replica that cannot take requests. The message says why."""


class Silent(Unavailable):
    """A replica that neither answers nor refuses."""


class Unreached(Unavailable):
    """A replica that refused the connection, and so has had nothing of the call."""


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
        """Names that it gets no requests for. True: not until it has also loaded the adapter."""
        self.doubtful: dict[str, None] = {}
        """Names to compare with the registry, in order. They include those that it is owed."""
        self.to_recheck: set[str] = set()
        """Names sent to it since its last listing. Were one undone, the next would not differ."""
        self.has_work = asyncio.Event()
        self.undo: dict[str, NameCopy] = {}
        """What it had before each change that it may have made, but the registry has not."""
        self.loaded: dict[str, str] = {}
        """If it is plain, the digest that the router has given it under each name."""
        self._tenant_tokens: Counter[str] | None = None
        self._new_tokens: Counter[str] = Counter()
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

    @property
    def is_plain(self) -> bool:
        """Whether it has no registry, as vLLM has none."""
        return self.listing.registry_id is None

    def doubt(self, name: str) -> None:
        self.doubtful[name] = None
        self.has_work.set()

    def hold(self, name: str, must_load: bool = False) -> None:
        self.owed[name] = must_load or self.owed.get(name, False)
        self.doubt(name)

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

    def take_new_tokens(self) -> Counter[str]:
        """Return the tokens that its metrics have added to each tenant since the last call."""
        tokens = self._new_tokens
        self._new_tokens = Counter()
        return tokens

    def abandon_exchanges(self) -> None:
        while self.exchanges:
            self.exchanges.pop().reschedule(0)

    async def check_health(self) -> None:
        status = (await self.get("/health")).status
        if status != 200:
            raise Unavailable(f"/health answers {status}")

    async def read_gauges(self, listing: ReplicaListing, with_tenants: bool) -> Gauges | None:
        """None, with a warning, if the replica answers but its metrics are of no use."""
        answer = await self.get("/metrics")
        try:
            if answer.status != 200:
                raise ValueError(f"the status is {answer.status}")
            text = answer.body.decode()
            gauges = read_gauges(text, native=listing.native)
            if with_tenants:
                self._note_tenant_tokens(read_tenant_tokens(text))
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
        adapters = await self.get("/v1/adapters")
        models = await self.get("/v1/models")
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
        # It would take every tenant for its operator.
        if listing.native and self._settings.tenants and not listing.tenants:
            raise Unavailable("it has no --tenants; give it the router's file")
        return listing

    async def call(
        self,
        method: str,
        path: str,
        body: bytes | AsyncIterator[bytes] = b"",
        headers: Mapping[str, str] | None = None,
    ) -> ReplicaResponse:
        """Make a call that may take as long as a download. A body in pieces is a tar archive.

        Without `headers`, it is made with the router's key.
        """
        async with self._exchange(), self._request(method, path, body, headers) as response:
            return await _read(response)

    async def get(
        self, path: str, seconds: float | None = None, headers: Mapping[str, str] | None = None
    ) -> ReplicaResponse:
        seconds = seconds or self._settings.probe_timeout
        try:
            async with asyncio.timeout(seconds), self._request("GET", path, b"", headers) as answer:
                return await _read(answer)
        except TimeoutError:
            raise Silent(f"no answer within {seconds:g} s") from None

    @contextlib.asynccontextmanager
    async def download(self, path: str) -> AsyncIterator[AsyncIterator[bytes]]:
        """Give the pieces of an answer. Raises NotFoundError for a 404."""
        async with self._exchange(), self._request("GET", path, b"", None) as response:
            if response.status == 404:
                raise NotFoundError("The replica has no such files.")
            if response.status != 200:
                raise Refused((await _read(response)).message)
            yield response.content.iter_any()

    def _note_tenant_tokens(self, totals: Counter[str]) -> None:
        if self._tenant_tokens is not None:
            self._new_tokens += totals - self._tenant_tokens
        self._tenant_tokens = totals

    @contextlib.asynccontextmanager
    async def _exchange(self) -> AsyncIterator[None]:
        """Let the block be given up if the replica falls silent."""
        try:
            async with asyncio.timeout(None) as exchange:
                self.exchanges.add(exchange)
                try:
                    yield
                finally:
                    self.exchanges.discard(exchange)
        except TimeoutError:
            raise Silent("it stopped answering") from None

    @contextlib.asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        body: bytes | AsyncIterator[bytes],
        headers: Mapping[str, str] | None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if headers is None:
            headers = {"authorization": self._authorization} if self._authorization else {}
        if body:
            media_type = "application/json" if isinstance(body, bytes) else "application/x-tar"
            headers = {**headers, "content-type": media_type}
        url = URL(self.url + path, encoded=True)
        try:
            async with self._session.request(
                method, url, data=body or None, headers=headers, allow_redirects=False
            ) as response:
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreached(describe(error)) from None
        except TimeoutError:
            raise
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error.__cause__, ManyloraError):  # from the body's pieces
                raise error.__cause__ from None
            raise Unavailable(describe(error)) from None


async def _read(response: aiohttp.ClientResponse) -> ReplicaResponse:
    return ReplicaResponse(
        response.status,
        await response.read(),
        response.headers.get("content-type", ""),
        response.headers.get(ADAPTER_HEADER, ""),
    )


def describe(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientConnectorError) and not isinstance(
        error, aiohttp.ClientSSLError
    ):
        return f"cannot connect ({type(error.os_error).__name__})"
    return str(error) or type(error).__name__
