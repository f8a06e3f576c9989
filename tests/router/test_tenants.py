"""Tenants in front of stand-ins for vLLM, which knows nothing of them."""

import json

import pytest

from manylora.errors import UnavailableError
from manylora.router.metering import Meter
from tests.support.replicas import FakeReplica, eventually, fleet_of, router_for, running

ACME = {"x-api-key": "acme"}


@pytest.fixture
async def site(tmp_path):
    (file := tmp_path / "tenants.yaml").write_text("acme: {keys: acme, adapters: p*, load: true}")
    async with (
        running(FakeReplica("own", vllm=True)) as [replica],
        router_for([replica], ("operator",), str(file)) as router,
    ):
        replica.usage = {"prompt_tokens": 7, "completion_tokens": 2}
        router.http.headers["x-api-key"] = "operator"
        router.file = file
        yield router, replica


async def alias(router, name, target, headers=None, **fields):
    fields |= {"lora_name": name, "alias": {target: 1}}
    return (await router.post("/v1/load_lora_adapter", headers, **fields)).status


@pytest.mark.parametrize("by_digest", [False, True])
async def test_no_answer_names_what_an_alias_lends_or_where_it_lies(site, by_digest):
    router, replica = site
    loaded = await router.load("hushé", "/secret/v1")
    digest = loaded.headers["x-manylora-adapter"][-64:]
    await alias(router, "prod", f"hushé@{digest}" if by_digest else "hushé")
    assert (await router.answer("prod"))["model"].startswith("hushé")
    for stream in (False, True):
        answer = await router.complete("prod", ACME, stream=stream)
        text = await answer.text()
        assert '"model":"prod"' in text and "hush" not in f"{text}{answer.headers}"
        assert ("x-manylora-adapter" in answer.headers) == by_digest
    assert "accept-encoding" not in replica.headers
    for replica.fault_text in ("hushé failed", "no /secret/v1", "too long"):
        for replica.fault in (400, 404, 500, 503, "event"):
            text = await (await router.complete("prod", ACME, stream=True)).text()
            assert "hush" not in text
            assert ("too long" if replica.fault_text == "too long" else "operator") in text
    for path in ("/server_info", "/tokenizer_info"):
        assert (await router.http.get(path, headers=ACME)).status == 403


async def test_each_tenant_has_its_own_prefix_cache(site):
    router, replica = site
    router.file.write_text("{acme: {keys: acme, adapters: p*}, other: {keys: other, adapters: p*}}")

    async def salt_of(key, **fields):
        assert (await router.complete("base", {"x-api-key": key}, **fields)).status == 200
        return replica.body.get("cache_salt")

    acme = await salt_of("acme")
    assert acme == await salt_of("acme")
    forged = await salt_of("other", cache_salt=acme)
    assert len({acme, forged, await salt_of("other"), await salt_of("acme", cache_salt="x")}) == 4
    assert await salt_of("operator") is None


async def test_a_tenants_alias_ends_with_its_right_to_the_target(site):
    router, _ = site
    await router.load("past", "/v1")
    assert await alias(router, "prod", "past", ACME) == 200
    assert (await router.complete("prod", ACME)).status == 200
    router.file.write_text("acme: {keys: acme, adapters: prod}")
    assert (await router.complete("prod", ACME)).status == 404


@pytest.mark.parametrize("stream", [True, "true", 1])
async def test_a_stream_that_the_client_leaves_is_billed(site, stream):
    router, replica = site
    replica.proceed.clear()
    body = {"stream": stream, "stream_options": {"include_usage": "false"}}
    async with router.http.post("/v1/completions", json=body, headers=ACME) as answer:
        assert b"usage" not in await answer.content.readline()
    await eventually(lambda: replica.disconnects)
    [row] = (await router.get("/v1/usage"))["data"]
    assert (row["tenant"], row["prompt_tokens"], row["completion_tokens"]) == ("acme", 7, 2)


def test_a_stream_without_totals_counts_each_prompt_choice_and_delta():
    meter = Meter("/v1/completions", b'{"str\\u0065am": true, "n": 2}')
    for index, count in [(0, 1), (1, 1), (2, 1), (0, 2)]:
        usage = {"prompt_tokens": 10 + index // 2, "completion_tokens": count}
        meter.read_answer(json.dumps({"choices": [{"index": index}], "usage": usage}).encode())
    assert meter.counts() == (21, 0, 4)
    meter = Meter("/v1/responses", b"{}")
    meter.read_events(b'event: response.output_text.delta\ndata: {"delta": "a"}\n\n' * 3)
    assert meter.counts() == (0, 0, 3)


async def test_the_router_keeps_pins_and_the_rules_for_names(site):
    router, _ = site
    await router.load("sql", "/v1", pinned=True)
    await alias(router, "prod", "sql", pinned=True)
    assert [each["pinned"] for each in (await router.get("/v1/adapters"))["data"]] == [True] * 2
    assert [await alias(router, name, "sql") for name in ("base", "a,b")] == [400] * 2


async def test_a_load_that_the_registry_refuses_is_taken_back(site, monkeypatch):
    async def refuse(*_, **__):
        raise UnavailableError("The disk is full.")

    router, replica = site
    monkeypatch.setattr(router.fleet.registry, "put", refuse)
    for name in ("new", "own"):
        assert (await router.load(name, "/v1", load_inplace=True)).status == 503
    assert {name: path for name, (path, _) in replica.adapters.items()} == {"own": "/adapters/own"}


async def test_a_manylora_replica_without_the_tenants_file_gets_no_requests():
    async with running(FakeReplica()) as replicas, fleet_of(replicas, tenants=True) as fleet:
        [replica] = fleet.replicas.values()
        assert not replica.up and "--tenants" in replica.problems["health"]
