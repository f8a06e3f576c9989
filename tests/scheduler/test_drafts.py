"""Where drafts come from, and that no draft, right or wrong, changes an answer or leaks a page."""

import random
from collections import Counter
from functools import partial

import pytest

from manylora.config.engine import Speculation
from manylora.protocol import PromptImage, Request, Sampling
from manylora.scheduler.drafts.lookup import LookupProposer
from manylora.scheduler.drafts.proposals import Acceptance
from manylora.scheduler.plan import Limits, Pool
from manylora.scheduler.sequence import Sequence
from tests.scheduler.test_scheduler import FakeEngine, adapter, next_token, random_run
from tests.support.drafts import propose_by

NGRAM, SUFFIX = Speculation("ngram", 6, 2, 4), Speculation("suffix", 6, 2, 8, 2.0)


def draft(proposer, sequence, most):
    proposal = proposer.propose(sequence, most)
    return proposal.tokens if proposal else []


def sequence(prompt, answer=(), chosen=None, **owner):
    params = Sampling(max_tokens=9)
    made = Sequence(Request(id="", token_ids=prompt, params=params, adapter=chosen, **owner), 0, 0)
    made.tokens.extend(answer)
    return made


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([2, 3, 9, 1, 2, 3, 4, 5, 6, 7, 1, 2, 3], [4, 5, 6]),
        ([1, 2, 3, 9, 8, 3], []),
        ([256, 512, 0, 7, 1, 2], []),  # the bytes of 1, 2 lie across the first three tokens
        ([5], []),
    ],
)
def test_the_longest_match_in_the_request_gives_the_drafts(tokens, drafts):
    assert draft(LookupProposer(NGRAM), sequence(tokens), 3) == drafts


def test_no_match_or_draft_runs_into_an_image():
    def with_images(tokens, *ranges):
        images = [PromptImage(identity=b"", ranges=(each,), arrays={}) for each in ranges]
        return sequence(tokens, images=images)

    tokens = [7, 7, 7, 1, 2, 3, 7, 7, 7]
    assert draft(LookupProposer(NGRAM), sequence(tokens), 3) == [1, 2, 3]
    assert draft(LookupProposer(NGRAM), with_images(tokens, (0, 3), (6, 9)), 3) == []
    assert draft(LookupProposer(NGRAM), with_images([1, 2, 3, 7, 7, 9, 1, 2], (3, 5)), 3) == [3]


def test_earlier_answers_and_acceptance_serve_their_own_adapter_tenant_and_salt_only():
    drafter = LookupProposer(SUFFIX)
    own = {"chosen": adapter("a", 1), "tenant": "t", "cache_salt": "s"}
    drafter.finish(sequence([1, 2, 3], [4, 5, 6, 7, 8], **own))
    assert draft(drafter, sequence([9, 2, 3], **own), 6) == [4, 5, 6, 7]
    assert draft(drafter, sequence([9, 3], [4, 5, 6], **own), 6) == [7, 8]
    acceptance = Acceptance()
    proposal = drafter.propose(sequence([2, 3], **own), 2)
    acceptance.score(sequence([2, 3], [4, 5], **own), proposal)
    source = proposal.source
    assert acceptance.rate(sequence([1], **own), source) > source.prior
    for other in {"chosen": None}, {"chosen": adapter("b", 1)}, {"tenant": "u"}, {"cache_salt": ""}:
        assert draft(drafter, sequence([9, 2, 3], **own | other), 6) == []
        assert acceptance.rate(sequence([1], **own | other), source) == source.prior


LIMITS = Limits(
    rows=8, step_tokens=64, pools=(Pool(200),), adapter_bytes=2, max_speculative_batch=64
)


def true_tokens(sequence, most, digest=None):
    tokens = sequence.tokens.tolist()
    for _ in range(most):
        tokens.append(next_token(digest or sequence.digest, tokens))
    return tokens[len(sequence.tokens) :]


def submit(engine, name, max_tokens, chosen=None):
    params = Sampling(max_tokens=max_tokens)
    engine.scheduler.add(Request(id=name, token_ids=[1], params=params, adapter=chosen))


