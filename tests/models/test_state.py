"""Families with windows or recurrent state, under all that the scheduler does to a request."""

import numpy as np
import pytest

from manylora.runner.backends.cuda.backend import GpuBackend
from tests.support.engine import Driver, random_prompt
from tests.support.families import build_case
from tests.support.graphs import padded_step
from tests.support.marks import WITHOUT_GPU, quick
from tests.support.tiny import SPREAD

STATEFUL = ["qwen3.5", "gemma4-small", "gemma4-large", "ministral3", "mistral"]
LONG_TAIL = ["gemma2", "gemma3", "gemma4-unified", "ministral", "qwen2.5-vl", "qwen3-vl"]
HYBRIDS = ["qwen4", "nemotron", "lfm3", "glm4.7-flash"]
LONG_TAIL += ["qwen4-moe", "qwen3-next", "nemotron-latent", "granite4", "lfm2", "lfm2-moe"]
LONG_TAIL += ["deepseek-v3", "deepseek-v2", "youtu", "mistral4"]
ALL = STATEFUL + HYBRIDS + LONG_TAIL


def check(answers, folders, case, mean, largest):
    for folder, reference in case.references.items():
        own = [answer for answer, used in zip(answers, folders, strict=True) if used == folder]
        assert all(answer.last.finish_reason == "length" for answer in own)
        gap = np.mean([answer.gap(reference) for answer in own])
        assert gap < mean and max(answer.largest_gap(reference) for answer in own) < largest, folder
        assert not folder or np.mean([answer.gap(case.references[None]) for answer in own]) > max(
            0.02, 3 * gap
        )


def check_a_hard_life(case, mean, largest, **settings):
    """Chunks that end off a page, prefix hits, and then too few pages for all."""
    folders = [*case.references] * 2
    sizes = {"max_num_batched_tokens": 45, "max_num_seqs": 8, "adapter_memory": 2**24}
    with Driver(case.base, kv_cache_memory_bytes=2**24, **sizes, **settings) as driver:
        adapters = {folder: folder and driver.load(folder) for folder in case.references}
        answers = driver.generate([(random_prompt(75, 1), adapters[folder]) for folder in folders])
        check(answers, folders, case, mean, largest)
        assert [answer.last.cached_tokens for answer in answers] == [0] * 4 + [64] * 4
        turns = driver.generate(
            [
                (a.prompt + a.tokens + [7, 8], adapters[f])
                for a, f in zip(answers, folders, strict=True)
            ]
        )
        check(turns, folders, case, mean, largest)
        assert min(answer.last.cached_tokens for answer in turns) >= 64

        # The same engine, with only a corner of its cache: an engine takes long to start on a GPU.
        cache = driver.engine._scheduler.cache
        cache.forget()
        for pages in cache.allocators:
            pages.acquire([], max(pages.count - 9, 0))
        work = [(random_prompt(14 + n, n), adapters[folder]) for n, folder in enumerate(folders)]
        check(driver.generate(work, max_tokens=30, prompt_logprobs=0), folders, case, mean, largest)
        assert driver.stats.preemptions > 0
        return driver.stats.steps, getattr(driver.engine._runner.backend, "replays", 0)


@pytest.mark.parametrize("name", quick(ALL, *STATEFUL[:3], *HYBRIDS))
def test_on_the_cpu(name, tmp_path):
    check_a_hard_life(build_case(name, "generate", tmp_path), 1e-4, 1e-4, device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL)
def test_through_graphs(name, tmp_path):
    case = build_case(name, "generate", tmp_path)
    dtype, mean = "float16", 0.02
    if name.startswith("nemotron"):  # in 16 bits, a near tie sends a token to another expert
        dtype, mean = "float32", 1e-3
    steps, replays = check_a_hard_life(case, mean, SPREAD * mean, device="cuda", dtype=dtype)
    assert replays == steps


@WITHOUT_GPU
@pytest.mark.parametrize("name", quick(ALL))
def test_interpreted(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    if name in HYBRIDS:
        monkeypatch.setattr(GpuBackend, "_find_graph", padded_step)
    monkeypatch.setattr("manylora.scheduler.cache.recurrent._SNAPSHOT_PAGES", 1)
    case = build_case(name, "generate", tmp_path)
    folders = [None, *list(case.references)[1::2]]
    case.references.pop(list(case.references)[2])
    with Driver(case.base, max_num_batched_tokens=21, max_num_seqs=4) as driver:
        work = [(random_prompt(25, 1), folder and driver.load(folder)) for folder in folders]
        check(driver.generate(work, max_tokens=2, prompt_logprobs=0), folders, case, 1e-4, 1e-4)
        again = driver.generate(work, max_tokens=3)
    check(again, folders, case, 1e-4, 1e-4)
    assert [answer.last.cached_tokens for answer in again] == [16] * 3


def test_a_window_is_budgeted_by_its_length(tmp_path):
    case = build_case("gemma4-large", "generate", tmp_path, max_position_embeddings=4096)
    with Driver(case.base, device="cpu", kv_cache_memory_bytes=2**21) as driver:
        full, window = driver.engine._runner.limits.pools
    assert full.pages * 16 * 256 > 0.95 * 2**21 and window.slides
    assert (full.pages + window.pages) * 16 * 256 <= 2**21
