"""Names, swaps and tiers through the real front end and engine, with room for 20 adapters."""

import asyncio
import copy
import random
import shutil

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from manylora import AsyncEngineArgs, AsyncLLM, LoRARequest, SamplingParams
from manylora.catalog import source_names
from manylora.errors import AdapterError, GoneError, NotFoundError
from manylora.sources import identify
from manylora.tenancy.caller import OPERATOR
from tests.support.catalogs import errors, listed, loaded, names
from tests.support.engine import Driver
from tests.support.tiny import (
    largest_gap,
    mean_gap,
    reference_logprobs,
    reference_model,
    save_adapter,
)

BUDGET = 20
PROMPT = list(range(40, 90))


class Fleet:
    """Writes adapters of one size, each with its own weights, into the engine's adapter source."""

    def __init__(self, base, root):
        self.base, self.root = base, root
        self.template = save_adapter(base, root / ".template", r=16)
        self._shapes = {
            key: each.shape
            for key, each in load_file(self.template / "adapter_model.safetensors").items()
        }
        self._model = reference_model(base, self.template)

    def write(self, name, seed):
        folder, rng = self.root / name, np.random.default_rng(seed)
        folder.mkdir(exist_ok=True)
        shutil.copy(self.template / "adapter_config.json", folder)
        weights = {
            key: (rng.random(shape, np.float32) - 0.5) * 0.4 for key, shape in self._shapes.items()
        }
        save_file(
            {key: each.astype(np.float16) for key, each in weights.items()},
            folder / "adapter_model.safetensors",
        )
        return folder

    def reference(self, folder):
        model = copy.deepcopy(self._model)
        model.load_adapter(str(folder), "default")
        return model.eval()


@pytest.fixture(scope="module")
def fleet(tiny_llama, tmp_path_factory):
    yield Fleet(tiny_llama, root := tmp_path_factory.mktemp("fleet"))
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def size(fleet):
    with Driver(fleet.base, device="cpu", dtype="float32") as driver:
        return driver.load(fleet.template).nbytes


@pytest.fixture(scope="module")
def shared_engine(fleet, size):
    args = AsyncEngineArgs(
        model=str(fleet.base),
        device="cpu",
        dtype="float32",
        adapter_source=str(fleet.root),
        adapter_memory=BUDGET * size,
        host_adapter_memory=4 * size,
        kv_cache_memory_bytes=2**22,
    )
    with AsyncLLM.from_engine_args(args) as engine:
        yield engine


@pytest.fixture
async def engine(shared_engine, monkeypatch):
    monkeypatch.setattr(source_names, "QUIET_SECONDS", 0)  # the tests ask as soon as they write
    yield shared_engine
    served = names(shared_engine.catalog)
    for status in await listed(served):
        if status.name in served:
            await served.unload(status.name)
    await until(lambda: shared_engine.stats.adapter_bytes == 0)


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.005)


def greedy(max_tokens):
    return SamplingParams(max_tokens=max_tokens, temperature=0, logprobs=0, ignore_eos=True)


async def start(engine, name, max_tokens=4, prompt=PROMPT):
    with await engine.resolve(name, OPERATOR) as model:
        return await engine.submit(model, await model.tokenize([prompt]), greedy(max_tokens))


async def ask(engine, name, max_tokens=4, prompt=PROMPT):
    return (await (await start(engine, name, max_tokens, prompt)).results())[0]


def gap(output, reference, measure=largest_gap):
    [choice] = output.outputs
    ours = [
        position[token].logprob
        for token, position in zip(choice.token_ids, choice.logprobs, strict=True)
    ]
    return measure(
        ours,
        reference_logprobs(reference, output.prompt_token_ids + choice.token_ids)[-len(ours) :],
    )


async def pin(engine, fleet, name, pinned=True):
    await names(engine.catalog).load(name, fleet.root / name, inplace=True, pinned=pinned)


async def crowd_out(engine, fleet):
    """Use enough other adapters to fill both the device and the host."""
    for index in range(BUDGET + 5):
        await names(engine.catalog).load(
            f"crowd-{index}", fleet.write(f"crowd-{index}", 100 + index), inplace=True
        )
    for index in range(BUDGET + 5):
        await ask(engine, f"crowd-{index}", 1)


