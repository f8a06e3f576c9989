"""The ways in which checkpoints and adapters of one family name the same tensors."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from tests.models.test_transformers import save_shrunk
from tests.support.adapter_kinds import edit_base_tensors
from tests.support.check import assert_check_passes
from tests.support.engine import Driver, random_prompt
from tests.support.families import open_base, save_base, save_trained
from tests.support.tiny import byte_tokenizer, perturb


def assert_matches(base, folder, reference, plain):
    with Driver(base, device="cpu") as driver:
        [answer] = driver.generate([(random_prompt(20, 0), driver.load(folder))], prompt_logprobs=0)
    assert answer.largest_gap(reference) < 1e-4 < 0.02 < answer.gap(plain)


def test_qwen3_5_takes_an_adapter_from_its_text_class_and_passes_over_its_drafter(tmp_path):
    base = save_base("qwen3.5", "generate", tmp_path / "base")
    edit_base_tensors(
        base,
        lambda tensors: (
            tensors | {"mtp.fc.weight": torch.ones(2, 2), "mtp.layers.0.norm.weight": torch.ones(2)}
        ),
    )
    text = transformers.AutoModelForCausalLM.from_pretrained(base)
    perturb(trained := get_peft_model(text, LoraConfig(target_modules="all-linear")))
    trained.save_pretrained(tmp_path / "adapter")
    assert not any(
        "language_model" in key for key in load_file(tmp_path / "adapter/adapter_model.safetensors")
    )
    assert_matches(base, tmp_path / "adapter", trained.eval(), open_base(base))


def test_qwen3_5_without_a_tower_takes_an_adapter_from_the_class_with_one(tmp_path):
    whole = save_base("qwen3.5", "generate", tmp_path / "whole")
    reference = save_trained(
        whole, "generate", tmp_path / "adapter", 0, target_modules="all-linear"
    )
    transformers.AutoModelForCausalLM.from_pretrained(whole).save_pretrained(tmp_path / "text")
    assert_matches(tmp_path / "text", tmp_path / "adapter", reference, open_base(whole))


def test_gemma4_passes_over_its_towers_and_the_keys_that_sharing_layers_store(tmp_path):
    base = save_base("gemma4-small", "generate", tmp_path / "base")
    reference = save_trained(base, "generate", tmp_path / "adapter", 0, target_modules="all-linear")
    plain, layer = open_base(base), "model.language_model.layers.3.self_attn"
    edit_base_tensors(
        base,
        lambda tensors: (
            tensors | {f"{layer}.{name}.weight": torch.ones(4) for name in ("k_proj", "k_norm")}
        ),
    )
    edit_base_tensors(
        base, lambda tensors: tensors | {"model.vision_embedder.pos_embedding": torch.ones(4)}
    )
    assert_matches(base, tmp_path / "adapter", reference, plain)


def test_the_generic_path_passes_over_what_transformers_does(tmp_path):
    base = save_shrunk("gpt_neox", tmp_path / "base")
    reference = save_trained(base, "generate", tmp_path / "adapter", 0, target_modules="all-linear")
    plain = open_base(base)
    edit_base_tensors(
        base, lambda tensors: tensors | {"gpt_neox.layers.0.attention.masked_bias": torch.ones(())}
    )
    assert_matches(base, tmp_path / "adapter", reference, plain)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen3.5", "gemma4-small", "gemma4-large", "ministral3", "qwen3-vl", "granite"]
)
def test_check_takes_the_family(name, tmp_path):
    base = (
        save_shrunk(name, tmp_path / "base")
        if name == "granite"
        else save_base(name, "generate", tmp_path / "base")
    )
    byte_tokenizer().save_pretrained(base)
    # These bases have no processor files, without which a tower's LoRA cannot be checked.
    targets = {"target_modules": "all-linear", "exclude_modules": r".*(visual|vision|modal).*"}
    save_trained(base, "generate", tmp_path / "adapter", 0, **targets)
    assert_check_passes(base, tmp_path / "adapter")
