"""Adapters that another process reads are the same bytes, refusals included, and its death loses
nothing.
"""

import contextlib
import os
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from manylora import AdapterError
from manylora.config.engine import EngineConfig
from manylora.errors import FilesGoneError, UnavailableError
from manylora.models.loading.spec import read_model_spec
from manylora.protocol import AdapterRef
from manylora.runner.adapters import reader_process
from manylora.runner.adapters.reader import Reader
from manylora.runner.adapters.reader_process import ReaderProcess
from manylora.runner.backends.cpu import CpuBackend
from manylora.sources import identify
from manylora.weights.checkpoint import FileCheckpoint
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Ranks
from tests.support.adapter_kinds import FEATURES, build, prompt_for
from tests.support.engine import Driver
from tests.support.families import build_case
from tests.support.tiny import reference_model


def make_reader(folder):
    model_spec = read_model_spec(EngineConfig(model=str(folder)))
    sites, base = model_spec.survey(FileCheckpoint(folder, model_spec.model.rename))
    sites.load(
        LoadContext(
            torch.device("cpu"),
            torch.bfloat16,
            Ranks(1, 2),
            model_spec.max_model_len,
            CpuBackend.matmul,
        )
    )
    return Reader(base, sites, torch.bfloat16, 2**30, None)


def assert_same(ours, expected):
    assert ours.adapter == expected.adapter
    assert (ours.layout.table == expected.layout.table).all()
    assert ours.buffer.dtype == expected.buffer.dtype
    assert torch.equal(ours.buffer.view(torch.uint8), expected.buffer.view(torch.uint8))


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 30
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True


def ask(reader, ref, threads):
    """As a worker answers, but on a thread."""
    child = object.__new__(reader_process._Child)
    child._doorbell, doorbell = socket.socketpair()
    worker = threading.Thread(
        target=lambda: reader_process._read(reader, socket.recv_fds(doorbell, 1, 9)[1])
    )
    worker.start()
    with child._doorbell, doorbell, ThreadPoolExecutor(threads) as receivers:
        try:
            return child.ask(ref, threads, reader, receivers)
        finally:
            worker.join()


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_number_of_threads_and_lanes_give_the_same_bytes(
    tiny_llama, tiny_adapters, monkeypatch, threads
):
    reader, ref = make_reader(tiny_llama), identify("a", tiny_adapters["a"])
    expected = reader.read(ref)
    monkeypatch.setattr("manylora.runner.adapters.reader.BYTES_PER_THREAD", 100)
    monkeypatch.setattr("manylora.kernels.table._RUN_BYTES", 3000)
    assert_same(ask(reader, ref, threads), expected)
    assert_same(ask(reader, replace(ref, digest=""), threads), expected)


