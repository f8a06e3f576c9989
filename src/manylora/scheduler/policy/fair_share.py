"""The policy of a server: the least served group goes next.

A group is a tenant, or else a gateway's fairness id, or else an adapter. Its service is its tokens
divided by its weight. A prompt is charged whole when it starts, and an answer token by token.
A segment's cost counts as tokens. What is computed again after a preemption is not charged again.

Virtual time is the service that an even split would have given each group, as in the fair queuing
of routers (WF2Q+). A group that returns is raised to it, so idling saves no credit. It rises with
all new work, so a group that is not served becomes the least served.
"""

import heapq
import itertools
import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from manylora.protocol import Request
from manylora.scheduler.plan import Limits
from manylora.scheduler.policy.line import Line
from manylora.scheduler.sequence import BY_ORDER, Sequence, Span

_PREEMPTION_RATIO = 4
"""A group takes rows only from one with over this many times its own, so equals do not churn."""
_SMALLEST_SHARE = 1 / 8
"""An adapter with no more of the rows keeps them: a varied batch frees rows soon enough."""
_QUIET_ROWS = 2
"""A quiet tenant has at most this many sequences running, so that one stream does not count."""
_QUIET_SHARE = 1 / 4
"""A quiet tenant's prompt takes at most this much of a step."""


class _Rank(NamedTuple):
    """A waiting sequence's place among those of other groups. Lower goes first."""

    priority: int
    service: float
    arrival: int
    sequence: Sequence


@dataclass(eq=False, slots=True)
class _Group:
    key: object
    is_tenant: bool
    service: float
    weight: float
    waiting: Line = field(default_factory=Line)
    num_running: int = 0
    rank: _Rank | None = None
    """The entry of its first waiting sequence in `FairShare._ranks`."""

    @property
    def row_share(self) -> float:
        return self.num_running / self.weight

    @property
    def is_idle(self) -> bool:
        return not self.waiting and not self.num_running

    def priority_of(self, sequence: Sequence) -> int:
        """Return the priority that counts against other groups. A tenant's counts only within."""
        return 0 if self.is_tenant else sequence.order[0]

    def rank_of(self, sequence: Sequence, service: float) -> _Rank:
        return _Rank(self.priority_of(sequence), service, sequence.order[1], sequence)


def _costs(sequence: Sequence, count: float = math.inf) -> float:
    """Return the costs of the segments that start within the sequence's next `count` tokens."""
    start = sequence.num_scheduled
    return sum(each.cost for each in sequence.segments if start <= each.start < start + count)


def _work_left(sequence: Sequence) -> float:
    return sequence.num_tokens - sequence.num_scheduled + _costs(sequence)


