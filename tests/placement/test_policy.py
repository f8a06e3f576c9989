import random
import subprocess
import sys
from collections import Counter

import pytest

from manylora.placement.policy import Placement, prefix_marks

NAMES = [f"10.0.0.{number}:8000" for number in range(16)]
ADAPTERS = [f"tenant-{number}" for number in range(1600)]


def homes(placement):
    return {adapter: placement.replica_set(adapter)[0] for adapter in ADAPTERS}


def once(placement, adapter, **options):
    placement.release(choice := placement.choose(adapter, **options))
    return choice


def test_homes_are_even_and_do_not_depend_on_the_order_of_joining():
    found = homes(Placement(NAMES))
    assert found == homes(Placement(reversed(NAMES)))
    assert all(65 < count < 135 for count in Counter(found.values()).values())


def test_another_process_agrees():
    code = (
        f"from manylora.placement.policy import Placement; print(Placement({NAMES}).order('sql'))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert printed.strip() == str(Placement(NAMES).order("sql"))


def test_a_replica_that_leaves_moves_only_its_own_adapters():
    placement = Placement(NAMES)
    before = homes(placement)
    placement.remove(NAMES[3])
    moved = {adapter for adapter, home in homes(placement).items() if home != before[adapter]}
    assert moved == {adapter for adapter, home in before.items() if home == NAMES[3]}


def test_light_traffic_stays_on_one_replica():
    placement = Placement(NAMES)
    choices = [once(placement, "sql") for _ in range(50)]
    assert len({choice.replica for choice in choices}) == 1
    assert [(choice.reason, choice.hit) for choice in choices[:2]] == [
        ("home", False),
        ("resident", True),
    ]


def test_a_set_grows_with_load_and_shrinks_after_it():
    placement = Placement(NAMES)
    choices = [placement.choose("hot") for _ in range(20)]
    assert 1 < len({choice.replica for choice in choices}) <= 8
    choices += [placement.choose("hot") for _ in range(780)]
    assert max(Counter(choice.replica for choice in choices).values()) < 75
    for choice in choices:
        placement.release(choice)
    assert {once(placement, "hot").replica for _ in range(20)} == {placement.order("hot")[0]}


def test_residency_comes_before_a_prefix_and_a_prefix_before_the_queue():
    placement = Placement("xyz")
    for name in "xyz":
        placement.report_load(name, 20)
    marks = prefix_marks(b"a long system prompt " * 50)
    for _ in range(9):
        placement.choose("hot", eligible=lambda name: name == "x")
    once(placement, "hot", prefix=marks, eligible=lambda name: name == "y")
    placement.report_load("y", 22)
    placement.report_resident("z", ["hot"])
    assert once(placement, "hot")[:2] == ("z", "resident")
    assert once(placement, "hot", prefix=marks)[:2] == ("y", "prefix")
    placement.report_evicted("y", "hot")
    assert once(placement, "hot", prefix=marks).replica == "z"


def test_a_prefix_is_not_shared_between_adapters_and_yields_to_a_long_queue():
    placement = Placement("xy")
    marks = prefix_marks(bytes(600))
    warm = once(placement, None, prefix=marks).replica
    assert once(placement, None, prefix=prefix_marks(bytes(300) + b"more" * 99))[:2] == (
        warm,
        "prefix",
    )
    assert once(placement, "sql", prefix=marks).reason == "home"
    placement.report_load(warm, 50)
    assert once(placement, None, prefix=marks).replica != warm


def test_an_adapter_that_is_resident_elsewhere_is_not_loaded_again():
    placement = Placement(NAMES)
    holder = placement.order("sql")[7]
    placement.report_resident(holder, ["sql"])
    assert once(placement, "sql")[:3] == (holder, "resident", True)


def test_an_overloaded_home_spills_to_the_next_in_order():
    placement = Placement(NAMES)
    home, second = placement.order("sql")[:2]
    placement.report_load(home, 100)
    assert once(placement, "sql")[:2] == (second, "spill")


def test_tokens_are_balanced_in_a_batch_job():
    placement, rng = Placement("01", slack=2000), random.Random(0)
    for _ in range(1000):
        placement.choose(rng.choice(["big"] * 8 + ["small", None]), cost=rng.randint(10, 2000))
    assert placement.load("0") == pytest.approx(placement.load("1"), rel=0.15)


def test_random_use_never_picks_an_ineligible_replica_and_leaves_no_load():
    placement, rng = Placement(NAMES), random.Random(0)
    members, open_choices = set(NAMES), []
    for _ in range(3000):
        name, action = rng.choice(NAMES), rng.random()
        if action < 0.02:
            (placement.remove if name in members else placement.add)(name)
            members ^= {name}
        elif action < 0.1 and name in members:
            placement.report_resident(name, rng.sample(ADAPTERS[:20], 3))
        elif action < 0.5 and open_choices:
            placement.release(open_choices.pop(rng.randrange(len(open_choices))))
        else:
            allowed = set(rng.sample(NAMES, rng.randint(0, 8)))
            choice = placement.choose(
                rng.choice([None, *ADAPTERS[:20]]), eligible=allowed.__contains__
            )
            assert choice.replica in allowed & members if allowed & members else choice is None
            open_choices += filter(None, [choice])
    for choice in open_choices:
        placement.release(choice)
    assert [placement.load(name) for name in members] == [0] * len(members)
