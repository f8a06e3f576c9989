"""Images as segments: where spans end, and what the tower's work takes of a step."""

import random
from dataclasses import replace

import numpy as np
import pytest

from manylora.protocol import PromptImage, Request, Sampling
from manylora.scheduler.plan import ImageRules, Limits, Pool, PrefillBudget
from tests.scheduler.test_scheduler import FakeEngine, expected_tokens

LARGEST_IMAGE = 100
STREAM = Request(id="stream", token_ids=[1], params=Sampling(max_tokens=60), adapter=None)


def with_images(name, length, *ranges):
    images = [PromptImage(identity=name.encode(), ranges=(each,), arrays={}) for each in ranges]
    params = Sampling(max_tokens=2)
    return Request(id=name, token_ids=[2] * length, params=params, adapter=None, images=images)


def plans_of(requests, beside_stream=False, **limits):
    limits = {"rows": 8, "step_tokens": 256, "pools": (Pool(199),)} | limits
    engine = FakeEngine(Limits(**limits), random.Random(0))
    if engine.limits.images.two_way:  # a step may overrun its tokens by one image
        engine.limits = replace(engine.limits, step_tokens=limits["step_tokens"] + LARGEST_IMAGE)
    plans = []
    forward = engine.forward
    engine.forward = lambda plan: plans.append(plan) or forward(plan)
    if beside_stream:
        engine.scheduler.add(STREAM)
        engine.turn()
    for request in requests:
        engine.scheduler.add(request)
    while len(engine.finished) < len(requests) + beside_stream:
        engine.turn()
    for request in requests:
        assert engine.tokens[request.id] == expected_tokens(request)
    return plans


def test_text_and_images_share_a_span():
    first, *_ = plans_of([with_images("a", 90, (5, 35), (40, 80))])
    assert first.counts.tolist() == [90] and len(first.images) == 2


@pytest.mark.parametrize("seed", range(20))
def test_no_span_ends_inside_an_image_that_is_seen_both_ways(seed):
    """The window's pool holds only one such image, and a step not even that.

    Beside a stream, the time runs out anywhere too.
    """
    rng = np.random.default_rng(seed)
    requests = []
    for name in "abc":
        bounds = np.cumsum(rng.integers(1, LARGEST_IMAGE, 6)).tolist()
        ranges = zip(bounds[::2], bounds[1::2], strict=True)
        requests.append(with_images(name, bounds[-1] + seed % 2, *ranges))
    pools = (Pool(60), Pool(10, window=20))
    limits = {"step_tokens": 48, "pools": pools, "prefill_budget": PrefillBudget(40, 200)}
    rules = ImageRules(two_way=True, feature_cost=(0, 0.5, 3)[seed % 3])
    plans = plans_of(requests, beside_stream=seed % 4 > 0, images=rules, **limits)
    assert sum(len(plan.images) for plan in plans) >= 9
    for plan in plans:
        stops = dict(zip(plan.rows, plan.starts + plan.counts, strict=True))
        assert all(stops[each.row] >= each.image.stop for each in plan.images)


def test_a_span_ends_at_the_image_that_uses_up_the_time():
    request = with_images("a", 80, (30, 50), (55, 75))
    limits = {"prefill_budget": PrefillBudget(100, 1e9), "images": ImageRules(feature_cost=4.5)}
    plans = plans_of([request], beside_stream=True, **limits)
    assert [plan.counts[1] for plan in plans if plan.images] == [31, 25, 24]


@pytest.mark.parametrize(("cost", "most_in_a_step"), [(0, 5), (3, 2)])
def test_the_towers_time_counts_beside_a_stream(cost, most_in_a_step):
    requests = [with_images(name, 22, (1, 21)) for name in "abcdef"]
    budget = PrefillBudget(100, 1e9)
    plans = plans_of(requests, True, prefill_budget=budget, images=ImageRules(feature_cost=cost))
    assert max(len(plan.images) for plan in plans) <= most_in_a_step + 1
    assert max(len(plan.images) for plan in plans) >= most_in_a_step


@pytest.mark.parametrize("beside_stream", [True, False])
def test_an_image_that_costs_many_steps_is_encoded_over_as_many(beside_stream):
    budget = PrefillBudget(100, 1e9)
    request = with_images("a", 60, (5, 55))
    rules = ImageRules(feature_cost=10)
    plans = plans_of([request], beside_stream, prefill_budget=budget, images=rules)
    shares = [plan.early_encoding.share for plan in plans if plan.early_encoding]
    if beside_stream:
        assert shares == pytest.approx([0.2, 0.4, 0.6, 0.8])
    else:
        assert not shares


def test_an_image_that_another_displaced_is_paid_for_again():
    """Its half-done encoding is gone, and catching up in one step would hold up the stream."""
    limits = Limits(
        rows=8,
        step_tokens=256,
        pools=(Pool(199),),
        prefill_budget=PrefillBudget(100, 1e9),
        images=ImageRules(feature_cost=10),
    )
    engine = FakeEngine(limits, random.Random(0))
    shares = []
    forward = engine.forward

    def watched(plan):
        early = plan.early_encoding
        if early:
            shares.append((early.planned.image.identity, round(5 * early.share)))
            if len(shares) == 3:
                engine.scheduler.add(replace(with_images("b", 51, (0, 50)), tenant="b"))
        return forward(plan)

    engine.forward = watched
    engine.scheduler.add(replace(with_images("a", 200, (0, 50)), tenant="a"))
    while len(engine.finished) < 2:
        engine.turn()
    assert [share for name, share in shares if name == b"a"] == [1, 2, 3, 1, 2, 3, 4]


def test_a_tenant_is_charged_for_the_towers_time():
    """Each request has 50 tokens, and an image costs 200 more."""
    limits = Limits(rows=1, step_tokens=64, pools=(Pool(199),), images=ImageRules(feature_cost=5))
    engine = FakeEngine(limits, random.Random(0))
    for index in range(20):
        engine.scheduler.add(replace(with_images(f"a{index}", 50, (5, 45)), tenant="a"))
        engine.scheduler.add(replace(with_images(f"b{index}", 50), tenant="b", cache_salt=index))
    while len(engine.finished) < 18:
        engine.turn()
    assert sum(name.startswith("a") for name in engine.finished) in (3, 4)
