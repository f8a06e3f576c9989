"""Stores that fail, folders that are half written, and files that are deleted."""

import asyncio
import errno
import shutil
import socket

import pytest

from manylora.errors import AdapterError, NotFoundError, UnavailableError
from manylora.http.errors import status_of
from manylora.protocol import TierChanged
from manylora.sources import DiskCache, identify, read_adapter
from manylora.sources import s3 as s3_module
from manylora.tenancy.caller import OPERATOR, Caller
from tests.catalog import test_catalog
from tests.support.catalogs import errors, names
from tests.support.folders import write_adapter
from tests.support.replicas import eventually

engine, make = test_catalog.engine, test_catalog.make


@pytest.fixture
def silent_s3(s3_server, monkeypatch):
    """It takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield


async def digest_of(catalog, name, path=None):
    version = await (catalog.paths.acquire(name, path) if path else names(catalog).acquire(name))
    version.release()
    return version.digest


async def test_a_silent_store_holds_up_no_local_adapter_and_no_stop(make, silent_s3, tmp_path):
    write_adapter(tmp_path / "local")
    catalog = make(sources=[tmp_path, "s3://bucket/adapters"])
    cold = [asyncio.create_task(names(catalog).acquire(f"cold-{number}")) for number in range(100)]
    await eventually(lambda: len(catalog._store.threads._downloads._unfinished) == 100)
    assert await digest_of(catalog, "local") == identify("", tmp_path / "local").digest
    assert not any(task.done() for task in cold)
    catalog.fail_downloads(UnavailableError("stopping"))
    assert {str(error) for error in await asyncio.gather(*cold, return_exceptions=True)} == {
        "stopping"
    }


async def test_a_queue_of_loads_does_not_wait_out_a_silence_one_by_one(
    make, silent_s3, monkeypatch
):
    for name, value in {"_SILENT_SECONDS": 0.2, "_ATTEMPTS": 1, "_PAUSE_SECONDS": 600}.items():
        monkeypatch.setattr(s3_module, name, value)
    catalog = make(sources=["s3://bucket/adapters"])
    refusals = await asyncio.gather(
        *(names(catalog).acquire(f"cold-{n}") for n in range(100)), return_exceptions=True
    )
    assert {(status_of(error), "silent" in str(error)) for error in refusals} == {(503, True)}
    assert sum(error.__cause__ is not None for error in refusals) <= 16


async def test_outages_are_worth_a_retry_and_name_their_cause(make, s3, tmp_path, monkeypatch):
    async def refusal(catalog):
        with pytest.raises(UnavailableError) as raised:
            await names(catalog).acquire("a")
        assert (status_of(raised.value), (await errors(catalog))) == (503, {"a": str(raised.value)})
        assert catalog.failures.visible_to(OPERATOR)["a"].may_pass
        return str(raised.value)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    s3.upload(write_adapter(tmp_path / "a"), "adapters/a")
    assert "bucket of s3://mistyped/adapters/a does not exist" in await refusal(
        make(sources=["s3://mistyped/adapters"])
    )
    catalog = make(sources=[s3.url("adapters")], cache=DiskCache(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        assert "No space left" in await refusal(catalog)
    assert await digest_of(catalog, "a") == identify("", tmp_path / "a").digest
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr(s3_module, "_ATTEMPTS", 1)
        assert "connection failed" in await refusal(make(sources=[s3.url("adapters")]))


def test_files_that_are_gone_are_worth_a_retry_elsewhere(tmp_path):
    ref = identify("a", write_adapter(tmp_path / "a"))
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(AdapterError, match="vanished") as raised:
        read_adapter(ref)
    assert status_of(raised.value) == 503


async def test_kept_files_outlive_their_folder_and_the_caches_budget(make, tmp_path):
    catalog = make(keep_files=True, cache=DiskCache(tmp_path / "cache", max_bytes=0))
    named = await names(catalog).load("named", write_adapter(tmp_path / "1", "one"))
    by_path = await digest_of(catalog, "label", write_adapter(tmp_path / "2", "two"))
    for digest in named.adapter.ref.digest, by_path:
        catalog.on_tier(TierChanged(digest, "disk"))
    for name in "12":
        shutil.rmtree(tmp_path / name)
    await names(catalog).load("evicts", write_adapter(tmp_path / "3", "three"))
    by_name = await names(catalog).acquire("named")
    labelled = await catalog.paths.acquire("label", tmp_path / "2")
    for version, weights in (by_name, b"one"), (labelled, b"two"):
        assert read_adapter(version.adapter.ref)["adapter_model.safetensors"] == weights
    assert await digest_of(catalog, "label", write_adapter(tmp_path / "2", "new")) != by_path


async def test_a_load_from_a_wrong_path_is_noted_until_it_is_cleared(make, tmp_path, caplog):
    catalog = make()
    with pytest.raises(NotFoundError):
        await names(catalog).load("typo", tmp_path / "nowhere")
    assert "nowhere" in (await errors(catalog))["typo"] and "nowhere" in caplog.text
    names(catalog).clear_errors()
    assert not (await errors(catalog))


async def test_unloading_twice_does_not_suggest_the_same_name(make, tmp_path):
    write_adapter(tmp_path / "sql")
    with pytest.raises(NotFoundError, match="nothing to unload") as raised:
        await names(make(sources=[tmp_path])).unload("sql")
    assert "Did you mean" not in str(raised.value)


async def test_a_tenants_load_waits_for_few_of_anothers(make, engine, tmp_path):
    catalog, folder = make(), write_adapter(tmp_path / "a")
    engine.open.clear()
    hog, quiet = (catalog.view(Caller(tenant=name, rights=None)) for name in ("hog", "quiet"))
    loads = [asyncio.create_task(hog.load(f"hog-{number}", folder)) for number in range(20)]
    loads.append(asyncio.create_task(quiet.load("quiet", folder)))
    await eventually(lambda: sum(each.loading for each in catalog._store._weights.values()) == 21)
    assert engine.loads == 4 + 1
    engine.open.set()
    await asyncio.gather(*loads)
