"""Who waits for whom, counted in steps and tokens."""

import itertools
import random
from collections import Counter

import pytest

from manylora.protocol import Pooling, Request, Sampling
from manylora.scheduler.plan import Limits, Pool, PrefillBudget, Readout, Result
from manylora.scheduler.prefetch import PATIENCE
from manylora.scheduler.queue import MOST_SETBACKS
from manylora.scheduler.residency import Residency
from manylora.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import FakeEngine, adapter, expected_tokens, submit, turns
from tests.support.counting import count_lines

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


def test_a_quiet_tenants_step_is_kept_short_but_never_two_in_a_row():
    engine = Engine()
    engine.send(40, prompt=300, max_tokens=1, tenant="hog")
    turns(engine, 3)
    engine.plans.clear()
    for step in range(20):
        engine.send(max_tokens=1, tenant=f"quiet-{step}")
        engine.turn()
    assert [len(plan.token_ids) for plan in engine.plans] == [4, 64] * 10


def test_tenants_are_served_by_their_weights():
    engine = Engine()
    light, heavy = engine.send(400, tenant="light"), engine.send(400, tenant="heavy", weight=3)
    turns(engine, 200)
    assert engine.generated(heavy) / engine.generated(light) == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("pages", [6, 14])
def test_a_light_tenant_does_not_pay_for_its_preemptions(pages):
    engine = Engine(pages=pages)
    light = engine.send(16, prompt=16, max_tokens=20, tenant="light", weight=0.5)
    heavy = engine.send(128, prompt=16, max_tokens=20, tenant="heavy", weight=4)
    while engine.generated(heavy) < 64 * 20:
        engine.turn()
    assert engine.scheduler.stats().preemptions > 20
    assert engine.generated(light) == pytest.approx(8 * 20, rel=0.15)


def test_a_tenants_preemptions_earn_it_no_credit_against_newcomers():
    engine = Engine(pages=40, overlap=False)
    engine.send(64, prompt=16, max_tokens=100, tenant="hog")
    engine.send(400, prompt=100, max_tokens=1, tenant="hog")
    turns(engine, 1000)
    assert engine.scheduler.stats().preemptions > 20
    for name in "abcdef":  # some arrive after a step in which the hog had no part
        assert engine.steps_to_first_token(*engine.send(max_tokens=1, tenant=name)) == 1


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
    assert MOST_SETBACKS / 2 < steps < 2 * MOST_SETBACKS


def test_priority_still_counts_in_a_long_queue():
    engine = Engine()
    engine.send(600)
    turns(engine, 128)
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
        rng = random.Random(0)
        adapters = [adapter(str(number), rng.choice([4, 4, 8])) for number in range(resident + 200)]
        residency = Residency(sum(each.nbytes for each in adapters[:resident]))

        def place(some):
            for each in some:
                assert residency.hold(each)
                residency.arrived(each.ref.digest)
                residency.release(each.ref.digest)

        place(adapters[:resident])
        return count_lines(lambda: place(adapters[resident:]))

    assert lines_to_place(10_000) < 2 * lines_to_place(100)


