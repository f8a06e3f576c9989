"""Each family's way to resize an image, cut it into patches, and expand its placeholder."""

from collections.abc import Mapping
from types import MappingProxyType

from manylora.images.processors.base import ImageProcessor
from manylora.images.processors.gemma3 import Gemma3Processor
from manylora.images.processors.gemma4 import Gemma4Processor, Gemma4UnifiedProcessor
from manylora.images.processors.idefics import IdeficsProcessor
from manylora.images.processors.mistral import PixtralProcessor
from manylora.images.processors.qwen import QwenProcessor

PROCESSORS: Mapping[str, type[ImageProcessor]] = MappingProxyType(
    {
        "gemma3": Gemma3Processor,
        "gemma4": Gemma4Processor,
        "gemma4_unified": Gemma4UnifiedProcessor,
        "idefics3": IdeficsProcessor,
        "mistral3": PixtralProcessor,
        "qwen2_5_vl": QwenProcessor,
        "qwen2_vl": QwenProcessor,
        "qwen3_5": QwenProcessor,
        "qwen3_5_moe": QwenProcessor,
        "qwen4": QwenProcessor,
        "qwen4_moe": QwenProcessor,
        "qwen4_exp": QwenProcessor,
        "qwen3_vl": QwenProcessor,
        "qwen3_vl_moe": QwenProcessor,
        "smolvlm": IdeficsProcessor,
    }
)
"""By the `model_type` in config.json."""
