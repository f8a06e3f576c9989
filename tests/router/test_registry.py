"""The router's registry, over two real replicas that each have their own."""

import asyncio
import contextlib
import errno
import shutil

import pytest
from msgspec.structs import replace

from manylora.registry.files import FolderStore
from manylora.router import copies
from manylora.sources.identity import identify
from tests.support.replicas import eventually, router_for
from tests.support.rollouts import archive
from tests.support.server import lora_modules, serve


@pytest.fixture(scope="module")
def replicas(tiny_llama, tiny_adapters, tmp_path_factory):
    flags = ["--served-model-name", "base", "--allow-runtime-lora"]
    flags += lora_modules({"module": tiny_adapters["c"]})
    with contextlib.ExitStack() as stack:
        servers = []
        for folder in (tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")):
            server = stack.enter_context(
                serve(tiny_llama, *flags, "--registry", folder, wait=False)
            )
            server.registry = folder
            servers.append(server)
        assert all(server.url for server in servers)
        yield servers


@pytest.fixture(scope="module")
def digests(tiny_adapters):
    return {kind: identify(kind, folder).digest for kind, folder in tiny_adapters.items()}


@pytest.fixture
def upload(tiny_adapters):
    async def put(router, name, kind, query=""):
        answer = await router.http.put(
            f"/v1/adapters/{name}{query}", data=archive(tiny_adapters[kind])
        )
        await answer.read()
        return answer

    return put


def served_by(replica, model):
    """The digest that a replica itself answers with, or its status."""
    answer = replica.post("/v1/completions", model=model, prompt="Hi", max_tokens=1)
    return answer.headers["x-manylora-adapter"][-64:] if answer.is_success else answer.status_code


async def routed(router, model):
    answer = await router.complete(model, prompt="Hi", max_tokens=1)
    return answer.headers["x-manylora-adapter"][-64:] if answer.ok else answer.status


async def change(router, name, **fields):
    answer = await router.post("/v1/load_lora_adapter", lora_name=name, **fields)
    assert answer.status == 200, await answer.text()
    return answer.headers.get("x-manylora-adapter", "")[-64:]


async def join(router, replicas):
    router.fleet.set_members([replica.url for replica in replicas])
    known = [router.knows(replica) for replica in replicas]
    await eventually(lambda: all(each.up and not each.doubtful and not each.owed for each in known))


async def test_a_replica_that_joins_gets_versions_mixes_aliases_pins_and_unloads(
    replicas, upload, digests, tiny_adapters
):
    first, late = replicas
    assert late.post("/v1/load_lora_adapter", lora_name="gone", mix={"module": 2}).is_success
    async with router_for([first]) as router:
        await upload(router, "a/part", "a")
        frozen = await change(router, "frozen", mix={"a/part": 0.5, "module": 0.5})
        await change(router, "prod", alias={f"a/part@{digests['a'][:12]}": 1})
        assert (await upload(router, "a/part", "b", "?pinned=true")).status == 200
        await change(router, "gone", lora_path=str(tiny_adapters["a"]))
        assert (await router.http.delete("/v1/adapters/gone")).status == 200
        changes = (await router.get("/v1/audit"))["data"][::-1]
        assert [each["action"] for each in changes] == [
            "upload",
            "mix",
            "alias",
            "upload",
            "load",
            "unload",
        ]

        await join(router, [late])
        expected = {
            "a/part": digests["b"],
            f"a/part@{digests['a']}": digests["a"],
            "frozen": frozen,
            "prod": digests["a"],
            "module": digests["c"],
            "gone": 404,
        }
        assert {model: await routed(router, model) for model in expected} == expected
        record = await router.get("/v1/adapters/a/part")
        assert record["pinned"]
        assert [version["digest"] for version in record["versions"]] == [digests["b"], digests["a"]]
        assert (await router.http.get("/v1/adapters/a/part?download=true")).status == 200
        assert (await router.http.get(f"/v1/registry/files?digest={frozen}")).status == 404


@pytest.mark.parametrize("shares", [False, True])
async def test_every_replica_has_a_change_by_the_time_of_its_200(replicas, upload, digests, shares):
    name = f"swapped-{shares}"
    async with router_for(replicas, registry=replicas[1].registry if shares else None) as router:
        for kind in "ab":
            assert (await upload(router, name, kind)).status == 200
            assert [served_by(replica, name) for replica in replicas] == [digests[kind]] * 2
        assert await change(router, name, alias={f"{name}@{digests['a']}": 1}) == digests["a"]
        assert [served_by(replica, name) for replica in replicas] == [digests["a"]] * 2
        assert (await router.get(f"/v1/audit?name={name}"))["data"][0]["action"] == "rollback"
        assert (await router.load(name, "/nowhere", load_inplace=True)).status == 404
        assert (await router.post("/v1/unload_lora_adapter", lora_name=name)).status == 200
        assert [served_by(replica, name) for replica in replicas] == [404, 404]
        assert name not in await (await router.http.get("/v1/models")).text()


async def test_routers_with_no_registry_in_common_undo_nothing(replicas, upload, digests):
    async with router_for(replicas) as first, router_for(replicas) as second:
        for name in ("kept", "dropped"):
            await upload(first, name, "a")
        await eventually(lambda: second.fleet.registry.get("dropped"))
        await upload(second, "kept", "b")
        assert (await second.http.delete("/v1/adapters/dropped")).status == 200
        await eventually(lambda: not first.fleet.registry.get("dropped"))
        await eventually(lambda: first.fleet.registry.get("kept").digest == digests["b"])
        for router in (first, second):
            await join(router, replicas)
        for replica in replicas:
            assert [served_by(replica, name) for name in ("kept", "dropped")] == [digests["b"], 404]


@pytest.mark.parametrize("shares", [False, True])
async def test_a_change_on_one_replica_reaches_the_other(replicas, tiny_adapters, digests, shares):
    first, other = replicas
    name = f"direct-{shares}"
    async with router_for(replicas, registry=first.registry if shares else None):
        for _ in range(2):
            first.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(tiny_adapters["a"]))
            await eventually(lambda: served_by(other, name) == digests["a"])
            assert first.http.delete(f"/v1/adapters/{name}").is_success
            await eventually(lambda: served_by(other, name) == 404)
            assert served_by(first, name) == 404


