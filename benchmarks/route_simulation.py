"""Simulates a fleet under five routing policies, with the real placement policy and the real
scheduler.

    python benchmarks/route_simulation.py --replicas 8 --adapters 1000 --minutes 10

Each replica is a `Scheduler`, which decides what is loaded, evicted, admitted and prefilled.
Decoding is not planned token by token: a request keeps its row and its adapter while a count of
steps advances, and is then ended.
"""

import argparse
import gc
import heapq
import math
import statistics
from collections import OrderedDict
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from manylora.placement.policy import Placement
from manylora.protocol import Adapter, AdapterRef, Request, Sampling
from manylora.router.settings import FleetSettings
from manylora.scheduler.plan import ArenaUpload, Evict, Pool
from manylora.scheduler.scheduler import Limits, Scheduler

ROOM = 64  # adapters on a replica's device
ROWS = 64  # requests in a replica's batch
LOAD = 0.7  # of the fleet's throughput with full batches
MEAN_TOKENS = 1024  # in and out; each length is uniform from half to one and a half times this
STEP_TOKENS = 8192
KV_TOKENS = 800_000
GRAIN = 128  # prompt tokens that one token in the scheduler stands for
ONE_TOKEN = Sampling(max_tokens=1)


@dataclass(frozen=True)
class Costs:
    """In milliseconds, for an 8B model with rank-16 adapters on an H200."""

    step: float = 4.457  # with the next: 4.5 for one row, 7.2 for 64
    step_per_row: float = 0.0429
    prefill_per_token: float = 0.0256
    adapter_load: float = 100.0


class Arrival(NamedTuple):
    time: float
    adapter: str
    prompt: int
    output: int


