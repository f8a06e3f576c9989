"""The scheduler's policy: whose adapter is fetched next, who starts next, and who gives way.

Flows take turns by the tokens that each has been served. Within a flow, priority and then arrival
decide.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter

from manylora.errors import AdapterError
from manylora.scheduler.fair_queue import ORDER, FairQueue, RequestQueue, in_turn, service_after
from manylora.scheduler.plan import Limits
from manylora.scheduler.residency import Residency
from manylora.scheduler.sequence import Sequence

PATIENCE = 64
"""Steps for which a request may be passed: by those with a better priority, or whose adapters have
room.
"""

_STARTS_PER_PROMOTION = 4
_CLAIM_RATIO = 4
"""A flow takes rows from one that holds this many times its own."""
_DOMINANT_SHARE = 1 / 8
"""Of the running sequences. An adapter that holds fewer keeps them: in a varied batch, rows come
free soon enough.
"""
_EXPRESS_BURST = 4
_MAX_DEBTS = 16_384
_RETURN_STEPS = 16_384
"""For how long a tenant that has finished is expected back."""


class Queue:
    """Without `fair`, all requests are one flow: the caller of a batch waits for all of it."""

    def __init__(self, limits: Limits, residency: Residency, fair: bool) -> None:
        self.running: list[Sequence] = []
        self._limits, self._residency, self._fair = limits, residency, fair
        self._flows: dict[object, FairQueue] = {}
        self._debts: dict[object, float] = {}  # what idle flows had been served
        self._waiting: OrderedDict[Sequence, int] = OrderedDict()  # since which step
        self._priorities: Counter[int] = Counter()
        self._warm = self._steps = self._starts_since_promotion = self._express_credit = 0
        # Of a tenant that has nothing running, for lack of adapter memory.
        self._shut_out: Sequence | None = None
        self._idle_tenants: OrderedDict[object, int] = OrderedDict()  # since which step
        self._all_decode = False  # in the last step, so there is no prompt to look for
        self._weights = 0.0
        self._now = 0.0
        """The service of a flow that has had its fair share.

        An idle flow saves up no credit beyond it.
        """

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        request = sequence.request
        key = (request.tenant or request.fairness_id or (sequence.digest,)) if self._fair else None
        if (flow := self._flows.get(key)) is None:
            flow = self._flows[key] = FairQueue(
                key, bool(request.tenant), 0, self._debts.pop(key, 0.0)
            )
            self._idle_tenants.pop(key, None)
        self._weights += request.weight - flow.weight
        flow.weight, sequence.flow = request.weight, flow
        if not flow.cold and not flow.warm:
            flow.served = max(flow.served, self._now)
        if sequence.digest:
            self._residency.want(sequence.digest)
        self._enter(sequence)

    def remove(self, sequence: Sequence) -> None:
        """It has finished, whether it was waiting or running."""
        flow = sequence.flow
        self._leave(sequence) if sequence in self._waiting else self._stop(sequence)
        if sequence.digest:
            if sequence.warm:
                self._residency.release(sequence.digest)
            self._residency.unwant(sequence.digest)
        if not (flow.running or flow.cold or flow.warm):
            del self._flows[flow.key]
            self._weights -= flow.weight
            if flow.is_tenant:
                self._idle_tenants[flow.key] = self._steps
            if not self._flows or len(self._debts) >= _MAX_DEBTS:
                self._debts.clear()
            if self._flows and flow.served > self._now:
                self._debts[flow.key] = flow.served

    def start(self, sequence: Sequence) -> None:
        self._leave(sequence)
        self.running.append(sequence)
        sequence.flow.running += 1
        self._starts_since_promotion += 1
        self._now = max(self._now, sequence.flow.served)

    def requeue(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._enter(sequence)

    def charge(self, spans: list[tuple[Sequence, int]]) -> None:
        """A step has been launched."""
        tokens = 0
        for sequence, count in spans:
            sequence.flow.served += count / sequence.flow.weight
            tokens += count
        now = self._now + tokens / self._weights
        if spans[0][0].flow.is_tenant:
            # After a step of one tenant's own, it would stay ahead of the rest, and newcomers would
            # start in debt.
            now = min(now, max(flow.served for flow in self._flows.values() if flow.running))
        self._now = max(self._now, now)
        self._steps += 1
        self._all_decode = tokens == len(spans) == len(self.running)
        self._express_credit = min(
            self._express_credit + tokens, _EXPRESS_BURST * self._express_price
        )

    def awaiting(self, digest: str) -> list[Sequence]:
        """The waiting sequences that hold this adapter."""
        return [
            sequence
            for flow in self._flows.values()
            for sequence in flow.warm
            if sequence.digest == digest
        ]

    def warm_up(self) -> list[tuple[Sequence, AdapterError]]:
        """Fetch the adapters of the next in line, a batch ahead.

        Returns those whose adapter can never fit.
        """
        starving = not self._residency.place_pins()
        self._age()
        self._shut_out = None
        if self._warm == len(self._waiting):
            return []
        refused = []
        blocked: set[object] = set()  # the keys of adapters that have no room

        def wanted(sequence: Sequence) -> bool:
            return sequence.flow.key not in blocked and self._may_warm(sequence)

        for sequence in islice(in_turn(self._cold_lines(), wanted), 4 * self._limits.rows):
            if (sequence.digest,) in blocked:
                continue
            if adapter := sequence.request.adapter:
                try:
                    self._residency.check_fits(adapter)
                except AdapterError as error:
                    refused.append((sequence, error))
                    continue
                if starving and not self._residency.is_held_by_pin(adapter.ref.digest):
                    continue
                if not self._residency.hold(adapter):
                    if (
                        not blocked
                        and sequence.flow.is_tenant
                        and not (sequence.flow.running or sequence.flow.warm)
                    ):
                        self._shut_out = sequence
                    sequence.waited += not blocked
                    starving = sequence.waited > PATIENCE
                    blocked.add((sequence.digest,))
                    continue
            self._set_warm(sequence, True)
        if self._warm >= self._limits.rows > len(self.running):
            self._pass_uploads(starving)
        return refused

    def arena_victims(self) -> list[Sequence]:
        """The running sequences of one of the adapters with which a tenant keeps another out of the
        arena.
        """
        claim = self._shut_out
        if (
            claim is None
            or (largest := self._largest()) is None
            or not self._crowds(largest, claim.flow)
        ):
            return []
        own = [each for each in self.running if each.flow is largest and each.digest]
        own = [each for each in own if not self._residency.is_held_by_pin(each.digest or "")]
        if len({each.digest for each in own}) < 2:
            return []
        claim.waited = PATIENCE + 1  # so that nothing passes it and takes the room back
        for sequence in list(largest.warm):
            self.cool(sequence)
        digest = max(own, key=ORDER).digest
        return [each for each in own if each.digest == digest and each.length < each.limit]

    def cool(self, sequence: Sequence) -> None:
        """A waiting sequence lets go of its adapter."""
        self._set_warm(sequence, False)
        if sequence.digest:
            self._residency.release(sequence.digest)

    def ready(self) -> Iterator[Sequence]:
        """The waiting sequences whose adapters are on the device, in the order in which they should
        start.
        """
        lines = [(flow.warm, flow.served) for flow in self._flows.values() if flow.warm]
        return filter(self._has_adapter, in_turn(lines, lambda _: True))

    def claims(self) -> list[Sequence]:
        """The next sequence of each flow that is crowded out.

        It starts ahead of the rest, if need be in their rows.
        """
        if len(self._flows) < 2 or not self._warm:
            return []
        largest, waiting = self._largest(), (flow for flow in self._flows.values() if flow.warm)
        if largest:
            prompts = self._prompts() if largest.is_tenant and not self._all_decode else []
            slowest = max(prompts, key=service_after, default=None)
            crowded = [
                flow
                for flow in waiting
                if self._crowds(largest, flow) or (slowest and _passes(flow, slowest))
            ]
        else:  # a backlog of requests for one token each has none running between steps
            crowded = [] if self.running else list(filter(self._is_quiet, waiting))
        heads = [
            head for flow in crowded if (head := next(filter(self._has_adapter, flow.warm), None))
        ]
        heads.sort(
            key=lambda head: (
                head.flow.band(head),
                not self._is_quiet(head.flow),
                head.flow.served,
                head.order,
            )
        )
        best = min(self._priorities) if largest and not largest.is_tenant else 0
        claims, tokens = [], 0
        for head in heads:
            if head.flow.band(head) > best or tokens > self._limits.step_tokens // 2:
                break
            claims.append(head)
            tokens += head.length
        return claims

    def take_express(self, started: list[Sequence]) -> list[Sequence]:
        """Those of these claims that get a step to themselves, which spares a quiet tenant the wait
        for a full one.

        Such a step leaves the device nearly idle, so the steps before it must have paid for it.
        """
        if self._express_credit < self._express_price:
            return []
        express, room = [], self._limits.step_tokens // 4
        for sequence in started:
            flow, tokens = sequence.flow, sequence.length - sequence.launched
            if (
                flow.is_tenant
                and flow.running == 1
                and not (flow.warm or flow.cold)
                and tokens <= room
            ):
                express.append(sequence)
                room -= tokens
        self._express_credit -= self._express_price if express else 0
        return express

    def reserved_tokens(self) -> int:
        """What decoding must leave of a step that it nearly fills, for the prompts of flows that it
        crowds out.
        """
        half = self._limits.step_tokens // 2
        if (
            len(self.running) <= half
            or len(self._flows) < 2
            or (largest := self._largest()) is None
        ):
            return 0
        crowded = (each for each in self._prompts() if self._crowds(largest, each.flow))
        return min(sum(each.length - each.launched for each in crowded), half)

    def expects_quiet_tenant(self) -> bool:
        """Whether a tenant has been served lately that has nothing unfinished now."""
        idle = self._idle_tenants
        while idle and self._steps - next(iter(idle.values())) > _RETURN_STEPS:
            idle.popitem(last=False)
        return bool(idle)

    def victim_for(self, claim: Sequence) -> Sequence | None:
        """A running sequence that should give its row and pages to a claim."""
        largest = self._largest()
        if largest is None or largest.running < 2 or not self._crowds(largest, claim.flow):
            return None
        # One whose last step is in flight frees its row by itself.
        own = [each for each in self.running if each.flow is largest and each.length < each.limit]
        victim = max(own, key=ORDER, default=None)
        return victim if victim and largest.band(victim) >= claim.flow.band(claim) else None

    def least_urgent(self) -> Sequence:
        """The running sequence that gives way when the KV cache is full."""
        return max(
            self.running, key=lambda each: (each.flow.band(each), each.flow.share, each.order)
        )

    @property
    def _express_price(self) -> int:
        return min(4 * self._limits.rows, self._limits.step_tokens)

    def _prompts(self) -> list[Sequence]:
        return [each for each in self.running if each.length - each.launched > 1]

    def _largest(self) -> FairQueue | None:
        flow = max(self._flows.values(), key=attrgetter("share"))
        least = 0 if flow.is_tenant else _DOMINANT_SHARE * len(self.running)
        return flow if flow.running > least else None

    def _crowds(self, largest: FairQueue, flow: FairQueue) -> bool:
        is_due = flow.served <= largest.served + 1 or self._is_quiet(flow)
        return is_due and _CLAIM_RATIO * flow.share < largest.share

    def _is_quiet(self, flow: FairQueue) -> bool:
        """A tenant with one sequence, which waits, and that has had no more than its share."""
        is_alone = flow.is_tenant and not flow.running and len(flow.warm) + len(flow.cold) == 1
        return is_alone and flow.served <= self._now + 1

    def _cold_lines(self) -> list[tuple[RequestQueue, float]]:
        return [
            (flow.cold, flow.served + flow.warm.tokens / flow.weight)
            for flow in self._flows.values()
            if flow.cold
        ]

    def _may_warm(self, sequence: Sequence) -> bool:
        """Beyond one batch, only so that no flow and no priority stands behind another's batch."""
        rows, own = self._limits.rows, sequence.flow.warm
        if self._warm < rows or (own and sequence.order[0] < own[-1].order[0]):
            return True
        return len(own) * len(self._flows) < rows and self._warm < 2 * rows

    def _pass_uploads(self, starving: bool) -> None:
        """Leave no row idle because the next in line all wait for their adapters: take later ones
        that need not.
        """
        flows = self._flows.values()
        idle = (
            self._limits.rows
            - len(self.running)
            - sum(self._has_adapter(each) for f in flows for each in f.warm)
        )
        ready = (each for flow in flows for each in flow.cold if self._has_adapter(each))
        if starving:
            ready = (
                each
                for each in ready
                if not each.digest or self._residency.is_held_by_pin(each.digest)
            )
        for sequence in list(islice(ready, max(idle, 0))):
            if adapter := sequence.request.adapter:
                self._residency.hold(adapter)
            self._set_warm(sequence, True)

    def _age(self) -> None:
        """Give the longest waiter the best priority, but seldom enough that priorities still count
        in a long queue.
        """
        if len(self._priorities) < 2 or self._starts_since_promotion < _STARTS_PER_PROMOTION:
            return
        oldest, since = next(iter(self._waiting.items()))
        if self._steps - since > PATIENCE and oldest.order[0] > (best := min(self._priorities)):
            self._leave(oldest)
            oldest.order = (best, oldest.order[1])
            self._enter(oldest)
            self._starts_since_promotion = 0

    def _has_adapter(self, sequence: Sequence) -> bool:
        return not sequence.digest or self._residency.is_ready(sequence.digest)

    def _set_warm(self, sequence: Sequence, warm: bool) -> None:
        _line(sequence).discard(sequence)
        sequence.warm = warm
        _line(sequence).add(sequence)
        self._warm += 1 if warm else -1

    def _enter(self, sequence: Sequence) -> None:
        _line(sequence).add(sequence)
        self._waiting[sequence] = self._steps
        self._priorities[sequence.order[0]] += 1
        self._warm += sequence.warm

    def _leave(self, sequence: Sequence) -> None:
        _line(sequence).discard(sequence)
        del self._waiting[sequence]
        self._priorities[priority := sequence.order[0]] -= 1
        if not self._priorities[priority]:
            del self._priorities[priority]
        self._warm -= sequence.warm

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.flow.running -= 1


def _passes(flow: FairQueue, prompt: Sequence) -> bool:
    """Whether a flow's next prompt is due before the end of another's, which would otherwise take
    every step.
    """
    return flow is not prompt.flow and service_after(flow.warm[0]) < service_after(prompt)


def _line(sequence: Sequence) -> RequestQueue:
    return sequence.flow.warm if sequence.warm else sequence.flow.cold
