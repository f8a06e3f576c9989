import asyncio
import json

import pytest

from manylora.http.errors import error_response
from manylora.router.proxy import Proxy
from tests.support.replicas import FakeReplica, eventually, router_for, running

NEVER = {"scrape_interval": 600, "listing_interval": 600}


@pytest.fixture
async def pair():
    async with running(FakeReplica("a", "left"), FakeReplica("a", "right", vllm=True)) as replicas:
        yield replicas


async def test_a_request_goes_only_to_a_replica_that_has_its_adapter_and_says_why(pair):
    async with router_for(pair) as router:
        for replica, name in zip(pair, ("left", "right"), strict=True):
            responses = [await router.complete(name) for _ in range(3)]
            assert replica.served == [name] * 3
            assert (
                responses[0]
                .headers["x-manylora-route"]
                .startswith(f"replica={replica.url}; reason=home; hit=0")
            )
            assert "reason=resident; hit=1" in responses[2].headers["x-manylora-route"]
        metrics = await (await router.http.get("/metrics")).text()
        assert "manylora:router_adapter_hits_total 4.0" in metrics
        assert (
            f'manylora:router_requests_total{{reason="resident",replica="{pair[1].url}"}} 2.0'
            in metrics
        )
        assert [card["id"] for card in (await router.get("/v1/models"))["data"]] == [
            "base",
            "a",
            "left",
            "right",
        ]
        assert (await router.get("/v1/models/right"))["root"] == "/adapters/right"
        assert (await router.get("/version?x=a%20b"))["query"] == "x=a b"


async def test_two_routers_agree():
    names = [f"n{number}" for number in range(12)]
    async with running(*(FakeReplica(*names, vllm=True) for _ in range(3))) as replicas:
        async with router_for(replicas) as first, router_for(replicas[::-1]) as second:
            ports = [
                [(await router.answer(name))["port"] for name in names]
                for router in (first, second)
            ]
        assert ports[0] == ports[1]
        assert len(set(ports[0])) > 1


async def test_an_idle_resident_adapter_draws_its_requests():
    async with (
        running(FakeReplica("a"), FakeReplica("a")) as replicas,
        router_for(replicas) as router,
    ):
        _, away = router.home("a", replicas)
        away.resident["a"] = None
        await eventually(lambda: router.knows(away).resident)
        assert (await router.answer("a"))["port"] == away.port


async def test_a_conversation_returns_to_its_prefix(pair):
    async with router_for(pair) as router:
        first = await router.answer("base", prompt="Once upon a time. " * 40)
        second = await router.complete("base", prompt="Once upon a time. " * 40 + "Go on.")
        assert "reason=prefix" in second.headers["x-manylora-route"]
        assert (await second.json())["port"] == first["port"]


async def test_chunks_arrive_unbuffered_and_a_disconnect_is_passed_on(pair):
    pair[0].proceed.clear()
    async with router_for(pair) as router:
        response = await router.http.post("/v1/completions", json={"model": "left", "stream": True})
        assert b"/adapters/left" in await response.content.readline()
        assert router.knows(pair[0]).in_flight == 1
        response.close()
        await eventually(lambda: pair[0].disconnects == 1)
        await eventually(lambda: router.fleet.placement.load(pair[0].url) == 0)


@pytest.mark.parametrize("fault", [429, 503, "drop", "dead", "unloaded"])
async def test_a_failure_before_the_first_byte_is_retried(pair, fault):
    async with router_for(pair, **NEVER) as router:
        home, other = router.home("a", pair)
        home.fault = fault
        if fault == "dead":
            await home.stop()
        if fault == "unloaded":
            del home.adapters["a"]
        text = await (await router.complete("a", stream=True)).text()
        assert f'"port": {other.port}' in text and text.endswith("[DONE]\n\n")
        assert router.fleet.events["retry"] == 1


async def test_a_failure_after_the_first_byte_ends_the_stream_with_an_error(pair):
    async with router_for(pair) as router:
        home, other = router.home("a", pair)
        home.fault = "cut"
        home.proceed.clear()
        response = await router.http.post("/v1/completions", json={"model": "a", "stream": True})
        await response.content.readline()
        home.proceed.set()
        last = (await response.content.read()).split(b"data: ")[-1]
        assert home.url in json.loads(last)["error"]["message"]
        assert other.served == []


