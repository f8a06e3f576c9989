"""A tiny random model of every family that takes images, with its tokenizer and processor files."""

import json
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from tests.support.families import FAMILIES, need_model_type
from tests.support.tiny import byte_tokenizer, reference_model, save_adapter

IMAGE_TOKEN = 259
"""Each family's special tokens follow those of `byte_tokenizer`, and the image's comes first."""
PATCH = 4
_VOCABULARY = 320
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


class Markup(NamedTuple):
    placeholder: str
    """What the chat template writes for an image."""
    tokens: dict
    """Special tokens, by the attribute of the tokenizer that names each."""
    unnamed: tuple = ()


class VisionFamily(NamedTuple):
    model_type: str
    settings: dict
    markup: Markup
    image_processor: dict
    projector: str
    """The name by which `modules_to_save` takes the projector."""
    processor: dict | None = None


def _text(family, **changes):
    settings = FAMILIES[family].settings
    sizes = {"vocab_size": _VOCABULARY, "max_position_embeddings": 1024}
    return settings.get("text_config", settings) | sizes | changes


_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_UNEVEN = {"image_mean": [0.48, 0.45, 0.41], "image_std": [0.27, 0.26, 0.28]}
_VIT = {
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": PATCH,
    "initializer_range": 0.1,
}
_QWEN_VIT = {"depth": 2, "num_heads": 2, "patch_size": PATCH, "initializer_range": 0.1}
_QWEN_SIZES = {"hidden_size": 48, "intermediate_size": 40, "out_hidden_size": 64}
_QWEN3_VIT = _QWEN_SIZES | {"num_position_embeddings": 25}
_DEEPSTACK = _QWEN3_VIT | {"deepstack_visual_indexes": [0, 1]}
_GEMMA4_VIT = _VIT | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 256}
_GEMMA4_MARKUP = Markup(
    "<|image|>",
    {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
    ("<|video|>",),
)


def _qwen(model_type, text, vision):
    tokens = {
        "image_token": "<|image_pad|>",
        "vision_bos_token": "<|vision_start|>",
        "vision_eos_token": "<|vision_end|>",
        "video_token": "<|video_pad|>",
    }
    settings = {
        "text_config": text,
        "vision_config": _QWEN_VIT | vision,
        "image_token_id": IMAGE_TOKEN,
        "vision_start_token_id": IMAGE_TOKEN + 1,
        "vision_end_token_id": IMAGE_TOKEN + 2,
        "video_token_id": IMAGE_TOKEN + 3,
    }
    image_processor = _UNEVEN | {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": PATCH,
        "merge_size": 2,
        "temporal_patch_size": 2,
        "size": {"shortest_edge": 256, "longest_edge": 4096},
    }
    markup = Markup("<|vision_start|><|image_pad|><|vision_end|>", tokens)
    return VisionFamily(model_type, settings, markup, image_processor, "merger")


def _gemma4(model_type, text, vision, processor="Gemma4ImageProcessor"):
    settings = {
        "text_config": text,
        "vision_config": vision,
        "image_token_id": IMAGE_TOKEN,
        "boi_token_id": IMAGE_TOKEN + 1,
        "eoi_token_id": IMAGE_TOKEN + 2,
        "initializer_range": 0.1,
    }
    image_processor = {
        "image_processor_type": processor,
        "patch_size": PATCH,
        "pooling_kernel_size": 3,
        "max_soft_tokens": 70,
    }
    return VisionFamily(model_type, settings, _GEMMA4_MARKUP, image_processor, "embed_vision")


def _smolvlm(model_type, processor):
    settings = {
        "text_config": _text("llama", model_type="llama"),
        "vision_config": _VIT | {"image_size": 24},
        "scale_factor": 2,
        "image_token_id": IMAGE_TOKEN,
        "pad_token_id": 0,
    }
    tokens = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
    }
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    image_processor = _HALVES | {
        "image_processor_type": processor,
        "size": {"longest_edge": 48},
        "max_image_size": {"longest_edge": 24},
    }
    markup = Markup("<image>", tokens, ("<end_of_utterance>", *tiles))
    return VisionFamily(
        model_type, settings, markup, image_processor, "connector", {"image_seq_len": 9}
    )


