import asyncio

import pytest

from tests.support.replicas import FakeReplica, eventually, router_for, running


@pytest.fixture
async def pair():
    async with running(FakeReplica("old"), FakeReplica("old", vllm=True)) as replicas:
        yield replicas


def paths(replica):
    return {name: path for name, (path, _) in replica.adapters.items()}


async def test_loads_swaps_and_unloads_reach_every_replica(pair):
    async with router_for(pair, listing_interval=600) as router:
        assert (
            await (await router.load("sql", "/v1")).text()
            == "Success: LoRA adapter 'sql' added successfully."
        )
        assert (await router.answer("sql"))["path"] == "/v1"
        assert (await router.load("sql", "/v2")).status == 400
        assert (await router.load("sql", "/v2", load_inplace=True)).status == 200
        assert [paths(replica)["sql"] for replica in pair] == ["/v2", "/v2"]
        assert (await router.post("/v1/unload_lora_adapter", lora_name="sql")).status == 200
        assert (await router.post("/v1/unload_lora_adapter", lora_name="sql")).status == 404
        assert (await router.complete("sql")).status == 404
        assert (await router.post("/v1/load_lora_adapter", lora_name="sql")).status == 400


async def test_racing_swaps_leave_all_replicas_on_one_version(pair):
    async with router_for(pair) as router:
        await asyncio.gather(
            *(router.load("sql", f"/v{number}", load_inplace=True) for number in range(8))
        )
        assert pair[0].loads == pair[1].loads


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("noticed", [True, False])
async def test_a_restarted_replica_is_brought_up_to_date(pair, which, noticed):
    async with router_for(pair) as router:
        await router.load("sql", "/v1")
        await router.post("/v1/unload_lora_adapter", lora_name="old")
        replica = pair[which]
        if noticed:
            await replica.stop()
            await eventually(lambda: not router.knows(replica).up)
            assert (await router.load("late", "/late")).status == 200
            await replica.start()
        else:
            replica.adapters, replica.started = {"old": ("/adapters/old", "startup")}, 1.0
        await eventually(lambda: paths(replica) == paths(pair[1 - which]))
        assert "sql" in paths(replica) and "old" not in paths(replica)


async def test_a_new_router_replays_what_another_loaded_but_not_startup_adapters(pair):
    async with router_for(pair) as first:
        await first.load("sql", "/v1")
    async with running(FakeReplica()) as (new,), router_for(pair) as second:
        second.fleet.set_members([replica.url for replica in (*pair, new)])
        await eventually(lambda: paths(new) == {"sql": "/v1"})


async def test_a_new_router_fills_gaps_but_picks_no_side_between_two_versions():
    async with running(FakeReplica(), FakeReplica()) as replicas:
        replicas[0].adapters = {"sql": ("/v1", "runtime"), "left": ("/left", "runtime")}
        replicas[1].adapters = {"sql": ("/v2", "runtime"), "right": ("/right", "runtime")}
        async with router_for(replicas) as router:
            await eventually(lambda: all(len(replica.adapters) == 3 for replica in replicas))
            assert [paths(replica)["sql"] for replica in replicas] == ["/v1", "/v2"]
            assert list(router.fleet.conflicts()) == ["sql"]


async def test_a_router_follows_another_routers_swap_and_unload(pair):
    async with (
        running(FakeReplica()) as (new,),
        router_for(pair) as first,
        router_for(pair) as second,
    ):
        for name in ("swapped", "dropped"):
            await first.load(name, "/v1")
        await second.load("swapped", "/v2", load_inplace=True)
        await second.post("/v1/unload_lora_adapter", lora_name="dropped")
        await eventually(lambda: "dropped" not in first.fleet.directory.adapters)
        first.fleet.set_members([replica.url for replica in (*pair, new)])
        await eventually(lambda: paths(new) and not first.knows(new).owed)
        assert paths(new) == {"swapped": "/v2"}
        assert "dropped" not in paths(pair[0]) | paths(pair[1])


async def test_a_replica_that_refuses_a_swap_stops_serving_the_old_version(pair):
    async with router_for(pair) as router:
        home, other = router.home("old", pair)
        home.refuses_loads = True
        response = await router.load("old", "/v2", load_inplace=True)
        assert response.status == 502 and f"{home.url}: no such folder" in await response.text()
        assert await router.answer("old") == {"port": other.port, "path": "/v2", "prompt": None}
        await eventually(lambda: "no such folder" in router.knows(home).problems.get("rollout", ""))
        home.refuses_loads = False
        assert (await router.load("old", "/v2", load_inplace=True)).status == 200
        assert not router.knows(home).owed


async def test_a_load_that_all_refuse_changes_nothing(pair):
    async with router_for(pair) as router:
        pair[0].refuses_loads = pair[1].refuses_loads = True
        assert (await router.load("old", "/missing", load_inplace=True)).status == 404
        assert (await router.answer("old"))["path"] == "/adapters/old"


@pytest.fixture
async def twins():
    async with running(FakeReplica(), FakeReplica()) as replicas:
        yield replicas


async def restart(router, replica):
    await replica.stop()
    await eventually(lambda: not router.knows(replica).up)
    await replica.start()