async def test_a_dead_replica_is_ejected_and_taken_back(pair):
    async with router_for(pair) as router:
        await pair[0].stop()
        await eventually(lambda: not router.knows(pair[0]).up)
        assert (await router.answer("a"))["port"] == pair[1].port
        assert (await router.complete("left")).status == 503
        assert "left" not in str(await router.get("/v1/models"))
        await pair[1].stop()
        await eventually(lambda: not router.knows(pair[1]).up)
        assert (await router.http.get("/health")).status == 503
        await pair[0].start()
        await eventually(lambda: router.knows(pair[0]).up)
        assert (await router.http.get("/health")).status == 200
        assert (await router.answer("left"))["port"] == pair[0].port


async def test_a_request_leaves_a_replica_that_has_gone_silent(pair):
    async with router_for(pair, probe_timeout=1.5, silence_timeout=0.1) as router:
        await eventually(lambda: all(router.knows(replica).up for replica in pair))
        home, other = router.home("a", pair)
        home.fault = "hang"
        assert (await router.answer("a"))["port"] == other.port


async def test_a_silent_replica_that_leaves_the_fleet_holds_no_request_or_load(pair):
    async with router_for(pair, probe_timeout=1.5, silence_timeout=0.1) as router:
        await eventually(lambda: all(router.knows(replica).up for replica in pair))
        home, other = router.home("a", pair)
        home.fault = "hang"
        waiting = asyncio.gather(router.answer("a"), router.load("sql", "/v1"))
        await eventually(lambda: len(router.knows(home).exchanges) == 2)
        router.fleet.set_members([other.url])
        answer, load = await asyncio.wait_for(waiting, 20)
        assert answer["port"] == other.port and load.status == 200


async def test_a_stream_outlasts_the_membership_of_a_replica_that_drains(pair):
    async with router_for(pair, silence_timeout=0.01) as router:
        pair[0].proceed.clear()
        response = await router.http.post("/v1/completions", json={"model": "left", "stream": True})
        router.fleet.set_members([pair[1].url])
        await asyncio.sleep(0.3)
        pair[0].proceed.set()
        assert (await response.text()).endswith("[DONE]\n\n")


async def test_full_queues_shed_with_429(pair):
    async with router_for(pair, max_replica_queue=5) as router:
        home, other = router.home("a", pair)
        home.waiting = 5
        await eventually(lambda: router.knows(home).gauges.waiting)
        assert (await router.answer("a"))["port"] == other.port
        other.waiting = 5
        await eventually(lambda: router.knows(other).gauges.waiting)
        response = await router.complete("a")
        assert (response.status, response.headers["retry-after"]) == (429, "1")


async def test_unreadable_metrics_are_a_warning_and_not_an_empty_queue(pair, caplog):
    pair[0].waiting, pair[1].metrics = 40, "<html>Welcome</html>"
    async with router_for(pair) as router:
        await eventually(lambda: router.fleet.placement.load(pair[1].url) > 35)
        shown = {row["url"]: row for row in (await router.get("/v1/placement"))["replicas"]}[
            pair[1].url
        ]
        assert shown["up"] and shown["waiting"] is None
        assert "no vllm:num_requests_running" in shown["warnings"][0]
        assert caplog.text.count("/metrics is unreadable") == 1
        assert (await router.answer("right"))["port"] == pair[1].port


async def test_replicas_that_disagree_on_a_digest_are_reported(caplog):
    replicas = FakeReplica("a"), FakeReplica("a")
    replicas[1].startup["a"] = "/other"
    async with running(*replicas), router_for(replicas) as router:
        (row,) = (await router.get("/v1/placement"))["adapters"]
        assert row["conflict"] == {"/adapters/a": [replicas[0].url], "/other": [replicas[1].url]}
        assert "Replicas disagree on 'a'" in caplog.text
        assert (
            "manylora:router_digest_conflicts 1.0"
            in await (await router.http.get("/metrics")).text()
        )
        await router.load("a", "/new", load_inplace=True)
        assert router.fleet.conflicts() == {}


async def test_a_name_loaded_behind_the_routers_back_is_found_at_once(pair):
    async with router_for(pair, **NEVER) as router:
        response = await router.complete("lefty")
        assert response.status == 404 and "Did you mean 'left'?" in await response.text()
        pair[1].adapters["lefty"] = ("/lefty", "runtime")
        assert (await router.answer("lefty"))["path"] == "/lefty"


async def test_on_demand_replicas_get_unlisted_names_but_not_ones_given_to_another():
    names = [f"n{number}" for number in range(8)]
    replicas = FakeReplica(*names), FakeReplica(on_demand=["found", *names])
    async with running(*replicas), router_for(replicas) as router:
        assert (await router.answer("found"))["path"] == "/source/found"
        assert {(await router.answer(name))["port"] for name in names} == {replicas[0].port}
        assert "no model nowhere" in await (await router.complete("nowhere")).text()


