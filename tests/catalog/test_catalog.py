import asyncio
import dataclasses
import gc
import hashlib
import os
import shutil
import threading
import weakref
from pathlib import Path

import pytest

from manylora.catalog import paths, versions
from manylora.catalog.catalog import Catalog
from manylora.catalog.names import unknown_name
from manylora.errors import (
    AdapterError,
    ConfigError,
    FilesGoneError,
    Name,
    NotFoundError,
    RequestError,
)
from manylora.protocol import Adapter, TierChanged
from manylora.sources import DiskCache, identify, identity, read_adapter
from tests.support.catalogs import errors, listed, loaded, names
from tests.support.folders import write_adapter


class Engine:
    """Knows adapters by digest, refuses the weights "bad", and cannot pin the weights "huge"."""

    def __init__(self):
        self.weights, self.pinned, self.loads = {}, set(), 0
        self.open = asyncio.Event()
        self.open.set()

    async def load_adapter(self, ref):
        self.loads += 1
        weights = read_adapter(ref)["adapter_model.safetensors"].decode()
        if weights == "bad":
            raise AdapterError("The tensors are cut off.")
        self.weights[ref.digest] = weights
        await self.open.wait()
        return Adapter(ref=ref, nbytes=len(weights), rank=1, targets=(), vocab_size=1)

    async def read_ahead(self, name, folder):
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        hashes = {path: hashlib.sha256(data).hexdigest() for path, data in files.items()}
        await self.open.wait()
        if (weights := files["adapter_model.safetensors"].decode()) == "bad":
            raise AdapterError("The tensors are cut off.")
        self.weights[identity.digest_of(hashes)] = weights
        return hashes

    async def pin_adapter(self, adapter, pinned):
        weights = self.weights[adapter.ref.digest]
        if pinned and weights == "huge":
            raise AdapterError("There is no room to pin it.")
        (self.pinned.add if pinned else self.pinned.discard)(weights)

    def drop_adapter(self, digest):
        self.weights.pop(digest, None)

    def held(self):
        return sorted(self.weights.values())


@dataclasses.dataclass
class Text:
    thread: threading.Thread


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def make(engine):
    catalogs = []

    def make(prepare=lambda ref, files: Text(threading.current_thread()), **settings):
        catalogs.append(Catalog(engine, prepare, base_names=["base"], **settings))
        return catalogs[-1]

    yield make
    for catalog in catalogs:
        catalog.close()


@pytest.fixture
def served(engine):
    async def served(catalog, name, path=None, **options):
        if path is None:
            version = await names(catalog).acquire(name)
        else:
            version = await catalog.paths.acquire(name, path, **options)
        weights = engine.weights[version.adapter.ref.digest]
        version.release()
        return weights

    return served


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def test_a_swap_at_the_same_path_leaves_running_requests_on_the_old_version(
    make, engine, served, tmp_path
):
    catalog = make()
    await names(catalog).load("a", write_adapter(tmp_path, "old"), inplace=True)
    running = await names(catalog).acquire("a")
    assert running.text.thread is not threading.current_thread()
    write_adapter(tmp_path, "new")
    assert await served(catalog, "a") == "old"
    with pytest.raises(RequestError, match=r"already been loaded.*load_inplace"):
        await names(catalog).load("a", tmp_path)
    await names(catalog).load("a", tmp_path, inplace=True)
    assert [await served(catalog, "a"), engine.held()] == ["new", ["new", "old"]]
    running.release()
    assert engine.held() == ["new"]
    await names(catalog).load("a", tmp_path, inplace=True)
    assert engine.held() == ["new"]


async def test_the_old_version_is_served_during_a_swap_and_after_a_failed_one(
    make, engine, served, tmp_path
):
    catalog, told = make(), []
    await names(catalog).load("a", write_adapter(tmp_path / "old", "old"))
    catalog.failures.on_load = lambda name, seconds, error: told.append((name, type(error)))
    with pytest.raises(AdapterError):
        await names(catalog).load("a", write_adapter(tmp_path / "bad", "bad"), inplace=True)
    assert await errors(catalog) == {"a": "The tensors are cut off."}
    engine.open.clear()
    swap = asyncio.create_task(
        names(catalog).load("a", write_adapter(tmp_path / "new", "new"), inplace=True)
    )
    await until(lambda: engine.loads == 3)
    assert await served(catalog, "a") == "old"
    engine.open.set()
    await swap
    assert not await errors(catalog)
    assert told == [("a", AdapterError), ("a", type(None))]


