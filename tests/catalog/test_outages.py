"""Stores that fail, folders that are half written, and files that are deleted."""

import asyncio
import errno
import shutil
import socket
import time
from types import SimpleNamespace

import pytest

from manylora.catalog import rechecks
from manylora.errors import AdapterError, NotFoundError, UnavailableError
from manylora.http.errors import status_of
from manylora.protocol import TierChanged
from manylora.sources import DiskCache, identify, read_adapter
from manylora.sources import s3 as s3_module
from manylora.tenancy.caller import Caller, acting_for
from tests.catalog import test_catalog
from tests.support.folders import write, write_adapter
from tests.support.replicas import eventually

engine, make = test_catalog.engine, test_catalog.make


@pytest.fixture
def silent_s3(s3_server, monkeypatch):
    """It takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield


async def digest_of(catalog, *key):
    version = await catalog.acquire(*key)
    version.release()
    return version.adapter.ref.digest


async def test_a_silent_store_holds_up_no_local_adapter_and_no_stop(make, silent_s3, tmp_path):
    write_adapter(tmp_path / "local")
    catalog = make(sources=[tmp_path, "s3://bucket/adapters"])
    cold = [asyncio.create_task(catalog.acquire(f"cold-{number}")) for number in range(100)]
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
    errors = await asyncio.gather(
        *(catalog.acquire(f"cold-{n}") for n in range(100)), return_exceptions=True
    )
    assert {(status_of(error), "silent" in str(error)) for error in errors} == {(503, True)}
    assert sum(error.__cause__ is not None for error in errors) <= 16


async def test_outages_are_worth_a_retry_and_name_their_cause(make, s3, tmp_path, monkeypatch):
    async def refusal(catalog):
        with pytest.raises(UnavailableError) as raised:
            await catalog.acquire("a")
        assert (status_of(raised.value), catalog.failures()) == (503, {"a": str(raised.value)})
        assert catalog.failure_may_pass("a")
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


@pytest.mark.parametrize("keep_files", [False, True])
async def test_a_checkpoint_read_in_mid_save_ends_up_as_the_finished_folder(
    make, tmp_path, monkeypatch, keep_files
):
    folder = write_adapter(tmp_path / "source/step-1")
    catalog = make(
        sources=[folder.parent], keep_files=keep_files, cache=DiskCache(tmp_path / "cache")
    )
    seen = {await digest_of(catalog, "step-1")}
    monkeypatch.setattr(rechecks, "SAVE_SECONDS", 0)  # however late the next request is
    for template in "{{ mess", "{{ messages }}":
        write(folder, {"chat_template.jinja": template})
        seen.add(finished := await digest_of(catalog, "step-1"))
        assert finished == identify("", folder).digest
    write_adapter(folder, "other weights", {"tokenizer.json": "{}"})
    assert (await digest_of(catalog, "step-1"), len(seen)) == (finished, 3)


async def test_so_does_one_read_in_mid_upload(make, s3, tmp_path):
    s3.upload(folder := write_adapter(tmp_path / "a"), "adapters/a")
    catalog = make(sources=[s3.url("adapters")], cache=DiskCache(tmp_path / "cache"))
    await digest_of(catalog, "a")
    s3.upload(write(folder, {"chat_template.jinja": "{{ messages }}"}), "adapters/a")

    async def is_finished():
        return await digest_of(catalog, "a") == identify("", folder).digest

    await eventually(is_finished)


async def test_requests_share_a_look_at_a_checkpoint_that_has_gone_quiet(
    make, tmp_path, monkeypatch
):
    folder = write_adapter(tmp_path / "source/step-1")
    catalog, clock = (
        make(sources=[folder.parent]),
        SimpleNamespace(time=lambda: time.time() + 31, monotonic=lambda: 0),
    )
    monkeypatch.setattr(rechecks, "time", clock)
    unfinished = [await digest_of(catalog, "step-1") for _ in range(2)][-1]
    write(folder, {"chat_template.jinja": "{{ messages }}"})
    assert await digest_of(catalog, "step-1") == unfinished
    clock.monotonic = lambda: 1
    assert await digest_of(catalog, "step-1") == identify("", folder).digest != unfinished


async def test_kept_files_outlive_their_folder_and_the_caches_budget(make, tmp_path):
    catalog = make(keep_files=True, cache=DiskCache(tmp_path / "cache", max_bytes=0))
    named = await catalog.load("named", write_adapter(tmp_path / "1", "one"))
    by_path = await digest_of(catalog, "label", write_adapter(tmp_path / "2", "two"))
    for digest in named.adapter.ref.digest, by_path:
        catalog.on_tier(TierChanged(digest, "disk"))
    for name in "12":
        shutil.rmtree(tmp_path / name)
    await catalog.load("evicts", write_adapter(tmp_path / "3", "three"))
    for key, weights in {("named",): b"one", ("label", tmp_path / "2"): b"two"}.items():
        assert (
            read_adapter((await catalog.acquire(*key)).adapter.ref)["adapter_model.safetensors"]
            == weights
        )
    assert await digest_of(catalog, "label", write_adapter(tmp_path / "2", "new")) != by_path


async def test_a_load_from_a_wrong_path_is_noted_until_it_is_cleared(make, tmp_path, caplog):
    catalog = make()
    with pytest.raises(NotFoundError):
        await catalog.load("typo", tmp_path / "nowhere")
    assert "nowhere" in catalog.failures()["typo"] and "nowhere" in caplog.text
    catalog.clear_errors()
    assert not catalog.failures()


async def test_unloading_twice_does_not_suggest_the_same_name(make, tmp_path):
    write_adapter(tmp_path / "sql")
    with pytest.raises(NotFoundError, match="nothing to unload") as raised:
        await make(sources=[tmp_path]).unload("sql")
    assert "Did you mean" not in str(raised.value)


async def test_a_tenants_load_waits_for_few_of_anothers(make, engine, tmp_path):
    catalog, folder = make(), write_adapter(tmp_path / "a")
    engine.open.clear()
    with acting_for(Caller(tenant="hog", rights=None)):
        loads = [asyncio.create_task(catalog.load(f"hog-{number}", folder)) for number in range(20)]
    with acting_for(Caller(tenant="quiet", rights=None)):
        loads.append(asyncio.create_task(catalog.load("quiet", folder)))
    await eventually(lambda: sum(each.loading for each in catalog._store._weights.values()) == 21)
    assert engine.loads == 4 + 1
    engine.open.set()
    await asyncio.gather(*loads)