NOISE = {
    "rows": [{"count": 900, "max_tokens": 50}],
    "prompts": [{"count": 60, "prompt": 300}],
    "none-left-running": [{"count": 900, "prompt": 16, "max_tokens": 1}],
    "two-with-rows": [
        {"count": 11, "max_tokens": 900},
        {"count": 40, "max_tokens": 900, "tenant": "second", "weight": 0.9},
        {"count": 40, "max_tokens": 900},
    ],
    "two-tenants": [
        {"count": 900, "max_tokens": 50},
        {"count": 60, "prompt": 100, "tenant": "second"},
    ],
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("noise", NOISE)
def test_each_return_of_a_quiet_tenant_waits_only_for_the_step_under_way(noise, overlap):
    engine = Engine(prefill_budget=PrefillBudget(40, 1000)) if overlap else Engine(overlap=False)
    engine.steps_to_first_token(*engine.send(max_tokens=1, tenant="quiet"))
    for flood in NOISE[noise]:
        engine.send(**{"tenant": "hog"} | flood)
        turns(engine, 1)
    for pause in [7, 8, 9] * 4:
        turns(engine, pause)
        assert not overlap or engine.is_nearly_done or len(engine.plans[-1].token_ids) < 20
        engine.plans.clear()
        engine.steps_to_first_token(*engine.send(prompt=12, max_tokens=1, tenant="quiet"))
        assert 12 in engine.plans[0].counts and len(engine.plans[0].token_ids) < 40
        assert len(engine.plans) <= 1 + overlap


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
        assert engine.in_flight and not engine.is_nearly_done


def instant_step(scheduler):
    """Run a step with no device, and return the ids of the requests that it has ended."""
    step = scheduler.plan()
    if step:
        scheduler.commit(step, Result(tokens=[[1]] * len(step.ending)))
    return [update.request_id for update in scheduler.take_updates() if update.finish_reason]


def add(scheduler, name, prompt, max_tokens, **options):
    params = Sampling(max_tokens=max_tokens)
    scheduler.add(Request(id=name, token_ids=prompt, params=params, adapter=None, **options))


@pytest.mark.parametrize(("at_once", "weight", "share"), [(1, 1, 1), (2, 1, 1), (8, 4, 4)])
def test_a_full_engine_serves_a_tenant_however_many_requests_it_sends(at_once, weight, share):
    rng = random.Random(0)
    scheduler = Scheduler(Limits(rows=8, step_tokens=2048, pools=(Pool(4096),)), fair=True)
    due = {0: [f"tenant-{number}" for number in range(30)], 100: ["ours"] * at_once}
    answers = Counter()
    for now in range(2000):
        for number, tenant in enumerate(due.pop(now, [])):
            options = {"tenant": tenant, "weight": weight if tenant == "ours" else 1}
            name = f"{tenant} {now} {number}"
            add(scheduler, name, [now] * 40, rng.randint(5, 15), cache_salt=name, **options)
        for name in instant_step(scheduler):
            tenant = name.split()[0]
            answers[tenant] += 1
            due.setdefault(now + rng.randint(1, 30), []).append(tenant)
    others = (answers.total() - answers["ours"]) / 30
    assert answers["ours"] / others == pytest.approx(share, rel=0.25)


@pytest.mark.parametrize("choices", [1, 2])
@pytest.mark.parametrize("group", ["tenant", "fairness_id"])
def test_short_prompts_do_not_keep_a_long_one_from_its_pages(group, choices):
    scheduler = Scheduler(Limits(rows=256, step_tokens=2048, pools=(Pool(1024),)), fair=True)
    for now in range(400):
        if now % 10 == 0:
            add(scheduler, f"short {now}", [now + 2] * 600, 100, **{group: str(now // 10 % 60)})
        for choice in range(choices if now == 200 else 0):
            add(scheduler, f"long {choice}", [1] * 12_000, 10, **{group: "patient"})
        instant_step(scheduler)
    assert not any(f"long {choice}" in scheduler for choice in range(choices))


@pytest.mark.parametrize("at_once", [1, 2])
def test_an_endless_supply_of_new_groups_does_not_starve_an_old_one(at_once):
    scheduler = Scheduler(Limits(rows=4, step_tokens=64, pools=(Pool(512),)), fair=True)
    numbers = itertools.count()
    for number in range(5):
        add(scheduler, f"old {number}", [number] * 100, 4, fairness_id="old")
    for now in range(3000):
        while scheduler.stats().waiting < 12:
            for _ in range(at_once):
                name = str(next(numbers))
                add(scheduler, name, [1] * 10, 4, fairness_id=f"{now} {int(name) // at_once}")
        instant_step(scheduler)
    assert "old 4" not in scheduler
    assert len(scheduler._policy._groups) < 200


def test_tenants_that_share_four_window_pages_do_not_preempt_each_other_for_ever():
    scheduler = Scheduler(Limits(rows=32, step_tokens=7, pools=(Pool(32), Pool(4, 8))), fair=True)
    weights = {"a": 1, "c": 0.5}
    requests = [("a", 100, 18), ("c", 200, 35), ("c", 100, 35), ("a", 20, 35), ("a", 60, 35)]
    ended = []
    for index, (tenant, length, max_tokens) in enumerate(requests):
        if index == 4:
            ended += [name for _ in range(3) for name in instant_step(scheduler)]
        prompt = [index] * length
        add(scheduler, str(index), prompt, max_tokens, tenant=tenant, weight=weights[tenant])
    for _ in range(500):
        ended += instant_step(scheduler)
    assert len(ended) == len(requests)


@pytest.mark.parametrize("has_adapters", [False, True])
def test_a_step_takes_no_more_work_among_thousands_of_waiting_tenants(has_adapters):
    def lines_of_steps(num_tenants):
        engine = Engine(adapter_bytes=40)
        for number in range(num_tenants):
            own = adapter(str(number), 1) if has_adapters else None
            engine.send(tenant=str(number), adapter=own)
        turns(engine, 20)
        return count_lines(lambda: turns(engine, 40))

    assert lines_of_steps(4000) < 1.2 * lines_of_steps(200)


def test_a_crowd_that_never_returns_does_not_prolong_a_groups_debt():
    def steps_of_debt(length):
        scheduler = Scheduler(Limits(rows=8, step_tokens=2048, pools=(Pool(999),)), fair=True)
        add(scheduler, "long", [2] * length, 2, fairness_id="old")
        add(scheduler, "next", [3] * 20, 2, fairness_id="old")
        numbers = itertools.count(5)
        for steps in itertools.count():
            if "next" not in scheduler:
                return steps
            while scheduler.stats().waiting < 12:
                number = next(numbers)
                add(scheduler, str(number), [number] * 100, 5, fairness_id=str(number))
            instant_step(scheduler)

    assert steps_of_debt(4000) < 5 * steps_of_debt(1000)


def test_a_tenant_cannot_pass_its_own_cold_request_for_ever():
    """The other tenant is always first in line, since it spends its time waiting for the arena."""
    engine = Engine()

    def keep_asking():
        unfinished = engine.requests.keys() - engine.finished.keys()
        tenants = Counter(engine.requests[name].tenant for name in unfinished)
        engine.send(4 - tenants["busy"], max_tokens=1, tenant="busy")
        for _ in range(2 - tenants["slow"]):
            engine.send(tenant="slow", adapter=adapter(str(len(engine.requests)), 8))

    for _ in range(30):
        keep_asking()
        engine.turn()
    [cold] = engine.send(tenant="busy", adapter=adapter("cold", 8))
    assert engine.steps_to_first_token(cold, keep_asking) < 2 * PATIENCE


@pytest.mark.parametrize("fair", [False, True])
def test_rows_that_a_long_line_of_cold_requests_leaves_idle_are_filled(fair):
    limits = Limits(rows=4, step_tokens=64, pools=(Pool(64),), adapter_bytes=4)
    engine = FakeEngine(limits, random.Random(0), fair=fair)
    submit(engine, "first", HOG, max_tokens=50)
    turns(engine, 20)
    for number in range(100):
        submit(engine, str(number), adapter(str(number), 4))
    submit(engine, "warm", HOG)
    submit(engine, "base", None)
    turns(engine, 10)
    assert engine.finished.keys() == {"warm", "base"}


def test_a_full_arena_costs_a_step_no_search_of_the_line():
    def lines_of_steps(num_cold):
        engine = Engine(rows=64, adapter_bytes=4)
        engine.send(max_tokens=200, adapter=HOG)
        turns(engine, 5)
        engine.send(num_cold, adapter=QUIET)
        return count_lines(lambda: turns(engine, 20))

    assert lines_of_steps(500) < 1.2 * lines_of_steps(1)


def test_a_step_with_fewer_tokens_than_rows_still_continues_a_quiet_tenants_answer():
    engine = Engine(rows=64, step_tokens=16)
    engine.send(200, max_tokens=100, tenant="hog")
    turns(engine, 40)
    [name] = engine.send(max_tokens=20, tenant="quiet")
    turns(engine, 25)
    assert name in engine.finished
