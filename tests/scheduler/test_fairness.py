"""Who waits for whom, counted in steps and tokens."""

import itertools
import random
import sys

import pytest

from manylora.protocol import Pooling, Request, Sampling
from manylora.scheduler.plan import Limits, Pool, PrefillBudget, Readout, Result
from manylora.scheduler.policy.queue import PATIENCE
from manylora.scheduler.residency import Residency
from manylora.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import FakeEngine, adapter, expected_tokens, turns

HOG, QUIET = adapter("hog", 4), adapter("quiet", 4)
FLOWS = {
    "adapters": ({"adapter": HOG}, {"adapter": QUIET}),
    "ids": ({"fairness_id": "hog"}, {"fairness_id": "quiet"}),
    "tenants": ({"tenant": "hog", "priority": -5}, {"tenant": "quiet"}),
}


class Engine(FakeEngine):
    def __init__(self, pages=512, overlap=True, **limits):
        settings = {
            "rows": 16,
            "step_tokens": 64,
            "pools": (Pool(pages),),
            "adapter_bytes": 8,
        } | limits
        super().__init__(Limits(**settings), random.Random(0), overlap)
        self.numbers, self.requests, self.plans = itertools.count(), {}, []
        for each in HOG, QUIET:
            self.scheduler.residency.offer(each)
        turns(self, 30)

    def forward(self, plan):
        self.plans.append(plan)
        return super().forward(plan)

    def send(self, count=1, prompt=4, max_tokens=8, adapter=None, **options):
        names = [str(next(self.numbers)) for _ in range(count)]
        for name in names:
            tokens = self.rng.choices(range(20), k=prompt)
            params = Sampling(max_tokens=max_tokens)
            self.requests[name] = Request(
                id=name, token_ids=tokens, params=params, adapter=adapter, **options
            )
            self.scheduler.add(self.requests[name])
        return names

    def steps_to_first_token(self, name, meanwhile=lambda: None):
        for steps in range(1000):
            if self.tokens.get(name):
                return steps
            meanwhile()
            self.turn()
        raise AssertionError("it starves")

    def generated(self, names):
        return sum(len(self.tokens.get(name, ())) for name in names)


@pytest.mark.parametrize("flows", FLOWS)
@pytest.mark.parametrize(
    ("limits", "flood"),
    [
        ({}, {"count": 2048, "max_tokens": 100}),
        ({"pages": 24}, {"count": 200, "prompt": 60, "max_tokens": 100}),
        ({}, {"count": 1, "prompt": 640}),
    ],
    ids=["rows", "kv-cache", "prefill"],
)
def test_a_flood_delays_another_flow_by_no_step(flows, limits, flood):
    hog, quiet = FLOWS[flows]
    engine = Engine(**limits)
    idle = engine.steps_to_first_token(*engine.send(prompt=20, max_tokens=1, **quiet))
    engine.send(**flood, **hog)
    turns(engine, 6)
    [name] = engine.send(prompt=20, **quiet)
    assert engine.steps_to_first_token(name) == idle
    turns(engine, 8)
    assert engine.tokens[name] == expected_tokens(engine.requests[name])


def test_a_tenant_with_a_stream_under_way_does_not_wait_out_a_long_prompt():
    engine = Engine()
    engine.send(max_tokens=200, tenant="quiet")
    idle = engine.steps_to_first_token(*engine.send(prompt=20, max_tokens=1, tenant="quiet"))
    [long] = engine.send(prompt=1500, tenant="hog")
    turns(engine, 3)
    assert engine.steps_to_first_token(*engine.send(prompt=20, tenant="quiet")) == idle

    def keep_asking():
        engine.send(2, prompt=30, max_tokens=1, tenant="quiet")

    assert engine.steps_to_first_token(long, keep_asking) < 2.2 * 1500 / 64


@pytest.mark.parametrize("flows", FLOWS)
def test_decoding_that_fills_every_step_leaves_room_for_anothers_prompt(flows):
    hog, quiet = FLOWS[flows]
    engine = Engine(rows=64)
    names = engine.send(100, prompt=1, max_tokens=40, **hog)
    turns(engine, 4)
    names += engine.send(prompt=90, **quiet)
    assert engine.steps_to_first_token(names[-1]) <= 6
    turns(engine, 100)
    assert all(engine.tokens[name] == expected_tokens(engine.requests[name]) for name in names)


@pytest.mark.parametrize("flow", ["tenant", "fairness_id"])
def test_a_backlog_of_embeddings_delays_anothers_by_no_step(flow):
    scheduler = Scheduler(Limits(rows=16, step_tokens=64, readout=Readout.ALL_TOKENS), fair=True)

    def send(name, owner):
        scheduler.add(
            Request(id=name, token_ids=[1] * 20, params=Pooling(), adapter=None, **{flow: owner})
        )

    for number in range(100):
        send(str(number), "hog")
    for number in range(10):
        send(f"quiet-{number}", "quiet")
        for _ in range(2):
            step = scheduler.plan()
            scheduler.commit(step, Result(pooled=[[0.0]] * len(step.ending)))
            assert f"quiet-{number}" not in scheduler


def test_a_quiet_tenants_prompt_gets_a_step_to_itself_but_not_at_every_step():
    engine = Engine()
    engine.send(200, max_tokens=50, tenant="hog")
    turns(engine, 30)
    engine.plans.clear()
    for step in range(60):
        engine.send(max_tokens=1, tenant=f"quiet-{step}")
        engine.turn()
        assert engine.scheduler.is_express == (len(engine.plans[-1].token_ids) == 4)
    sizes = [len(plan.token_ids) for plan in engine.plans]
    assert sizes[0] == 4
    assert sizes.count(4) < len(sizes) / 3