async def test_weights_go_with_the_last_name_and_the_last_request(make, engine, tmp_path):
    catalog = make()
    for name in "ab":
        await names(catalog).load(name, write_adapter(tmp_path / name))
    version = await names(catalog).acquire("b")
    assert [version.adapter.ref.name, loaded(catalog, "b").requests] == ["b", 1]
    text = weakref.ref(version.text)
    await names(catalog).unload("a")
    await names(catalog).unload("b")
    assert engine.held() == ["weights"]
    with pytest.raises(NotFoundError):
        await names(catalog).acquire("b")
    with pytest.raises(NotFoundError):
        await names(catalog).unload("b")
    version.release()
    assert engine.held() == []
    del version
    await until(lambda: gc.collect() >= 0 and text() is None)


async def test_an_unload_does_not_drop_weights_that_another_name_is_loading(
    make, engine, served, tmp_path
):
    catalog = make()
    await names(catalog).load("a", write_adapter(tmp_path))
    engine.open.clear()
    loading = asyncio.create_task(names(catalog).load("b", tmp_path))
    await until(lambda: engine.loads == 2)
    await names(catalog).unload("a")
    engine.open.set()
    await loading
    assert await served(catalog, "b") == "weights"


async def test_a_pin_follows_its_name_and_is_shared_by_digest(make, engine, served, tmp_path):
    catalog = make()
    for name in "ab":
        await names(catalog).load(name, write_adapter(tmp_path / name, "one"), pinned=True)
    await names(catalog).load("a", write_adapter(tmp_path / "two", "two"), inplace=True)
    assert engine.pinned == {"one", "two"}
    await names(catalog).unload("b")
    with pytest.raises(AdapterError, match="no room"):
        await names(catalog).load("a", write_adapter(tmp_path / "huge", "huge"), inplace=True)
    assert [engine.pinned, engine.held(), loaded(catalog, "a").pinned] == [{"two"}, ["two"], True]
    await names(catalog).load("a", tmp_path / "two", inplace=True, pinned=False)
    assert not engine.pinned


async def test_a_load_whose_pin_is_refused_changes_nothing(make, engine, served, tmp_path):
    catalog, huge = make(), write_adapter(tmp_path / "huge", "huge")
    await names(catalog).load("a", write_adapter(tmp_path / "one", "one"))
    for name in "a", "new":
        with pytest.raises(AdapterError, match="no room"):
            await names(catalog).load(name, huge, inplace=True, pinned=True)
    assert [await served(catalog, "a"), "new" in names(catalog), engine.held()] == [
        "one",
        False,
        ["one"],
    ]
    await names(catalog).load("a", tmp_path / "one", inplace=True, pinned=True)
    await names(catalog).load("a", huge, inplace=True, pinned=False)
    assert [await served(catalog, "a"), engine.pinned] == ["huge", set()]


async def test_tiers_are_tracked_by_digest(make, tmp_path):
    catalog = make()
    digests = [
        (await names(catalog).load(name, write_adapter(tmp_path / name, name))).adapter.ref.digest
        for name in "ab"
    ]
    await names(catalog).load("twin", tmp_path / "a")
    for event in [
        TierChanged(digests[0], "device"),
        TierChanged(digests[1], "disk"),
        TierChanged("unknown", "host"),
    ]:
        catalog.on_tier(event)
    assert {each.name: each.version.tier for each in await listed(names(catalog))} == {
        "a": "device",
        "b": "disk",
        "twin": "device",
    }
    assert {each.name for each in names(catalog).resident()} == {"a", "twin"}


