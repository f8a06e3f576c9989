"""What a plan and its sampling inputs tell the runner."""

from dataclasses import replace

import pytest

from manylora.config.engine import PAGE_TOKENS
from manylora.protocol import Pooling, Request, Sampling
from manylora.scheduler import sequence as sequence_module
from manylora.scheduler.plan import Limits, Pool, Readout, Result
from manylora.scheduler.scheduler import Scheduler
from manylora.scheduler.segments import Segment

LIMITS = Limits(rows=4, step_tokens=100, pools=(Pool(64),))


def add(scheduler, name, length, params):
    scheduler.add(Request(id=name, token_ids=[7] * length, params=params, adapter=None))


def commit(scheduler, step):
    scheduler.commit(step, Result(tokens=[[1]] * len(step.ending)))


def test_logit_indices_name_each_last_token_and_then_the_scored_ones():
    scheduler = Scheduler(replace(LIMITS, step_tokens=10))
    add(scheduler, "plain", 3, Sampling(max_tokens=2))
    add(scheduler, "scored", 4, Sampling(max_tokens=2, prompt_logprobs=0))
    add(scheduler, "unfinished", 9, Sampling(max_tokens=2))
    plan = scheduler.plan().plan
    assert plan.logit_indices.tolist() == [2, 6, 3, 4, 5]
    assert [(scoring.first, len(scoring.targets)) for scoring in plan.scorings] == [(2, 3)]


@pytest.mark.parametrize(
    ("readout", "expected"), [(Readout.FIRST_TOKEN, [0, 3]), (Readout.ALL_TOKENS, None)]
)
def test_pooling_asks_for_the_tokens_that_its_task_reads(readout, expected):
    scheduler = Scheduler(Limits(rows=4, step_tokens=100, readout=readout))
    add(scheduler, "a", 3, Pooling())
    add(scheduler, "b", 5, Pooling())
    step = scheduler.plan()
    indices = step.plan.logit_indices
    assert (None if indices is None else indices.tolist()) == expected
    assert scheduler.sampling_inputs(step) is None


def test_pages_are_shared_only_before_their_segments_differ(monkeypatch):
    scheduler = Scheduler(LIMITS)
    start = 2 * PAGE_TOKENS + 3

    def spans_with(key):
        segments = (Segment(0, None, b""), Segment(start, None, key), Segment(start + 5, None, b""))
        monkeypatch.setattr(sequence_module, "find_segments", lambda *_: segments)
        add(scheduler, "only", 4 * PAGE_TOKENS + 1, Sampling(max_tokens=1))
        spans = []
        while "only" in scheduler:
            step = scheduler.plan()
            spans.append((step.plan.starts[0], step.plan.starts[0] + step.plan.counts[0]))
            commit(scheduler, step)
        return spans

    end = 4 * PAGE_TOKENS + 1  # segments that have one adapter share a span
    assert spans_with(b"first") == [(0, end)]
    assert spans_with(b"second") == [(2 * PAGE_TOKENS, end)]
    assert spans_with(b"first") == [(4 * PAGE_TOKENS, end)]


def test_a_row_keeps_nothing_of_the_request_that_had_it_before():
    scheduler = Scheduler(replace(LIMITS, rows=1))
    shaped = Sampling(
        max_tokens=1, top_k=5, seed=3, logit_bias={2: 1.0}, suppressed_tokens=(4,), logprobs=1
    )
    add(scheduler, "shaped", 3, shaped)
    add(scheduler, "greedy", 5, Sampling(max_tokens=1, temperature=0, top_k=9))

    inputs = scheduler.sampling_inputs(scheduler.plan())
    assert inputs.settings.tolist() == [[1, 5, 1, 0]]
    assert (inputs.seeds.tolist(), inputs.positions.tolist()) == ([3], [3])
    assert inputs.biases and inputs.suppressed and inputs.logprobs == [(0, shaped)]

    scheduler.abort("shaped")
    inputs = scheduler.sampling_inputs(scheduler.plan())
    assert inputs.settings.tolist() == [[0, 0, 0, 0]]
    assert not inputs.changes_logits and not inputs.logprobs
