"""Names under --adapter-source, which follow their folders and prefixes."""

import asyncio
import shutil

import pytest

from manylora.catalog import failures, source_names
from manylora.errors import AdapterError, ForbiddenError, NotFoundError, UnavailableError
from manylora.protocol import TierChanged
from manylora.sources import DiskCache, identify, read_adapter
from manylora.tenancy.caller import Caller, Names, Rights
from tests.catalog import test_catalog
from tests.catalog.test_outages import digest_of
from tests.support.catalogs import errors, listed, loaded, names
from tests.support.folders import write, write_adapter
from tests.support.replicas import eventually

engine, make, served = test_catalog.engine, test_catalog.make, test_catalog.served
TEMPLATE = {"chat_template.jinja": "{{ messages }}"}


@pytest.fixture
def pauses(monkeypatch):
    """What the trainer does during each wait for quiet files, in place of the wait."""
    steps = []

    async def sleep(seconds):
        if steps:
            steps.pop(0)()

    monkeypatch.setattr(source_names, "QUIET_SECONDS", 600)
    monkeypatch.setattr(source_names, "sleep", sleep)
    return steps


@pytest.mark.parametrize("keep_files", [False, True])
async def test_a_name_follows_its_folder(make, served, engine, tmp_path, keep_files):
    folder = write_adapter(tmp_path / "source/sql", "one")
    catalog = make(sources=[folder.parent], keep_files=keep_files)
    running = await names(catalog).acquire("sql")
    write_adapter(folder, "two")
    assert [await served(catalog, "sql"), engine.held()] == ["two", ["one", "two"]]
    with pytest.raises(NotFoundError):
        await served(catalog, f"sql@{running.digest}")
    assert await served(catalog, f"sql@{identify('', folder).digest[:12]}") == "two"

    write_adapter(folder, "bad")
    loads = engine.loads
    assert [await served(catalog, "sql") for _ in range(3)] == ["two"] * 3
    assert [await errors(catalog), engine.loads] == [{"sql": "The tensors are cut off."}, loads + 1]
    write_adapter(folder, "three")
    assert [await errors(catalog), await served(catalog, "sql")] == [{}, "three"]


async def test_a_name_follows_its_prefix(make, served, s3, tmp_path):
    s3.upload(write_adapter(tmp_path / "sql", "one"), "adapters/sql")
    catalog = make(sources=[s3.url("adapters")], cache=DiskCache(tmp_path / "cache"))
    assert await served(catalog, "sql") == "one"
    s3.put("adapters/sql/adapter_model.safetensors", b"two")

    async def has_followed():
        return await served(catalog, "sql") == "two"

    await eventually(has_followed)


async def test_a_save_is_waited_for(make, engine, pauses, tmp_path):
    folder = write(tmp_path / "sql", {"adapter_config.json": "{}"})
    pauses += [lambda: write_adapter(folder), lambda: write(folder, TEMPLATE)]
    catalog = make(sources=[tmp_path])
    assert [await digest_of(catalog, "sql"), engine.loads] == [identify("", folder).digest, 1]

    write(folder, {"tokenizer.json": "{"})  # after a pause that was taken for the end
    pauses.append(lambda: write(folder, {"tokenizer.json": "{}"}))
    assert [await digest_of(catalog, "sql"), engine.loads] == [identify("", folder).digest, 2]


async def test_so_is_an_upload_to_s3(make, s3, pauses, tmp_path):
    s3.upload(folder := write_adapter(tmp_path / "a"), "adapters/a")
    pauses.append(lambda: s3.upload(write(folder, TEMPLATE), "adapters/a"))
    catalog = make(sources=[s3.url("adapters")], cache=DiskCache(tmp_path / "cache"))
    assert await digest_of(catalog, "a") == identify("", folder).digest and not pauses


async def test_a_save_without_end_is_a_503_that_is_soon_forgotten(make, tmp_path, monkeypatch):
    monkeypatch.setattr(source_names, "QUIET_SECONDS", 600)
    monkeypatch.setattr(source_names, "MAX_SAVE_SECONDS", 0)
    monkeypatch.setattr(failures, "_OUTAGE_SECONDS", 0)
    write_adapter(tmp_path / "sql")
    catalog = make(sources=[tmp_path])
    with pytest.raises(UnavailableError, match="still being saved"):
        await names(catalog).acquire("sql")
    assert not await errors(catalog)


