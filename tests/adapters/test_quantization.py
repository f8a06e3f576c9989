"""What an adapter's files say about the base that it was trained on."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora.adapters import load_adapter
from manylora.errors import AdapterError
from manylora.sources.layout import model_files
from manylora.sources.tree import LocalTree
from tests.support.adapter_kinds import survey
from tests.support.quantized import CHECKPOINTS, make_base, save_adapter


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {
        path.name: path.read_bytes()
        for path in save_adapter(tmp_path_factory.mktemp("adapter")).iterdir()
    }


def load(files, base, **fields):
    config = json.dumps(json.loads(files["adapter_config.json"]) | fields).encode()
    return load_adapter(files | {"adapter_config.json": config}, base, "a")


@pytest.mark.parametrize(
    ("name", "origin", "warnings"),
    [
        (None, "unsloth/Qwen3-8B-unsloth-bnb-4bit", ["not quantized.*--quantization bitsandbytes"]),
        (None, "Qwen/Qwen3-8B", []),
        (None, "acme/hawq-7b", []),
        ("nf4", "unsloth/Qwen3-8B-bnb-4bit", []),
        ("nf4", "Qwen/Qwen3-8B", []),
        (
            "nf4",
            "Qwen/Qwen2.5-7B-GPTQ-Int4",
            ["with gptq, but this one is quantized with bitsandbytes"],
        ),
        ("ct-w4a16", "acme/Llama-quantized.w4a16", []),
        ("awq", "Qwen/Qwen3-8B-AWQ", []),
        ("awq", "Qwen/Qwen3-8B-FP8", ["with fp8"]),
    ],
)
def test_warnings(name, origin, warnings, files, tmp_path):
    if not name:
        make_base().save_pretrained(tmp_path)
    found = load(
        files, survey(CHECKPOINTS / name if name else tmp_path), base_model_name_or_path=origin
    ).warnings
    assert len(found) == len(warnings) and all(map(re.search, warnings, found)), found


def test_qalora_is_refused_where_peft_would_apply_it(files):
    load(files, survey(CHECKPOINTS / "nf4"), use_qalora=True)
    with pytest.raises(AdapterError, match="use_qalora"):
        load(files, survey(CHECKPOINTS / "gptq-desc-act"), use_qalora=True)


def test_a_saved_module_is_compared_with_the_weights_that_are_served(tmp_path):
    """Its 16-bit copy of the original replaces the quantized matrix, as in training."""
    site, original = "model.layers.0.mlp.down_proj", make_base()
    original.save_pretrained(tmp_path / "base")
    folder = save_adapter(tmp_path / "adapter", modules_to_save=["down_proj"])
    weights = folder / "adapter_model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(weights).items()}
    tensors[f"base_model.model.{site}.weight"] = original.get_submodule(site).weight.detach()
    save_file(tensors, weights)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert site not in load(files, survey(tmp_path / "base")).changes
    change = load(files, survey(tmp_path / "base", quantization="bitsandbytes")).changes[site]
    assert torch.equal(change.weight, original.get_submodule(site).weight)


def test_a_download_brings_the_files_that_describe_the_quantization(tmp_path):
    for name in "config.json", "model.safetensors", "hf_quant_config.json", "recipe.yaml":
        (tmp_path / name).write_text("{}")
    assert {"hf_quant_config.json", "recipe.yaml"} <= set(
        model_files(LocalTree(tmp_path), weights=False)
    )
