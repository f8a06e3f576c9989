"""Which replica takes a request: the one policy behind the proxy, the Envoy picker and data
parallelism.

Rendezvous hashing gives each adapter a fixed order of the replicas. Its *set* is the first few in
that order, as many as its share of the load calls for. The order depends on names alone, so routers
agree without talking, and a replica that comes or goes moves only its own adapters. Nothing here
reads a clock or draws a random number.
"""

import hashlib
import math
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

Reason = Literal["resident", "prefix", "queue", "home", "spill"]

_SPREAD = 6.0  # A set grows so that its adapter is at most 1/_SPREAD of a mean replica's load.
# This far toward overload, a busy adapter takes another copy, so that quiet ones need not spill.
_CROWDED = 0.8
_PREFIX_WORTH = 0.25  # The longer queue that a warm prefix is worth, as a share of the mean load.
_REMEMBERED_PREFIXES = 200_000
_SHORTEST_PREFIX = 256
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Choice(NamedTuple):
    replica: str
    reason: Reason
    """resident: it holds the adapter. prefix: it has seen this prompt's start. queue: it is the
    idlest in the set. home: no replica with room holds the adapter, and this is the first in its
    order. spill: the set is overloaded.
    """
    hit: bool
    """Whether the replica already held the adapter. The base model is always a hit."""
    adapter: str | None
    cost: float


@dataclass(eq=False, slots=True)
class _ReplicaLoad:
    name: str
    load: float = 0.0
    own_load: float = 0.0
    """The part of the load that went through this Placement."""
    resident: set[str] = field(default_factory=set)
    requests: dict[str | None, int] = field(default_factory=dict)
    """Unreleased choices, by adapter."""


