"""Brings replicas into line with the router's registry, one name at a time.

A replica that shares the registry's database only has to catch up. Another manylora replica is
sent the name's record and files, unless its own record is the later: then the router takes that,
which is how routers with no database in common come to agree. vLLM is sent loads and unloads.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice

from manylora.catalog.keyed_queue import KeyedQueue
from manylora.errors import ManyloraError
from manylora.registry.mirror import NameCopy, Offer, changed_at, copy_of, has_news
from manylora.registry.records import NameRecord
from manylora.registry.registry import Registry
from manylora.router import copies, plain
from manylora.router.replica import Refused, Replica, Unavailable

_NAMES_AT_ONCE = 8
_SECONDS_AFTER_REFUSAL = 5.0


class Alignment:
    """`replicas` is the fleet's live mapping, and `relist` rereads one replica's adapters."""

    def __init__(
        self,
        registry: Registry,
        replicas: Mapping[str, Replica],
        relist: Callable[[Replica], Awaitable[None]],
        max_adapter_bytes: int,
    ) -> None:
        self.turns = KeyedQueue()
        """Runs the changes to each name, and the work of passing them on, in order."""
        self._registry = registry
        self._replicas = replicas
        self._relist = relist
        self._max_bytes = max_adapter_bytes
        self._changing: set[str] = set()
        self._num_under_way = 0
        registry.subscribe(self._on_change)

    def shares_registry(self, replica: Replica) -> bool:
        return bool(self._registry.id) and replica.listing.registry_id == self._registry.id

    @property
    def is_idle(self) -> bool:
        doubts = [replica.doubtful for replica in self._replicas.values() if replica.up]
        return not self._num_under_way and not any(doubts)

    def is_changing(self, name: str) -> bool:
        return name in self._changing

    @contextlib.contextmanager
    def changing(self, name: str) -> Iterator[None]:
        """Let replicas go on serving a name while the block passes its change on to them."""
        self._changing.add(name)
        try:
            yield
        finally:
            self._changing.remove(name)
            for replica in self._replicas.values():
                replica.to_recheck.add(name)
                if name in replica.doubtful:
                    replica.has_work.set()

    def enrol(self, replica: Replica) -> None:
        """Hold from a new or returning replica each name on which its listing is out of date."""
        for record in self._registry.index:
            if not changed_at(record):
                continue
            if not self._agrees(replica, record):
                replica.hold(record.name)
                self._look_for_saved_files(record)
            elif replica.is_plain:
                plain.note_loaded(self._registry, replica, record)
        if not replica.is_plain:
            self.notice(replica, replica.listing.adapters)
        replica.has_work.set()

    def notice(self, replica: Replica, names: Iterable[str]) -> None:
        """Look into the names that changed in a replica's listing, and those to be rechecked."""
        to_recheck = replica.to_recheck
        replica.to_recheck = set()
        if replica.is_plain:
            for record in self._registry.index:
                is_settled = changed_at(record) and record.name not in self._changing
                if is_settled and not self._agrees(replica, record):
                    replica.hold(record.name)
            return
        for name in chain(names, to_recheck):
            record = self._registry.index.record(name)
            entry = replica.listing.adapters.get(name)
            is_ours = changed_at(record) or (entry and entry.origin == "runtime")
            if is_ours and not self._agrees(replica, record):
                replica.doubt(name)

    async def keep_in_line(self, replica: Replica) -> None:
        """Work off a replica's doubtful names, for as long as it is in the fleet."""
        refusals: dict[str, str] = {}
        while True:
            try:
                patience = _SECONDS_AFTER_REFUSAL if replica.doubtful else None
                await asyncio.wait_for(replica.has_work.wait(), patience)
            except TimeoutError:
                refusals.clear()
            replica.has_work.clear()
            while replica.up:
                due = (n for n in replica.doubtful if n not in refusals and n not in self._changing)
                names = list(islice(due, _NAMES_AT_ONCE))
                if not names:
                    break
                results = await asyncio.gather(*(self._try(replica, name) for name in names))
                refusals |= {name: text for name, text in zip(names, results, strict=True) if text}
            refusals = {name: text for name, text in refusals.items() if name in replica.doubtful}
            replica.warn("rollout", _summary(refusals))

    async def align(self, replica: Replica, name: str, *, load: bool = False) -> None:
        """Bring one name into line, in that name's turn. With `load`, it must also prove usable.

        Raises Refused or Unavailable, and the replica then gets no requests for the name.
        """
        load = load or replica.owed.get(name, False)
        replica.doubtful.pop(name, None)
        try:
            if replica.is_plain:
                await plain.align(self._registry, replica, name)
                await self._relist(replica)
            elif self.shares_registry(replica):
                await copies.follow(replica, self._registry.revision, name if load else None)
            else:
                await self.exchange(replica, name)
                if load:
                    await copies.follow(replica, 0, name)
        except (Refused, Unavailable):
            is_ours = changed_at(self._registry.index.record(name)) or self.shares_registry(replica)
            if is_ours or name in replica.owed:
                replica.hold(name, must_load=load)
            raise
        if name not in replica.doubtful:  # or else it has changed again meanwhile
            replica.owed.pop(name, None)

    async def exchange(self, replica: Replica, name: str) -> NameCopy:
        """Give the router and a replica the later of their records, and return the replica's."""
        offer = Offer(copy_of(self._registry.index, name))
        if name in replica.undo:
            is_known = changed_at(offer.copy.record)
            offer = Offer(offer.copy if is_known else replica.undo[name], force=True)
        theirs = await copies.push(self._registry, replica, offer)
        replica.undo.pop(name, None)
        if has_news(self._registry.index, Offer(theirs)):
            replica.owed.pop(name, None)  # it is ahead, and serves even if the router cannot follow
            await copies.pull(self._registry, replica, Offer(theirs), self._max_bytes)
        replica.to_recheck.add(name)
        return theirs

    async def _try(self, replica: Replica, name: str) -> str | None:
        """Return what went wrong, if anything did."""
        self._num_under_way += 1
        try:
            await self.turns.run(name, partial(self._align_if_doubtful, replica, name))
        except (Refused, Unavailable, ManyloraError) as error:
            if isinstance(error, Unavailable):
                replica.suspect.set()
            replica.doubtful[name] = None
            return str(error)
        finally:
            self._num_under_way -= 1
        return None

    async def _align_if_doubtful(self, replica: Replica, name: str) -> None:
        if replica.up and name in replica.doubtful:
            await self.align(replica, name)

    def _look_for_saved_files(self, record: NameRecord) -> None:
        """If a load's folder has gone, those who had the adapter have saved it."""
        if record.current and record.current.location and not record.current.stored:
            for replica in self._replicas.values():
                if replica.up and not replica.is_plain:
                    replica.doubt(record.name)

    def _on_change(self, names: Collection[str]) -> None:
        for replica in self._replicas.values():
            is_sharing = self.shares_registry(replica)
            for name in names:
                if not is_sharing and not changed_at(self._registry.index.record(name)):
                    if not replica.is_plain:  # it may have been unloaded, which leaves no record
                        replica.doubt(name)
                    continue
                if replica.up and (is_sharing or name in self._changing):
                    replica.doubt(name)
                else:
                    replica.hold(name)

    def _agrees(self, replica: Replica, record: NameRecord) -> bool:
        if replica.is_plain:
            return plain.agrees(self._registry, replica, record)
        entry = replica.listing.adapters.get(record.name)
        if entry is None or not entry.explicit:
            return not record.is_served
        return (entry.alias or entry.digest) == record.pointer and entry.pinned == record.pinned


def _summary(refusals: Mapping[str, str]) -> str | None:
    if not refusals:
        return None
    causes = " ".join(f"{name}: {text}" for name, text in islice(refusals.items(), 3))
    return f"{len(refusals)} adapter(s) cannot be brought into line. {causes}"