class FairShare:
    """Shares steps among groups by weight. A step's work does not grow with those that wait."""

    def __init__(self, limits: Limits) -> None:
        self.has_tenants = False
        self._longest_quiet_prompt = _QUIET_SHARE * limits.step_tokens
        self._groups: dict[object, _Group] = {}
        self._group_of: dict[Sequence, _Group] = {}
        self._first_time_work: dict[Sequence, float] = {}
        """How much of a started sequence's prompt was new at its last start or stop."""
        self._total_weight = 0.0
        self._busy_weight = 0.0
        """The weight of the groups that have a request, and so without the idle debtors."""
        self._ranks: list[_Rank] = []
        """The first waiting sequence of each group, sorted."""
        self._changed: set[_Group] = set()
        """The groups whose entry in `_ranks` is out of date."""
        self._debtors: list[tuple[float, int, _Group]] = []
        """A heap of the idle groups. Each is kept until virtual time has reached its service."""
        self._tiebreaks = itertools.count()
        self._virtual_time = 0.0
        self._entry_service = 0.0
        """What a returning group is raised to: just below those that kept the last step busy."""
        self._keeps_step_short = False
        self._kept_last_step_short = False

    def enqueue(self, sequence: Sequence) -> None:
        group = self._group_of.get(sequence) or self._join_group(sequence)
        group.waiting.add(sequence)
        self._changed.add(group)

    def dequeue(self, sequence: Sequence) -> None:
        group = self._group_of[sequence]
        group.waiting.discard(sequence)
        self._changed.add(group)
        if sequence.finished:
            self._leave_group(sequence)

    def on_start(self, sequence: Sequence) -> None:
        group = self._group_of[sequence]
        work = self._new_part(sequence, _work_left(sequence))
        self._first_time_work[sequence] = work
        group.service += work / group.weight
        group.num_running += 1

    def on_stop(self, sequence: Sequence) -> None:
        group = self._group_of[sequence]
        left = _work_left(sequence) - sequence.share_paid * _costs(sequence, 1)
        refund = 0.0
        if left > 1:  # the rest of its prompt
            refund = self._new_part(sequence, left)
        self._first_time_work[sequence] = refund
        group.service -= refund / group.weight
        group.num_running -= 1
        self._changed.add(group)
        if sequence.finished:
            self._leave_group(sequence)

    def order(self, limit: int) -> Iterator[Sequence]:
        self._update_ranks()
        heap = self._ranks[:limit]  # a sorted list is a heap
        for _ in range(limit):
            if not heap:
                return
            _, service, _, sequence = heapq.heappop(heap)
            group = self._group_of[sequence]
            yield sequence
            following = group.waiting.after(sequence)
            if following:
                service += (sequence.num_tokens + _costs(sequence)) / group.weight
                heapq.heappush(heap, group.rank_of(following, service))

    def service(self, sequence: Sequence) -> float:
        return self._group_of[sequence].service

    def may_join(self, sequence: Sequence, prompts: list[Span]) -> bool:
        """End a step after quiet tenants' prompts, to keep it short, but never two in a row."""
        if not prompts or self._kept_last_step_short:
            return True
        last, count = prompts[-1]
        if self._group_of[last] is self._group_of[sequence] or not self._is_quiet(last, count):
            return True
        if self._is_quiet(sequence, sequence.num_tokens - sequence.num_scheduled):
            return True
        self._keeps_step_short = True
        return False

    def victim(self, candidates: Iterable[Sequence]) -> Sequence:
        def dispensability(sequence: Sequence) -> tuple:
            group = self._group_of[sequence]
            return group.priority_of(sequence), group.row_share, sequence.order

        return max(candidates, key=dispensability)

    def victim_for(self, waiting: Sequence, candidates: Iterable[Sequence]) -> Sequence | None:
        """Take from the group with the most rows, if it has far more and has been served more."""
        own = self._group_of[waiting]
        candidates = list(candidates)
        groups = dict.fromkeys(map(self._group_of.__getitem__, candidates))
        largest = max(groups, key=lambda group: group.row_share, default=None)
        if largest is None or largest.num_running < 2 or largest.service <= own.service:
            return None
        if largest.row_share <= _PREEMPTION_RATIO * own.row_share:
            return None
        if not largest.is_tenant and largest.num_running <= _SMALLEST_SHARE * len(candidates):
            return None
        victim = max((each for each in candidates if self._group_of[each] is largest), key=BY_ORDER)
        if largest.priority_of(victim) < own.priority_of(waiting):
            return None
        return victim

    def charge(self, decodes: list[Span], prompts: list[Span]) -> None:
        # A newcomer enters at virtual time, but below any group that has been held back from it.
        entry_service = self._virtual_time
        work: float = 0
        for sequence, count in decodes:
            group = self._group_of[sequence]
            if group.waiting:
                entry_service = min(entry_service, group.service)
                self._changed.add(group)
            group.service += count / group.weight
            work += count
        for sequence, count in prompts:
            group = self._group_of[sequence]
            left = _work_left(sequence)
            prepaid = self._new_part(sequence, left - count - _costs(sequence, count))
            if group.waiting:
                entry_service = min(entry_service, group.service - (prepaid + 1) / group.weight)
            # Work that is free would carry virtual time ever further ahead of every group.
            work += self._new_part(sequence, left) - prepaid

        # Debtors count for half at most, or a crowd that never returns would stop virtual time.
        self._virtual_time += work / min(self._total_weight, 2 * self._busy_weight)
        if self._ranks:  # a debt to those who ask for nothing is void
            self._virtual_time = max(self._virtual_time, self._ranks[0].service)
        self._entry_service = entry_service
        self._forget_paid_debts()
        self._kept_last_step_short = self._keeps_step_short
        self._keeps_step_short = False

    def _new_part(self, sequence: Sequence, work_left: float) -> float:
        """Return how much of the work left has not been done before."""
        return min(work_left, self._first_time_work.get(sequence, math.inf))

    def _is_quiet(self, sequence: Sequence, num_tokens: int) -> bool:
        """Return whether this is a short prompt of a tenant that has few other requests."""
        group = self._group_of[sequence]
        others_wait = any(each is not sequence for each in group.waiting)
        has_few = not others_wait and group.num_running <= _QUIET_ROWS
        return group.is_tenant and has_few and num_tokens <= self._longest_quiet_prompt

    def _join_group(self, sequence: Sequence) -> _Group:
        request = sequence.request
        group = self._groups.get(sequence.group) or self._open_group(sequence.group, request)
        if not group.waiting:
            group.service = max(group.service, self._entry_service)
        if not group.is_idle:
            self._busy_weight -= group.weight
        self._busy_weight += request.weight
        self._total_weight += request.weight - group.weight
        group.weight = request.weight
        self._group_of[sequence] = group
        return group

    def _open_group(self, key: object, request: Request) -> _Group:
        group = _Group(key, bool(request.tenant), self._entry_service, request.weight)
        self._groups[key] = group
        self.has_tenants = self.has_tenants or group.is_tenant
        self._total_weight += group.weight
        # Virtual time is an average over the groups, so it must not run ahead of them all.
        head_start = self._virtual_time - group.service
        self._virtual_time -= head_start * group.weight / self._total_weight
        return group

    def _leave_group(self, sequence: Sequence) -> None:
        group = self._group_of.pop(sequence)
        self._first_time_work.pop(sequence, None)
        if not self._group_of:  # with nobody left to be owed, all debts are void
            self._groups.clear()
            self._debtors.clear()
            self._total_weight = 0.0
            self._busy_weight = 0.0
            self._update_ranks()
        elif group.is_idle:
            self._busy_weight -= group.weight
            heapq.heappush(self._debtors, (group.service, next(self._tiebreaks), group))

    def _forget_paid_debts(self) -> None:
        while self._debtors and self._debtors[0][0] <= self._virtual_time:
            _, _, group = heapq.heappop(self._debtors)
            is_paid = group.is_idle and group.service <= self._virtual_time
            if is_paid and self._groups.get(group.key) is group:
                del self._groups[group.key]
                self._total_weight -= group.weight

    def _update_ranks(self) -> None:
        # Entries are found by their first three fields, since sequences do not compare.
        for group in self._changed:
            if group.rank:
                del self._ranks[bisect_left(self._ranks, group.rank[:3])]
                group.rank = None
            if group.waiting:
                group.rank = group.rank_of(group.waiting[0], group.service)
                insort(self._ranks, group.rank)
        self._changed.clear()
