"""The scheduling policy: which sequence starts next, and which one gives way.

Fair queues are served in turn, the least served first. Within one, priority and then arrival
decide. Three terms recur:

- A *claim* is the next sequence of a queue that another crowds out. It starts ahead of the rest,
  if need be by preempting the other's sequences.
- A *quiet tenant* has a single request, and has had no more than its share.
- An *express step* holds only quiet tenants' prompts, so that they need not wait for a full step.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from operator import attrgetter

from manylora.scheduler.fair_queue import (
    BY_ORDER,
    FairQueue,
    RequestQueue,
    merge_fairly,
    service_after_prefill,
)
from manylora.scheduler.plan import Limits
from manylora.scheduler.residency import Residency
from manylora.scheduler.sequence import Sequence, Span

PATIENCE = 64
"""For how many steps a request may be passed by better priorities, or by adapters with room."""

_STARTS_PER_PROMOTION = 4
"""At most one start in this many is a promoted one, so priorities still count in a long queue."""
_CLAIM_RATIO = 4
"""A queue takes rows from one that holds this many times its own."""
_DOMINANT_SHARE = 1 / 8
"""An adapter with no more of the running sequences keeps them: a varied batch frees rows soon."""
_EXPRESS_BURST = 4
"""How many express steps may be saved up for."""
_MAX_DEBTS = 16_384
"""Bounds the memory spent on idle queues that have had more than their share."""
_RETURN_STEPS = 16_384
"""For how many steps a tenant that has finished is expected back."""


class SchedulerQueue:
    """All waiting and running sequences.

    Without `fair`, they share one fair queue, since the caller of a batch waits for all of it.
    """

    def __init__(self, limits: Limits, residency: Residency, fair: bool) -> None:
        self.running: list[Sequence] = []
        self.fair_queues: dict[object, FairQueue] = {}
        self.num_ready = 0
        """How many waiting sequences hold their adapters."""
        self._limits = limits
        self._residency = residency
        self._fair = fair

        self._num_steps = 0
        self._waiting_since: OrderedDict[Sequence, int] = OrderedDict()  # in steps
        self._waiting_priorities: Counter[int] = Counter()
        self._starts_since_promotion = 0
        self._last_step_only_decoded = False  # then there is no prefill to look for

        self._total_weight = 0.0
        self._virtual_time = 0.0
        """The service of a queue that has had its fair share. Idling saves no credit beyond it."""
        self._debts: dict[object, float] = {}
        """The service of idle queues that have had more than their share."""

        self._tenant_idle_since: OrderedDict[object, int] = OrderedDict()  # in steps
        self._express_price = min(4 * limits.rows, limits.step_tokens)
        """How many tokens ordinary steps must compute to pay for one express step."""
        self._express_credit = 0

    @property
    def num_waiting(self) -> int:
        return len(self._waiting_since)

    # A sequence's way through the queue.

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence that has just arrived."""
        queue = self._fair_queue_for(sequence)
        sequence.fair_queue = queue
        self._total_weight += sequence.request.weight - queue.weight
        queue.weight = sequence.request.weight
        if not queue.waiting_for_adapter and not queue.ready:
            queue.served = max(queue.served, self._virtual_time)
        if sequence.digest:
            self._residency.want(sequence.digest)
        self._add_waiting(sequence)

    def set_holds_adapter(self, sequence: Sequence, holds_adapter: bool) -> None:
        """Move a waiting sequence between `waiting_for_adapter` and `ready`."""
        _request_queue(sequence).discard(sequence)
        sequence.holds_adapter = holds_adapter
        _request_queue(sequence).add(sequence)
        self.num_ready += 1 if holds_adapter else -1

    def start(self, sequence: Sequence) -> None:
        """Move a waiting sequence to `running`."""
        self._remove_waiting(sequence)
        self.running.append(sequence)
        sequence.fair_queue.num_running += 1
        self._starts_since_promotion += 1
        self._virtual_time = max(self._virtual_time, sequence.fair_queue.served)

    def requeue(self, sequence: Sequence) -> None:
        """Make a preempted sequence wait again. It still holds its adapter."""
        self._remove_running(sequence)
        self._add_waiting(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence that has finished, whether it was waiting or running."""
        if sequence in self._waiting_since:
            self._remove_waiting(sequence)
        else:
            self._remove_running(sequence)
        if sequence.digest:
            if sequence.holds_adapter:
                self._residency.release(sequence.digest)
            self._residency.unwant(sequence.digest)
        queue = sequence.fair_queue
        if not (queue.num_running or queue.waiting_for_adapter or queue.ready):
            self._close_fair_queue(queue)

    def charge(self, spans: list[Span]) -> None:
        """Count a planned step's tokens as service to their queues."""
        num_tokens = 0
        for sequence, count in spans:
            queue = sequence.fair_queue
            queue.served += count / queue.weight
            num_tokens += count

        virtual_time = self._virtual_time + num_tokens / self._total_weight
        first_sequence, _ = spans[0]
        if first_sequence.fair_queue.is_tenant:
            # After a step of one tenant's own, virtual time would stay ahead of the rest, and
            # newcomers would start in debt.
            most_served = max(each.served for each in self.fair_queues.values() if each.num_running)
            virtual_time = min(virtual_time, most_served)
        self._virtual_time = max(self._virtual_time, virtual_time)

        self._num_steps += 1
        self._last_step_only_decoded = num_tokens == len(spans) == len(self.running)
        most_credit = _EXPRESS_BURST * self._express_price
        self._express_credit = min(self._express_credit + num_tokens, most_credit)

    # Who starts next.

    def promote_oldest(self) -> None:
        """Give the longest waiter the best priority, once it has waited long enough."""
        if len(self._waiting_priorities) < 2:
            return
        if self._starts_since_promotion < _STARTS_PER_PROMOTION:
            return
        oldest, since = next(iter(self._waiting_since.items()))
        if self._num_steps - since <= PATIENCE:
            return
        priority, arrival = oldest.order
        best_priority = min(self._waiting_priorities)
        if priority > best_priority:
            self._remove_waiting(oldest)
            oldest.order = (best_priority, arrival)
            self._add_waiting(oldest)
            self._starts_since_promotion = 0

    def startable(self) -> Iterator[Sequence]:
        """Yield the waiting sequences whose adapters are on the device, in the order to start."""
        queues = [(queue.ready, queue.served) for queue in self.fair_queues.values() if queue.ready]
        return filter(self.has_adapter_on_device, merge_fairly(queues, lambda _: True))

    def has_adapter_on_device(self, sequence: Sequence) -> bool:
        return not sequence.digest or self._residency.is_ready(sequence.digest)

    def holders_of(self, digest: str) -> list[Sequence]:
        """Return the waiting sequences that hold this adapter."""
        return [
            sequence
            for queue in self.fair_queues.values()
            for sequence in queue.ready
            if sequence.digest == digest
        ]

    def claims(self) -> list[Sequence]:
        """Return the next sequence of each queue that is crowded out, the most deserving first."""
        if len(self.fair_queues) < 2 or not self.num_ready:
            return []
        dominant = self.dominant_queue()
        heads = []
        for queue in self._crowded_queues(dominant):
            head = next(filter(self.has_adapter_on_device, queue.ready), None)
            if head is not None:
                heads.append(head)
        heads.sort(key=self._claim_order)

        best_priority = 0
        if dominant and not dominant.is_tenant:
            best_priority = min(self._waiting_priorities)
        claims = []
        num_tokens = 0
        for head in heads:
            if head.fair_queue.outward_priority(head) > best_priority:
                break
            if num_tokens > self._limits.step_tokens // 2:
                break
            claims.append(head)
            num_tokens += head.num_tokens
        return claims

    def take_express(self, started: list[Sequence]) -> list[Sequence]:
        """Return those of the claims just started that get an express step, and pay for it.

        Such a step leaves the device nearly idle, so the steps before it must have earned it.
        """
        if self._express_credit < self._express_price:
            return []
        express = []
        room = self._limits.step_tokens // 4
        for sequence in started:
            queue = sequence.fair_queue
            num_tokens = sequence.num_tokens - sequence.num_scheduled
            is_alone = queue.is_tenant and queue.num_running == 1 and not queue.num_waiting
            if is_alone and num_tokens <= room:
                express.append(sequence)
                room -= num_tokens
        if express:
            self._express_credit -= self._express_price
        return express

    def reserved_tokens(self) -> int:
        """Return how many tokens decoding must leave for the prefills of queues it crowds out."""
        half_step = self._limits.step_tokens // 2
        if len(self.running) <= half_step or len(self.fair_queues) < 2:
            return 0
        dominant = self.dominant_queue()
        if dominant is None:
            return 0
        wanted = 0
        for sequence in self._prefills():
            if self.crowds_out(dominant, sequence.fair_queue):
                wanted += sequence.num_tokens - sequence.num_scheduled
        return min(wanted, half_step)

    def expects_quiet_tenant(self) -> bool:
        """Return whether a tenant has been served lately that has nothing unfinished now."""
        idle_since = self._tenant_idle_since
        while idle_since and self._num_steps - next(iter(idle_since.values())) > _RETURN_STEPS:
            idle_since.popitem(last=False)
        return bool(idle_since)

    # Who gives way.

    def victim_for(self, claim: Sequence) -> Sequence | None:
        """Return a running sequence that should give its row and pages to a claim, if any."""
        dominant = self.dominant_queue()
        if dominant is None or dominant.num_running < 2:
            return None
        if not self.crowds_out(dominant, claim.fair_queue):
            return None
        # A sequence whose last step is in flight frees its row by itself.
        candidates = [
            sequence
            for sequence in self.running
            if sequence.fair_queue is dominant and sequence.num_tokens < sequence.max_length
        ]
        if not candidates:
            return None
        victim = max(candidates, key=BY_ORDER)
        if dominant.outward_priority(victim) < claim.fair_queue.outward_priority(claim):
            return None
        return victim

    def least_urgent(self) -> Sequence:
        """Return the running sequence that gives way when the KV cache is full."""
        return max(self.running, key=_preemption_order)

    def dominant_queue(self) -> FairQueue | None:
        """Return the queue with the largest share of the rows, if others may take rows from it."""
        queue = max(self.fair_queues.values(), key=attrgetter("row_share"))
        threshold = 0 if queue.is_tenant else _DOMINANT_SHARE * len(self.running)
        return queue if queue.num_running > threshold else None

    def crowds_out(self, dominant: FairQueue, queue: FairQueue) -> bool:
        """Return whether `queue` is due service, and holds far fewer rows than the dominant one."""
        is_due = queue.served <= dominant.served + 1 or self._is_quiet(queue)
        return is_due and _CLAIM_RATIO * queue.row_share < dominant.row_share

    def _crowded_queues(self, dominant: FairQueue | None) -> list[FairQueue]:
        queues = [queue for queue in self.fair_queues.values() if queue.ready]
        if dominant is None:
            if self.running:
                return []
            # A backlog of requests for one token each has none running between steps.
            return [queue for queue in queues if self._is_quiet(queue)]
        slowest = None
        if dominant.is_tenant and not self._last_step_only_decoded:
            slowest = max(self._prefills(), key=service_after_prefill, default=None)
        return [
            queue
            for queue in queues
            if self.crowds_out(dominant, queue) or (slowest and _is_due_before(queue, slowest))
        ]

    def _claim_order(self, head: Sequence) -> tuple:
        queue = head.fair_queue
        return queue.outward_priority(head), not self._is_quiet(queue), queue.served, head.order

    def _is_quiet(self, queue: FairQueue) -> bool:
        """Return whether this is a quiet tenant whose one sequence waits."""
        is_alone = queue.is_tenant and not queue.num_running and queue.num_waiting == 1
        return is_alone and queue.served <= self._virtual_time + 1

    def _prefills(self) -> list[Sequence]:
        return [each for each in self.running if each.num_tokens - each.num_scheduled > 1]

    # Bookkeeping.

    def _fair_queue_for(self, sequence: Sequence) -> FairQueue:
        request = sequence.request
        key = None
        if self._fair:
            # The tuple keeps a digest apart from a tenant of the same name.
            key = request.tenant or request.fairness_id or (sequence.digest,)
        if key not in self.fair_queues:
            served = self._debts.pop(key, 0.0)
            self.fair_queues[key] = FairQueue(key, bool(request.tenant), weight=0, served=served)
            self._tenant_idle_since.pop(key, None)
        return self.fair_queues[key]

    def _close_fair_queue(self, queue: FairQueue) -> None:
        del self.fair_queues[queue.key]
        self._total_weight -= queue.weight
        if queue.is_tenant:
            self._tenant_idle_since[queue.key] = self._num_steps
        if not self.fair_queues or len(self._debts) >= _MAX_DEBTS:
            self._debts.clear()
        if self.fair_queues and queue.served > self._virtual_time:
            self._debts[queue.key] = queue.served

    def _add_waiting(self, sequence: Sequence) -> None:
        _request_queue(sequence).add(sequence)
        self._waiting_since[sequence] = self._num_steps
        self._waiting_priorities[sequence.order[0]] += 1
        if sequence.holds_adapter:
            self.num_ready += 1

    def _remove_waiting(self, sequence: Sequence) -> None:
        _request_queue(sequence).discard(sequence)
        del self._waiting_since[sequence]
        priority = sequence.order[0]
        self._waiting_priorities[priority] -= 1
        if not self._waiting_priorities[priority]:
            del self._waiting_priorities[priority]
        if sequence.holds_adapter:
            self.num_ready -= 1

    def _remove_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.fair_queue.num_running -= 1


def _is_due_before(queue: FairQueue, prefill: Sequence) -> bool:
    """Return whether a queue's next prompt is due before the end of another queue's prefill.

    That prefill would otherwise take every step.
    """
    if queue is prefill.fair_queue:
        return False
    return service_after_prefill(queue.ready[0]) < service_after_prefill(prefill)


def _preemption_order(sequence: Sequence) -> tuple:
    queue = sequence.fair_queue
    return queue.outward_priority(sequence), queue.row_share, sequence.order


def _request_queue(sequence: Sequence) -> RequestQueue:
    queue = sequence.fair_queue
    return queue.ready if sequence.holds_adapter else queue.waiting_for_adapter
