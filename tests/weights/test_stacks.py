"""The ways in which published checkpoints store a layer of experts, against transformers on the
same values.
"""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora.cli import main
from manylora.errors import ConfigError
from tests.support.adapter_kinds import edit_config
from tests.support.engine import Driver, random_prompt
from tests.support.families import FAMILIES, open_base, save_base, save_trained
from tests.support.formats import nvfp4, write_quantized
from tests.support.mixtures import moe  # noqa: F401


def rewritten(base, folder, tensors, quantization=None):
    shutil.copytree(base, folder)
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors"
    )
    if quantization:
        edit_config(folder, file="config.json", quantization_config=quantization)
    return folder


def check(stored, plain, root):
    """`plain` has the same values in a form that transformers reads."""
    reference = save_trained(
        plain, "generate", root / "adapter", 0, r=4, target_modules=["q_proj", "o_proj"]
    )
    with Driver(stored, device="cpu") as driver:
        [answer] = driver.generate(
            [(random_prompt(24, 0), driver.load(root / "adapter"))], prompt_logprobs=0
        )
    assert answer.largest_gap(reference) < 1e-4 < 0.02 < answer.gap(open_base(plain))


def check_command(stored, root):
    assert main(["check", str(stored), str(root / "adapter"), "--device", "cpu"]) == 0


def fused_tensors(base):
    """As transformers has them in memory: [experts, outputs, inputs]."""
    return {key: tensor.clone() for key, tensor in open_base(base).state_dict().items()}


def is_stack(key):
    return key.endswith(("experts.gate_up_proj", "experts.down_proj"))


def test_transposed_as_qwen3_vl_was_published(moe, tmp_path):
    base = moe("qwen3-vl-moe")
    tensors = {
        key: tensor.mT if is_stack(key) else tensor for key, tensor in fused_tensors(base).items()
    }
    stored = rewritten(base, tmp_path / "stored", tensors)
    check(stored, stored, tmp_path)


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_in_fp8_blocks(transposed, moe, tmp_path):
    base = moe("qwen3-vl-moe")
    values = fused_tensors(base)
    tensors = dict(values)
    for key in filter(is_stack, values):
        count, rows, columns = values[key].shape
        scales = torch.rand(count, -(-rows // 32), -(-columns // 32)) / 100 + 0.005
        each = scales.repeat_interleave(32, 1).repeat_interleave(32, 2)[:, :rows, :columns]
        codes = (values[key] / each).to(torch.float8_e4m3fn)
        values[key] = codes.float() * each
        tensors[key] = codes.mT if transposed else codes
        tensors[f"{key}_scale_inv"] = scales.mT if transposed else scales
    config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    stored = rewritten(base, tmp_path / "stored", tensors, config)
    check(stored, rewritten(base, tmp_path / "plain", values), tmp_path)
    if transposed:
        check_command(stored, tmp_path)


@pytest.fixture
def unsloth(moe, tmp_path):
    """The tensors of gpt-oss under Unsloth's names, in bitsandbytes' NF4, and a folder with their
    values.
    """
    from bitsandbytes import functional

    values = load_file(moe("gpt-oss") / "model.safetensors")
    tensors = {}
    for key, tensor in values.items():
        if is_stack(key):
            for expert, matrix in enumerate(tensor.mT):
                name = f"{key}s.{expert}.weight"
                if expert == 1:  # the dynamic checkpoints leave some modules in 16 bits
                    tensors[name] = matrix.clone()
                    continue
                tensors[name], state = functional.quantize_4bit(
                    matrix.contiguous(), quant_type="nf4"
                )
                tensors |= {
                    f"{name}.{part}": each.clone()
                    for part, each in state.as_dict(packed=True).items()
                }
                matrix.copy_(functional.dequantize_4bit(tensors[name], state))
        elif key.endswith("_proj_bias"):
            stem = key.removesuffix("_bias")
            tensors |= {
                f"{stem}s.{expert}.bias": bias.clone() for expert, bias in enumerate(tensor)
            }
        else:
            tensors[key.replace(".router.", ".router.linear.")] = tensor
    return tensors, rewritten(moe("gpt-oss"), tmp_path / "plain", values)


BITSANDBYTES = {
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "llm_int8_skip_modules": ["lm_head", "router"],
}


def test_unsloths_gpt_oss_in_four_bits(unsloth, tmp_path):
    tensors, plain = unsloth
    stored = rewritten(plain, tmp_path / "stored", tensors, BITSANDBYTES)
    check(stored, plain, tmp_path)
    check_command(stored, tmp_path)


def test_a_missing_expert_is_named(unsloth, tmp_path):
    tensors, plain = unsloth
    tensors = {key: tensor for key, tensor in tensors.items() if "down_projs.3.weight" not in key}
    with pytest.raises(ConfigError, match=r"experts\.down_projs\.3 does not agree"):
        Driver(rewritten(plain, tmp_path / "stored", tensors, BITSANDBYTES), device="cpu")


def test_only_the_experts_in_nvfp4_as_nvidia_has_gemma_4(tmp_path):
    text = FAMILIES["gemma4-moe"].settings["text_config"] | {"moe_intermediate_size": 48}
    base = save_base("gemma4-moe", "generate", tmp_path / "base", text_config=text)
    config = {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "kv_cache_scheme": {"num_bits": 8, "type": "float"},
    }
    check(write_quantized(base, tmp_path / "stored", {".experts.": nvfp4}, config), base, tmp_path)