class Placement:
    """Chooses replicas, and counts the load that it has put on each. Not thread-safe.

    Load is in the caller's unit: requests for a router, tokens for a batch job. To save an adapter
    load, a replica may carry `imbalance` times the mean load more than the mean, plus `slack`.
    """

    def __init__(
        self, replicas: Iterable[str] = (), *, imbalance: float = 0.15, slack: float = 4.0
    ) -> None:
        self._imbalance = imbalance
        self._slack = slack
        self._replicas: dict[str, _ReplicaLoad] = {}
        self._listed: list[_ReplicaLoad] = []
        self._seeds = np.empty(0, np.uint64)
        self._load = 0.0
        self._own_load = 0.0
        self._adapter_load: dict[str | None, tuple[int, float]] = {}
        self._holders: dict[str, set[_ReplicaLoad]] = {}
        self._prefixes: OrderedDict[tuple[str | None, int], _ReplicaLoad] = OrderedDict()
        for name in replicas:
            self.add(name)

    def add(self, replica: str) -> None:
        if replica not in self._replicas:
            self._replicas[replica] = _ReplicaLoad(replica)
            self._listed.append(self._replicas[replica])
            self._seeds = np.append(self._seeds, _hash(replica))

    def remove(self, replica: str) -> None:
        """Forget a replica and what it held. Its open choices may still be released."""
        gone = self._replicas.pop(replica, None)
        if gone is None:
            return
        for adapter in list(gone.resident):
            self._drop(gone, adapter)
        self._load -= gone.load
        self._seeds = np.delete(self._seeds, self._listed.index(gone))
        self._listed.remove(gone)

    def choose(
        self,
        adapter: str | None,
        *,
        cost: float = 1.0,
        prefix: Sequence[int] = (),
        eligible: Callable[[str], bool] | None = None,
    ) -> Choice | None:
        """Pick a replica and count `cost` against it until `release`. None: no replica is eligible.

        `adapter` is any stable key, or None for the base model. `prefix` comes from `prefix_marks`.
        """
        order = self._order(adapter, eligible)
        members = list(islice(order, self._set_size(adapter)))
        if not members:
            return None
        mean = self._load / len(self._listed)
        limit = self._limit(mean)
        crowded = self._limit(mean, _CROWDED)
        holders = self._holders.get(adapter, ()) if adapter is not None else ()
        holding = [member for member in members if member in holders and member.load <= crowded]
        replica, reason = self._within(members, holding, adapter, prefix, mean)
        if replica.load > limit or (holders and not holding):
            replica, reason = self._beyond(replica, reason, order, holders, limit)
        if replica in holders and reason != "prefix":
            reason = "resident"
        choice = Choice(replica.name, reason, adapter is None or replica in holders, adapter, cost)
        self._count(replica, choice, prefix)
        return choice

    def release(self, choice: Choice) -> None:
        """The request has ended, however it did."""
        count, load = self._adapter_load.pop(choice.adapter)
        if count > 1:
            self._adapter_load[choice.adapter] = (count - 1, load - choice.cost)
        self._own_load -= choice.cost
        replica = self._replicas.get(choice.replica)
        if replica is None or choice.adapter not in replica.requests:
            return
        left = replica.requests.pop(choice.adapter) - 1
        if left > 0:
            replica.requests[choice.adapter] = left
        replica.own_load -= choice.cost
        replica.load -= choice.cost
        self._load -= choice.cost

    def report_load(self, replica: str, foreign_load: float) -> None:
        """Say how much load others have put on a replica."""
        known = self._replicas[replica]
        load = known.own_load + max(foreign_load, 0.0)
        self._load += load - known.load
        known.load = load

    def report_resident(self, replica: str, adapters: Iterable[str]) -> None:
        """Say all that a replica holds.

        An adapter with an open choice there counts as held: it is on its way.
        """
        known = self._replicas[replica]
        held = set(adapters)
        for adapter in known.resident - held - known.requests.keys():
            self._drop(known, adapter)
        for adapter in held - known.resident:
            self._hold(known, adapter)

    def report_evicted(self, replica: str, adapter: str) -> None:
        """Say that one adapter has left a replica's device."""
        known = self._replicas[replica]
        if adapter in known.resident and adapter not in known.requests:
            self._drop(known, adapter)

    def load(self, replica: str) -> float:
        return self._replicas[replica].load

    def order(self, adapter: str | None) -> list[str]:
        """All replicas, in the order in which the adapter's set takes them in."""
        return [replica.name for replica in self._order(adapter, None)]

    def replica_set(self, adapter: str, eligible: Callable[[str], bool] | None = None) -> list[str]:
        """The adapter's set at its present load, home first."""
        return [
            replica.name
            for replica in islice(self._order(adapter, eligible), self._set_size(adapter))
        ]

    def _order(
        self, adapter: str | None, eligible: Callable[[str], bool] | None
    ) -> Iterator[_ReplicaLoad]:
        ranks = ((self._seeds ^ _hash(adapter or "")) * _MIXER).argsort().tolist()
        order = map(self._listed.__getitem__, ranks)
        return (
            order if eligible is None else (replica for replica in order if eligible(replica.name))
        )

    def _set_size(self, adapter: str | None) -> int:
        if adapter is None:
            return len(self._listed)
        if adapter not in self._adapter_load or self._own_load <= 0 or not self._listed:
            return 1
        # Each router sees a sample of the traffic, so an adapter's share of its own load stands for
        # the fleet's.
        load = self._adapter_load[adapter][1] / self._own_load * self._load
        mean = max(self._load / len(self._listed), self._slack, 1e-9)
        return max(1, math.ceil(_SPREAD * load / mean))

    def _within(
        self,
        members: list[_ReplicaLoad],
        holding: list[_ReplicaLoad],
        adapter: str | None,
        prefix: Sequence[int],
        mean: float,
    ) -> tuple[_ReplicaLoad, Reason]:
        preferred = holding or members
        idlest = min(preferred, key=_load_of)
        bound = idlest.load + min(_PREFIX_WORTH, self._imbalance) * mean + self._slack
        for mark in reversed(prefix):
            warm = self._prefixes.get((adapter, mark))
            if (
                warm is not None
                and warm.load <= min(bound, self._limit(mean))
                and warm in preferred
            ):
                return warm, "prefix"
        return idlest, "home" if len(members) == 1 and adapter is not None else "queue"

    def _limit(self, mean: float, share: float = 1.0) -> float:
        """The load past which a replica is overloaded, or with `share` a mark on the way there."""
        return (1 + share * self._imbalance) * mean + self._slack

    def _beyond(
        self,
        best: _ReplicaLoad,
        reason: Reason,
        rest: Iterator[_ReplicaLoad],
        holders: set[_ReplicaLoad] | tuple[()],
        limit: float,
    ) -> tuple[_ReplicaLoad, Reason]:
        """Outside the set, take a replica that holds the adapter; if the set is overloaded, the
        next with room.
        """
        others = list(rest)
        for replica in others if holders else ():
            if replica in holders and replica.load <= (
                min(limit, best.load) if best in holders else limit
            ):
                return replica, "resident"
        if best.load <= limit:
            return best, reason
        roomy = next((replica for replica in others if replica.load <= limit), None)
        chosen = roomy or min([best, *others], key=_load_of)
        return chosen, reason if chosen is best else "spill"

    def _count(self, replica: _ReplicaLoad, choice: Choice, prefix: Sequence[int]) -> None:
        adapter = choice.adapter
        cost = choice.cost
        count, load = self._adapter_load.get(adapter, (0, 0.0))
        self._adapter_load[adapter] = (count + 1, load + cost)
        replica.requests[adapter] = replica.requests.get(adapter, 0) + 1
        replica.load += cost
        replica.own_load += cost
        self._load += cost
        self._own_load += cost
        if adapter is not None:
            self._hold(replica, adapter)
        for mark in prefix:
            self._prefixes[adapter, mark] = replica
            self._prefixes.move_to_end((adapter, mark))
        while len(self._prefixes) > _REMEMBERED_PREFIXES:
            self._prefixes.popitem(last=False)

    def _hold(self, replica: _ReplicaLoad, adapter: str) -> None:
        replica.resident.add(adapter)
        self._holders.setdefault(adapter, set()).add(replica)

    def _drop(self, replica: _ReplicaLoad, adapter: str) -> None:
        replica.resident.remove(adapter)
        self._holders[adapter].remove(replica)
        if not self._holders[adapter]:
            del self._holders[adapter]


def prefix_marks(prompt: bytes) -> list[int]:
    """Checksums of a prompt's first 256, 512, 1,024... bytes.

    Prompts that start alike share their first marks.
    """
    marks = []
    view = memoryview(prompt)
    start = 0
    end = _SHORTEST_PREFIX
    checksum = 0
    while end <= len(view):
        checksum = zlib.crc32(view[start:end], checksum)
        marks.append(checksum)
        start = end
        end = 2 * end
    return marks


def _hash(name: str) -> np.uint64:
    return np.uint64(
        int.from_bytes(hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest())
    )


def _load_of(replica: _ReplicaLoad) -> float:
    return replica.load
