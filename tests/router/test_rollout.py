"""Changes, pauses and usage through the router, on stand-ins for replicas with no registry."""

import asyncio
import shutil

import pytest

from manylora.router import plain
from manylora.router.replica import Unavailable
from manylora.sources.identity import identify
from tests.support.replicas import FakeReplica, eventually, router_for, running
from tests.support.rollouts import archive


@pytest.fixture
async def pair():
    async with running(FakeReplica("old", vllm=True), FakeReplica("old", vllm=True)) as replicas:
        for replica in replicas:
            replica.usage = {"prompt_tokens": 7, "completion_tokens": 2}
        yield replicas


def paths(replica):
    return {name: path for name, (path, _) in replica.adapters.items()}


async def restart(router, replica):
    await replica.stop()
    await eventually(lambda: not router.knows(replica).up)
    await replica.start()


async def alias(router, name, weights):
    return await router.post("/v1/load_lora_adapter", lora_name=name, alias=weights)


async def test_a_swap_that_is_undone_at_once_on_a_replica_is_made_again(pair, monkeypatch):
    align = plain.align

    async def align_and_undo(registry, replica, name):
        await align(registry, replica, name)
        if replica.url == pair[0].url:
            pair[0].adapters[name] = "/v1", "runtime"
            monkeypatch.undo()

    async with router_for(pair) as router:
        await router.load("sql", "/v1")
        monkeypatch.setattr(plain, "align", align_and_undo)
        assert (await router.load("sql", "/v2", load_inplace=True)).status == 200
        await eventually(lambda: paths(pair[0])["sql"] == "/v2")


async def test_loads_swaps_and_unloads_reach_every_replica(pair):
    async with router_for(pair, listing_interval=600) as router:
        loaded = await router.load("sql", "/v1")
        assert await loaded.text() == "Success: LoRA adapter 'sql' added successfully."
        assert (await router.answer("sql"))["path"] == "/v1"
        for taken in ("sql", "old"):
            assert (await router.load(taken, "/v2")).status == 400
        for _ in range(2):  # a trainer saves over one folder
            assert (await router.load("sql", "/v2", load_inplace=True)).status == 200
        for replica in pair:
            assert [load["lora_path"] for load in replica.loads] == ["/v1", "/v2", "/v2"]
        assert (await router.http.delete("/v1/adapters/sql")).status == 200
        assert (await router.post("/v1/unload_lora_adapter", lora_name="sql")).status == 404
        assert (await router.complete("sql")).status == 404
        assert (await router.post("/v1/load_lora_adapter", lora_name="sql")).status == 400
        changes = (await router.get("/v1/audit?name=sql"))["data"]
        assert [change["action"] for change in changes] == ["unload", "load", "load", "load"]


async def test_racing_swaps_leave_all_replicas_on_one_version(pair):
    async with router_for(pair) as router:
        await asyncio.gather(*(router.load("sql", f"/v{n}", load_inplace=True) for n in range(8)))
        newest = (await router.get("/v1/adapters/sql"))["versions"][0]["source"]
        assert [paths(replica)["sql"] for replica in pair] == [newest, newest]


@pytest.mark.parametrize("noticed", [True, False])
async def test_a_restarted_replica_is_brought_into_line(pair, noticed):
    async with router_for(pair) as router:
        await router.load("sql", "/v1")
        await router.post("/v1/unload_lora_adapter", lora_name="old")
        replica, other = pair
        if noticed:
            await replica.stop()
            await eventually(lambda: not router.knows(replica).up)
            assert (await router.load("late", "/late")).status == 200
            await replica.start()
        else:
            replica.adapters = {"old": ("/adapters/old", "startup")}
        await eventually(lambda: paths(replica) == paths(other))
        assert "sql" in paths(replica) and "old" not in paths(replica)


async def test_routers_with_one_registry_agree_and_a_restart_of_everything_loses_nothing(
    pair, tmp_path
):
    async with router_for(pair, registry=tmp_path) as first:
        async with router_for(pair, registry=tmp_path) as second:
            await first.load("old", "/v1", load_inplace=True)
            await second.load("old", "/v2", load_inplace=True)
        await eventually(lambda: first.fleet.registry.get("old").current.source == "/v2")
    for replica in pair:
        await replica.stop()
        await replica.start()
    async with router_for(pair, registry=tmp_path) as router:
        assert (await router.answer("old"))["path"] == "/v2"
        await eventually(lambda: [paths(replica) for replica in pair] == [{"old": "/v2"}] * 2)


async def test_a_replica_that_refuses_a_swap_stops_serving_the_old_version(pair):
    async with router_for(pair) as router:
        other, refusing = pair
        refusing.refuses_loads = True
        response = await router.load("old", "/v2", load_inplace=True)
        assert response.status == 502
        assert f"{refusing.url}: no such folder" in await response.text()
        assert router.fleet.replica_set("old") == [other.url]
        assert (await router.answer("old"))["path"] == "/v2"
        await eventually(lambda: "no such" in router.knows(refusing).problems.get("rollout", ""))
        refusing.refuses_loads = False
        assert (await router.load("old", "/v2", load_inplace=True)).status == 200
        assert not router.knows(refusing).owed


async def test_a_load_that_all_refuse_changes_nothing(pair):
    async with router_for(pair) as router:
        pair[0].refuses_loads = pair[1].refuses_loads = True
        assert (await router.load("old", "/missing", load_inplace=True)).status == 404
        assert (await router.answer("old"))["path"] == "/adapters/old"
        assert (await router.get("/v1/audit"))["data"] == []
        assert (await router.http.get("/v1/audit?name=%00")).status == 400


