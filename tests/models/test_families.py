"""Every family and task against transformers and PEFT, with three adapters and the base in one
batch.
"""

from dataclasses import replace

import pytest
import torch

from manylora.kernels.cuda.work import LoraMode, lora_mode
from manylora.runner.backends.cuda import backend
from tests.support.engine import Driver
from tests.support.families import CASES, FAMILIES, MIXTURES, OTHER_MIXTURES, build_case
from tests.support.tiny import SPREAD

BFLOAT16 = {"generate": 0.15, "classify": 0.03, "embed": 0.05}
# An engine takes long to start on a GPU, so each backbone runs once, and each kind of head at least
# once.
ON_GPU = [
    (name, "generate" if "generate" in family.tasks else family.tasks[-1])
    for name, family in FAMILIES.items()
]
ON_GPU += [("bert", "embed"), ("qwen3", "embed"), ("gemma2", "classify")]


def quick_or_slow(name, task):
    """Decoders share their heads, and so do encoders, so a few stand for all in the quick suite."""
    quick = (name, task) in ON_GPU or name in ("llama", "qwen3.5-text", "modernbert")
    return pytest.param(name, task, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "task"), [quick_or_slow(*case) for case in CASES])
def test_matches_peft(name, task, tmp_path):
    case = build_case(name, task, tmp_path)
    with Driver(case.base, device="cpu", max_num_batched_tokens=128) as driver:
        assert driver.engine.info.task == task
        case.assert_exact(driver)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "task"), ON_GPU)
def test_matches_peft_in_bfloat16(name, task, tmp_path):
    case = build_case(name, task, tmp_path)
    sizes = {
        "max_num_seqs": 16,
        "max_num_batched_tokens": 256,
        "kv_cache_memory_bytes": 2**24,
        "adapter_memory": 2**24,
    }
    with Driver(case.base, device="cuda", dtype="bfloat16", **sizes) as driver:
        for gaps in case.measure(driver):
            assert gaps.to_own < BFLOAT16[task], gaps
            # A near tie between experts falls either way, which is no rounding error. tests/experts
            # has their bound.
            assert name in MIXTURES + OTHER_MIXTURES or gaps.largest < SPREAD * BFLOAT16[task], gaps
            assert gaps.adapter is None or gaps.to_base > 3 * gaps.to_own, gaps


@pytest.mark.gpu
def test_an_encoders_large_steps_replay_graphs(tmp_path, monkeypatch):
    case = build_case(
        "bert", "classify", tmp_path, hidden_size=128, intermediate_size=256, initializer_range=0.07
    )
    plain = replace(
        case, references={key: case.references[key] for key in list(case.references)[:3]}
    )
    kinds = []
    monkeypatch.setattr(
        backend, "lora_mode", lambda *step: kinds.append(lora_mode(*step)) or kinds[-1]
    )
    with Driver(
        case.base, device="cuda", dtype="bfloat16", adapter_memory=2**24, max_num_seqs=512
    ) as driver:
        for each, copies in (case, 1), (case, 15), (plain, 9), (plain, 21):
            for gaps in each.measure(driver, copies):
                assert (
                    gaps.to_own < BFLOAT16["classify"]
                    and gaps.largest < SPREAD * BFLOAT16["classify"]
                ), gaps
                assert gaps.adapter is None or gaps.to_base > 3 * gaps.to_own, gaps
        assert driver.engine._runner.backend.replays == driver.stats.steps
    hopper = torch.cuda.get_device_capability()[0] == 9
    assert kinds[-3:] == [
        LoraMode.EXTRAS,
        LoraMode.LORA,
        LoraMode.FUSED if hopper else LoraMode.LORA,
    ]
