"""Names that a registry keeps: restarts, versions, aliases, mixes, pins and --lora-modules."""

import asyncio
import contextlib
import shutil
import tarfile
from io import BytesIO

import psutil
import pytest

from manylora.catalog import keeper
from manylora.catalog.catalog import Catalog
from manylora.errors import (
    AdapterError,
    ConfigError,
    ForbiddenError,
    GoneError,
    NotFoundError,
    RequestError,
    UnavailableError,
)
from manylora.protocol import Adapter, TierChanged
from manylora.registry.aliases import parse_alias
from manylora.registry.location import open_registry
from manylora.registry.settings import RegistrySettings
from manylora.sources import DiskCache, backup, read_adapter
from manylora.tenancy.caller import OPERATOR, Caller, Names, Rights
from tests.catalog.test_catalog import Engine, until
from tests.support.catalogs import errors, listed, loaded
from tests.support.folders import adapter_contents, write_adapter

LARGE = "w" * 100_000
"""Too large to be backed up in memory."""
ACME = Caller(tenant="acme", rights=Rights(adapters=Names(["acme/*"]), load=Names(["acme/*"])))


class Replica:
    """A catalog on a registry, with an engine that only reads files."""

    def __init__(self, catalog, engine):
        self.catalog, self.engine, self.view = catalog, engine, catalog.view(OPERATOR)

    async def weights(self, model, caller=OPERATOR, session=""):
        """What an engine that has evicted the model would read."""
        version = await self.catalog.view(caller).acquire(model, session)
        try:
            return weights_of(version.adapter.ref)
        finally:
            version.release()

    async def push(self, name, weights, extras=(), **options):
        def fill(upload):
            for path, text in (adapter_contents(weights) | dict(extras)).items():
                upload.add(path, len(text), [text.encode()])

        return (await self.view.upload(name, fill, **options)).digest

    async def alias(self, name, shares, **options):
        await self.view.alias(name, parse_alias(shares), **options)

    def evict(self, name):
        self.catalog.on_tier(TierChanged(loaded(self.catalog, name).digest, "disk"))

    async def kill(self):
        await self.catalog.registry.close()
        self.catalog.close()


def weights_of(ref):
    if ref.parts:
        return {weights_of(part): weight for part, weight in ref.parts}
    return read_adapter(ref)["adapter_model.safetensors"].decode()


class MixingEngine(Engine):
    async def load_adapter(self, ref):
        if not ref.parts:
            return await super().load_adapter(ref)
        self.weights[ref.digest] = "mix"
        return Adapter(ref=ref, nbytes=1, rank=1, targets=(), vocab_size=1)