def make_trace(
    replicas: int, adapters: int, minutes: float, costs: Costs, seed: int
) -> list[Arrival]:
    """Poisson arrivals; Zipf with exponent 1; each minute the top tenth trade ranks at random."""
    rng = np.random.default_rng(seed)
    request_ms = MEAN_TOKENS * (costs.prefill_per_token + costs.step / ROWS + costs.step_per_row)
    count = rng.poisson(LOAD * replicas * minutes * 60_000 / request_ms)
    times = np.sort(rng.uniform(0, minutes * 60_000, count))
    weights = 1 / np.arange(1, adapters + 1)
    ranks = rng.choice(adapters, count, p=weights / weights.sum())
    by_rank, chosen = rng.permutation(adapters), np.empty(count, int)
    for minute in range(math.ceil(minutes)):
        during = times // 60_000 == minute
        chosen[during] = by_rank[ranks[during]]
        rng.shuffle(by_rank[: adapters // 10])
    prompts, outputs = rng.integers(MEAN_TOKENS // 2, MEAN_TOKENS * 3 // 2 + 1, (2, count)).tolist()
    return list(
        map(
            Arrival,
            times.tolist(),
            [f"adapter-{number}" for number in chosen.tolist()],
            prompts,
            outputs,
        )
    )


def ideal_reloads(trace: list[Arrival], replicas: int) -> int:
    """One LRU cache of the whole fleet's size."""
    cache: OrderedDict[str, None] = OrderedDict()
    loads = 0
    for arrival in trace:
        loads += arrival.adapter not in cache
        cache[arrival.adapter] = None
        cache.move_to_end(arrival.adapter)
        if len(cache) > ROOM * replicas:
            cache.popitem(last=False)
    return loads - len({arrival.adapter for arrival in trace})


class Replica:
    """Acts between steps only, and skips over the steps in which nothing but decoding happens."""

    def __init__(
        self, number: int, costs: Costs, trace: list[Arrival], first_tokens: list[float]
    ) -> None:
        self.number = number
        self.resident: set[str] = set()
        self.in_use: dict[str, int] = {}
        self.waiting = self.loads = self.kv_tokens = 0
        self.wake_at = math.inf
        self._costs, self._trace, self._first_tokens = costs, trace, first_tokens
        limits = Limits(
            rows=ROWS,
            step_tokens=STEP_TOKENS // GRAIN,
            pools=(Pool(ROWS),),
            adapter_bytes=ROOM,
            prefix_caching=False,
        )
        self._scheduler = Scheduler(limits)
        # A heap of the last step's number, and the request's.
        self._decoding: list[tuple[int, int]] = []
        self._uploads: list[tuple[float, str]] = []  # one at a time, in order
        self._steps, self._clock = 0, 0.0  # step number `_steps` starts at `_clock`

    def submit(self, index: int, adapter: Adapter) -> None:
        arrival = self._trace[index]
        tokens = [0] * round(arrival.prompt / GRAIN)
        self._scheduler.add(
            Request(id=str(index), token_ids=tokens, params=ONE_TOKEN, adapter=adapter)
        )
        self.waiting += 1
        self.in_use[arrival.adapter] = self.in_use.get(arrival.adapter, 0) + 1
        self.wake_at = min(self.wake_at, self._boundary(arrival.time))

    def wake(self) -> list[int]:
        """Do what is due at `wake_at`. Returns the requests that have ended."""
        now, scheduler, ended = self.wake_at, self._scheduler, []
        if self._decoding:
            self._steps += round((now - self._clock) / self._step_ms())
        self._clock = now
        while self._decoding and self._decoding[0][0] <= self._steps:
            ended.append(self._end(heapq.heappop(self._decoding)[1]))
        while self._uploads and self._uploads[0][0] <= now + 1e-6:
            self.resident.add(name := self._uploads.pop(0)[1])
            scheduler.residency.arrived(name)
        # So that a plan would change nothing.
        jammed = len(self._decoding) == ROWS and self.waiting > 2 * ROWS
        planned = self.waiting > 0 and not jammed and self._plan()
        self.wake_at = self._clock if planned and self.waiting else math.inf
        if self._decoding:
            self.wake_at = min(
                self.wake_at, self._clock + (self._decoding[0][0] - self._steps) * self._step_ms()
            )
        if self._uploads:
            self.wake_at = min(self.wake_at, self._boundary(self._uploads[0][0]))
        return ended

    def _plan(self) -> bool:
        step = self._scheduler.plan()
        for transfer in self._scheduler.residency.take_transfers():
            if isinstance(transfer, ArenaUpload):
                start = self._uploads[-1][0] if self._uploads else self._clock
                self._uploads.append(
                    (start + self._costs.adapter_load, transfer.adapter.ref.digest)
                )
                self.loads += 1
            elif isinstance(transfer, Evict):
                self.resident.discard(transfer.digest)
        if step is None:
            return False
        self._clock += self._step_ms() + self._costs.prefill_per_token * GRAIN * len(
            step.plan.token_ids
        )
        for sequence in step.ending:
            arrival = self._trace[index := int(sequence.request.id)]
            self._first_tokens.append(self._clock - arrival.time)
            heapq.heappush(self._decoding, (self._steps + arrival.output, index))
            self.waiting -= 1
            self.kv_tokens += arrival.prompt + arrival.output // 2
        self._steps += 1
        return True

    def _end(self, index: int) -> int:
        arrival = self._trace[index]
        self._scheduler.abort(str(index))
        self._scheduler.take_updates()
        self.kv_tokens -= arrival.prompt + arrival.output // 2
        if left := self.in_use.pop(arrival.adapter) - 1:
            self.in_use[arrival.adapter] = left
        return index

    def _step_ms(self) -> float:
        return self._costs.step + self._costs.step_per_row * len(self._decoding)

    def _boundary(self, time: float) -> float:
        """When the step that is running at `time` ends."""
        if time <= self._clock or not self._decoding:
            return max(time, self._clock)
        return self._clock + math.ceil((time - self._clock) / self._step_ms()) * self._step_ms()


class RoundRobin:
    scrape_ms = math.inf

    def __init__(self, replicas: int, seed: int) -> None:
        self.count = replicas
        self.rng = np.random.default_rng(seed)

    def choose(self, index: int, adapter: str) -> int:
        return index % self.count

    def ended(self, index: int, replica: int) -> None:
        """A request has ended."""

    def scrape(self, replica: Replica) -> None:
        """Read a replica that has changed since the last scrape."""


class LeastQueue(RoundRobin):
    """The fewest unfinished requests, counted exactly."""

    def __init__(self, replicas: int, seed: int) -> None:
        super().__init__(replicas, seed)
        self.unfinished = np.zeros(replicas)

    def choose(self, index: int, adapter: str) -> int:
        replica = int((self.unfinished + self.rng.random(self.count)).argmin())
        self.unfinished[replica] += 1
        return replica

    def ended(self, index: int, replica: int) -> None:
        self.unfinished[replica] -= 1


class AffinityScorer(RoundRobin):
    """llm-d's default profile (queue 2, KV use 2) plus lora-affinity-scorer, at the weight that
    KServe gives it.

    It sees the adapters that have requests, which is what vLLM reports. No prompts share a prefix
    here.
    """

    scrape_ms = 50.0
    weight = 4.0

    def __init__(self, replicas: int, seed: int) -> None:
        super().__init__(replicas, seed)
        self.waiting, self.kv_use, self.absent = (
            np.zeros(replicas),
            np.zeros(replicas),
            np.ones(replicas),
        )
        self.seen: list[set[str]] = [set() for _ in range(replicas)]
        self.holders: dict[str, set[int]] = {}
        self.shared: np.ndarray | None = None

    def view(self, replica: Replica) -> tuple[set[str], float]:
        """The adapters that score 1 on a replica, and the score of all others."""
        return set(replica.in_use), 0.8 if len(replica.in_use) < ROOM else 0.0

    def scrape(self, replica: Replica) -> None:
        number, (held, self.absent[replica.number]) = replica.number, self.view(replica)
        for adapter in held ^ self.seen[number]:
            self.holders.setdefault(adapter, set()).symmetric_difference_update((number,))
        self.seen[number], self.shared = held, None
        self.waiting[number], self.kv_use[number] = replica.waiting, replica.kv_tokens / KV_TOKENS

    def choose(self, index: int, adapter: str) -> int:
        if self.shared is None:
            longest = self.waiting.max()
            self.shared = 2 * (longest - self.waiting) / max(
                longest - self.waiting.min(), 1
            ) + 2 * (1 - self.kv_use)
        affinity = self.absent.copy()
        affinity[list(self.holders.get(adapter, ()))] = 1
        return int(
            (self.shared + self.weight * affinity + 1e-9 * self.rng.random(self.count)).argmax()
        )


class LoadStateScorer(AffinityScorer):
    """The same profile with the proposed lora-load-state-scorer, which sees the device."""

    def view(self, replica: Replica) -> tuple[set[str], float]:
        free, evictable = (
            len(replica.resident) < ROOM,
            not replica.resident <= replica.in_use.keys(),
        )
        return set(replica.resident), 0.6 if free else 0.3 if evictable else 0.0


class Manylora(RoundRobin):
    scrape_ms = 1000 * FleetSettings.scrape_interval

    def __init__(self, replicas: int, seed: int) -> None:
        super().__init__(replicas, seed)
        self.placement = Placement(map(str, range(replicas)), imbalance=FleetSettings.max_imbalance)
        self.choices = {}

    def choose(self, index: int, adapter: str) -> int:
        self.choices[index] = choice = self.placement.choose(adapter)
        return int(choice.replica)

    def ended(self, index: int, replica: int) -> None:
        self.placement.release(self.choices.pop(index))

    def scrape(self, replica: Replica) -> None:
        self.placement.report_resident(str(replica.number), replica.resident)


POLICIES = {
    "round-robin": RoundRobin,
    "least-queue": LeastQueue,
    "lora-affinity-scorer": AffinityScorer,
    "lora-load-state-scorer": LoadStateScorer,
    "manylora": Manylora,
}


class Outcome(NamedTuple):
    reloads: int
    """Loads after each adapter's first."""
    p50_ms: float
    p99_ms: float
    """Times to first token."""


def simulate(policy: RoundRobin, trace: list[Arrival], costs: Costs) -> Outcome:
    first_tokens: list[float] = []
    replicas = [Replica(number, costs, trace, first_tokens) for number in range(policy.count)]
    adapters = {
        name: Adapter(ref=AdapterRef(name, name, ""), nbytes=1, rank=16, targets=(), vocab_size=1)
        for name in {arrival.adapter for arrival in trace}
    }
    alarms: list[tuple[float, int]] = []
    changed, scraped = set(replicas), -math.inf

    def run_until(time: float) -> None:
        while alarms and alarms[0][0] <= time:
            due, number = heapq.heappop(alarms)
            if (replica := replicas[number]).wake_at == due:
                for index in replica.wake():
                    policy.ended(index, number)
                changed.add(replica)
                if replica.wake_at < math.inf:
                    heapq.heappush(alarms, (replica.wake_at, number))

    for index, arrival in enumerate(trace):
        if (tick := arrival.time - arrival.time % policy.scrape_ms) > scraped:
            run_until(scraped := tick)
            while changed:
                policy.scrape(changed.pop())
        run_until(arrival.time)
        replica = replicas[policy.choose(index, arrival.adapter)]
        asleep_until = replica.wake_at
        replica.submit(index, adapters[arrival.adapter])
        changed.add(replica)
        if replica.wake_at < asleep_until:
            heapq.heappush(alarms, (replica.wake_at, replica.number))
    run_until(math.inf)
    assert len(first_tokens) == len(trace), "a request was never served"
    return Outcome(
        sum(replica.loads for replica in replicas) - len(adapters),
        *np.percentile(first_tokens, (50, 99)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--adapters", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument("--scorer-weight", type=float, default=AffinityScorer.weight)
    for field in fields(Costs):
        parser.add_argument(
            f"--{field.name.replace('_', '-')}-ms",
            dest=field.name,
            type=float,
            default=field.default,
        )
    args = parser.parse_args()
    costs = Costs(**{field.name: getattr(args, field.name) for field in fields(Costs)})
    AffinityScorer.weight = args.scorer_weight
    gc.disable()  # A run makes millions of objects and no cycles.

    outcomes: dict[str, list[Outcome]] = {name: [] for name in args.policies}
    requests, ideals = [], []
    for seed in args.seeds:
        trace = make_trace(args.replicas, args.adapters, args.minutes, costs, seed)
        requests.append(len(trace))
        ideals.append(ideal_reloads(trace, args.replicas))
        print(f"seed {seed}: {len(trace)} requests, ideal {ideals[-1]} reloads", flush=True)
        for name, runs in outcomes.items():
            runs.append(simulate(POLICIES[name](args.replicas, seed), trace, costs))
            print(
                "  {}: {} reloads, p50 {:.0f} ms, p99 {:.0f} ms".format(name, *runs[-1]), flush=True
            )

    print(
        f"\nSimulated: {args.replicas} replicas, {args.adapters} adapters, "
        f"{statistics.mean(requests):,.0f} requests"
    )
    print(
        f"{costs}; means over the seeds\n\n| Policy | Reloads | TTFT p50, ms | TTFT p99, ms "
        "|\n|---|---|---|---|"
    )
    means = {name: Outcome(*np.mean(runs, axis=0)) for name, runs in outcomes.items()}
    for name, mean in means.items():
        print(f"| {name} | {mean.reloads:,.0f} | {mean.p50_ms:,.0f} | {mean.p99_ms:,.0f} |")
    print(f"| ideal | {(ideal := statistics.mean(ideals)):,.0f} | | |\n")
    if ours := means.pop("manylora", None):
        for name, mean in sorted(means.items(), key=lambda item: item[1].reloads):
            if mean.reloads > ideal:
                print(
                    f"Gap closed from {name}: "
                    f"{(mean.reloads - ours.reloads) / (mean.reloads - ideal):.0%}"
                )


if __name__ == "__main__":
    main()