@pytest.mark.parametrize("swaps", [False, True])
async def test_an_unload_on_a_replica_before_its_next_listing_stands(
    replicas, tiny_adapters, swaps
):
    first, other = replicas
    name = f"undone-{swaps}"
    async with router_for(replicas, listing_interval=3600) as router:
        await change(router, name, lora_path=str(tiny_adapters["a"]))
        await eventually(lambda: router.fleet.alignment.is_idle)
        if swaps:
            swap = {"lora_path": str(tiny_adapters["b"]), "load_inplace": True}
            assert first.post("/v1/load_lora_adapter", lora_name=name, **swap).is_success
        assert first.http.delete(f"/v1/adapters/{name}").is_success
        await router.fleet.try_relist(router.knows(first))
        await eventually(lambda: served_by(other, name) == 404)
        assert served_by(first, name) == 404


async def test_a_router_that_starts_first_finds_the_change_that_it_was_killed_in(
    replicas, upload, digests, tiny_adapters, tmp_path, monkeypatch
):
    async with router_for(replicas, registry=tmp_path) as router:
        await upload(router, "cut-short", "a")
    replicas[0].http.put("/v1/adapters/cut-short", content=archive(tiny_adapters["b"]))
    push = copies.push

    async def slow_push(registry, replica, offer):
        if offer.copy.record.name == "cut-short":
            await asyncio.sleep(0.3)
        return await push(registry, replica, offer)

    monkeypatch.setattr(copies, "push", slow_push)
    monkeypatch.setattr("manylora.router.fleet._ALIGNMENT_PATIENCE_SECONDS", 30)
    async with router_for(replicas, registry=tmp_path) as router:
        assert await routed(router, "cut-short") == digests["b"]


async def test_a_change_wins_over_one_that_a_fast_clock_has_dated_later(
    replicas, upload, digests, monkeypatch
):
    read = copies.read

    async def with_fast_clock(replica, name):
        copy = await read(replica, name)
        record = replace(copy.record, updated_at=copy.record.updated_at + 3600)
        return replace(copy, record=record)

    async with router_for(replicas) as router:
        with monkeypatch.context() as patches:
            patches.setattr(copies, "read", with_fast_clock)
            await upload(router, "skewed", "a")
        await upload(router, "skewed", "b")
        assert [served_by(replica, "skewed") for replica in replicas] == [digests["b"]] * 2


async def test_a_full_disk_at_the_router_is_a_503_that_changes_nothing(
    replicas, upload, digests, monkeypatch, tiny_adapters, tmp_path
):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    other = shutil.copytree(tiny_adapters["b"], tmp_path / "other")
    (other / "generation_config.json").write_text('{"top_k": 3}')
    async with router_for(replicas, registry=tmp_path / "registry") as router:
        await upload(router, "full", "a")
        monkeypatch.setattr(FolderStore, "place", fail)
        for name in ("full", "new"):
            answer = await router.http.put(f"/v1/adapters/{name}", data=archive(other))
            assert answer.status == 503 and "No space left" in await answer.text()
        for replica in replicas:
            assert [served_by(replica, name) for name in ("full", "new")] == [digests["a"], 404]
        assert await routed(router, "full") == digests["a"]


async def test_an_upload_over_the_routers_limit_is_refused_with_the_flag(replicas, upload):
    async with router_for(replicas, max_adapter_bytes=1000) as router:
        answer = await upload(router, "large", "a")
        assert answer.status == 400 and "--max-adapter-bytes" in await answer.text()


async def test_the_files_that_one_replica_has_saved_reach_another(
    replicas, tiny_adapters, tmp_path
):
    first, late = replicas
    folder = shutil.copytree(tiny_adapters["a"], tmp_path / "step-1")
    (folder / "generation_config.json").write_text('{"top_k": 5}')
    async with router_for([first]) as router:
        digest = await change(router, "deleted", lora_path=str(folder))
        shutil.rmtree(folder)
        await eventually(
            lambda: first.http.get("/v1/adapters/deleted").json()["versions"][0]["stored"]
        )
        await join(router, replicas)
        await eventually(lambda: served_by(late, "deleted") == digest)


async def test_the_bill_is_the_fleets_and_outlives_a_replica(replicas, upload, digests):
    async def billed(router, query=""):
        bill = await router.get(f"/v1/usage?adapter=billed{query}")
        return [(row["digest"], row["requests"], row["prompt_tokens"]) for row in bill["data"]]

    async with router_for(replicas, registry=replicas[0].registry) as router:
        await upload(router, "billed", "a")
        for replica in (*replicas, replicas[1]):
            replica.post("/v1/completions", model="billed", prompt=[1, 2, 3], max_tokens=1)
        for _ in range(2):
            assert await billed(router) == [(digests["a"], 3, 9)]
        router.fleet.set_members([replicas[0].url, "http://127.0.0.1:1"])
        refusal = await router.http.get("/v1/usage")
        assert refusal.status == 503 and "partial=true" in await refusal.text()
        assert await billed(router, "&partial=true") == [(digests["a"], 3, 9)]