def test_what_was_sent_is_refused_if_packing_or_the_digest_fails(
    tiny_llama, tiny_adapters, monkeypatch
):
    reader, ref = make_reader(tiny_llama), identify("a", tiny_adapters["a"])
    monkeypatch.setattr("manylora.kernels.table._RUN_BYTES", 3000)
    with pytest.raises(FilesGoneError, match="have changed"):
        ask(reader, replace(ref, digest="0" * 64), 2)
    monkeypatch.setattr("manylora.kernels.table._copy_all", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ask(reader, ref, 2)


def test_files_that_were_just_hashed_are_trusted_for_one_load_only(
    tiny_llama, tiny_adapters, tmp_path
):
    folder = shutil.copytree(tiny_adapters["a"], tmp_path / "a")
    ref = replace(identify("a", folder), is_just_hashed=True)
    with open(folder / "adapter_config.json", "a") as config:
        config.write("\n")
    with Driver(tiny_llama, device="cpu") as driver:
        adapter = driver.engine._runner.read(ref).result()
    assert adapter.ref == ref
    with pytest.raises(FilesGoneError, match="have changed"):
        make_reader(tiny_llama).read(adapter.ref)


def test_reads_begin_in_order_as_their_files_fit():
    traffic, begun = reader_process._Traffic(10), []

    def read(size):
        with traffic.entered(size):
            begun.append(size)

    large, small = (threading.Thread(target=read, args=[size]) for size in (11, 1))
    with traffic.entered(6), traffic.entered(3) as count:
        large.start()
        while not traffic._door.locked():
            time.sleep(0.001)
        small.start()
        small.join(0.02)
        assert count == 2 and not begun
    large.join()
    small.join()
    assert begun == [11, 1]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "850000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"}, 4),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(reader_process, "_CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert reader_process._usable_cores() == cores


def test_an_adapter_that_kills_its_worker_fails_no_other_read(monkeypatch):
    names = ["fatal", "a", "b", "c"]
    together, children = threading.Barrier(len(names)), []

    class Child:
        process, workers = SimpleNamespace(pid=os.getpid(), wait=lambda *_: -signal.SIGKILL), []
        set_up = problem = close = lambda *_: None

        def __init__(self):
            self.died = threading.Event()
            children.append(self)

        def ask(self, ref, *_):
            if self is children[0]:
                together.wait(30)
            if ref.name == "fatal":
                self.died.set()
            if self.died.wait(30 if self is children[0] else 0.02):
                raise EOFError
            return ref.name

    monkeypatch.setattr(reader_process, "_Child", Child)
    (process := ReaderProcess()).adopt(SimpleNamespace(without_device=object))
    with ThreadPoolExecutor(len(names)) as pool:
        fatal, *others = [
            pool.submit(process.read, AdapterRef(name, "", "missing")) for name in names
        ]
    assert [read.result() for read in others] == names[1:]
    with pytest.raises(UnavailableError, match=r"'fatal' was killed.*twice"):
        fatal.result()


def test_the_process_reads_like_a_thread_and_is_started_again(
    tiny_llama, tmp_path, monkeypatch, caplog
):
    reader = make_reader(tiny_llama)
    process = ReaderProcess(hang_timeout=1)
    process.adopt(reader)
    try:
        refs = [
            identify(name, build(name, tiny_llama, tmp_path / name).folder) for name in FEATURES
        ]
        expected = list(map(reader.read, refs))
        damaged = shutil.copytree(refs[0].path, tmp_path / "damaged") / "adapter_model.safetensors"
        damaged.write_bytes(damaged.read_bytes()[:-9])
        assert process.wait_ready()
        with monkeypatch.context() as patch:
            patch.setattr(reader, "read", None)
            for ref, packed in zip(refs, expected, strict=True):
                assert_same(process.read(ref), packed)
            with pytest.raises(AdapterError, match="cut off") as refusal:
                process.read(identify("damaged", damaged.parent))
            assert refusal.value.problems
            first, workers = (
                process._child.process,
                list(map(psutil.Process, process._child.workers)),
            )
            for worker in workers:
                worker.suspend()
            assert_same(process.read(refs[0]), expected[0])
            assert first.poll() == -signal.SIGKILL
            assert "Starting another" in caplog.text
            assert all(map(has_ended, workers))
            second, (worker, *others) = (
                process._child.process,
                map(psutil.Process, process._child.workers),
            )
            worker.terminate()
            assert second.wait() == -signal.SIGTERM and all(map(has_ended, others))
    finally:
        process.close()


def test_a_model_that_cannot_be_copied_is_read_on_the_thread(tiny_llama, tiny_adapters, caplog):
    reader, ref = make_reader(tiny_llama), identify("a", tiny_adapters["a"])
    reader.lock = threading.Lock()
    process = ReaderProcess()
    process.adopt(reader)
    assert not process.wait_ready()
    assert_same(process.read(ref), reader.read(ref))
    process.close()
    assert caplog.text.count("may delay streams") == 1 and "cannot pickle" in caplog.text


def test_a_start_that_fails_early_ends_the_process():
    process = ReaderProcess()
    child = process._child.process
    process.close()
    assert child.poll() is not None


@pytest.mark.gpu
def test_an_online_engine_serves_what_the_process_read(tiny_llama, tmp_path, monkeypatch):
    built, prompt = build("dora-vocabulary", tiny_llama, tmp_path / "dora"), prompt_for(259)
    with Driver(
        tiny_llama, online=True, dtype="float32", kv_cache_memory_bytes=2**24, adapter_memory=2**24
    ) as driver:
        monkeypatch.setattr(Reader, "read", None)
        [answer] = driver.generate([(prompt, driver.load(built.folder))], prompt_logprobs=0)
    assert (
        answer.largest_gap(built.reference) < 0.001 < 0.1 < answer.gap(reference_model(tiny_llama))
    )


def test_a_pooling_models_recipes_reach_the_process(tmp_path, monkeypatch):
    case = build_case("bert", "classify", tmp_path, num_hidden_layers=1)
    monkeypatch.setattr(CpuBackend, "asynchronous", True)  # as on a GPU, which starts the process
    with Driver(case.base, device="cpu", online=True) as driver:
        monkeypatch.setattr(Reader, "read", None)  # so no thread can read in its place
        case.assert_exact(driver)