@pytest.mark.parametrize("name", ["", "base", "a,b", " a", "a ", "a\r\nx: y", "\ud800", "x" * 257])
async def test_unusable_names_are_refused(make, tmp_path, name):
    with pytest.raises(RequestError) as refusal:
        await names(make()).load(name, write_adapter(tmp_path))
    assert refusal.value.param == "lora_name"


def test_near_names_among_thousands():
    known = [f"customer-{number:04}" for number in range(5000)] + ["sql-writer"]
    assert "Did you mean 'customer-4321'" in unknown_name(Name("Costumer-4321"), known, ["base"])
    assert unknown_name(Name("sql_writer"), known, ["base"]).endswith("Did you mean 'sql-writer'?")
    assert unknown_name(Name("zzz"), known, ["base"]).endswith("'customer-0003' and 4997 more.")


async def test_concurrent_first_uses_share_one_load_that_outlives_its_first_caller(
    make, engine, served, tmp_path
):
    write_adapter(tmp_path / "second" / "team" / "a")
    (tmp_path / "first").mkdir()
    catalog = make(sources=[tmp_path / "first", tmp_path / "second"])
    engine.open.clear()
    first = asyncio.create_task(served(catalog, "team/a"))
    await until(lambda: engine.loads)
    others = asyncio.gather(*(served(catalog, "team/a") for _ in range(20)))
    first.cancel()
    await asyncio.sleep(0)
    engine.open.set()
    assert [await others, engine.loads, loaded(catalog, "team/a").requests] == [
        ["weights"] * 20,
        1,
        0,
    ]


async def test_a_name_is_served_as_soon_as_its_folder_is_right(make, served, tmp_path):
    catalog = make(sources=[tmp_path])
    write_adapter(tmp_path / "sql-v1")
    with pytest.raises(NotFoundError, match="Did you mean 'sql-v1'"):
        await names(catalog).acquire("sql-v2")
    write_adapter(tmp_path / "sql-v2", "bad")
    with pytest.raises(AdapterError):
        await names(catalog).acquire("sql-v2")
    assert (await errors(catalog)) == {"sql-v2": "The tensors are cut off."}
    write_adapter(tmp_path / "sql-v2", "good")
    assert [await served(catalog, "sql-v2"), (await errors(catalog))] == ["good", {}]


async def test_nothing_outside_the_sources_is_served(make, engine, served, tmp_path):
    root, outside = tmp_path / "root", write_adapter(tmp_path / "root-private", "private")
    write_adapter(root / "ok")
    (root / "alias").symlink_to("ok")
    (root / "link").symlink_to(outside)
    (write_adapter(root / "file") / "tokenizer.json").symlink_to(outside / "adapter_config.json")
    catalog = make(sources=[root])
    for name in [
        "../root-private",
        str(outside),
        "ok/../../root-private",
        "link",
        ".",
        "ok/",
        "ok\0",
        "~",
    ]:
        with pytest.raises(NotFoundError):
            await names(catalog).acquire(name)
    with pytest.raises(RequestError, match=r"tokenizer\.json.*leaves the adapter sources"):
        await names(catalog).acquire("file")
    for spec in [
        outside,
        root / "link",
        root / "file",
        root / "../root-private",
        "/missing",
        "org/name",
        "s3://b/a",
    ]:
        with pytest.raises(RequestError, match="adapter sources"):
            await names(catalog).load("x", spec, confined=True)
    assert engine.loads == 0
    await names(catalog).load("inside", root / "ok", confined=True)
    await names(catalog).load("at-start", outside)
    assert [await served(catalog, name) for name in ["alias", "at-start"]] == ["weights", "private"]


async def test_a_missing_folder_in_a_source_is_not_looked_for_on_the_hub(
    make, tmp_path, monkeypatch
):
    write_adapter(tmp_path / "adapters/sql")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("manylora.sources.fetch.HubTree.__init__", None)
    catalog = make(sources=["adapters"])
    await names(catalog).load("sql", "adapters/sql", confined=True)
    with pytest.raises(NotFoundError, match="no folder 'adapters/typo'"):
        await names(catalog).load("typo", "adapters/typo", confined=True)


