"""The coordinator's decisions, on scripted replicas. Nothing here starts Ray."""

import asyncio
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from manylora.config.engine import EngineConfig, PoolConfig
from manylora.engine.channel import open_pool
from manylora.engine.data_parallel import coordinator, pool
from manylora.engine.data_parallel.cluster import choose_bundle
from manylora.engine.data_parallel.dispatcher import _prompt_bytes
from manylora.engine.data_parallel.files import architecture_sources, fingerprint
from manylora.engine.data_parallel.pool import ReplicaPool, _combined
from manylora.errors import AdapterError, ConfigError, EngineDeadError
from manylora.protocol import (
    Abort,
    Adapter,
    AdapterRef,
    DropAdapter,
    ImageSupport,
    LoadAdapter,
    ModelInfo,
    PinAdapter,
    Progress,
    PromptImage,
    Reply,
    Request,
    Sampling,
    Shutdown,
    Stats,
    Submit,
    TierChanged,
    Update,
)

SIZES = {
    "max_model_len": 512,
    "vocab_size": 9,
    "kv_pages": 10,
    "adapter_memory": 100,
    "host_adapter_memory": 0,
}
INFO = ModelInfo(
    architecture="A",
    task="generate",
    device="cpu",
    dtype="float32",
    eos_token_ids=(),
    labels=(),
    **SIZES,
)


def adapter(digest):
    return Adapter(
        ref=AdapterRef(digest, digest, "/front"), nbytes=1, rank=1, targets=(), vocab_size=9
    )


def request(number, digest=None, length=100):
    params = Sampling(max_tokens=10, prompt_logprobs=0)
    return Request(
        id=str(number),
        token_ids=[number] * length,
        params=params,
        adapter=digest and adapter(digest),
    )


class Scripted:
    info, place = INFO, "nowhere"

    def __init__(self, index):
        self.index, self.got, self.news, self.refusal = index, [], asyncio.Queue(), None

    @property
    def requests(self):
        return [
            request
            for command in self.got
            if isinstance(command, Submit)
            for request in command.requests
        ]

    def send(self, command):
        self.got.append(command)

    def drop(self, digest):
        self.send(DropAdapter(digest))

    async def call(self, command, *arguments):
        self.send(command := command(0, *arguments))
        if self.refusal and getattr(command, "pinned", True):
            raise self.refusal
        return (
            replace(adapter(command.ref.digest), ref=command.ref)
            if isinstance(command, LoadAdapter)
            else None
        )

    async def stage(self, ref):
        return replace(ref, path="/worker")

    async def stage_all(self, needs):
        return needs._replace(adapter=needs.adapter and await self.stage(needs.adapter))

    async def events(self):
        while not isinstance(event := await self.news.get(), Exception):
            yield event
        raise event

    async def stop(self):
        pass


class Rig:
    def __init__(self):
        self.replicas, self.events, self.starts_allowed, self.start_error = (
            {},
            [],
            asyncio.Semaphore(2),
            None,
        )
        self.pool = ReplicaPool(self._start, 2, 0, self.events.append)
        self.running = asyncio.create_task(self.pool.run(lambda _: None))

    async def _start(self, index):
        if self.start_error:
            raise self.start_error
        await self.starts_allowed.acquire()
        self.replicas[index] = Scripted(index)
        return self.replicas[index]

    async def settle(self):
        for _ in range(30):
            await asyncio.sleep(0)

    async def send(self, *commands):
        for command in commands:
            self.pool.send(command)
        await self.settle()

    async def say(self, replica, event):
        replica.news.put_nowait(Progress([event], Stats()) if isinstance(event, Update) else event)
        await self.settle()

    async def lose(self, replica, restart=False):
        if restart:
            self.starts_allowed.release()
        await self.say(replica, EngineDeadError("it was killed"))

    def holder(self):
        [replica] = [replica for replica in self.replicas.values() if replica.requests]
        return replica

    @property
    def updates(self):
        return [
            update
            for event in self.events
            if isinstance(event, Progress)
            for update in event.updates
        ]


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: 0))
    await (rig := Rig()).settle()
    yield rig
    rig.pool.send(Shutdown())
    await asyncio.wait([rig.running])


