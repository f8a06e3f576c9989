"""The replicas behind one router: who is up, who can serve what, and where a request goes."""

import asyncio
import contextlib
import difflib
import logging
import math
import ssl
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import aiohttp

from manylora.errors import ConfigError, EngineDeadError, NotFoundError, OverloadedError
from manylora.placement.policy import Choice, Placement
from manylora.registry.registry import Registry
from manylora.router import plain
from manylora.router.alignment import Alignment
from manylora.router.availability import Allowed, Availability
from manylora.router.directory import Directory
from manylora.router.replica import CONNECT_SECONDS, Replica, Silent, Unavailable
from manylora.router.reports import ReplicaListing
from manylora.router.settings import FleetSettings
from manylora.router.usage import FleetUsage
from manylora.tenancy.allowance import Allowance
from manylora.tenancy.caller import Caller

_FAILURES_TO_EJECT = 2
_SECONDS_BETWEEN_SEARCHES = 0.5
_SEARCH_PATIENCE_SECONDS = 3.0
_ALIGNMENT_PATIENCE_SECONDS = 3.0
"""How long a request waits if every replica is still being given its name's last change."""
_ALIGNMENT_POLL_SECONDS = 0.02
_HIT_RATE_WINDOW = 1000
_NAMES_COMPARED = 200

logger = logging.getLogger(__name__)


class Assignment(NamedTuple):
    """A request's place on a replica, which counts as load until it is released."""

    replica: Replica
    choice: Choice
    model: str | None