def test_tenants_are_served_by_their_weights():
    engine = Engine()
    light, heavy = engine.send(400, tenant="light"), engine.send(400, tenant="heavy", weight=3)
    turns(engine, 200)
    assert engine.generated(heavy) / engine.generated(light) == pytest.approx(3, rel=0.1)


def test_a_tenant_saves_up_no_credit_while_it_is_idle():
    engine = Engine()
    early = engine.send(800, tenant="early")
    turns(engine, 200)
    before, late = engine.generated(early), engine.send(400, tenant="late")
    turns(engine, 100)
    assert (engine.generated(early) - before) / engine.generated(late) == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("priority", [-1, -(2**31)])
@pytest.mark.parametrize("same", [{}, {"tenant": "one"}])
def test_waiting_ages_past_a_loop_of_urgent_requests(priority, same):
    engine = Engine()
    engine.send(32, priority=priority, **same)
    [name] = engine.send(**same)
    steps = engine.steps_to_first_token(name, lambda: engine.send(2, priority=priority, **same))
    assert PATIENCE < steps < PATIENCE + 20


def test_priority_still_counts_in_a_long_queue():
    engine = Engine()
    engine.send(600)
    turns(engine, 2 * PATIENCE)
    urgent = engine.send(60, priority=-1)
    turns(engine, 60)
    assert engine.finished.keys() >= set(urgent)


def test_a_full_cache_preempts_the_least_urgent_and_not_the_latest():
    engine = Engine(pages=6, prefix_caching=False)
    [idle] = engine.send(prompt=16, max_tokens=60, priority=5)
    turns(engine, 4)
    [urgent] = engine.send(prompt=16, max_tokens=60, priority=-1)
    turns(engine, 62)
    assert engine.scheduler.stats().preemptions
    assert list(engine.finished) == [urgent]
    turns(engine, 60)
    assert engine.tokens[idle] == expected_tokens(engine.requests[idle])


def test_a_tenant_cannot_keep_another_out_of_the_arena():
    engine = Engine(adapter_bytes=16)
    names = [
        engine.send(max_tokens=300, tenant="hog", adapter=adapter(f"h{n % 4}", 4))[0]
        for n in range(64)
    ]
    turns(engine, 30)
    assert not engine.scheduler.residency.is_ready("quiet")
    assert (
        engine.steps_to_first_token(*engine.send(tenant="quiet", adapter=adapter("large", 8))) < 15
    )
    turns(engine, 20)
    assert engine.scheduler.stats().running == 16
    for name in engine.tokens.keys() & names:
        assert (
            engine.tokens[name]
            == expected_tokens(engine.requests[name])[: len(engine.tokens[name])]
        )


def test_placing_an_adapter_takes_no_more_work_among_thousands():
    def lines_to_place(resident):
        rng, lines = random.Random(0), itertools.count()
        adapters = [adapter(str(number), rng.choice([4, 4, 8])) for number in range(resident + 200)]
        residency = Residency(sum(each.nbytes for each in adapters[:resident]))

        def count(*_):
            next(lines)
            return count

        for number, each in enumerate(adapters):
            sys.settrace(count if number >= resident else None)
            try:
                assert residency.hold(each)
            finally:
                sys.settrace(None)
            residency.arrived(each.ref.digest)
            residency.release(each.ref.digest)
        return next(lines)

    assert lines_to_place(10_000) < 2 * lines_to_place(100)


NOISE = {
    "rows": [{"count": 900, "max_tokens": 50}],
    "prompts": [{"count": 60, "prompt": 300}],
    "none-left-running": [{"count": 900, "prompt": 16, "max_tokens": 1}],
    "two-tenants": [
        {"count": 900, "max_tokens": 50},
        {"count": 60, "prompt": 100, "tenant": "second"},
    ],
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("noise", NOISE)
def test_each_return_of_a_quiet_tenant_waits_only_for_the_step_under_way(noise, overlap):
    engine = Engine(prefill_budget=PrefillBudget(16, 1000)) if overlap else Engine(overlap=False)
    engine.steps_to_first_token(*engine.send(max_tokens=1, tenant="quiet"))
    for flood in NOISE[noise]:
        engine.send(**{"tenant": "hog"} | flood)
    for pause in [7, 8, 9] * 4:
        turns(engine, pause)
        assert not engine.in_flight or len(engine.in_flight[0].plan.token_ids) < 8
        engine.plans.clear()
        engine.steps_to_first_token(*engine.send(prompt=12, max_tokens=1, tenant="quiet"))
        assert len(engine.plans[0].token_ids) == 12 and len(engine.plans) <= 1 + overlap


def test_a_quiet_tenants_steps_earn_the_noisy_one_no_credit():
    engine = Engine()
    hog = engine.send(900, tenant="hog")
    for _ in range(50):
        turns(engine, 5)
        engine.steps_to_first_token(*engine.send(prompt=16, max_tokens=1, tenant="quiet"))
    turns(engine, 2)
    before, quiet = engine.generated(hog), engine.send(200, tenant="quiet")
    turns(engine, 60)
    assert (engine.generated(hog) - before) / engine.generated(quiet) == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize(
    ("flow", "budget"),
    [("fairness_id", PrefillBudget(16, 1000)), ("tenant", PrefillBudget(1000, 1000))],
)
def test_steps_stay_queued_without_tenants_and_when_they_are_short(flow, budget):
    engine = Engine(prefill_budget=budget)
    engine.steps_to_first_token(*engine.send(max_tokens=1, **{flow: "quiet"}))
    engine.send(60, prompt=300, **{flow: "hog"})
    for _ in range(20):
        engine.turn()
        assert engine.in_flight