def test_a_prefix_goes_by_its_images_pixels_and_the_smallest_card_bounds_them():
    def with_image(identity):
        image = PromptImage(identity=identity, ranges=((2, 90),), arrays={})
        return _prompt_bytes(replace(request(7), images=[image]))

    assert with_image(b"one!") == with_image(b"one!") != with_image(b"two!")
    supports = [ImageSupport(model_type="m", token_id=1, max_tokens=most) for most in (900, 300)]
    assert _combined([replace(INFO, images=each) for each in supports]).images.max_tokens == 300


async def test_light_adapters_stay_on_one_replica_and_tokens_balance(rig):
    await rig.send(Submit([request(n, f"d{n % 40}", 20) for n in range(120)]))
    digests = [
        {each.adapter.ref.digest for each in replica.requests} for replica in rig.replicas.values()
    ]
    assert all(digests) and not digests[0] & digests[1]
    await rig.send(Submit([request(n, "hot", 400 if n % 2 else 10) for n in range(120, 320)]))
    loads = [
        sum(len(each.token_ids) + 10 for each in replica.requests)
        for replica in rig.replicas.values()
    ]
    assert max(loads) < 1.1 * min(loads)


@pytest.mark.parametrize(("asked", "answered"), [("d", None), ("d", "other"), (None, "d")])
async def test_an_answer_from_the_wrong_weights_is_discarded(rig, asked, answered):
    await rig.send(Submit([request(0, asked)]))
    await rig.say(rig.holder(), Update("0", answered, [5]))
    await rig.say(rig.holder(), Update("0", answered, [6], "length"))
    [update] = rig.updates
    assert (update.token_ids, update.finish_reason) == ([], "error") and isinstance(
        update.error, AdapterError
    )
    assert rig.holder().got[-1] == Abort(["0"])


async def test_a_stream_goes_on_from_its_last_token_with_the_same_seed(rig):
    await rig.send(Submit([request(0, "d", 3)]))
    await rig.say(first := rig.holder(), Update("0", "d", [5, 6]))
    await rig.lose(first)
    [begun], [resumed] = first.requests, rig.replicas[1 - first.index].requests
    assert (resumed.token_ids, resumed.generated, resumed.adapter.ref.path) == (
        [0, 0, 0, 5, 6],
        2,
        "/worker",
    )
    assert (
        resumed.params == replace(begun.params, prompt_logprobs=None)
        and begun.params.seed is not None
    )


async def test_a_request_that_outlives_three_replicas_fails(rig):
    await rig.send(Submit([request(0)]))
    for _ in range(3):
        assert not rig.updates
        await rig.lose(rig.holder(), restart=True)
    [update] = rig.updates
    assert isinstance(update.error, EngineDeadError) and "it was killed" in str(update.error)
    assert not rig.running.done()


async def test_work_waits_for_a_restart_and_can_be_aborted_meanwhile(rig):
    await rig.send(
        PinAdapter(1, adapter("kept")), PinAdapter(2, adapter("gone")), DropAdapter("gone")
    )
    await rig.send(Submit([request(0)]), Abort(["0"]), Submit([request(1)]))
    for replica in list(rig.replicas.values()):
        await rig.lose(replica)
    await rig.send(
        Submit([request(2)]), Abort(["2", "2", "unknown"]), LoadAdapter(3, adapter("new").ref)
    )
    assert [(update.request_id, update.finish_reason) for update in rig.updates] == [
        ("0", "abort"),
        ("2", "abort"),
    ]
    rig.starts_allowed.release()
    await rig.settle()
    assert [each.id for each in rig.replicas[0].requests] == ["1"]
    assert [
        each.adapter.ref.digest for each in rig.replicas[0].got if isinstance(each, PinAdapter)
    ] == ["kept"]
    assert Reply(3, adapter("new")) in rig.events


async def test_the_fleet_stops_when_no_replica_starts_again(rig):
    rig.start_error = ConfigError("the GPU is full")
    for replica in rig.replicas.values():
        await rig.lose(replica)
    with pytest.raises(EngineDeadError, match="none starts again: the GPU is full"):
        await rig.running