async def test_a_load_answers_with_its_digest(pair):
    async with router_for(pair) as router:
        assert (await router.load("sql", "/v1")).headers["x-manylora-adapter"] == "sql@/v1"


@pytest.mark.parametrize("which", [0, 1])
async def test_a_replica_that_finds_the_old_files_at_the_path_has_not_swapped(twins, which):
    async with router_for(twins) as router:
        await router.load("sql", "/latest")
        stale, fresh = twins[which], twins[1 - which]
        fresh.files["/latest"] = "new"
        for _ in range(2):
            response = await router.load("sql", "/latest", load_inplace=True)
            assert (
                response.status == 502
                and f"{stale.url}: it finds other files" in await response.text()
            )
            assert router.fleet.replica_set("sql") == [fresh.url]
        stale.files["/latest"] = "new"
        assert (await router.load("sql", "/latest", load_inplace=True)).status == 200
        assert not router.knows(stale).owed


async def test_a_replay_that_finds_other_files_serves_nothing(twins):
    async with router_for(twins) as router:
        await router.load("sql", "/latest")
        home, other = router.home("sql", twins)
        home.files["/latest"] = "old"
        await restart(router, home)
        await eventually(
            lambda: "other files" in router.knows(home).problems.get("rollout", ""), 10
        )
        assert (await router.answer("sql"))["port"] == other.port


async def test_another_router_avoids_the_replica_that_refused_a_swap(twins):
    async with router_for(twins) as first, router_for(twins) as second:
        await first.load("sql", "/v1")
        await eventually(lambda: second.fleet.directory.adapters["sql"] == 2)
        (home := first.home("sql", twins)[0]).refuses_loads = True
        assert (await first.load("sql", "/v2", load_inplace=True)).status == 502
        await eventually(
            lambda: second.fleet.conflicts() and "rollout" in first.knows(home).problems
        )
        # Each refusal changes the old version's entry, which must not pass for a new load of it.
        home.errors["sql"] = "again"
        for router in first, second:
            await eventually(
                lambda router=router: (
                    router.knows(home).listing.adapters["sql"].last_error == "again"
                )
            )
            assert (await router.answer("sql"))["path"] == "/v2"


async def test_a_router_that_has_not_heard_of_a_swap_does_not_undo_it(twins):
    async with router_for(twins, listing_interval=600) as router:
        await router.load("sql", "/v1")
        await restart(router, twins[0])
        for replica in twins:  # as another router would
            replica.adapters["sql"], replica.digests["sql"] = ("/v2", "runtime"), "/v2"
        await eventually(lambda: router.knows(twins[0]).up and not router.knows(twins[0]).owed)
        assert paths(twins[0]) == {"sql": "/v2"}


async def test_a_pin_outlasts_a_swap_and_a_restart_of_either_side(twins):
    async with router_for(twins) as first:
        await first.load("sql", "/v1", pinned=True)
        await first.load("sql", "/v2", load_inplace=True)
        await restart(first, twins[0])
        await eventually(lambda: paths(twins[0]))
        assert twins[0].pins == {"sql"}
    async with router_for(twins) as second:
        await restart(second, twins[1])
        await eventually(lambda: paths(twins[1]))
        assert twins[1].pins == {"sql"}


async def test_a_version_that_no_replica_has_any_more_gives_way_with_a_warning(twins, caplog):
    async with router_for(twins[:1]) as router:
        await router.load("sql", "/latest")
        twins[0].files["/latest"] = "new"
        await restart(router, twins[0])
        await eventually(lambda: paths(twins[0]) and not router.knows(twins[0]).owed, 10)
        assert (
            "/latest have changed" in caplog.text and (await router.complete("sql")).status == 200
        )


async def test_a_replay_that_all_refuse_is_cured_through_another_router(twins, monkeypatch):
    monkeypatch.setattr("manylora.router.rollout._SECONDS_AFTER_REFUSAL", 1)
    replica = twins[0]
    async with router_for([replica]) as first, router_for([replica]) as second:
        await first.load("sql", "/deleted")
        replica.files["/deleted"] = None
        await restart(first, replica)
        await eventually(lambda: "rollout" in first.knows(replica).problems)
        await eventually(
            lambda: (
                second.knows(replica).up and second.knows(replica).gauges.started == replica.started
            )
        )
        assert (await second.load("sql", "/v2", load_inplace=True)).status == 200
        await eventually(lambda: not first.knows(replica).owed, 10)
        assert (await first.answer("sql"))["path"] == "/v2"


async def test_a_swap_that_overtakes_a_replay_is_not_undone(twins, monkeypatch):
    monkeypatch.setattr("manylora.router.rollout._SECONDS_AFTER_REFUSAL", 0.1)
    replica = twins[0]
    async with router_for([replica]) as router:
        await router.load("sql", "/v1")
        known = router.knows(replica)

        async def overtaken(*call):
            monkeypatch.delattr(known, "post")
            # As another router would.
            replica.adapters["sql"], replica.digests["sql"] = ("/v2", "runtime"), "/v2"
            await eventually(lambda: "sql" in known.listing.adapters)
            return await known.post(*call)

        monkeypatch.setattr(known, "post", overtaken)
        await restart(router, replica)
        await eventually(lambda: paths(replica) and not known.owed, 10)
        assert (await router.answer("sql"))["path"] == "/v2"
