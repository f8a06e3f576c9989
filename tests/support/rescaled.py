"""Tiny bases whose channels are rescaled as AWQ and SmoothQuant do it, which leaves their output as
it was.
"""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.families import open_base

RECIPE = "default_stage:\n  default_modifiers:\n    AWQModifier: {duo_scaling: true}\n"
_INT8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True},
        }
    },
}


def _draw(*shape):
    return 0.4 * 6 ** torch.rand(shape)


def _weight(module):
    """A view as [outputs, inputs]."""
    return module.weight.T if type(module).__name__ == "Conv1D" else module.weight


def _divide_norm(norm, readers):
    scales = _draw(len(norm.weight))
    offset = float(type(norm).__name__.startswith(("Gemma2", "Gemma3", "Qwen3_5")))
    norm.weight.copy_((norm.weight + offset) / scales - offset)
    if getattr(norm, "bias", None) is not None:
        norm.bias /= scales
    for reader in readers:
        reader *= scales


def _divide_rows(producer, reader, count, head_size=None):
    """The producer's last `count` rows. Each of its heads may feed several of the reader's."""
    scales = _draw(count)
    _weight(producer)[-count:] /= scales[:, None]
    if producer.bias is not None:
        producer.bias[-count:] /= scales
    repeats = _weight(reader).shape[1] // count
    _weight(reader).mul_(
        scales.view(-1, head_size or count).repeat_interleave(repeats, 0).flatten()
    )


def _matrices(module, *names):
    return [_weight(getattr(module, name)) for name in names if hasattr(module, name)]


def _rescale_attention(block):
    if hasattr(block, "linear_attn"):
        names = [f"in_proj_{part}" for part in ("qkv", "z", "a", "b")]
        _divide_norm(block.input_layernorm, _matrices(block.linear_attn, *names))
        return
    attention = block.self_attn
    _divide_norm(
        block.input_layernorm, _matrices(attention, "q_proj", "k_proj", "v_proj", "qkv_proj")
    )
    if hasattr(attention, "v_proj"):
        _divide_rows(
            attention.v_proj, attention.o_proj, attention.v_proj.out_features, attention.head_dim
        )


def _rescale_feed_forward(mlp):
    """Returns the matrices that read its input."""
    producer = mlp.up_proj if hasattr(mlp, "up_proj") else mlp.gate_up_proj
    _divide_rows(producer, mlp.down_proj, mlp.down_proj.in_features)
    return _matrices(mlp, "gate_proj", "up_proj", "gate_up_proj")


def _rescale_mixture(mlp):
    experts = mlp.experts
    if experts.is_transposed:  # gpt-oss, whose activation would not pass a scale on
        return [experts.gate_up_proj.mT, mlp.router.weight]
    count, _, width = experts.down_proj.shape
    scales = _draw(count, width)
    experts.gate_up_proj[:, width:] /= scales[:, :, None]
    experts.down_proj *= scales[:, None]
    readers = [experts.gate_up_proj, *_matrices(mlp, "gate", "shared_expert_gate")]
    if hasattr(mlp, "shared_expert"):
        readers += _rescale_feed_forward(mlp.shared_expert)
    return readers


@torch.no_grad()
def save_rescaled(original, folder, **saving):
    """Not yet rounded, so that adapters must come out exactly."""
    torch.manual_seed(0)
    model = open_base(original)
    for block in model.modules():
        if hasattr(block, "ln_1"):
            _divide_norm(block.ln_1, _matrices(block.attn, "c_attn"))
            _divide_rows(block.attn.c_attn, block.attn.c_proj, block.attn.embed_dim)
            _divide_norm(block.ln_2, _matrices(block.mlp, "c_fc"))
        elif hasattr(block, "input_layernorm"):
            _rescale_attention(block)
            rescale = _rescale_mixture if hasattr(block.mlp, "experts") else _rescale_feed_forward
            norm = getattr(block, "pre_feedforward_layernorm", block.post_attention_layernorm)
            _divide_norm(norm, rescale(block.mlp))
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    model.save_pretrained(folder, **saving)
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder


def save_rounded(source, folder, bits=8):
    """In compressed-tensors' INT8, of which only that many bits are used."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        step = tensors[name].abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        tensors[f"{name}_scale"] = step
        tensors[name] = (tensors[name] / step).round().to(torch.int8)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": _INT8}))
    return folder


def write_card(folder, original):
    (folder / "README.md").write_text(
        f"---\nlicense: mit\nbase_model:\n- {original}\n---\n\n# A quantized model\n"
    )
    return folder