def test_a_missing_source_fails_at_start(make, tmp_path):
    with pytest.raises(ConfigError, match="not a folder"):
        make(sources=[tmp_path / "typo"])


async def test_a_path_is_never_answered_with_other_weights(make, served, tmp_path):
    catalog = make()
    await names(catalog).load("a", write_adapter(tmp_path / "named", "named"))
    assert await served(catalog, "a", write_adapter(tmp_path / "x", "one")) == "one"
    assert await served(catalog, "a", write_adapter(tmp_path / "y", "two")) == "two"
    file = tmp_path / "x" / "adapter_model.safetensors"
    before = file.stat()
    file.write_text("ONE")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [await served(catalog, "a", tmp_path / "x"), await served(catalog, "a")] == [
        "ONE",
        "named",
    ]
    shutil.rmtree(tmp_path / "x")
    with pytest.raises(NotFoundError):
        await catalog.paths.acquire("a", tmp_path / "x")


async def test_an_unchanged_path_is_hashed_once(make, served, tmp_path, monkeypatch):
    survey, hashed = versions.survey, []
    monkeypatch.setattr(versions, "survey", lambda *args: hashed.append(args) or survey(*args))
    catalog, folder = make(), write_adapter(tmp_path)
    await asyncio.gather(*(served(catalog, "a", folder) for _ in range(50)))
    await served(catalog, "a", folder)
    assert len(hashed) == 1


async def test_old_paths_are_forgotten_but_not_pinned_ones(
    make, engine, served, tmp_path, monkeypatch
):
    monkeypatch.setattr(paths, "_MAX_PATHS", 3)
    catalog = make()
    folders = [write_adapter(tmp_path / step, step) for step in "012345"]
    await served(catalog, "policy", folders[0], lora_id=1)
    await catalog.paths.pin_id(1)
    for folder in folders[1:]:
        await served(catalog, "policy", folder)
    assert engine.held() == ["0", "4", "5"]


async def test_ids_are_forgotten_with_their_paths_and_do_not_pile_up(
    make, served, tmp_path, monkeypatch
):
    monkeypatch.setattr(paths, "_MAX_PATHS", 3)
    monkeypatch.setattr(paths, "_MAX_IDS", 2)
    catalog = make()
    for step in range(6):
        await served(
            catalog, "policy", write_adapter(tmp_path / str(step), str(step)), lora_id=1 + step // 2
        )
    assert catalog.paths.ids() == {2, 3}
    await catalog.paths.pin_id(2)
    for step in range(10, 20):
        await served(catalog, "policy", tmp_path / "5", lora_id=step)
    assert catalog.paths.ids() == {2, 3, 18, 19}
    assert await catalog.paths.unload_id(18) and catalog.paths.find("policy", tmp_path / "5")
    assert await catalog.paths.unload_id(19) and not await catalog.paths.unload_id(19)
    assert not catalog.paths.find("policy", tmp_path / "5")


async def test_text_settings_come_from_the_hashed_bytes_and_without_the_weights(make, tmp_path):
    (write_adapter(tmp_path) / "chat_template.jinja").write_text("own")
    files = (await make(prepare=lambda ref, files: files).paths.acquire("a", tmp_path)).text
    assert (
        files.keys() == {"adapter_config.json", "chat_template.jinja"}
        and files["chat_template.jinja"] == b"own"
    )


async def test_files_written_during_a_load_are_refused(make, engine, tmp_path):
    catalog = make(prepare=lambda ref, files: write_adapter(tmp_path, "later"))
    with pytest.raises(AdapterError, match="changed while they were read"):
        await names(catalog).load("a", write_adapter(tmp_path))
    assert engine.loads == 0


async def test_an_s3_path_is_looked_at_again_on_refresh(make, served, s3, tmp_path):
    catalog, url = make(), s3.upload(write_adapter(tmp_path, "old"), "a")
    assert await served(catalog, "a", url) == "old"
    s3.put("a/adapter_model.safetensors", b"new")
    assert await served(catalog, "a", url, refresh=True) == "new"