@pytest.fixture
async def start(tmp_path, monkeypatch):
    """Starts a replica on the default registry, after killing the last, or on a shared one."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    running = []

    async def start(modules=(), place=None, files=None, **settings):
        if running and place is None:
            await running.pop().kill()
        engine, cache = MixingEngine(), DiskCache(tmp_path / f"cache-{len(running)}")
        catalog = Catalog(engine, lambda *_: None, base_names=["base"], cache=cache, **settings)
        where = RegistrySettings(place=place and str(place), files=files)
        running.append(Replica(catalog, engine))
        entries = {name: (str(path), False) for name, path in dict(modules).items()}
        await catalog.start(open_registry(where, "host:1", "base", cache), entries)
        return running[-1]

    yield start
    for replica in running:
        await replica.kill()


def stored(tmp_path):
    return sorted(file.read_text() for file in tmp_path.glob("state/*/*/files/*/*.safetensors"))


async def test_a_restart_keeps_every_change_and_loads_only_what_is_pinned(start, tmp_path):
    replica = await start()
    first = await replica.push("sql", "one")
    await replica.view.load("frozen", "mix:sql=0.5")
    await replica.alias("prod", {f"sql@{first[:12]}": 1})
    await replica.push("sql", "two")
    await replica.view.load("path", write_adapter(tmp_path / "p", "by path"), pinned=True)
    await replica.push("gone", "unloaded")
    await replica.view.unload("gone")
    shutil.rmtree(tmp_path / "cache-0", ignore_errors=True)

    replica = await start()
    assert [replica.engine.held(), replica.engine.pinned] == [["by path"], {"by path"}]
    assert [await replica.weights(name) for name in ("sql", f"sql@{first}", "prod", "frozen")] == [
        "two",
        "one",
        "one",
        {"one": 0.5},
    ]
    with pytest.raises(NotFoundError):
        await replica.weights("gone")
    await until(lambda: stored(tmp_path) == ["one", "two"])


async def test_a_script_may_load_its_adapters_after_each_start_but_only_once(start, tmp_path):
    for weights in "one", "one", "two":
        replica = await start()
        await replica.view.load("sql", write_adapter(tmp_path / weights, weights))
        assert await replica.weights("sql") == weights
        with pytest.raises(RequestError, match="already been loaded"):
            await replica.view.load("sql", tmp_path / weights)


async def test_lora_modules_win_only_when_they_have_changed(start, tmp_path):
    a, b = (write_adapter(tmp_path / name, name) for name in "ab")
    modules = {"sql": a, "dropped": a, "unloaded": a, "blend": "mix:sql=0.5"}
    replica = await start(modules)
    await replica.push("sql", "swapped")
    await replica.view.unload("unloaded")

    del modules["dropped"]
    replica = await start(modules)
    assert [status.name for status in await listed(replica.view)] == ["blend", "sql"]
    assert [await replica.weights(name) for name in ("sql", "blend")] == ["swapped", {"a": 0.5}]
    with pytest.raises(RequestError, match="already been loaded"):
        await replica.view.load("sql", b)

    replica = await start(modules | {"sql": b, "unloaded": b})
    assert [await replica.weights(name) for name in ("sql", "unloaded")] == ["b", "b"]
    revision = replica.catalog.registry.revision
    replica = await start(modules | {"sql": b, "unloaded": b})
    assert replica.catalog.registry.revision == revision

    write_adapter(b, "retrained")
    assert await (await start({"sql": b})).weights("sql") == "retrained"
    with pytest.raises(ConfigError, match="cannot load sql="):
        await start({"sql": tmp_path / "typo"})


async def test_lora_modules_are_served_where_nothing_can_be_written(start, tmp_path):
    (tmp_path / "state").write_text("a file where the folder should be")
    replica = await start({"sql": write_adapter(tmp_path / "a", "a"), "half": "mix:sql=0.5"})
    assert await replica.weights("half") == {"a": 0.5}
    with pytest.raises(UnavailableError, match="give --registry a folder"):
        await replica.push("sql", "b")
    assert await replica.weights("sql") == "a"


async def test_with_no_registry_a_mix_needs_no_disk(start, tmp_path):
    (tmp_path / "cache-0").write_text("a file where the folder should be")
    replica = await start(place="none")
    await replica.view.load("sql", write_adapter(tmp_path / "a", "a"))
    await replica.view.load("half", "mix:sql=0.5")
    assert await replica.weights("half") == {"a": 0.5}


async def test_a_version_by_path_is_not_copied_and_never_stands_for_other_files(start, tmp_path):
    replica = await start()
    (tmp_path / "latest").symlink_to(write_adapter(tmp_path / "1", "one"))
    first = (await replica.view.load("sql", tmp_path / "latest")).digest
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to(write_adapter(tmp_path / "2", "two"))
    await replica.view.load("sql", tmp_path / "latest", inplace=True)
    assert [await replica.weights(f"sql@{first}"), stored(tmp_path)] == ["one", []]

    replica = await start()
    write_adapter(tmp_path / "2", "other")
    shutil.rmtree(tmp_path / "1")
    for model in "sql", f"sql@{first}":
        with pytest.raises(GoneError, match="nowhere"):
            await replica.weights(model)
    with pytest.raises(GoneError):
        await replica.alias("sql", {f"sql@{first}": 1})
    assert "nowhere" in (await errors(replica.catalog))["sql"]
    write_adapter(tmp_path / "2", "two")
    assert await replica.weights("sql") == "two"
    with pytest.raises(NotFoundError, match=f"no version 'abc'.*{first[:12]}"):
        await replica.weights("sql@abc")


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize("noticed_by", ["eviction", "look", "stop"])
async def test_weights_in_memory_are_saved_when_their_files_go(
    start, tmp_path, monkeypatch, noticed_by, is_local
):
    monkeypatch.setattr(backup, "_is_on_local_disk", lambda path: is_local)
    monkeypatch.setattr(keeper, "_LOOK_SECONDS", 0.01 if noticed_by == "look" else 600)
    replica = await start()
    version = await replica.view.load("sql", write_adapter(tmp_path / "run", LARGE))
    await until(lambda: not version.origin.backup.needs_copies)
    shutil.rmtree(tmp_path / "run")
    write_adapter(tmp_path / "run", "the next checkpoint")
    if noticed_by == "eviction":
        replica.evict("sql")
        assert await replica.weights("sql") == LARGE
    elif noticed_by == "stop":
        await replica.catalog.stop()
    await until(lambda: replica.catalog.registry.get("sql").current.stored)
    assert await (await start()).weights("sql") == LARGE


@pytest.mark.parametrize("is_rapid_swap", [False, True])
async def test_so_are_weights_that_are_written_over_in_place(
    start, tmp_path, monkeypatch, is_rapid_swap
):
    monkeypatch.setattr(keeper, "_LOOK_SECONDS", 0.01)
    monkeypatch.setattr(keeper, "SETTLED_SECONDS", 0.2 if is_rapid_swap else 600)
    replica = await start()
    if is_rapid_swap:
        await replica.push("sql", "the step before")
    version = await replica.view.load("sql", write_adapter(tmp_path / "run", LARGE), inplace=True)
    await until(lambda: version.origin.backup.has_copies)
    (tmp_path / "run/adapter_model.safetensors").write_text(LARGE.upper())
    replica.evict("sql")
    assert await replica.weights("sql") == LARGE
    await until(lambda: not list(tmp_path.glob("cache-*/**/*.safetensors")))
    assert await (await start()).weights("sql") == LARGE


async def test_a_save_holds_up_no_request_and_outlasts_a_full_disk(start, tmp_path, monkeypatch):
    replica = await start()
    registry = replica.catalog.registry
    for name in "ab":
        await replica.view.load(name, write_adapter(tmp_path / name, name))
        shutil.rmtree(tmp_path / name)
    async with registry._lock, asyncio.timeout(20):  # as when the database is silent
        replica.evict("a")
        assert await replica.weights("a") == "a"

    def refuse(*_):
        raise UnavailableError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr(registry.files, "place", refuse)
        replica.evict("b")
        assert await replica.weights("b") == "b"
    await replica.catalog.stop()
    assert await (await start()).weights("b") == "b"


async def test_an_evicted_version_keeps_no_file_open_and_is_not_copied(start, tmp_path):
    def is_open():
        return any(str(tmp_path / "run") in file.path for file in psutil.Process().open_files())

    replica = await start()
    await replica.view.load("sql", write_adapter(tmp_path / "run", LARGE))
    for _ in range(2):
        replica.evict("sql")
        await until(lambda: not is_open())
        assert await replica.weights("sql") == LARGE
    assert not stored(tmp_path)


@pytest.mark.parametrize("noticed_by", ["eviction", "stop"])
async def test_a_version_from_s3_is_saved_when_its_objects_have_gone(
    start, s3, tmp_path, noticed_by
):
    replica = await start()
    await replica.view.load("sql", s3.upload(write_adapter(tmp_path / "run", "one"), "run"))
    s3.delete("run/")
    if noticed_by == "eviction":
        replica.evict("sql")
    else:
        await replica.catalog.stop()
    await until(lambda: replica.catalog.registry.get("sql").current.stored)
    assert await (await start()).weights("sql") == "one"


async def test_a_version_from_the_hub_outlasts_its_branch_an_outage_and_a_squash(start, hub):
    commit = hub.push("org/sql", adapter_contents("one", "run/"))
    await (await start()).view.load("sql", "org/sql")
    hub.push("org/sql", adapter_contents("two", "run/"))
    assert await (await start()).weights("sql") == "one"
    hub.fault = 503
    assert await (await start()).weights("sql") == "one"
    hub.fault = None
    del hub.repos["org/sql"][commit]
    assert await (await start()).weights("sql") == "one"


async def test_kept_files_and_those_of_mixes_and_aliases_are_copied_at_once(start, tmp_path):
    source = tmp_path / "source"
    write_adapter(source / "part", "part")
    write_adapter(source / "target", "target")
    replica = await start(sources=[source])
    await replica.view.load("blend", "mix:part=2")
    target = await replica.view.acquire("target")
    await replica.alias("prod", {f"target@{target.digest}": 1})
    await replica.alias("latest", {"target": 1})
    replica = await start(keep_files=True)
    await replica.view.load("kept", write_adapter(source / "kept", "kept"))
    shutil.rmtree(source)
    write_adapter(source / "target", "retrained")

    replica = await start(sources=[source])
    answers = [await replica.weights(name) for name in ("blend", "prod", "latest", "kept")]
    assert answers == [{"part": 2}, "target", "retrained", "kept"]


async def test_a_canary_a_promotion_and_a_rollback(start):
    replica = await start()
    old, new = [await replica.push("sql", weights) for weights in ("old", "new")]
    await replica.alias("prod", {f"sql@{old}": 1, f"sql@{new}": 1}, pinned=True)
    answers = [await replica.weights("prod", session=str(user % 20)) for user in range(40)]
    assert set(answers) == {"old", "new"} == replica.engine.pinned and answers[:20] == answers[20:]
    with pytest.raises(RequestError, match="alias of several"):
        await replica.view.load("blend", "mix:prod=1")

    await replica.alias("prod", {"sql": 1})
    assert replica.engine.pinned == {"new"}
    await replica.alias("sql", {f"sql@{old}": 1})
    assert await replica.weights("prod") == "old"
    await until(lambda: replica.engine.pinned == {"old"})
    await replica.view.unload("sql")
    with pytest.raises(NotFoundError, match="leads to an adapter that is no longer there"):
        await replica.weights("prod")
    await until(lambda: not replica.engine.held())


async def test_an_alias_lends_a_tenant_an_adapter_without_its_name_or_files(start):
    replica = await start()
    digest = await replica.push("secret", "shared")
    await replica.alias("acme/model", {"secret": 1})
    acme = replica.catalog.view(ACME)
    assert (await acme.acquire(f"acme/model@{digest}")).name == "acme/model"
    with pytest.raises(ForbiddenError):
        await acme.download("acme/model")
    for model in "secret", f"secret@{digest}":
        with pytest.raises(NotFoundError):
            await acme.alias("acme/mine", parse_alias({model: 1}))
    with pytest.raises(ForbiddenError):
        await acme.alias("acme/mine", parse_alias({f"acme/model@{digest}": 1}))
    with pytest.raises(ForbiddenError):
        await acme.load("acme/mine", "mix:acme/model=1")
    await acme.alias("acme/mine", parse_alias({"acme/model": 1}))
    for model in "acme/mine", "acme/model":
        assert await replica.weights(model, ACME) == "shared"
        with pytest.raises(ForbiddenError):
            await acme.download(model)


async def test_a_loan_cannot_be_kept_by_a_mix_a_race_or_a_second_alias(start):
    replica = await start()
    digest = await replica.push("secret", "shared")
    await replica.view.load("blend", "mix:secret=2")
    await replica.alias("acme/blend", {"blend": 1})
    await replica.alias("public", {"secret": 1})
    rights = Rights(adapters=Names(["acme/*", "public"]), load=Names(["acme/*"]))
    acme = replica.catalog.view(Caller(tenant="acme", rights=rights))
    with pytest.raises(ForbiddenError):
        await acme.load("acme/mine", "mix:acme/blend=1")

    for name in "acme/mine", "acme/brief":
        await acme.alias(name, parse_alias({"public": 1}))
    for model in "acme/mine", f"acme/mine@{digest}":
        with pytest.raises(NotFoundError):  # "public" has left its rights
            await replica.weights(model, ACME)

    replica.engine.open.clear()
    download = asyncio.create_task(acme.download("acme/brief"))
    await asyncio.sleep(0)
    await acme.unload("acme/brief")
    replica.engine.open.set()
    with pytest.raises(ForbiddenError):
        await download


async def test_a_lent_version_is_saved_in_the_registry(start, tmp_path):
    replica = await start()
    await replica.view.load("secret", write_adapter(tmp_path / "run", "shared"))
    await replica.alias("acme/model", {"secret": 1})
    replica = await start()
    await replica.weights("acme/model", ACME)
    shutil.rmtree(tmp_path / "run")
    await replica.catalog.stop()
    assert await (await start()).weights("secret") == "shared"


async def test_a_tenant_does_not_read_why_anothers_load_was_refused(start, tmp_path):
    replica = await start()
    await replica.push("secret", "one")
    with pytest.raises(NotFoundError):
        await replica.view.load("acme/blend", "mix:secrets=1")
    assert "'secret'" in (await errors(replica.catalog))["acme/blend"]
    assert await listed(replica.catalog.view(ACME)) == []


@pytest.mark.parametrize("in_s3", [False, True])
async def test_replicas_that_share_a_registry_follow_each_other(start, tmp_path, s3, in_s3):
    place = {"place": tmp_path / "shared", "files": s3.url("files") if in_s3 else None}
    one, two = await start(**place), await start(**place)
    await one.push("sql", "first")
    assert await two.weights("sql") == "first"
    await one.push("sql", "second", pinned=True)
    await until(lambda: two.engine.pinned == {"second"} and two.engine.held() == ["second"])
    await two.view.unload("sql")
    await until(lambda: not one.engine.held() and not one.engine.pinned)
    await until(lambda: not one.catalog.registry.files.digests())


async def test_a_running_request_keeps_its_files_and_a_refused_upload_leaves_none(start, tmp_path):
    replica = await start()
    await replica.push("sql", "one")
    running = await replica.view.acquire("sql")
    await replica.view.unload("sql")
    with pytest.raises(AdapterError):
        await replica.push("sql", "bad")
    await until(lambda: stored(tmp_path) == ["one"])
    assert weights_of(running.adapter.ref) == "one"
    running.release()
    await until(lambda: not list(tmp_path.rglob("*.safetensors")))


async def test_requests_during_swaps_get_only_weights_that_the_name_had(start, tmp_path):
    one, two = [await start(place=tmp_path / "shared") for _ in range(2)]
    await one.push("sql", "0")
    seen = []

    async def ask():
        while True:
            version = await two.view.acquire("sql")
            seen.append(int(two.engine.weights[version.digest]))
            version.release()
            await asyncio.sleep(0)

    asking = asyncio.create_task(ask())
    for number in range(1, 40):
        await one.push("sql", str(number))
    await until(lambda: asking.done() or seen[-1] == 39)
    asking.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await asking
    assert seen == sorted(seen) and two.engine.held() == ["39"]


async def test_uploads_texts_stay_within_a_budget(start):
    replica = await start()
    replica.catalog._names.follower.texts.max_bytes = 3500
    for number in range(6):
        extras = {"chat_template.jinja": str(number) * 1000, "tokenizer.json": "t" * 1000}
        await replica.push(f"a{number}", f"weights {number}", extras)
    assert replica.engine.held() == ["weights 4", "weights 5"]
    assert await replica.weights("a0") == "weights 0"
    for name in "chat_template.jinja", "config.json":
        with pytest.raises(AdapterError, match=f"{name} has 16,777,217 bytes"):
            await replica.push("large", "weights", {name: "x" * (2**24 + 1)})


async def test_a_download_has_the_versions_own_files(start, tmp_path):
    replica = await start()
    first = await replica.push("sql", "one")
    await replica.view.load("sql", write_adapter(tmp_path / "run", LARGE), inplace=True)
    shutil.rmtree(tmp_path / "run")
    for model, weights in {f"sql@{first}": "one", "sql": LARGE}.items():
        with (await replica.view.download(model))[1] as archive:
            content = b"".join(archive.pieces())
        with tarfile.open(fileobj=BytesIO(content)) as tar:
            files = {member.name: tar.extractfile(member).read().decode() for member in tar}
        assert (files, len(content)) == (adapter_contents(weights), archive.size)
