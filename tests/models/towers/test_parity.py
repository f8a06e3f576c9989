"""Every family with a vision tower against transformers and PEFT, with adapters in one batch."""

from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch

from manylora.runner.images.inputs import example_images
from tests.support.engine import Driver, random_prompt
from tests.support.graphs import padded_step
from tests.support.image_prompts import SAMPLING, ImagePrompt, image_gaps
from tests.support.marks import WITHOUT_GPU, quick
from tests.support.tiny import SPREAD
from tests.support.vision import (
    IMAGE_TOKEN,
    VISION_FAMILIES,
    open_vision_model,
    save_model_and_adapter,
    save_vision_adapter,
    save_vision_model,
)

LIKE_ANOTHER = ("qwen3-vl-moe", "qwen3.5-moe", "smolvlm2")
DISTINCT = [name for name in VISION_FAMILIES if name not in LIKE_ANOTHER]
TWO_WAY = ("gemma3", "gemma4-large", "gemma4-unified")
LANGUAGE_ONLY = r".*(language|text)_model.*\.(q_proj|o_proj|out_proj)"
SOME_OF_BOTH = r".*(\.qkv|\.fc1|attention\.v_proj|v_proj\.linear|(language|text)_model.*q_proj)"
BFLOAT16 = 0.15


class VisionCase(NamedTuple):
    name: str
    base: object
    references: dict
    """By adapter folder; None is the base."""

    @classmethod
    def build(cls, name, root):
        base = save_vision_model(name, root / "base")
        extras = {
            "r": 20,
            "use_dora": True,
            "target_modules": SOME_OF_BOTH,
            "modules_to_save": [VISION_FAMILIES[name].projector],
        }
        folders = [
            save_vision_adapter(base, root / "language", 1, r=3, target_modules=LANGUAGE_ONLY),
            save_vision_adapter(base, root / "tower", 2),
            save_vision_adapter(base, root / "extras", 3, **extras),
        ]
        references = {folder: open_vision_model(base, folder) for folder in [None, *folders]}
        return cls(name, base, references)

    def answers(self, driver, prompts, **sampling):
        """By adapter, its answer to each prompt. All are submitted at once."""
        adapters = {folder: folder and driver.load(folder) for folder in self.references}
        work = [(prompt, adapter) for adapter in adapters.values() for prompt in prompts]
        answers = iter(driver.generate(work, **SAMPLING | sampling))
        return {folder: [next(answers) for _ in prompts] for folder in adapters}

    def mixed_prompts(self):
        return [
            ImagePrompt(self.name, 5, (3, 5, 1), 7),
            ImagePrompt(self.name, 2, (2, 2, 2), 3, (5, 7, 3), 9),
            random_prompt(12, 4),
        ]

    def check(self, driver, within, apart):
        """`within` judges the gaps to the right reference, and `apart` those to a wrong one."""
        by_adapter = self.answers(driver, self.mixed_prompts(), prompt_logprobs=0)
        for folder, answers in by_adapter.items():
            reference = self.references[folder]
            own = gaps(answers, reference)
            assert within(own), (folder, own.mean(), own.max())

            wrong = {}
            if folder:
                wrong["the base"] = gaps(answers[:2], self.references[None])
            if folder and folder.name == "tower":
                wrong["no LoRA on the tower"] = gaps(answers[:2], without_tower_lora(reference))
            if self.name.startswith("qwen") or self.name in TWO_WAY:
                wrong["positions and mask of text"] = gaps(answers[:2], reference, plain=True)
            for mistake, others in wrong.items():
                assert apart(others, own), (folder, mistake, others.mean(), own.mean())

    def check_prefixes(self, driver, within):
        """Two images of one size have the same token ids, and must share no page or encoding."""
        first, second = (ImagePrompt(self.name, 3, (5, 7, seed), 70) for seed in (5, 6))
        assert first == second
        for prompt, is_repeat in (first, False), (second, False), (first, True):
            for folder, [answer] in self.answers(driver, [prompt]).items():
                assert within(image_gaps(answer, self.references[folder]))
                assert (answer.last.cached_tokens > 0) == is_repeat


def gaps(answers, reference, plain=False):
    return np.concatenate([image_gaps(answer, reference, plain) for answer in answers])


@torch.no_grad()
def without_tower_lora(reference):
    reference = deepcopy(reference)
    for name, parameter in reference.named_parameters():
        if "lora_B" in name and "language_model" not in name and "text_model" not in name:
            parameter.zero_()
    return reference


def is_exact(own):
    return own.max() < 1e-4


def is_far(others, own):
    return others.mean() > 0.01


@pytest.mark.parametrize("name", quick(VISION_FAMILIES, *DISTINCT))
def test_matches_peft(name, tmp_path):
    case = VisionCase.build(name, tmp_path)
    # Steps this short end inside most images.
    with Driver(case.base, device="cpu", max_num_batched_tokens=48) as driver:
        assert driver.engine.info.images.token_id == IMAGE_TOKEN
        case.check(driver, is_exact, is_far)
        case.check_prefixes(driver, is_exact)


@WITHOUT_GPU
@pytest.mark.parametrize("name", quick(DISTINCT, "qwen3-vl"))
@pytest.mark.parametrize("padded", quick([False, True], True))
def test_tritons_kernels_match_peft(name, padded, tmp_path, monkeypatch):
    monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    base, folder = save_model_and_adapter(name, tmp_path)
    prompt = ImagePrompt(name, 50 if name == "gemma3" else 3, (2, 3, 1), 2)
    with Driver(base, device="cpu") as driver:
        if padded:
            runner = driver.engine._runner
            example = example_images(runner._tower, runner._model, runner._context)
            runner.backend._find_graph = partial(
                padded_step, runner.backend, example_images=example
            )
        # Without prompt logprobs the last layer is narrowed, right after its deepstack features.
        sampling = {"max_tokens": 2, "prompt_logprobs": None if name == "qwen3-vl" else 0}
        [answer] = driver.generate([(prompt, driver.load(folder))], **SAMPLING | sampling)
    assert is_exact(image_gaps(answer, open_vision_model(base, folder)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_matches_peft_in_bfloat16(name, tmp_path):
    def within(own):
        return own.mean() < BFLOAT16 and own.max() < SPREAD * BFLOAT16

    case = VisionCase.build(name, tmp_path)
    sizes = {
        "max_num_seqs": 16,
        "max_num_batched_tokens": 128,
        "kv_cache_memory_bytes": 2**24,
        "adapter_memory": 2**24,
    }
    with Driver(case.base, device="cuda", dtype="bfloat16", **sizes) as driver:
        case.check(driver, within, lambda others, own: others.mean() > 2 * own.mean())
        case.check_prefixes(driver, within)
        assert driver.engine._runner.backend.replays == driver.stats.steps