async def test_a_swap_spares_a_running_request_and_reuses_no_prefix(engine, fleet):
    old = fleet.reference(folder := fleet.write("swapped", 1))
    await names(engine.catalog).load("swapped", folder)
    await ask(engine, "swapped")
    assert (await ask(engine, "swapped")).num_cached_tokens > 0
    fleet.write("swapped", 2)
    running = await start(engine, "swapped", 460)
    await anext(running)
    await names(engine.catalog).load("swapped", folder, inplace=True)
    assert not running.done
    after = await ask(engine, "swapped")
    [before] = await running.results()
    new = fleet.reference(folder)
    assert after.num_cached_tokens == 0
    assert before.adapter_digest != after.adapter_digest == identify("swapped", folder).digest
    assert max(gap(before, old), gap(after, new)) < 1e-3
    assert min(gap(before, new, mean_gap), gap(after, old, mean_gap)) > 0.05


async def test_what_the_engine_read_ahead_is_served_with_no_second_read(engine, fleet, monkeypatch):
    """As on a GPU."""
    digest = identify("ahead", folder := fleet.write("ahead", 5)).digest
    load_adapter, weights = engine._client.load_adapter, folder / "adapter_model.safetensors"

    async def load_without_files(ref):
        weights.write_bytes(weights.read_bytes()[:-9])
        return await load_adapter(ref)

    reference = fleet.reference(folder)
    monkeypatch.setattr(engine._client, "load_adapter", load_without_files)
    engine.catalog.hash_in_engine(engine._client.read_ahead, engine.info.host_adapter_memory)
    try:
        answer = await ask(engine, "ahead")
        with pytest.raises(AdapterError, match="cut off"):
            await names(engine.catalog).load("damaged", folder)
    finally:
        engine.catalog.hash_in_engine(engine._client.read_ahead, 0)
    assert answer.adapter_digest == digest and gap(answer, reference) < 1e-3


async def test_unloading_frees_the_memory_when_the_last_request_ends(engine, fleet, size):
    await names(engine.catalog).load("gone", folder := fleet.write("original", 3))
    running = await start(engine, "gone", 200)
    await anext(running)
    await names(engine.catalog).unload("gone")
    assert engine.stats.adapter_bytes == size
    with pytest.raises(NotFoundError):
        await ask(engine, "gone")
    assert gap((await running.results())[0], fleet.reference(folder)) < 1e-3
    await until(lambda: engine.stats.adapter_bytes == 0)


async def test_after_eviction_changed_or_vanished_files_fail_and_the_rest_go_on(engine, fleet):
    seeds = {"changed": 4, "vanished": 5, "deleted-twin": 6, "intact": 6}
    for name, seed in seeds.items():
        await names(engine.catalog).load(name, fleet.write(name, seed))
        await ask(engine, name)
    await crowd_out(engine, fleet)
    assert {loaded(engine.catalog, name).tier for name in seeds} == {"disk"}
    fleet.write("changed", 7)
    for name in "vanished", "deleted-twin":
        shutil.rmtree(fleet.root / name)
    for name in ["changed", "vanished"] * 2:
        with pytest.raises(GoneError, match=f"'{name}' are nowhere.*{name}"):
            await ask(engine, name)
        assert name in (await errors(engine.catalog))[name]
    await names(engine.catalog).load("changed", fleet.root / "changed", inplace=True)
    for name in ["intact", "changed"]:
        assert gap(await ask(engine, name), fleet.reference(fleet.root / name)) < 1e-3


@pytest.mark.parametrize("is_loaded_by_path", [False, True])
async def test_eviction_does_not_drop_the_only_copy(engine, fleet, is_loaded_by_path):
    reference = fleet.reference(folder := fleet.write("deleted", 9))
    if is_loaded_by_path:
        await names(engine.catalog).load("deleted", folder)
    digest = (await ask(engine, "deleted")).adapter_digest
    shutil.rmtree(folder)
    for _ in range(2):
        await crowd_out(engine, fleet)
        assert loaded(engine.catalog, "deleted").tier == "disk"
        answer = await ask(engine, "deleted")
        assert answer.adapter_digest == digest and gap(answer, reference) < 1e-3


async def test_a_pinned_adapter_outlasts_a_crowd(engine, fleet):
    fleet.write("pinned", 8)
    await pin(engine, fleet, "pinned")
    await crowd_out(engine, fleet)
    assert loaded(engine.catalog, "pinned").tier == "device"
    await pin(engine, fleet, "pinned", pinned=False)
    await crowd_out(engine, fleet)
    assert loaded(engine.catalog, "pinned").tier == "disk"