async def test_a_vllm_resolver_is_trusted_only_when_asked():
    async with running(FakeReplica(vllm=True, on_demand=["found"])) as replicas:
        async with router_for(replicas) as router:
            assert (await router.complete("found")).status == 404
        async with router_for(replicas, assume_on_demand=True) as router:
            assert (await router.complete("found")).status == 200


async def test_bad_bodies_reach_no_replica(pair):
    async with router_for(pair) as router:
        for body in (
            b"{",
            b"[]",
            b'{"model": 7}',
            b'{"model": "\xff"}',
            b"[" * 999,
            b'{"model": "\\ud800"}',
        ):
            response = await router.http.post("/v1/completions", data=body)
            assert (response.status, (await response.json())["error"]["code"]) == (400, 400)
        assert pair[0].served == pair[1].served == []


async def test_keys():
    async with running(FakeReplica("a", key="inner")) as replicas:
        async with router_for(replicas, keys=("outer",), api_key="inner") as router:
            assert (await router.complete("a")).status == 401
            assert (await router.http.get("/v1/placement")).status == 401
            assert (await router.http.get("/health")).status == 200
            assert (
                await router.complete("a", {"authorization": "Bearer outer", "x-request-id": "7"})
            ).status == 200
            assert replicas[0].headers["x-request-id"] == "7"
        async with router_for(replicas, api_key="inner") as unguarded:
            assert (await unguarded.complete("a")).status == 401
            assert (await unguarded.load("b", "/b")).status == 401
            assert (await unguarded.complete("a", {"authorization": "Bearer inner"})).status == 200
        async with router_for(replicas) as keyless:
            assert (await keyless.http.get("/health")).status == 503
            assert "--replica-api-key" in keyless.knows(replicas[0]).problems["health"]


async def test_many_streams_at_once_leave_no_load_behind(pair):
    async with router_for(pair) as router:
        responses = await asyncio.gather(*(router.complete("a", stream=True) for _ in range(60)))
        assert {response.status for response in responses} == {200}
        await eventually(
            lambda: not any(router.fleet.placement.load(replica.url) for replica in pair)
        )


async def test_retries_end_though_each_failure_ejects_a_replica_that_then_returns(monkeypatch):
    async with (
        running(*(FakeReplica("a") for _ in range(5))) as replicas,
        router_for(replicas) as router,
    ):
        attempts = []

        async def fail(self, route, *_):
            attempts.append(route.replica)
            router.fleet.eject(route.replica, "a test")
            await eventually(lambda: all(each.up for each in router.fleet.replicas.values()))
            route.replica.up = False
            return error_response(503, "gone")

        monkeypatch.setattr(Proxy, "_attempt", fail)
        assert (await router.complete("a")).status == 503
        assert len(attempts) == len(set(attempts)) == 3


async def test_a_tenant_is_not_shed_for_anothers_queue_nor_told_of_its_prompts(tmp_path):
    (file := tmp_path / "tenants.yaml").write_text(
        "one: {keys: one, adapters: a}\ntwo: {keys: two}"
    )
    async with (
        running(FakeReplica("a"), FakeReplica("a")) as pair,
        router_for(pair, tenants=str(file)) as router,
    ):
        for replica in pair:
            replica.waiting = 2048
        await eventually(
            lambda: all(router.knows(replica).gauges.waiting == 2048 for replica in pair)
        )
        answers = [
            await router.complete("base", {"x-api-key": key}, prompt="long " * 999)
            for key in ("one", "one", "two")
        ]
        assert [answer.status for answer in answers] == [200] * 3
        assert ["reason=prefix" in answer.headers["x-manylora-route"] for answer in answers] == [
            False,
            True,
            False,
        ]
        assert [
            (await router.complete("a", {"x-api-key": key})).status for key in ("one", "two")
        ] == [200, 404]


@pytest.mark.parametrize("retryable", [False, True])
async def test_a_replica_that_once_failed_to_load_a_name_is_asked_again(retryable):
    async with running(FakeReplica(on_demand=["x"]), FakeReplica(on_demand=["x"])) as (
        failed,
        holder,
    ):
        failed.refused = [{"id": "x", "last_error": "The disk was full.", "retryable": retryable}]
        holder.adapters["x"], holder.fault = ("/source/x", "source"), 503
        async with router_for([failed, holder]) as router:
            assert (await router.complete("x")).status == (200 if retryable else 503)
            await holder.stop()
            await eventually(lambda: not router.knows(holder).up)
            assert (await router.answer("x"))["port"] == failed.port
