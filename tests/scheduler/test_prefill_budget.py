"""A long prompt enters in small steps while streams run, and in the largest otherwise."""

import random

import pytest

from manylora.protocol import Request, Sampling
from manylora.scheduler.budget import StepBudget
from manylora.scheduler.plan import Limits, Pool, PrefillBudget
from manylora.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import FakeEngine, expected_tokens


def prompt_spans(stream):
    engine = FakeEngine(
        Limits(rows=4, step_tokens=256, pools=(Pool(99),), prefill_budget=PrefillBudget(50, 200)),
        random.Random(0),
    )
    spans, forward = [], engine.forward
    engine.forward = lambda plan: (
        spans.extend(zip(plan.starts, plan.counts, strict=True)) or forward(plan)
    )
    engine.scheduler.add(
        Request(id="a", token_ids=[1], params=Sampling(max_tokens=60), adapter=None, stream=stream)
    )
    engine.turn()
    engine.scheduler.add(
        long := Request(id="b", token_ids=[2] * 600, params=Sampling(max_tokens=2), adapter=None)
    )
    while len(engine.finished) < 2:
        engine.turn()
    assert engine.tokens["b"] == expected_tokens(long)
    return [(start, count) for start, count in spans if count > 1]


def test_beside_a_stream_each_step_costs_the_same_however_far_the_prompt_has_come():
    *spans, _ = prompt_spans(stream=True)
    costs = [count * (1 + (start + count / 2) / 200) for start, count in spans]
    assert costs == pytest.approx([52] * len(spans), abs=2) and spans[0][1] > 3 * spans[-1][1]


def test_requests_that_do_not_stream_leave_steps_whole():
    assert [count for _, count in prompt_spans(stream=False)] == [255, 255, 90]


@pytest.mark.parametrize(
    ("options", "prompt_logprobs", "first_span"),
    [({}, None, 256), ({"tenant": "any"}, None, 50), ({"tenant": "any"}, 0, 25)],
)
def test_with_tenants_every_step_is_bounded_and_logprobs_count(
    options, prompt_logprobs, first_span
):
    limits = Limits(
        rows=4,
        step_tokens=256,
        pools=(Pool(99),),
        prefill_budget=PrefillBudget(50, 10**6),
        paces_streams=False,
    )
    scheduler = Scheduler(limits, fair=True)
    params = Sampling(max_tokens=1, prompt_logprobs=prompt_logprobs)
    scheduler.add(Request(id="a", token_ids=[1] * 600, params=params, adapter=None, **options))
    assert scheduler.plan().plan.counts.tolist() == [first_span]


def test_a_sliver_of_time_still_buys_a_token():
    assert StepBudget(100, PrefillBudget(1e-15, 200)).take(13, position=0) == 1
