"""The whole engine on the Triton kernels: interpreted on a CPU, and from graphs on a GPU."""

import gc
from unittest import mock

import pytest
import torch
import triton

from manylora.kernels.mixers.attention import cudnn
from manylora.layers import Batch
from manylora.runner.backends.cuda.steps import Steps
from manylora.scheduler.plan import Readout
from tests.support import adapter_kinds
from tests.support.engine import Driver, random_prompt
from tests.support.families import build_case
from tests.support.marks import WITHOUT_GPU
from tests.support.tiny import SPREAD, reference_model, save_adapter, save_llama

SMALL = {"kv_cache_memory_bytes": 2**28, "adapter_memory": 2**28, "max_num_seqs": 32}


@WITHOUT_GPU
def test_interpreted(tiny_llama, tiny_adapters, monkeypatch):
    monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    folders = [None, *tiny_adapters.values()]
    with Driver(tiny_llama, max_num_batched_tokens=20) as driver:
        work = [
            (random_prompt(7, seed), folder and driver.load(folder))
            for seed, folder in enumerate(folders)
        ]
        work[0] += ({"prompt_logprobs": 0},)
        with mock.patch.object(Batch, "narrow", autospec=True, side_effect=Batch.narrow) as narrow:
            answers = driver.generate(work, max_tokens=2)
    assert narrow.call_count == 1  # the first step must keep every token, for their logprobs
    for answer, folder in zip(answers, folders, strict=True):
        assert answer.largest_gap(reference_model(tiny_llama, folder)) < 1e-4
        assert not folder or answer.gap(reference_model(tiny_llama)) > 0.01


@WITHOUT_GPU
def test_interpreted_classifier_that_narrows(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    monkeypatch.setattr(
        "tests.support.families.random_prompt", lambda length, seed: random_prompt(3, seed)
    )
    case = build_case("bert", "classify", tmp_path, num_hidden_layers=1, num_attention_heads=1)
    with Driver(case.base, max_num_seqs=16) as driver:
        assert driver.engine._runner.limits.readout is Readout.FIRST_TOKEN
        assert driver.engine._runner.backend._steps.geometry.max_narrowed
        case.assert_exact(driver)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("head_size", "dtype", "tolerance"),
    [
        (64, "bfloat16", 0.05),
        (128, "bfloat16", 0.05),
        (256, "bfloat16", 0.05),
        (96, "float16", 0.01),
        (128, "float32", 0.001),
    ],
)
def test_graph_replay_as_the_mix_changes(tmp_path, monkeypatch, head_size, dtype, tolerance):
    shape = {
        "hidden_size": 512,
        "intermediate_size": 1024,
        "head_dim": head_size,
        "max_position_embeddings": 6000,
    }
    base = save_llama(tmp_path / "base", initializer_range=0.04, **shape)
    kinds = [
        (1, "all-linear"),
        (12, ["q_proj", "v_proj", "down_proj"]),
        (256, "all-linear"),
        (16, ["k_proj", "up_proj"]),
    ]
    folders = [None] + [
        save_adapter(
            base,
            tmp_path / str(r),
            seed=r,
            strength=0.05,
            r=r,
            lora_alpha=2 if on == "all-linear" else 5,
            use_rslora=True,
            target_modules=on,
        )
        for r, on in kinds
    ]
    references = [reference_model(base, folder).cuda() for folder in folders]
    compiled = []
    with Driver(base, dtype=dtype, **SMALL | {"max_num_seqs": 96}) as driver:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"])
        )
        adapters = [folder and driver.load(folder) for folder in folders]
        backend = driver.engine._runner.backend
        mixes = [
            ([3], 30),
            ([0, 1, 2, 3, 4] * 8, 20),
            ([1, 4] * 36, 5),
            ([0], 30),
            ([2, 1], 300),
            ([4, 3, 0], 1500),
            ([1, 0, 3], 900),
            ([2, 0], 5119),
        ]
        for round_, (mix, length) in enumerate(mixes):
            replays, steps = backend.replays, driver.stats.steps
            work = [
                (
                    random_prompt(length + n, 100 * round_ + n),
                    adapters[index],
                    {"max_tokens": 24 + 3 * (n % 5)},
                )
                for n, index in enumerate(mix)
            ]
            answers = driver.generate(work, temperature=1.0, top_p=0.9)
            assert backend.replays - replays >= driver.stats.steps - steps - 2
            for answer, index in zip(answers, mix, strict=True):
                assert answer.gap(references[index]) < tolerance
                assert answer.largest_gap(references[index]) < SPREAD * tolerance
                assert index == 0 or answer.gap(references[0]) > 0.15
    assert compiled == []


