"""Under every feature at once, each request ends, with the answer that it gets alone."""

import random

import pytest

from manylora.runner.backends.cpu import CpuBackend
from manylora.scheduler.plan import Pool, PrefillBudget
from manylora.scheduler.policy.fair_share import FairShare
from manylora.scheduler.residency import Residency
from manylora.scheduler.sequence import Sequence
from tests.support.differential import ImageRound, Round
from tests.support.drafts import always_drafting  # noqa: F401
from tests.support.families import FAMILIES
from tests.support.formats import FORMATS

GENERATING = [name for name, family in FAMILIES.items() if "generate" in family.tasks]
QUICK = [("llama", None), ("qwen3.5-text", None), ("gpt-oss", None), ("gemma3", "awq")]
QUICK += [("glm4.7-flash", None)]


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    """These prompts are too short for a recurrent state to be worth keeping."""
    monkeypatch.setattr("manylora.scheduler.cache.recurrent._SNAPSHOT_PAGES", 1)


@pytest.fixture
def many_drafts(always_drafting, monkeypatch):
    """Drafts need a spare recurrent state, which so small a pool would never have."""
    pages_for = Pool.pages_for

    def more_states(pool, length):
        return 5 if pool.recurrent else pages_for(pool, length)

    monkeypatch.setattr(Pool, "pages_for", more_states)
    monkeypatch.setattr("manylora.scheduler.drafts.speculator._LONGEST_SEARCH_PAUSE", 0)


def many_rounds():
    rng = random.Random(0)
    families = GENERATING * 2 + ["llama"] * 20
    return [
        pytest.param(seed, family, rng.choice([None] * 8 + list(FORMATS)), marks=pytest.mark.slow)
        for seed, family in enumerate(families, len(QUICK))
    ]


@pytest.mark.parametrize(
    ("seed", "family", "form"), [(seed, *case) for seed, case in enumerate(QUICK)] + many_rounds()
)
async def test_a_round_on_the_cpu(seed, family, form, tmp_path, request):
    if seed % 2:  # so that swaps, pauses and preemptions meet drafts in flight
        request.getfixturevalue("many_drafts")
    played = Round(seed, family, form, tmp_path)
    await played.play()
    assert played.seen["preempted"]
    assert played.seen["drafted"] or seed % 2 == 0


@pytest.mark.gpu
@pytest.mark.usefixtures("always_drafting")
@pytest.mark.parametrize(
    ("seed", "family", "form"),
    [(seed, *case) for seed, case in enumerate([*QUICK, ("gemma4-small", None)])],
)
async def test_a_round_on_the_gpu(seed, family, form, tmp_path):
    # Packed weights need 16 bits. The engine that answers alone is in float32 on the CPU.
    precision = {"dtype": "float16", "tolerance": 0.1} if form else {"tolerance": 2e-3}
    await Round(seed, family, form, tmp_path, device="cuda", **precision).play()


@pytest.mark.parametrize(
    ("seed", "family"),
    [
        pytest.param(seed, family, marks=pytest.mark.slow if seed else ())
        for seed, family in enumerate(
            ["qwen3-vl", "qwen3.5", "gemma3", "qwen2.5-vl", "mistral3"] * 2
        )
    ],
)
async def test_a_round_with_images(seed, family, tmp_path, monkeypatch, request):
    if seed % 2:
        request.getfixturevalue("many_drafts")
    # So little time makes an image's encoding last for several steps.
    monkeypatch.setattr(CpuBackend, "prefill_budget", lambda _: PrefillBudget(24, 1e9))
    played = ImageRound(seed, family, None, tmp_path)
    await played.play()
    assert played.seen["preempted"]


def pages_ignore_the_adapter(monkeypatch):
    def page_hash(sequence, index):
        return sequence.tokens[: 16 * (index + 1)].tobytes()

    monkeypatch.setattr(Sequence, "page_hash", page_hash)


def adapters_stay_wanted(monkeypatch):
    monkeypatch.setattr(Residency, "unwant", lambda *_: None)


def tenants_share_one_line(monkeypatch):
    def order(policy, limit):
        waiting = [each for group in policy._groups.values() for each in group.waiting]
        return iter(sorted(waiting, key=lambda each: each.order)[:limit])

    monkeypatch.setattr(FairShare, "order", order)
    monkeypatch.setattr(FairShare, "victim_for", lambda *_: None)


@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (pages_ignore_the_adapter, "logprobs differ"),
        pytest.param(adapters_stay_wanted, "still held", marks=pytest.mark.slow),
        pytest.param(tenants_share_one_line, "short of its share", marks=pytest.mark.slow),
    ],
)
async def test_a_planted_fault_is_caught(plant, finding, monkeypatch, tmp_path):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        await Round(0, "llama", None, tmp_path).play()
