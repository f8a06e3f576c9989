"""The engine against PEFT on a tiny Llama, under all that the scheduler does to a request."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora.errors import AdapterError, NumericalError
from manylora.runner.runner import Runner
from manylora.scheduler.plan import LAST_SAMPLED
from tests.support.engine import Driver, random_prompt
from tests.support.tiny import reference_model, save_adapter, save_llama

PAGE_BYTES = 16 * 2 * 2 * 2 * 16 * 4


@pytest.fixture(scope="module")
def folders(tiny_llama, tiny_adapters, tmp_path_factory):
    root = tmp_path_factory.mktemp("alike")
    alike = [save_adapter(tiny_llama, root / str(seed), seed=seed, r=4) for seed in (11, 12, 13)]
    return [None, *tiny_adapters.values(), *alike]


@pytest.fixture(scope="module")
def references(tiny_llama, folders):
    return [reference_model(tiny_llama, folder) for folder in folders]


def check_all(driver, folders, references, rounds=2, lengths=(5, 17, 40, 33), **sampling):
    adapters = [folder and driver.load(folder) for folder in folders]
    picks = [index % len(folders) for index in range(rounds * len(folders) - 2)]
    work = [
        (random_prompt(lengths[n % len(lengths)], n % len(lengths)), adapters[i])
        for n, i in enumerate(picks)
    ]
    answers = driver.generate(work, **sampling)
    for answer, index in zip(answers, picks, strict=True):
        assert answer.last.finish_reason == "length"
        assert answer.last.digest == (adapters[index] and adapters[index].ref.digest)
        assert answer.largest_gap(references[index]) < 1e-4
        assert index == 0 or answer.gap(references[0]) > 0.01
    return answers


@pytest.mark.parametrize("overlap", [False, True])
def test_mixed_batch_and_prefix_hits(tiny_llama, folders, references, overlap):
    with Driver(tiny_llama, device="cpu", overlap=overlap) as driver:
        check_all(driver, folders, references, prompt_logprobs=1)
        assert driver.stats.prefix_hits == 0
        answers = check_all(driver, folders, references)
        assert [answer.last.cached_tokens for answer in answers[:4]] == [0, 16, 32, 32]
        assert not any(
            answer.last.cached_tokens
            for answer in check_all(driver, folders, references, prompt_logprobs=0)
        )


@pytest.mark.parametrize("prompt_logprobs", [None, 2])
@pytest.mark.parametrize("overlap", [False, True])
def test_chunked_prefill_and_preemption(
    tiny_llama, folders, references, prompt_logprobs, overlap, monkeypatch
):
    uncommitted, forward = [], Runner.forward
    monkeypatch.setattr(
        Runner,
        "forward",
        lambda self, plan: (
            uncommitted.append(LAST_SAMPLED in plan.token_ids) or forward(self, plan)
        ),
    )
    sizes = {"max_num_batched_tokens": 13, "kv_cache_memory_bytes": 9 * PAGE_BYTES}
    with Driver(tiny_llama, device="cpu", overlap=overlap, **sizes) as driver:
        answers = check_all(
            driver, folders, references, max_tokens=30, prompt_logprobs=prompt_logprobs
        )
        assert any(uncommitted) == overlap
        assert driver.stats.preemptions > 0
        assert driver.stats.kv_usage == 0
        assert prompt_logprobs is None or all(
            len(a.prompt_logprobs) == len(a.prompt) - 1 for a in answers
        )


def test_arena_too_small_for_all_adapters(tiny_llama, folders, references):
    with Driver(tiny_llama, device="cpu", adapter_memory=110_000, host_adapter_memory=0) as driver:
        check_all(driver, folders, references, rounds=4)


def test_overflow_fails_its_own_requests_only(tiny_llama, folders, references, tmp_path):
    shutil.copytree(folders[1], broken := tmp_path / "broken")
    file = broken / "adapter_model.safetensors"
    save_file({key: torch.full_like(tensor, 1e30) for key, tensor in load_file(file).items()}, file)
    with Driver(tiny_llama, device="cpu", kv_cache_memory_bytes=12 * PAGE_BYTES) as driver:
        bad, good = driver.load(broken), driver.load(folders[1])
        for _ in range(2):
            failed, fine = driver.generate(
                [(random_prompt(70, 0), bad), (random_prompt(9, 1), good)]
            )
            assert isinstance(failed.last.error, NumericalError)
            assert failed.last.cached_tokens == 0
            assert fine.largest_gap(references[1]) < 1e-4
        check_all(driver, folders, references)


def test_dora_is_not_computed_from_a_base_that_was_overwritten(
    tiny_llama, folders, references, tmp_path
):
    base, dora = (
        shutil.copytree(tiny_llama, tmp_path / "base"),
        save_adapter(tiny_llama, tmp_path / "a", use_dora=True),
    )
    with Driver(base, device="cpu") as driver:
        save_llama(base, seed=5)
        with pytest.raises(
            AdapterError, match="changed or vanished since the base model was loaded"
        ):
            driver.load(dora)
        check_all(driver, folders, references)


def test_a_submission_larger_than_one_intake(tiny_llama, folders, references):
    with Driver(tiny_llama, device="cpu") as driver:
        adapter = driver.load(folders[1])
        answers = driver.generate(
            [(random_prompt(4, seed), adapter) for seed in range(600)], max_tokens=2
        )
    assert all(len(answer.tokens) == 2 for answer in answers)
    assert answers[-1].largest_gap(references[1]) < 1e-4 < 0.01 < answers[-1].gap(references[0])


def test_a_rank_beyond_a_steps_room_is_refused(tiny_llama, tmp_path):
    folder = save_adapter(tiny_llama, tmp_path / "huge", r=8193, target_modules=["k_proj"])
    with (
        Driver(tiny_llama, device="cpu") as driver,
        pytest.raises(AdapterError, match="rank 8,193"),
    ):
        driver.load(folder)