async def test_a_pin_is_acknowledged_only_once_the_adapter_is_on_the_device(engine, fleet):
    await names(engine.catalog).load("kept", fleet.write("kept", 300))
    await crowd_out(engine, fleet)
    await pin(engine, fleet, "kept")
    assert loaded(engine.catalog, "kept").tier == "device"


async def test_pins_cannot_exceed_the_budget(engine, fleet):
    for index in range(BUDGET + 1):
        fleet.write(f"pin-{index}", 200 + index)
    for index in range(BUDGET):
        await pin(engine, fleet, f"pin-{index}")
    with pytest.raises(AdapterError, match="pin fewer"):
        await pin(engine, fleet, f"pin-{BUDGET}")
    await names(engine.catalog).unload("pin-1")
    await names(engine.catalog).load("pin-0", fleet.root / f"pin-{BUDGET}", inplace=True)
    assert loaded(engine.catalog, "pin-0").pinned
    assert gap(await ask(engine, "pin-0"), fleet.reference(fleet.root / f"pin-{BUDGET}")) < 1e-3


async def test_a_busy_adapter_cannot_starve_a_cold_one(engine, fleet):
    for index, name in enumerate(
        [*(f"pin-{index}" for index in range(BUDGET - 1)), "busy", "cold"]
    ):
        fleet.write(name, 300 + index)
    for index in range(BUDGET - 1):
        await pin(engine, fleet, f"pin-{index}")

    async def keep_busy(max_tokens):
        while True:
            await ask(engine, "busy", max_tokens)

    await ask(engine, "busy")
    # These lengths never end on the same step, so the one place that is left is never free by
    # chance.
    streams = [asyncio.create_task(keep_busy(max_tokens)) for max_tokens in (23, 29, 31, 37)]
    try:
        await until(lambda: engine.stats.running == len(streams))
        first_step = engine.stats.steps
        cold = await asyncio.wait_for(ask(engine, "cold"), 120)
        assert engine.stats.steps - first_step < 1000
        assert not any(stream.done() for stream in streams)
    finally:
        for stream in streams:
            stream.cancel()
        await engine.drain()
    assert gap(cold, fleet.reference(fleet.root / "cold")) < 1e-3


async def test_a_lora_request_follows_the_files_and_not_its_id(engine, fleet):
    async def check(folder):
        request = LoRARequest("policy", 1, str(folder))
        outputs = [
            each
            async for each in engine.generate({"prompt_token_ids": PROMPT}, greedy(4), "", request)
        ]
        assert gap(outputs[-1], fleet.reference(folder)) < 1e-3

    await check(fleet.write("step", 9))
    await check(fleet.write("step", 10))
    await check(fleet.write("next-step", 11))
    await engine.remove_lora(1)


@pytest.mark.slow
async def test_2000_adapters_through_a_budget_of_20(engine, fleet, size):
    tenants = [fleet.write(f"tenant-{index}", 1000 + index).name for index in range(2000)]
    rng = random.Random(0)
    sampled = rng.sample(tenants, 10)
    processes = [psutil.Process(), psutil.Process(engine._client.channel.process.pid)]
    digests, answers, memory = set(), [], []

    async def client(queue):
        for name in queue:
            output = await ask(engine, name, 2, PROMPT[:6])
            assert engine.stats.adapter_bytes <= BUDGET * size
            digests.add(output.adapter_digest)
            if name in sampled:
                answers.append((name, output))

    # The last round returns to adapters that were evicted long ago.
    for batch in (*(tenants[start : start + 400] for start in range(0, 2000, 400)), sampled):
        queue = iter(batch)
        await asyncio.gather(*(client(queue) for _ in range(2 * BUDGET)))
        memory.append(sum(process.memory_info().rss for process in processes))
    growth = memory[-1] - memory[0]
    print(f"{size:,} bytes an adapter; memory grew by {growth:,} bytes over the last 1,600")
    assert len(digests) == len(names(engine.catalog)) == 2000
    assert len(names(engine.catalog).resident()) <= BUDGET + 4
    assert growth < 0.1 * 1600 * size
    assert len(answers) == 20
    assert max(gap(output, fleet.reference(fleet.root / name)) for name, output in answers) < 1e-3
    assert (
        np.mean([gap(output, reference_model(fleet.base), mean_gap) for _, output in answers[:5]])
        > 0.05
    )