class Fleet:
    """Watches the replicas and assigns requests. `open_fleet` makes one."""

    def __init__(self, settings: FleetSettings, registry: Registry) -> None:
        try:
            tls = ssl.create_default_context(cafile=settings.ca_file) if settings.ca_file else True
        except OSError as error:
            raise ConfigError(
                f"Cannot read --replica-ca-certs {settings.ca_file}: {error}."
            ) from None
        self.settings = settings
        self.registry = registry
        self.session = aiohttp.ClientSession(
            # Idle connections close before vLLM's 5 s, so that no request races the close.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4, ssl=tls),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
        )
        # aiohttp would send a broken PUT again, without the part of its body that it has used up.
        self.session._retry_connection = False
        self.replicas: dict[str, Replica] = {}
        self.directory = Directory()
        self.placement = Placement(imbalance=settings.max_imbalance)
        self.alignment = Alignment(
            registry, self.replicas, self.try_relist, settings.max_adapter_bytes
        )
        self.availability = Availability(
            registry, self.directory, self.replicas, settings.assume_on_demand
        )
        self.usage = FleetUsage()
        self.settled = asyncio.Event()
        """Set once the first replicas found have all been read, or have failed."""
        self.events: Counter[str] = Counter()
        """How many requests were a "hit", a "miss", a "retry" or "shed"."""
        self.hit_rate = 0.0
        """The share of hits in about the last thousand adapter requests."""
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._leaving: set[asyncio.Task[None]] = set()
        self._owed_resumes: dict[str, Mapping[str, str]] = {}
        """By URL, the headers of a /resume that the replica has not confirmed."""
        self._allowances: dict[str, Allowance] = {}
        """Those of the tenants with a limit on tokens, which replicas count and report."""
        self._mean_foreign_load = 0.0
        self._search_wanted = asyncio.Event()
        self._searched = asyncio.Event()
        self._searcher = asyncio.create_task(self._search())
        self._starting = asyncio.create_task(self._first_alignment())

    @property
    def has_only_plain(self) -> bool:
        return {replica.is_plain for replica in self.replicas.values() if replica.up} == {True}

    async def aclose(self) -> None:
        tasks = [*self._watchers.values(), *self._leaving, self._searcher, self._starting]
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
        """Like `choose`, but it waits a little for a name that has only just been changed."""
        if not self._starting.done():
            await asyncio.wait([self._starting])
        if caller.allowance and caller.allowance.limits_tokens:
            self._allowances[caller.tenant] = caller.allowance
        try:
            return self.choose(caller, model, prefix, allowed)
        except NotFoundError:
            self._search_wanted.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._searched.wait(), _SEARCH_PATIENCE_SECONDS)
        except EngineDeadError:
            if not model or not self._is_being_aligned(model, allowed):
                raise
        deadline = time.monotonic() + _ALIGNMENT_PATIENCE_SECONDS
        while True:
            try:
                return self.choose(caller, model, prefix, allowed)
            except NotFoundError as error:
                raise NotFoundError(f"{error}{self._suggestion(caller, model or '')}") from None
            except EngineDeadError:
                is_near = model and self._is_being_aligned(model, allowed)
                if not is_near or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_ALIGNMENT_POLL_SECONDS)

    async def wait_for_names(self, names: Collection[str]) -> None:
        """Wait a little for the start, and for some replica to be in line on all of these names."""
        await asyncio.wait([self._starting])

        def is_ready() -> bool:
            owed = [replica.owed for replica in self.replicas.values() if replica.up]
            return not owed or any(each.keys().isdisjoint(names) for each in owed)

        await _wait_a_little(is_ready)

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
        adapter = None
        if model and model not in self.directory.bases:
            name = self.availability.name_in(model)
            if not caller.sees(name):
                raise self._refusal(None, lambda replica: False, allowed, shown=model)
            adapter = self.registry.index.leaves(name)[0].name  # an alias goes where its target is
        serves = self.availability.serves(model)
        replicas = self.replicas
        limit = math.inf if caller.is_quiet else self.settings.max_replica_queue

        def eligible(url: str) -> bool:
            replica = replicas[url]
            has_room = replica.gauges is None or replica.gauges.waiting < limit
            return has_room and serves(replica) and (allowed is None or allowed(replica))

        choice = self.placement.choose(adapter, prefix=prefix, eligible=eligible)
        if choice is None:
            raise self._refusal(model, serves, allowed)
        replica = replicas[choice.replica]
        replica.in_flight += 1
        return Assignment(replica, choice, model)

    def record(self, reader: Caller, assignment: Assignment, status: int) -> str:
        """Count a request that a replica has answered, and describe it for a response header."""
        replica, choice, _ = assignment
        replica.requests[choice.reason] += 1
        if choice.adapter is not None and status < 400:
            self.events["hit" if choice.hit else "miss"] += 1
            window = min(self.events["hit"] + self.events["miss"], _HIT_RATE_WINDOW)
            self.hit_rate += (choice.hit - self.hit_rate) / window
            if not replica.reports_residency:
                replica.note_use(choice.adapter)
        outcome = f"reason={choice.reason}; hit={choice.hit:d}"
        if reader.rights:
            return outcome
        return f"replica={replica.url}; {outcome}; hit-rate={self.hit_rate:.3f}"

    def release(self, assignment: Assignment) -> None:
        assignment.replica.in_flight -= 1
        self.placement.release(assignment.choice)

    def fallbacks(
        self, model: str | None, assignment: Assignment, count: int, allowed: Allowed | None
    ) -> list[Replica]:
        """The replicas to try next, if the assignment's own cannot be reached."""
        serves = self.availability.serves(model)
        order = (self.replicas[url] for url in self.placement.order(assignment.choice.adapter))
        others = (
            r
            for r in order
            if r is not assignment.replica and serves(r) and (allowed is None or allowed(r))
        )
        if model and plain.names_for(self.registry, model) != {model}:
            # The body names the model as this kind of replica knows it.
            others = (r for r in others if r.is_plain == assignment.replica.is_plain)
        return list(islice(others, count))

    def is_stale(self, model: str | None, endpoints: Collection[str]) -> bool:
        """Whether a replica at one of these endpoints may answer for the name with a version that
        it should not.
        """
        serves = self.availability.serves(model)
        replicas = (replica for replica in self.replicas.values() if replica.endpoint in endpoints)
        names = self.availability.names_behind(model or "")
        return any(
            not serves(r) and any(name in r.owed or name in r.listing.adapters for name in names)
            for r in replicas
        )

    def replica_set(self, adapter: str) -> list[str]:
        serves = self.availability.serves(adapter)
        return self.placement.replica_set(adapter, lambda url: serves(self.replicas[url]))

    def note_missing(self, assignment: Assignment) -> bool:
        """A replica has answered 404. Returns whether another is known to have the adapter."""
        replica = assignment.replica
        name = assignment.choice.adapter
        if assignment.model and self.registry.resolve(assignment.model):
            for each in self.availability.names_behind(assignment.model):
                replica.doubt(each)
            if replica.is_plain:
                replica.suspect.set()
            return True
        if name is None or name not in self.directory.adapters:
            return False
        if name in replica.listing.adapters:
            # Unloaded, restarted, or just an unknown path: its listing will tell.
            replica.suspect.set()
        else:
            replica.lacks.add(name)
        own = 1 if name in replica.listing.adapters else 0
        return self.directory.adapters[name] > own

    def note_gone(self, assignment: Assignment) -> None:
        """A replica has answered 410. Another may have saved the files, which all can then get."""
        name = assignment.choice.adapter
        if name and self.availability.is_registered(name):
            for replica in self.replicas.values():
                replica.doubt(name)

    def owe_resume(self, replica: Replica, headers: Mapping[str, str]) -> None:
        """Keep a replica out of the pool until it has taken a /resume."""
        self._owed_resumes[replica.url] = headers
        self.eject(replica, "it may still be paused")

    def forget_resumes(self) -> None:
        self._owed_resumes.clear()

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
        if self.availability.is_registered(name) or self.alignment.is_changing(name):
            return sides  # a listing that differs is older than the registry, or is held
        for replica in self.replicas.values():
            entry = replica.listing.adapters.get(name)
            if replica.up and entry and entry.digest and name not in replica.owed:
                sides.setdefault(entry.digest, []).append(replica.url)
        return sides

    def _is_being_aligned(self, model: str, allowed: Allowed | None) -> bool:
        names = self.availability.names_behind(model)
        return any(
            replica.up and not replica.owed.keys().isdisjoint(names)
            for replica in self.replicas.values()
            if allowed is None or allowed(replica)
        )

    def _suggestion(self, caller: Caller, model: str) -> str:
        names = list(islice(filter(caller.sees, self.directory.working), _NAMES_COMPARED))
        for replica in self.replicas.values():
            names += replica.listing.bases & replica.listing.cards.keys()
        near = difflib.get_close_matches(model[:100], names, n=1)
        return f" Did you mean {near[0]!r}?" if near else ""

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
        is_known = model in self.directory.adapters or model in self.directory.bases
        if model and (
            is_known or self.registry.resolve(model) or self._is_being_aligned(model, None)
        ):
            return EngineDeadError(
                f"No replica that serves {model!r} is ready. The router's page and log say why."
            )
        return NotFoundError(
            f"No replica serves a model named {(model or shown)[:200]!r}; GET /v1/models lists "
            "them."
        )

    async def _first_alignment(self) -> None:
        """A router that was killed may have left a change on one replica, which is then taken.

        Until that has been found, the others would answer as if it had not been made.
        """
        await _wait_a_little(self.settled.is_set)
        await _wait_a_little(lambda: self.alignment.is_idle)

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
                *(self.try_relist(replica) for replica in self.replicas.values() if replica.up)
            )
            searched.set()
            await asyncio.sleep(_SECONDS_BETWEEN_SEARCHES)

    async def _watch(self, replica: Replica) -> None:
        failures = 0
        heard = time.monotonic()
        listed = -math.inf
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.alignment.keep_in_line(replica))
            tasks.create_task(self.usage.keep_copying(replica, self.settings.listing_interval))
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
        await self.usage.copy_last(replica)

    async def try_relist(self, replica: Replica) -> None:
        try:
            await self._relist(replica)
        except Unavailable:
            replica.suspect.set()

    async def _relist(self, replica: Replica) -> None:
        async with replica.reading:
            await self._deliver_resume(replica)
            listing = await replica.read_listing()
            # The gauges come second: if they show no restart, the listing is of the same process as
            # the last.
            was_up = replica.up
            await self._scrape(replica, listing)
            if (was_up and not replica.up) or self.replicas.get(replica.url) is not replica:
                return
            changed = self.directory.replace(replica.listing, listing)
            replica.listing = listing
            replica.lacks.clear()
            if not replica.up and replica.url not in self._owed_resumes:
                self._admit(replica)
            elif changed or replica.to_recheck:
                self.alignment.notice(replica, changed)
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

    async def _deliver_resume(self, replica: Replica) -> None:
        headers = self._owed_resumes.get(replica.url)
        if headers is None:
            return
        try:
            async with asyncio.timeout(self.settings.probe_timeout):
                answer = await replica.call("POST", "/resume", headers=headers)
        except TimeoutError:
            raise Silent("it does not answer /resume") from None
        if answer.may_pass:
            raise Unavailable(f"/resume answers {answer.status}")
        self._owed_resumes.pop(replica.url, None)

    def _admit(self, replica: Replica) -> None:
        self.alignment.enrol(replica)
        replica.up = True
        replica.warn("health", None)
        self.placement.add(replica.url)
        self.placement.report_resident(replica.url, replica.resident)
        logger.info(
            "Replica %s is up, with %d adapters.", replica.url, len(replica.listing.adapters)
        )

    async def _scrape(self, replica: Replica, listing: ReplicaListing | None = None) -> None:
        own = replica.in_flight
        # Thousands of tenants are slow to read, so between listings only a limit is worth that.
        with_tenants = self.settings.tenants and bool(listing or self._allowances)
        gauges = await replica.read_gauges(listing or replica.listing, with_tenants)
        for tenant, count in replica.take_new_tokens().items():
            if tenant in self._allowances:
                self._allowances[tenant].spend_tokens(count)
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


async def _wait_a_little(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _ALIGNMENT_PATIENCE_SECONDS
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_ALIGNMENT_POLL_SECONDS)


@contextlib.asynccontextmanager
async def open_fleet(settings: FleetSettings, registry: Registry) -> AsyncIterator[Fleet]:
    """Run a fleet and its registry, which are for this event loop only, and close both."""
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(registry.close)
        fleet = Fleet(settings, registry)
        await registry.start()
        await stack.enter_async_context(fleet.usage.log.writing_to(registry))
        stack.push_async_callback(fleet.aclose)
        yield fleet
