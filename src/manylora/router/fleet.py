"""The replicas behind one router: who is up, who can serve what, and where a request goes."""

import asyncio
import contextlib
import difflib
import logging
import math
import ssl
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import NamedTuple

import aiohttp

from manylora.errors import ConfigError, EngineDeadError, NotFoundError, OverloadedError
from manylora.placement.policy import Choice, Placement
from manylora.router.directory import Directory
from manylora.router.replica import CONNECT_SECONDS, Replica, Silent, Unavailable
from manylora.router.reports import ReplicaListing
from manylora.router.rollout import Rollout
from manylora.router.settings import FleetSettings
from manylora.tenancy.caller import Caller

Allowed = Callable[[Replica], bool]

_FAILURES_TO_EJECT = 2
_SECONDS_BETWEEN_SEARCHES = 0.5
_SEARCH_PATIENCE_SECONDS = 3.0
_HIT_RATE_WINDOW = 1000

logger = logging.getLogger(__name__)


class Assignment(NamedTuple):
    """A request's place on a replica, which counts as load until it is released."""

    replica: Replica
    choice: Choice


class Fleet:
    """Watches the replicas and assigns requests. Use it on one event loop, and `aclose()` it."""

    def __init__(self, settings: FleetSettings) -> None:
        try:
            tls = ssl.create_default_context(cafile=settings.ca_file) if settings.ca_file else True
        except OSError as error:
            raise ConfigError(
                f"Cannot read --replica-ca-certs {settings.ca_file}: {error}."
            ) from None
        self.settings = settings
        self.session = aiohttp.ClientSession(
            # Idle connections close before vLLM's 5 s, so that no request races the close.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4, ssl=tls),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
        )
        self.replicas: dict[str, Replica] = {}
        self.directory = Directory()
        self.placement = Placement(imbalance=settings.max_imbalance)
        self.rollout = Rollout(self.replicas, self._try_relist)
        self.settled = asyncio.Event()
        """Set once the first replicas found have all been read, or have failed."""
        self.events: Counter[str] = Counter()
        """How many requests were a "hit", a "miss", a "retry" or "shed"."""
        self.hit_rate = 0.0
        """The share of hits in about the last thousand adapter requests."""
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._leaving: set[asyncio.Task[None]] = set()
        self._mean_foreign_load = 0.0
        self._search_wanted = asyncio.Event()
        self._searched = asyncio.Event()
        self._searcher = asyncio.create_task(self._search())

    async def aclose(self) -> None:
        tasks = [*self._watchers.values(), *self._leaving, self._searcher]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.session.close()

    def set_members(self, urls: Collection[str]) -> None:
        """Requests that are running on a replica that leaves are left to finish."""
        for url in self.replicas.keys() - urls:
            self._watchers.pop(url).cancel()
            replica = self.replicas.pop(url)
            replica.up = False
            self.placement.remove(url)
            self.directory.replace(replica.listing, ReplicaListing())
            task = asyncio.create_task(self._see_off(replica))
            self._leaving.add(task)
            task.add_done_callback(self._leaving.discard)
            logger.info("Replica %s has left.", url)
        for url in urls:
            if url not in self.replicas:
                self.replicas[url] = Replica(url, self.session, self.settings)
                self._watchers[url] = asyncio.create_task(self._watch(self.replicas[url]))
        self._check_settled()

    async def route(
        self,
        caller: Caller,
        model: str | None,
        prefix: Sequence[int] = (),
        allowed: Allowed | None = None,
    ) -> Assignment:
        """Like `choose`, but first looks for a name that may have been loaded since the last
        listings.
        """
        try:
            return self.choose(caller, model, prefix, allowed)
        except NotFoundError:
            self._search_wanted.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._searched.wait(), _SEARCH_PATIENCE_SECONDS)
        try:
            return self.choose(caller, model, prefix, allowed)
        except NotFoundError as error:
            names = [
                *self.directory.bases,
                *islice(filter(caller.sees, self.directory.working), 200),
            ]
            near = difflib.get_close_matches((model or "")[:100], names, n=1)
            if not near:
                raise
            raise NotFoundError(f"{error} Did you mean {near[0]!r}?") from None

    def choose(
        self,
        caller: Caller,
        model: str | None,
        prefix: Sequence[int] = (),
        allowed: Allowed | None = None,
    ) -> Assignment:
        """Take a replica for a request, until `release`.

        Raises the error that the client should get.
        """
        if model and model not in self.directory.bases and not caller.sees(model):
            raise self._refusal(None, lambda replica: False, allowed, shown=model)
        serves = self._serves(model)
        replicas = self.replicas
        limit = math.inf if caller.is_quiet else self.settings.max_replica_queue

        def eligible(url: str) -> bool:
            replica = replicas[url]
            has_room = replica.gauges is None or replica.gauges.waiting < limit
            return has_room and serves(replica) and (allowed is None or allowed(replica))

        adapter = model if model and model not in self.directory.bases else None
        choice = self.placement.choose(adapter, prefix=prefix, eligible=eligible)
        if choice is None:
            raise self._refusal(model, serves, allowed)
        replica = replicas[choice.replica]
        replica.in_flight += 1
        return Assignment(replica, choice)

    def record(self, assignment: Assignment, status: int) -> str:
        """Count a request that a replica has answered, and describe it for a response header."""
        replica, choice = assignment
        replica.requests[choice.reason] += 1
        if choice.adapter is not None and status < 400:
            self.events["hit" if choice.hit else "miss"] += 1
            window = min(self.events["hit"] + self.events["miss"], _HIT_RATE_WINDOW)
            self.hit_rate += (choice.hit - self.hit_rate) / window
            if not replica.reports_residency:
                replica.note_use(choice.adapter)
        return (
            f"replica={replica.url}; reason={choice.reason}; hit={choice.hit:d}; "
            f"hit-rate={self.hit_rate:.3f}"
        )

    def release(self, assignment: Assignment) -> None:
        assignment.replica.in_flight -= 1
        self.placement.release(assignment.choice)

    def fallbacks(
        self, model: str | None, assignment: Assignment, count: int, allowed: Allowed | None
    ) -> list[Replica]:
        """The replicas to try next, if the assignment's own cannot be reached."""
        serves = self._serves(model)
        order = (self.replicas[url] for url in self.placement.order(assignment.choice.adapter))
        others = (
            r
            for r in order
            if r is not assignment.replica and serves(r) and (allowed is None or allowed(r))
        )
        return list(islice(others, count))

    def is_stale(self, model: str | None, endpoints: Collection[str]) -> bool:
        """Whether a replica at one of these endpoints may answer for the name with a version that
        it should not.
        """
        serves = self._serves(model)
        replicas = (replica for replica in self.replicas.values() if replica.endpoint in endpoints)
        return any(
            model in r.owed or (model in r.listing.adapters and not serves(r)) for r in replicas
        )

    def replica_set(self, adapter: str) -> list[str]:
        serves = self._serves(adapter)
        return self.placement.replica_set(adapter, lambda url: serves(self.replicas[url]))

    def note_missing(self, assignment: Assignment) -> bool:
        """A replica has answered 404. Returns whether another is known to have the adapter."""
        replica = assignment.replica
        name = assignment.choice.adapter
        if name is None or name not in self.directory.adapters:
            return False
        if name in replica.listing.adapters:
            # Unloaded, restarted, or just an unknown path: its listing will tell.
            replica.suspect.set()
        else:
            replica.lacks.add(name)
        own = 1 if name in replica.listing.adapters else 0
        return self.directory.adapters[name] > own

    def eject(self, replica: Replica, cause: str) -> None:
        replica.up = False
        replica.gauges = None
        replica.resident.clear()
        replica.warn("health", f"down: {cause}.")
        if self.replicas.get(replica.url) is replica:
            self.placement.remove(replica.url)

    def conflicts(self) -> dict[str, dict[str, list[str]]]:
        """For each name on which replicas that serve it disagree, the replicas by digest."""
        sides_by_name = {name: self._sides(name) for name in self.directory.disputed}
        return {name: sides for name, sides in sides_by_name.items() if len(sides) > 1}

    def _sides(self, name: str) -> dict[str, list[str]]:
        sides: dict[str, list[str]] = {}
        for replica in self.replicas.values():
            entry = replica.listing.adapters.get(name)
            if replica.up and entry and entry.digest and name not in replica.owed:
                sides.setdefault(entry.digest, []).append(replica.url)
        return {} if self.rollout.is_changing(name) else sides

    def _serves(self, model: str | None) -> Allowed:
        if not model:
            return lambda replica: True
        if model in self.directory.bases:
            return lambda replica: model in replica.listing.bases
        findable = model not in self.directory.explicit
        assumed = self.settings.assume_on_demand
        # Only the router that made a swap knows who refused it. The others go by the digests.
        latest = self.rollout.latest_digest(model) if model in self.directory.disputed else None
        versions = (latest, None) if self.directory.has_version(model, latest) else None
        replicas = self.replicas.values() if model in self.directory.working else ()

        def serves(replica: Replica) -> bool:
            if model in replica.owed or model in replica.lacks:
                return False
            entry = replica.listing.adapters.get(model)
            if entry is not None and entry.usable:
                return (findable or entry.explicit) and (
                    versions is None or entry.digest in versions
                )
            if not replica.listing.native:
                return assumed
            if entry is None or (entry.retryable and replica.listing.on_demand):
                return findable and replica.listing.on_demand
            # With no working copy that is up, the replica that refused it is the one that can say
            # why.
            return findable and not any(
                other.up and other.listing.has_working(model) for other in replicas
            )

        return serves

    def _refusal(
        self, model: str | None, serves: Allowed, allowed: Allowed | None, shown: str = ""
    ) -> Exception:
        up = [
            replica
            for replica in self.replicas.values()
            if replica.up and (allowed is None or allowed(replica))
        ]
        if any(map(serves, up)):
            self.events["shed"] += 1
            limit = self.settings.max_replica_queue
            return OverloadedError(
                f"Each replica for this model has {limit} requests waiting or more. Retry."
            )
        if not up or not self.settled.is_set():
            return EngineDeadError("No replica is ready. The router's page and log say why.")
        if (
            model in self.directory.adapters
            or model in self.directory.bases
            or any(model in r.owed for r in up)
        ):
            return EngineDeadError(
                f"No replica that serves {model!r} is ready. The router's page and log say why."
            )
        return NotFoundError(
            f"No replica serves a model named {(model or shown)[:200]!r}; GET /v1/models lists "
            "them."
        )

    async def _search(self) -> None:
        """Reread all listings when asked.

        Requests share a search, so misspelt names cannot flood the replicas.
        """
        while True:
            await self._search_wanted.wait()
            self._search_wanted.clear()
            searched = self._searched
            self._searched = asyncio.Event()
            await asyncio.gather(
                *(self._try_relist(replica) for replica in self.replicas.values() if replica.up)
            )
            searched.set()
            await asyncio.sleep(_SECONDS_BETWEEN_SEARCHES)

    async def _watch(self, replica: Replica) -> None:
        failures = 0
        heard = time.monotonic()
        listed = -math.inf
        catching_up: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as tasks:
            while True:
                suspect = replica.suspect.is_set()
                replica.suspect.clear()
                try:
                    if (
                        suspect
                        or not replica.up
                        or time.monotonic() - listed >= self.settings.listing_interval
                    ):
                        await replica.check_health()
                        await self._relist(replica)
                        listed = time.monotonic()
                    else:
                        await self._scrape(replica)
                    failures = 0
                    heard = time.monotonic()
                except Unavailable as error:
                    failures += 1
                    if not isinstance(error, Silent):
                        heard = time.monotonic()
                    elif time.monotonic() - heard >= self.settings.silence_timeout:
                        replica.abandon_exchanges()
                    if suspect or not replica.up or failures >= _FAILURES_TO_EJECT:
                        self.eject(replica, str(error))
                if replica.up and replica.owed and (catching_up is None or catching_up.done()):
                    catching_up = tasks.create_task(self.rollout.catch_up(replica))
                replica.tried = True
                self._check_settled()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(replica.suspect.wait(), self.settings.scrape_interval)

    async def _see_off(self, replica: Replica) -> None:
        """A frozen pod leaves its pool because it is silent, and its requests must still be given
        up.
        """
        heard = time.monotonic()
        while replica.exchanges:
            try:
                await replica.check_health()
                heard = time.monotonic()
            except Unavailable as error:
                if not isinstance(error, Silent):
                    heard = time.monotonic()
                elif time.monotonic() - heard >= self.settings.silence_timeout:
                    replica.abandon_exchanges()
            await asyncio.sleep(self.settings.scrape_interval)

    async def _try_relist(self, replica: Replica) -> None:
        try:
            await self._relist(replica)
        except Unavailable:
            replica.suspect.set()

    async def _relist(self, replica: Replica) -> None:
        async with replica.reading:
            listing = await replica.read_listing()
            # The gauges come second: if they show no restart, the listing is of the same process as
            # the last.
            was_up = replica.up
            await self._scrape(replica, listing)
            if (was_up and not replica.up) or self.replicas.get(replica.url) is not replica:
                return
            changed = self.directory.replace(replica.listing, listing)
            previous = replica.listing
            replica.listing = listing
            replica.lacks.clear()
            if replica.up:
                self.rollout.notice(replica, changed, previous)
            else:
                self._admit(replica)
            for name in self.directory.disputed.intersection(changed):
                sides = self._sides(name)
                if len(sides) > 1:
                    versions = "; ".join(
                        f"{digest[:12]} on {', '.join(urls[:4])}" for digest, urls in sides.items()
                    )
                    logger.warning(
                        "Replicas disagree on %r: %s. Load it again with load_inplace.",
                        name,
                        versions,
                    )

    def _admit(self, replica: Replica) -> None:
        self.rollout.enrol(replica)
        replica.up = True
        replica.warn("health", None)
        self.placement.add(replica.url)
        self.placement.report_resident(replica.url, replica.resident)
        logger.info(
            "Replica %s is up, with %d adapters.", replica.url, len(replica.listing.adapters)
        )

    async def _scrape(self, replica: Replica, listing: ReplicaListing | None = None) -> None:
        own = replica.in_flight
        gauges = await replica.read_gauges(listing or replica.listing)
        if gauges is None:
            await replica.check_health()
        elif replica.gauges is not None and gauges.started != replica.gauges.started:
            self.eject(replica, "it has restarted")
        replica.gauges = gauges
        if gauges is None:
            foreign_load = self._mean_foreign_load
        else:
            foreign_load = max(0.0, gauges.running + gauges.waiting - max(own, replica.in_flight))
            self._mean_foreign_load += (foreign_load - self._mean_foreign_load) / max(
                len(self.replicas), 1
            )
            if gauges.resident is not None:
                replica.resident = dict.fromkeys(gauges.resident)
            else:
                for name in gauges.active or ():
                    replica.note_use(name)
        if replica.up:
            self.placement.report_load(replica.url, foreign_load)
            self.placement.report_resident(replica.url, replica.resident)

    def _check_settled(self) -> None:
        if not self.settled.is_set() and all(replica.tried for replica in self.replicas.values()):
            self.settled.set()