async def test_one_refusal_refuses_a_load_and_undoes_a_pin(rig):
    rig.replicas[1].refusal = error = AdapterError("too large")
    await rig.send(LoadAdapter(1, adapter("d").ref), PinAdapter(2, adapter("d")))
    await rig.settle()
    assert rig.events == [Reply(1, error=error), Reply(2, error=error)]
    assert [command.pinned for command in rig.replicas[0].got[1:]] == [True, False]


async def test_a_silent_replica_shows_although_another_reports(rig):
    hung, working = rig.replicas.values()
    pool.time.monotonic = lambda: 9
    await rig.say(working, Progress([], Stats()))
    assert rig.events[-1].stats.silent_seconds == 9
    await rig.lose(hung)
    assert rig.events[-1].stats.silent_seconds == 0


async def test_tiers_and_stats_are_the_whole_fleets(rig):
    first, second = rig.replicas.values()
    for replica, tier in (first, "device"), (second, "host"):
        await rig.say(replica, TierChanged("d", tier))
        await rig.say(replica, Progress([], Stats(running=2, kv_usage=0.5, steps=10)))
    assert rig.events[-2:] == [
        TierChanged("d", "device"),
        Progress([], Stats(running=4, kv_usage=0.5, steps=20)),
    ]
    await rig.lose(first)
    assert rig.events[-2:] == [
        TierChanged("d", "host"),
        Progress([], Stats(running=2, kv_usage=0.5, steps=20)),
    ]
    assert rig.pool.info == replace(INFO, kv_pages=20, adapter_memory=200)


@pytest.mark.parametrize(
    ("settings", "nodes", "outcome"),
    [
        ({"tensor_parallel_size": 2}, [{"CPU": 16, "GPU": 8}], {"GPU": 2, "CPU": 0}),
        ({"device": "cpu"}, [{"CPU": 18, "GPU": 8}], {"CPU": 4}),
        ({}, [{"CPU": 2}], {"CPU": 0.5}),
        ({}, [{}, {"CPU": 8}, {"CPU": 64}], {"CPU": 4}),
        ({"device": "cuda", "address": "head:6379"}, [{"CPU": 2}], {"GPU": 1, "CPU": 0}),
        ({}, [{"CPU": 8, "GPU": 2}], "4 replicas need 4 GPUs, 1 each, but this machine has 2"),
        ({"device": "cuda:1"}, [{"CPU": 8, "GPU": 8}], "Ray chooses the replicas' devices"),
    ],
)
def test_what_a_replica_takes(settings, nodes, outcome, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    arguments = PoolConfig(**{"model": "m", "size": 4, "address": None} | settings), nodes, 0
    if isinstance(outcome, dict):
        assert choose_bundle(*arguments) == outcome
    else:
        with pytest.raises(ConfigError, match=outcome):
            choose_bundle(*arguments)


def test_the_settings_of_a_local_ray(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RAY_USAGE_STATS_ENABLED": "1"})
    with coordinator._offline():
        assert Path(os.environ["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"
        assert (
            os.environ["RAY_USAGE_STATS_ENABLED"]
            == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
            == "0"
        )


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[ray\]'"):
        open_pool(EngineConfig(model="m"), print, size=2)


def test_other_weights_at_the_same_path_are_told_apart(tmp_path):
    marks = []
    for content in b"a" * 10**6, b"a" * 10**6, b"a" * 500_000 + b"b" * 500_000:
        (tmp_path / "weights").write_bytes(content)
        marks.append(fingerprint(tmp_path, ["weights"]))
    assert marks[0] == marks[1] != marks[2] and fingerprint(tmp_path, ["missing"]) is None


def test_an_architecture_travels_with_its_package(tmp_path, monkeypatch):
    (tmp_path / "house" / "models").mkdir(parents=True)
    for name in "house/__init__.py", "house/models/big.py", "house/data.bin", "other.py":
        (tmp_path / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    architectures = {
        "A": "house.models.big:Big",
        "B": "manylora.models:Llama",
        "C": "not_installed:C",
    }
    assert architecture_sources(architectures).keys() == {
        "house/__init__.py",
        "house/models/big.py",
    }