async def test_the_disk_tier_evicts_cold_adapters_and_fetches_them_again(
    make, served, s3, tmp_path
):
    for name in "abc":
        s3.upload(write_adapter(tmp_path / name, name * 98), f"fleet/{name}")
    catalog = make(sources=[s3.url("fleet")], cache=DiskCache(tmp_path / "cache", max_bytes=100))
    with pytest.raises(RequestError, match="outside"):
        await names(catalog).load("x", s3.url("fleet-private/a"), confined=True)
    with pytest.raises(NotFoundError):
        await names(catalog).acquire("d")

    def on_disk():
        return sorted(
            file.read_text()[0] for file in (tmp_path / "cache").rglob("adapter_model.safetensors")
        )

    async def cool(*names):
        for name in names:
            catalog.on_tier(TierChanged(loaded(catalog, name).adapter.ref.digest, "disk"))
        await until(lambda: not list((tmp_path / "cache").glob("v1/users/*/holds/*")))

    running = await names(catalog).acquire("a")
    catalog.on_tier(TierChanged(running.adapter.ref.digest, "disk"))
    await served(catalog, "b")
    assert on_disk() == ["a", "b"]
    running.release()
    await cool("b")
    await served(catalog, "c")
    assert on_disk() == ["c"]
    await cool("c")
    assert [await served(catalog, "a"), on_disk()] == ["a" * 98, ["a"]]
    s3.put("fleet/b/adapter_model.safetensors", b"other")
    s3.delete("fleet/c/")
    assert await served(catalog, "b") == "other"
    with pytest.raises(NotFoundError):
        await names(catalog).acquire("c")


async def test_a_stalled_folder_does_not_hold_up_the_others(make, tmp_path, monkeypatch):
    catalog, folders = (
        make(),
        {name: write_adapter(tmp_path / name) for name in ("stalled", "fine")},
    )
    for name, folder in folders.items():
        (await catalog.paths.acquire(name, folder)).release()
    stalling, mounted, stamp = threading.Event(), threading.Event(), identity.stamp

    def slow_stamp(folder):
        if folder.name == "stalled":
            stalling.set()
            mounted.wait(30)
        return stamp(folder)

    monkeypatch.setattr("manylora.catalog.origins.stamp", slow_stamp)
    stalled = asyncio.create_task(catalog.paths.acquire("stalled", folders["stalled"]))
    await asyncio.to_thread(stalling.wait)
    assert (await catalog.paths.acquire("fine", folders["fine"])).adapter.ref.name == "fine"
    assert not stalled.done()
    mounted.set()
    assert (await stalled).adapter.ref.name == "stalled"


async def test_only_the_engine_hashes_weights_that_it_can_keep(make, engine, tmp_path, monkeypatch):
    small, large = (
        write_adapter(tmp_path / "small", "small"),
        write_adapter(tmp_path / "large", "large" * 1000),
    )
    digests, hashed, hash_pieces = (
        [identify("", each).digest for each in (small, large)],
        [],
        identity.hash_pieces,
    )
    monkeypatch.setattr(
        identity, "hash_pieces", lambda pieces: hashed.append(1) or hash_pieces(pieces)
    )
    (catalog := make()).hash_in_engine(engine.read_ahead, 1000)
    assert (await names(catalog).load("small", small)).adapter.ref.digest == digests[
        0
    ] and not hashed
    assert (await names(catalog).load("large", large)).adapter.ref.digest == digests[1] and hashed
    with pytest.raises(AdapterError, match="cut off"):
        await names(catalog).load("bad", write_adapter(tmp_path / "bad", "bad"))


@pytest.mark.parametrize("weights", ["half", "bad"])
async def test_a_save_that_goes_on_during_a_read_ahead_is_refused_and_dropped(
    make, engine, tmp_path, weights
):
    async def overtaken(name, folder):
        try:
            return await engine.read_ahead(name, folder)
        finally:
            write_adapter(tmp_path, "the whole")

    (catalog := make()).hash_in_engine(overtaken, 1000)
    with pytest.raises(FilesGoneError, match="changed while they were read"):
        await names(catalog).load("a", write_adapter(tmp_path, weights))
    assert not engine.held()
