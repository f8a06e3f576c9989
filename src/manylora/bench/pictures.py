"""Images in a benchmark: a vision tower's shape, its processor's files, and random pictures."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from manylora.bench.vocabulary import SPECIAL_TOKENS, write_tokenizer

_IMAGE_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
_AS_PUBLISHED = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
    "mamba_ssm_dtype": "float32",
}
"""transformers assumes most of these, but vLLM must be told."""


class Vision(NamedTuple):
    """What a benchmark must know of a Qwen model's tower."""

    cell: int
    """The side of the square of pixels that becomes one token."""
    placeholder: tuple[int, int, int]
    """The tokens that stand for an image in a prompt, before they are expanded."""
    patches_per_token: int
    patch_parameters: int
    """In the matrices that each patch passes through."""
    token_parameters: int
    attention_width: int
    """Summed over the layers."""

    def tokens(self, size: tuple[int, int]) -> int:
        width, height = size
        return round(width / self.cell) * round(height / self.cell)

    def operations(self, size: tuple[int, int]) -> float:
        """Return the arithmetic of encoding one image."""
        tokens = self.tokens(size)
        patches = tokens * self.patches_per_token
        products = patches * self.patch_parameters + tokens * self.token_parameters
        return 2 * products + 4 * patches**2 * self.attention_width


def with_qwen3_5_tower(text: Mapping[str, Any], **vision: int) -> dict[str, Any]:
    """Return the config of a Qwen3.5 that has this language model and a tower of these sizes."""
    first_id = len(SPECIAL_TOKENS)
    language = {name: value for name, value in text.items() if name != "architectures"}
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": False,
        "text_config": language | _AS_PUBLISHED,
        "vision_config": {
            "out_hidden_size": text["hidden_size"],
            "patch_size": 16,
            "deepstack_visual_indexes": [],
            **vision,
        },
        **{name: first_id + index for index, name in enumerate(_IMAGE_TOKENS)},
    }


def write_processor(folder: Path, config: Mapping[str, Any]) -> None:
    """Give a built-in shape its processor's files. vLLM's processor also needs a tokenizer."""
    settings = {
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
        "patch_size": config["vision_config"]["patch_size"],
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    for_images = settings | {"image_processor_type": "Qwen2VLImageProcessor"}
    for_videos = settings | {"video_processor_type": "Qwen3VLVideoProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(for_images))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(for_videos))
    vocab_size = config["text_config"]["vocab_size"]
    write_tokenizer(folder, vocab_size, config["model_type"], tuple(_IMAGE_TOKENS.values()))


def random_picture(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """Return noise, so that no cache has seen it."""
    width, height = size
    return Image.frombytes("RGB", size, rng.bytes(3 * width * height))