@pytest.mark.gpu
def test_a_long_prompt_in_several_steps(tmp_path):
    shape = {
        "hidden_size": 512,
        "intermediate_size": 1024,
        "head_dim": 128,
        "max_position_embeddings": 14_000,
    }
    base = save_llama(tmp_path / "base", initializer_range=0.04, **shape)
    folder = save_adapter(
        base, tmp_path / "adapter", seed=1, strength=0.05, r=16, target_modules="all-linear"
    )
    with Driver(base, dtype="bfloat16", max_num_batched_tokens=4500, **SMALL) as driver:
        work = [(random_prompt(13_000, 0), driver.load(folder)), (random_prompt(9, 1), None)]
        with mock.patch.object(cudnn, "_attend", side_effect=cudnn._attend) as attend:
            answer, _ = driver.generate(work, max_tokens=24, temperature=1.0)
    if torch.cuda.get_device_capability() >= (9, 0):
        assert {call.kwargs["causal"] for call in attend.call_args_list} == {True, False}
    assert (
        answer.gap(reference_model(base, folder).cuda())
        < 0.05
        < 0.15
        < answer.gap(reference_model(base).cuda())
    )


@pytest.mark.gpu
def test_no_garbage_is_collected_during_a_capture(tiny_llama, monkeypatch):
    seen, run = set(), Steps.run

    def watched(*args, **options):
        seen.add((torch.cuda.is_current_stream_capturing(), gc.isenabled()))
        return run(*args, **options)

    monkeypatch.setattr(Steps, "run", watched)
    with Driver(tiny_llama, dtype="float32", max_num_batched_tokens=50, **SMALL):
        assert seen == {(False, True), (True, False)} and gc.isenabled()


@pytest.mark.gpu
def test_eviction_preemption_and_prompt_logprobs(tiny_llama, tmp_path):
    folders = [save_adapter(tiny_llama, tmp_path / str(r), seed=r, r=r) for r in range(2, 14)]
    settings = {
        "kv_cache_memory_bytes": 20 * 8192,
        "adapter_memory": 330_000,
        "max_num_batched_tokens": 50,
    }
    with Driver(tiny_llama, dtype="float32", max_num_seqs=16, **settings) as driver:
        adapters = [driver.load(folder) for folder in folders]
        work = [(random_prompt(30 + n, n), adapters[n * 5 % 12]) for n in range(36)]
        answers = driver.generate(
            work, max_tokens=60, prompt_logprobs=2, repetition_penalty=1.2, presence_penalty=0.5
        )
        assert driver.stats.preemptions > 0
    references = [reference_model(tiny_llama, folder) for folder in folders]
    for n, answer in enumerate(answers):
        assert (
            answer.largest_gap(references[n * 5 % 12])
            < 0.001
            < 0.1
            < answer.gap(reference_model(tiny_llama))
        )


@WITHOUT_GPU
def test_interpreted_heads_with_plain_lora_beside_others(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    base = adapter_kinds.save_base(tmp_path / "base", tied=False, num_hidden_layers=1)
    kinds = ["head-lora", "saved-head", "head-lora", "grown-lora"]
    built = [
        adapter_kinds.build(kind, base, tmp_path / str(seed), seed)
        for seed, kind in enumerate(kinds)
    ]
    with Driver(base, device="cpu") as driver:
        adapters = [None, *(driver.load(each.folder) for each in built)]
        answers = driver.generate([([5, 6], adapter) for adapter in adapters], max_tokens=1)
    plain = reference_model(base)
    assert answers[0].largest_gap(plain) < 1e-4
    for answer, each in zip(answers[1:], built, strict=True):
        assert answer.largest_gap(each.reference) < 1e-4
    assert answers[1].gap(plain) > 0.01 and answers[3].gap(plain) > 0.01
