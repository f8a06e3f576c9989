"""The forms in which adapters on a tower are saved, against PEFT."""

import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from manylora.errors import AdapterError
from tests.support.adapter_kinds import edit_config, edit_tensors
from tests.support.engine import Driver
from tests.support.image_prompts import SAMPLING, ImagePrompt, image_gaps
from tests.support.vision import (
    open_vision_model,
    save_model_and_adapter,
    save_vision_adapter,
    save_vision_model,
)

QWEN_BEFORE_4_52 = {r"model\.visual": "visual", r"model\.language_model": "model"}
LLAVA_BEFORE_4_52 = {
    r"model\.language_model": "language_model.model",
    r"model\.multi_modal": "multi_modal",
}
FORMER_SPELLINGS = {
    "qwen2.5-vl": QWEN_BEFORE_4_52,
    "gemma3": LLAVA_BEFORE_4_52 | {r"model\.vision_tower": "vision_tower.vision_model"},
    "mistral3": LLAVA_BEFORE_4_52 | {r"model\.vision_tower": "vision_tower"},
    "gemma4-unified": {
        r"model\.embed_vision\.multimodal_embedder": "model.embed_vision",
        r"model\.embed_vision(?=\.patch)": "model.vision_embedder",
    },
}


def check(name, base, folder, served=None):
    with Driver(base, device="cpu") as driver:
        adapter = driver.load(served or folder)
        work = [(ImagePrompt(name, 3, (2, 3, 1), 4), adapter)]
        [answer] = driver.generate(work, **SAMPLING, prompt_logprobs=0)
    assert not any("left out" in warning for warning in adapter.warnings)
    assert image_gaps(answer, open_vision_model(base, folder)).max() < 1e-4
    assert image_gaps(answer, open_vision_model(base)).mean() > 0.01


def rewrite(folder, target, rename, **config):
    """Copy an adapter, with the keys that `rename` gives. It drops a tensor by giving None."""
    shutil.copytree(folder, target)
    edit_tensors(target, lambda old: {rename(key): old[key] for key in old if rename(key)})
    edit_config(target, **config)
    return target


@pytest.mark.parametrize("name", FORMER_SPELLINGS)
def test_former_spellings(name, tmp_path):
    def respell(key):
        path = key.removeprefix("base_model.model.")
        for current, former in FORMER_SPELLINGS[name].items():
            if re.match(current, path):
                return f"base_model.model.{re.sub(current, former, path, count=1)}"
        return key

    base, folder = save_model_and_adapter(name, tmp_path)
    keys = load_file(folder / "adapter_model.safetensors")
    # Whole paths, so that the config too has only the former names.
    paths = {respell(key).removeprefix("base_model.model.").partition(".lora_")[0] for key in keys}
    pattern = "|".join(map(re.escape, paths))
    check(name, base, folder, rewrite(folder, tmp_path / "old", respell, target_modules=pattern))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        # "proj" also names the convolution over the patches.
        ("qwen3.5", {"target_modules": ["qkv", "proj"]}),
        ("qwen3-vl", {"target_modules": ["proj", "pos_embed"], "use_dora": True}),
        ("smolvlm", {"target_modules": ["patch_embedding", "q_proj"], "bias": "all"}),
        ("qwen3-vl", {"target_modules": ["q_proj"], "modules_to_save": ["visual"]}),
        (
            "gemma4-small",
            {"target_modules": ["per_layer_projection"], "modules_to_save": ["vision_tower"]},
        ),
    ],
)
def test_convolutions_tables_and_whole_towers(name, settings, tmp_path):
    base = save_vision_model(name, tmp_path / "base")
    check(name, base, save_vision_adapter(base, tmp_path / "adapter", **settings))


def test_targets_need_no_tensors_on_the_tower_if_it_has_none(tmp_path):
    """On the class without a tower, q_proj named only the decoder's."""
    base = save_vision_model("gemma3", tmp_path / "base")
    folder = save_vision_adapter(base, tmp_path / "own", target_modules=".*language.*q_proj")
    served = rewrite(folder, tmp_path / "named", str, target_modules=["q_proj"])
    check("gemma3", base, folder, served)


def test_gemma_4s_targets_may_name_the_clamping_module(tmp_path):
    """Unsloth patches PEFT, so that such a target puts LoRA on the product inside."""
    base = save_vision_model("gemma4-small", tmp_path / "base")
    targets = r".*(language.*q_proj|q_proj\.linear)"
    folder = save_vision_adapter(base, tmp_path / "own", target_modules=targets)
    served = rewrite(folder, tmp_path / "named", str, target_modules=["q_proj"])
    check("gemma4-small", base, folder, served)


def test_lora_that_stayed_zero_on_the_tower_may_have_any_name(tmp_path):
    """Some trainers of text take Gemma 4's clamping modules away, since PEFT refuses them."""
    base, folder = save_model_and_adapter("gemma4-small", tmp_path)

    def unwrapped(name):
        return rewrite(folder, tmp_path / name, lambda key: key.replace(".linear.", "."))

    with Driver(base, device="cpu") as driver, pytest.raises(AdapterError, match="no such module"):
        driver.load(unwrapped("trained"))
    tensors = load_file(folder / "adapter_model.safetensors")
    for key, tensor in tensors.items():
        if "vision" in key and "lora_B" in key:
            tensors[key] = tensor * 0
    save_file(tensors, folder / "adapter_model.safetensors")
    check("gemma4-small", base, folder, unwrapped("untrained"))


@pytest.mark.parametrize(
    ("rename", "config", "cause"),
    [
        (lambda key: None if "blocks.1.attn.qkv" in key else key, {}, "no tensors for it"),
        (lambda key: key.replace("blocks.1.", "blocks.7."), {}, "no such module"),
        (str, {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "image's patches"),
    ],
)
def test_what_cannot_apply_to_the_tower_is_refused(rename, config, cause, tmp_path):
    base, folder = save_model_and_adapter("qwen3-vl", tmp_path)
    with Driver(base, device="cpu") as driver, pytest.raises(AdapterError, match=cause):
        driver.load(rewrite(folder, tmp_path / "broken", rename, **config))


@pytest.mark.parametrize("before_image", [True, False])
def test_an_alora_is_invoked_before_or_after_an_image(before_image, tmp_path):
    base = save_vision_model("qwen3-vl", tmp_path / "base")
    prompt = ImagePrompt("qwen3-vl", 6, (2, 3, 1), 9)
    start = 2 if before_image else len(prompt) - 6
    settings = {"alora_invocation_tokens": prompt[start : start + 2], "task_type": "CAUSAL_LM"}
    folder = save_vision_adapter(base, tmp_path / "alora", target_modules=["v_proj"], **settings)
    with Driver(base, device="cpu") as driver:
        [answer] = driver.generate([(prompt, driver.load(folder))], **SAMPLING, prompt_logprobs=0)
    assert image_gaps(answer, open_vision_model(base, folder)).max() < 1e-4
    assert image_gaps(answer, open_vision_model(base)).max() > 0.01