async def test_a_canary_and_a_rollback_need_no_help_from_the_replicas(pair):
    async with router_for(pair) as router:
        for path in ("/v1", "/v2"):
            await router.load("sql", path, load_inplace=True)
        new, old = (each["digest"] for each in (await router.get("/v1/adapters/sql"))["versions"])
        assert (await alias(router, "prod", {f"sql@{old[:12]}": 1, "sql": 1})).status == 200
        by_user = [(await router.answer("prod", user=str(n)))["path"] for n in range(20)]
        assert set(by_user) == {"/v1", "/v2"}
        assert by_user == [(await router.answer("prod", user=str(n)))["path"] for n in range(20)]
        fixed = await router.complete(f"sql@{old[:12]}")
        assert fixed.headers["x-manylora-adapter"] == f"sql@{old}"
        listed = [card["id"] for card in (await router.get("/v1/models"))["data"]]
        assert listed == ["base", "old", "sql", "prod"]
        bill = (await router.get("/v1/usage?adapter=sql"))["data"]
        assert {row["digest"]: row["requests"] for row in bill} == {
            old: 2 * by_user.count("/v1") + 1,
            new: 2 * by_user.count("/v2"),
        }

        assert (await alias(router, "sql", {f"sql@{old}": 1})).status == 200
        assert (await alias(router, "prod", {"sql": 1})).status == 200
        assert (await router.answer("prod"))["path"] == "/v1"
        assert [paths(replica) for replica in pair] == [{"old": "/adapters/old", "sql": "/v1"}] * 2
        assert (await alias(router, "prod", {"nothing": 1})).status == 404


async def test_an_alias_whose_target_has_gone_still_answers_for_the_others(pair):
    async with router_for(pair) as router:
        await router.load("sql", "/v1")
        await alias(router, "prod", {"sql": 1, "old": 1})
        await router.http.delete("/v1/adapters/sql")
        statuses = {(await router.complete("prod", user=str(n))).status for n in range(12)}
        assert statuses == {200, 404}
        await eventually(lambda: not any(router.knows(each).doubtful for each in pair))
        assert all("old" in replica.adapters for replica in pair)


async def test_a_folder_that_was_saved_over_is_not_loaded_as_the_old_version(
    pair, tiny_adapters, tmp_path
):
    folder = shutil.copytree(tiny_adapters["a"], tmp_path / "latest")
    async with router_for(pair) as router:
        loaded = await router.load("sql", str(folder))
        assert loaded.headers["x-manylora-adapter"] == f"sql@{identify('', folder).digest}"
        shutil.copytree(tiny_adapters["b"], folder, dirs_exist_ok=True)
        await restart(router, pair[0])
        await eventually(lambda: "none has" in router.knows(pair[0]).problems.get("rollout", ""))
        assert router.fleet.replica_set("sql") == [pair[1].url]


async def test_an_upload_reaches_them_as_a_path_in_the_registry(pair, tiny_adapters, tmp_path):
    async with router_for(pair, registry=tmp_path) as router:
        answer = await router.http.put("/v1/adapters/sql", data=archive(tiny_adapters["a"]))
        assert answer.status == 200
        digest = identify("", tiny_adapters["a"]).digest
        assert [identify("", paths(replica)["sql"]).digest for replica in pair] == [digest] * 2


async def test_an_upload_that_breaks_off_is_not_sent_again_without_its_start(pair):
    async def pieces():
        yield b"start"

    async with router_for(pair) as router:
        with pytest.raises(Unavailable):
            await router.knows(pair[0]).call("PUT", "/v1/adapters/sql", pieces())
        assert pair[0].uploads == [b"start"]


async def test_their_usage_is_counted_though_a_stream_does_not_ask_for_it(pair):
    async with router_for(pair) as router:
        plain = await router.complete("old", stream=True)
        asking = await router.complete("old", stream=True, stream_options={"include_usage": True})
        assert [(await each.text()).count("\n\n") for each in (plain, asking)] == [2, 3]
        assert "usage" not in await plain.text()
        await router.answer("base")
        assert (await router.complete("nothing")).status == 404
        bill = (await router.get("/v1/usage"))["data"]
        counts = [
            (r["adapter"], r["requests"], r["prompt_tokens"], r["completion_tokens"]) for r in bill
        ]
        assert counts == [("", 1, 7, 2), ("old", 2, 14, 4)]


async def test_a_router_without_keys_does_nothing_for_a_stranger():
    async with (
        running(FakeReplica("old", vllm=True, key="key")) as replicas,
        router_for(replicas, api_key="key") as router,
    ):
        assert (await alias(router, "prod", {"old": 1})).status == 401
        for path in ("/v1/usage", "/v1/audit", "/v1/adapters"):
            assert (await router.http.get(path)).status == 401
            assert (await router.http.get(path, headers={"x-api-key": "key"})).status == 200


@pytest.mark.parametrize("was_ejected", [False, True])
async def test_a_replica_that_misses_a_resume_stays_out_until_it_has_had_one(pair, was_ejected):
    silent, other = pair
    async with router_for(pair, probe_timeout=1, silence_timeout=0) as router:
        assert (await router.post("/pause")).status == 200
        silent.fault = "hang"
        if was_ejected:
            await eventually(lambda: not router.knows(silent).up)
        resumed = await router.post("/resume")
        assert resumed.status == (200 if was_ejected else 502)
        assert silent.is_paused and not other.is_paused
        assert not router.knows(silent).up
        silent.fault = None
        await eventually(lambda: router.knows(silent).up)
        assert not silent.is_paused
        silent.fault = "hang"
        answer = await router.post("/pause")
        assert answer.status == 502 and silent.url in await answer.text()