@pytest.mark.parametrize("cost_of_waiting", [0.2, 99])
@pytest.mark.parametrize("kind", ["full", "both", "recurrent"])
def test_random_runs_with_drafts_that_are_often_right(kind, cost_of_waiting, monkeypatch):
    monkeypatch.setattr("manylora.scheduler.cache.recurrent._SNAPSHOT_PAGES", 1)
    monkeypatch.setattr("manylora.scheduler.drafts.choice._COST_OF_WAITING", cost_of_waiting)
    rng = random.Random(0)

    def guess(sequence, most):
        return [token if rng.random() < 0.85 else 1 for token in true_tokens(sequence, most)]

    propose_by(guess, monkeypatch)
    preemptions, hits, accepted = map(
        sum, zip(*(random_run(seed, kind, SUFFIX) for seed in range(16)), strict=True)
    )
    assert min(preemptions, hits) > 10 and accepted > 500


def test_likely_drafts_follow_each_other_without_a_wait(monkeypatch):
    propose_by(true_tokens, monkeypatch)
    engine = FakeEngine(LIMITS, random.Random(0), speculation=NGRAM)
    submit(engine, "a", 300)
    for turn in range(35):
        engine.turn()
        drafts = engine.in_flight.step.drafts
        if turn > 10:
            assert not drafts.is_awaited and [*map(len, drafts.tokens.values())] == [6]


def test_a_few_that_draft_cost_the_others_no_step_and_no_overlap(monkeypatch):
    rng = random.Random(0)

    def guess(sequence, most):
        return true_tokens(sequence, most, rng.choice([None] * 4 + ["wrong"]))

    propose_by(lambda each, most: guess(each, most) if each.digest else [], monkeypatch)
    engine = FakeEngine(LIMITS, random.Random(0), speculation=NGRAM)
    submit(engine, "drafts", 900, adapter("a", 1))
    for name in "xy":
        submit(engine, name, 100)
    for _ in range(100):
        engine.turn()
        assert not engine.in_flight.step.drafts.is_awaited
    engine.turn()
    stats = engine.scheduler.stats()
    assert engine.finished.keys() == {"x", "y"} and 200 < stats.accepted < stats.drafted


class Budget:
    def __init__(self, tokens):
        self.num_free_tokens = tokens

    def accept(self, token):
        self.num_free_tokens = max(self.num_free_tokens - 1, 0)


@pytest.mark.parametrize("budget", range(90, 97))
def test_drafts_end_with_a_thinking_budget(budget, monkeypatch):
    propose_by(true_tokens, monkeypatch)
    engine = FakeEngine(LIMITS, random.Random(0), speculation=NGRAM)
    submit(engine, "a", 120)
    engine.scheduler._sequences["a"].matcher = Budget(budget)
    while not engine.finished:
        engine.turn()
        if engine.in_flight and engine.in_flight.step.plan.verifies:
            assert engine.in_flight.step.ending[0].num_scheduled <= budget
    assert engine.scheduler.stats().accepted > 60


def test_drafts_that_always_fail_become_rare(monkeypatch):
    propose_by(lambda sequence, most: [99] * most, monkeypatch)
    engine = FakeEngine(LIMITS, random.Random(0), speculation=NGRAM)
    submit(engine, "a", 600)
    while not engine.finished:
        engine.turn()
    assert 0 < engine.scheduler.stats().drafted < 30


def test_searches_that_find_nothing_become_rare_until_one_finds_something(monkeypatch):
    searched_at = []

    def guess(sequence, most):
        searched_at.append(len(sequence.tokens))
        return true_tokens(sequence, most) if len(sequence.tokens) >= 400 else []

    propose_by(guess, monkeypatch)
    engine = FakeEngine(LIMITS, random.Random(0), speculation=NGRAM)
    submit(engine, "a", 600)
    while not engine.finished:
        engine.turn()
    assert sum(length < 400 for length in searched_at) < 80
    assert min(length for length in searched_at if length >= 400) < 408
    assert engine.scheduler.stats().accepted > 150


def test_an_adapter_whose_drafts_fail_does_not_stop_anothers(monkeypatch):
    drafted = Counter()
    propose_by(partial(true_tokens, digest="right"), monkeypatch)
    engine = FakeEngine(LIMITS, random.Random(0), speculation=NGRAM)
    for name in "wrong", "right":
        before = engine.scheduler.stats().drafted
        submit(engine, name, 200, adapter(name, 1))
        while name not in engine.finished:
            engine.turn()
        drafted[name] = engine.scheduler.stats().drafted - before
    assert drafted["wrong"] < 30 and drafted["right"] > 150
