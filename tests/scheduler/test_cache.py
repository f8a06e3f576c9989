"""What windows and recurrent layers keep, and which prefixes can be reused."""

import random

import pytest

from manylora.protocol import Request, Sampling
from manylora.scheduler.plan import Limits, Pool
from manylora.scheduler.scheduler import Scheduler
from tests.scheduler.test_fairness import add, instant_step
from tests.scheduler.test_scheduler import VOCABULARY, FakeEngine, adapter, expected_tokens
from tests.support.counting import count_lines

HYBRID = Pool(400), Pool(24, recurrent=True)


def start(pools, step_tokens=256):
    return FakeEngine(
        Limits(rows=8, step_tokens=step_tokens, pools=pools, adapter_bytes=8), random.Random(0)
    )


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def answer(engine, prompts, max_tokens=3, chosen=None):
    """Each prompt's cached tokens, and the last one's answer."""
    requests = [
        Request(
            id=str(number), token_ids=ids, params=Sampling(max_tokens=max_tokens), adapter=chosen
        )
        for number, ids in enumerate(prompts, len(engine.finished))
    ]
    for request in requests:
        engine.scheduler.add(request)
    while not all(request.id in engine.finished for request in requests):
        engine.turn()
    assert all(engine.tokens[request.id] == expected_tokens(request) for request in requests)
    return [engine.finished[request.id].cached_tokens for request in requests], engine.tokens[
        requests[-1].id
    ]


def test_a_window_needs_only_its_own_pages_however_long_the_sequence():
    engine = start((Pool(60), Pool(7, window=31)))
    answer(engine, [prompt(700)], max_tokens=200)
    assert engine.scheduler.stats().preemptions == 0


def test_long_prompts_share_a_small_window_pool_in_shorter_spans():
    engine = start((Pool(400), Pool(60, window=63)), step_tokens=2048)
    for seed in range(3):
        engine.scheduler.add(
            Request(
                id=str(seed),
                token_ids=prompt(900, seed),
                params=Sampling(max_tokens=9),
                adapter=None,
            )
        )
    engine.turn()
    assert engine.scheduler.stats().running > 1
    while len(engine.finished) < 3:
        engine.turn()
    assert engine.scheduler.stats().preemptions == 0


def test_a_prefix_is_reused_only_where_the_window_is_still_cached():
    engine = start((Pool(100), Pool(12, window=31)), step_tokens=32)
    answer(engine, [long := prompt(400)])
    assert answer(engine, [long])[0] == [384]
    assert answer(engine, [long[:100]])[0] == [0]


def test_the_samples_of_one_prompt_share_its_snapshot():
    engine = start(HYBRID, step_tokens=1024)
    assert answer(engine, [prompt(200)] * 4 + [prompt(100, 1)] * 2)[0] == [0, 192, 192, 192, 0, 80]
    assert engine.scheduler.stats().steps <= 5


def test_the_next_turn_starts_in_the_last_answer_or_near_the_prompts_end():
    engine = start(HYBRID)
    _, tokens = answer(engine, [first := prompt(100)], max_tokens=110)
    assert answer(engine, [first + tokens + prompt(9, 1)])[0] == [192]
    assert answer(engine, [first[:-5] + prompt(90, 2)])[0] == [80]
    assert answer(engine, [first], chosen=adapter("other", 1))[0] == [0]


def test_a_shared_system_prompt_gets_a_snapshot_where_prompts_part():
    engine, system = start(HYBRID), prompt(130)
    assert answer(engine, [system + prompt(100, seed) for seed in (1, 2, 3, 4)])[0] == [
        0,
        0,
        128,
        128,
    ]


def known_prompt_without_its_window(length):
    """Return a scheduler, and a prompt that only its pool without a window still has."""
    pools = Pool(length // 16 + 200), Pool(100, window=127)
    scheduler = Scheduler(Limits(rows=8, step_tokens=8192, pools=pools), fair=True)
    document = list(range(length))
    for number, tokens in enumerate([document, [1] * 1000, [2] * 1000]):
        add(scheduler, str(number), tokens, max_tokens=1)
        while str(number) in scheduler:
            instant_step(scheduler)
    return scheduler, document


def test_the_search_for_a_prefix_whose_window_is_gone_is_linear():
    def lines_to_start(length):
        scheduler, document = known_prompt_without_its_window(length)
        add(scheduler, "again", document, max_tokens=1)
        return count_lines(scheduler.plan)

    assert lines_to_start(40_000) < 12 * lines_to_start(4_000)


def test_a_prompt_that_waits_for_pages_is_not_searched_for_at_every_step():
    scheduler, document = known_prompt_without_its_window(40_000)
    add(scheduler, "in the way", [3] * 4000, max_tokens=100)
    for _ in range(10):
        instant_step(scheduler)
    add(scheduler, "again", document, max_tokens=1)
    first, second = (count_lines(lambda: instant_step(scheduler)) for _ in range(2))
    assert scheduler.stats().waiting == 1 and second < first / 10
    for _ in range(200):
        instant_step(scheduler)
    assert "again" not in scheduler


@pytest.mark.parametrize("other_pool", [Pool(20, recurrent=True), Pool(12, window=16)])
def test_choices_that_fit_only_by_sharing_their_prompt_run_together(other_pool):
    scheduler = Scheduler(Limits(rows=8, step_tokens=256, pools=(Pool(100), other_pool)))
    for choice in "ab":
        add(scheduler, choice, [1] * 1000, max_tokens=200)
    for _ in range(20):
        instant_step(scheduler)
    assert scheduler.stats().running == 2