VISION_FAMILIES = {
    "qwen2-vl": _qwen(
        "qwen2_vl", _text("qwen2.5-vl"), {"embed_dim": 48, "hidden_size": 64, "mlp_ratio": 2}
    ),
    "qwen2.5-vl": _qwen(
        "qwen2_5_vl",
        _text("qwen2.5-vl"),
        _QWEN_SIZES | {"fullatt_block_indexes": [1], "window_size": 4 * PATCH},
    ),
    "qwen3-vl": _qwen("qwen3_vl", _text("qwen3-vl"), _DEEPSTACK),
    "qwen3-vl-moe": _qwen("qwen3_vl_moe", _text("qwen3-vl-moe"), _DEEPSTACK),
    "qwen3.5": _qwen("qwen3_5", _text("qwen3.5"), _QWEN3_VIT),
    "qwen3.5-moe": _qwen("qwen3_5_moe", _text("qwen3.5-moe"), _QWEN3_VIT),
    "qwen4-moe": _qwen("qwen4_moe", _text("qwen4-moe"), _QWEN3_VIT),
    "gemma3": VisionFamily(
        "gemma3",
        {
            "text_config": _text("gemma3"),
            "vision_config": _VIT | {"image_size": 40, "vision_use_head": False},
            "mm_tokens_per_image": 25,
            "image_token_index": IMAGE_TOKEN,
            "boi_token_index": IMAGE_TOKEN + 1,
            "eoi_token_index": IMAGE_TOKEN + 2,
        },
        Markup(
            "<start_of_image>",
            {
                "image_token": "<image_soft_token>",
                "boi_token": "<start_of_image>",
                "eoi_token": "<end_of_image>",
            },
        ),
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 40, "width": 40}},
        "multi_modal_projector",
        {"image_seq_length": 25},
    ),
    "gemma4-small": _gemma4(
        "gemma4",
        _text("gemma4-small", vocab_size_per_layer_input=_VOCABULARY),
        _GEMMA4_VIT | {"use_clipped_linears": True},
    ),
    "gemma4-large": _gemma4(
        "gemma4",
        _text("gemma4-large", use_bidirectional_attention="vision"),
        _GEMMA4_VIT | {"standardize": True},
    ),
    "gemma4-unified": _gemma4(
        "gemma4_unified",
        _text("gemma4-large", use_bidirectional_attention="vision", sliding_window=72),
        {"patch_size": PATCH, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 80},
        "Gemma4UnifiedImageProcessor",
    ),
    "mistral3": VisionFamily(
        "mistral3",
        {
            "text_config": _text("mistral", model_type="mistral", sliding_window=None),
            "vision_config": _VIT | {"model_type": "pixtral", "head_dim": 24, "image_size": 64},
            "image_token_index": IMAGE_TOKEN,
        },
        Markup("[IMG]", {}, ("[IMG]", "[IMG_BREAK]", "[IMG_END]")),
        _UNEVEN
        | {
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": PATCH,
            "size": {"longest_edge": 64},
        },
        "multi_modal_projector",
        {"patch_size": PATCH, "spatial_merge_size": 2},
    ),
    "smolvlm": _smolvlm("idefics3", "Idefics3ImageProcessor"),
    "smolvlm2": _smolvlm("smolvlm", "SmolVLMImageProcessor"),
}


def save_vision_model(name, folder, **overrides):
    """Every tensor is moved off its initial value, at which dropping it might go unnoticed."""
    family = VISION_FAMILIES[name]
    need_model_type(family.model_type)
    folder = Path(folder)
    torch.manual_seed(0)
    settings = deepcopy(family.settings) | overrides
    config = transformers.AutoConfig.for_model(family.model_type, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.1 if parameter.dim() == 1 else 0.05))
        for key, tensor in model.state_dict().items():
            if key.endswith(("layer_scalar", "std_scale", "std_bias")):
                tensor.uniform_(0.5, 1.5)
            elif key.endswith(("input_max", "output_max")):
                tensor.uniform_(1, 2)
            elif key.endswith(("input_min", "output_min")):
                tensor.uniform_(-2, -1)
            elif key.endswith("A_log"):  # as trained, some heads remember for long
                tensor.copy_(torch.linspace(-5, 1, len(tensor)))
    model.save_pretrained(folder)

    markup = family.markup
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([*markup.tokens.values(), *markup.unnamed], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", markup.placeholder)
    tokenizer.save_pretrained(folder)
    named = json.loads((folder / "tokenizer_config.json").read_text()) | markup.tokens
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    (folder / "preprocessor_config.json").write_text(json.dumps(family.image_processor))
    if family.processor:
        (folder / "processor_config.json").write_text(json.dumps(family.processor))
    return folder


def open_vision_model(base, adapter=None):
    """transformers' reading of the model, with PEFT's of an adapter."""
    return reference_model(base, adapter, transformers.AutoModelForImageTextToText)


def save_vision_adapter(base, folder, seed=0, **lora_config):
    """By default it is on every linear layer, those of the tower and the projector included."""
    auto_class = transformers.AutoModelForImageTextToText
    return save_adapter(base, folder, seed, auto_class=auto_class, **lora_config)


def save_model_and_adapter(name, root):
    base = save_vision_model(name, root / "base")
    return base, save_vision_adapter(base, root / "tower")