async def test_the_old_weights_serve_while_new_ones_are_saved(make, served, tmp_path, monkeypatch):
    folder = write_adapter(tmp_path / "sql", "one")
    catalog = make(sources=[tmp_path])
    assert await served(catalog, "sql") == "one"
    is_quiet = asyncio.Event()
    monkeypatch.setattr(source_names, "QUIET_SECONDS", 600)
    monkeypatch.setattr(source_names, "sleep", lambda seconds: is_quiet.wait())
    write_adapter(folder, "two")
    assert [await served(catalog, "sql") for _ in range(2)] == ["one", "one"]
    is_quiet.set()
    await eventually(lambda: loaded(catalog, "sql").digest == identify("", folder).digest)


@pytest.mark.parametrize("is_disk_full", [False, True])
async def test_a_deleted_checkpoint_outlasts_its_eviction(make, tmp_path, is_disk_full):
    folder = write_adapter(tmp_path / "source/step-1", weights := "w" * 100_000)
    cache = DiskCache(tmp_path / "cache", max_bytes=1)
    cache.free_bytes = lambda: 0 if is_disk_full else 10**9
    catalog = make(sources=[folder.parent], cache=cache)
    digest = await digest_of(catalog, "step-1")
    shutil.rmtree(folder)
    for _ in range(2):
        catalog.on_tier(TierChanged(digest, "disk"))
        version = await names(catalog).acquire("step-1")
        assert read_adapter(version.adapter.ref)["adapter_model.safetensors"] == weights.encode()
        version.release()

    if is_disk_full:
        await eventually(lambda: not cache._holds)
    assert version.origin.releases_files == is_disk_full
    cache.acquire("a download", 1, lambda empty: None)
    assert version.origin.folder.is_dir() != is_disk_full
    await names(catalog).unload("step-1")
    with pytest.raises(NotFoundError):
        await names(catalog).acquire("step-1")


async def test_names_are_listed_before_their_first_use(make, engine, s3, tmp_path):
    for name in "sql", "sql/checkpoint-5", "team/json", ".hidden":
        write_adapter(tmp_path / "source" / name)
    s3.upload(tmp_path / "source/sql", "adapters/remote")
    catalog = make(sources=[tmp_path / "source", s3.url("adapters")])

    async def are_listed():
        found = {status.name for status in await listed(names(catalog))}
        return found == {"sql", "team/json", "remote"}

    await eventually(are_listed)
    assert (await names(catalog).status("team/json")).version is None and not engine.loads


async def test_an_error_goes_with_its_folder(make, tmp_path):
    write_adapter(tmp_path / "sql", "bad")
    catalog = make(sources=[tmp_path])
    with pytest.raises(AdapterError):
        await names(catalog).acquire("sql")
    with pytest.raises(NotFoundError):
        await names(catalog).load("early", tmp_path / "later")
    assert (await errors(catalog)).keys() == {"sql", "early"}
    shutil.rmtree(tmp_path / "sql")
    write_adapter(tmp_path / "later")
    assert not await errors(catalog)


async def test_a_link_gives_a_tenant_no_other_tenants_adapter(make, tmp_path):
    secret = write_adapter(tmp_path / "beta/secret", "secret")
    write_adapter(tmp_path / "beta/broken", "bad")
    write_adapter(tmp_path / "acme/v1")
    links = {"latest": "v1", "folder": "../beta/secret", "broken": "../beta/broken"}
    for name, target in links.items():
        (tmp_path / "acme" / name).symlink_to(target)
    weights = write_adapter(tmp_path / "acme/files") / "adapter_model.safetensors"
    weights.unlink()
    weights.symlink_to(secret / weights.name)
    own = Names(["acme/*"])
    catalog = make(sources=[tmp_path])
    acme = catalog.view(Caller(tenant="acme", rights=Rights(adapters=own, load=own)))

    await acme.acquire("acme/latest")
    for name in "acme/folder", "acme/files", "acme/broken":
        for _ in "before the operator has asked for it", "after":
            with pytest.raises(NotFoundError):
                await acme.acquire(name)
            await asyncio.gather(names(catalog).acquire(name), return_exceptions=True)
    assert {status.name for status in await listed(acme)} == {"acme/v1", "acme/latest"}
    assert [version.name for version in acme.resident()] == ["acme/latest"]
    for name in "folder", "files":
        with pytest.raises(ForbiddenError):
            await acme.load("acme/x", tmp_path / "acme" / name)
