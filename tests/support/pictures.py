"""Pictures for tests, and what transformers' own processors make of them."""

import base64
import importlib.util
import io
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

_CLASSES = {
    "gemma3": ("gemma3.Gemma3Processor", "gemma3.Gemma3ImageProcessorPil"),
    "gemma4": ("gemma4.Gemma4Processor", "gemma4.Gemma4ImageProcessorPil"),
    "idefics3": ("idefics3.Idefics3Processor", "idefics3.Idefics3ImageProcessorPil"),
    "mistral3": ("pixtral.PixtralProcessor", "pixtral.PixtralImageProcessorPil"),
    "qwen2_5_vl": ("qwen2_5_vl.Qwen2_5_VLProcessor", "qwen2_vl.Qwen2VLImageProcessorPil"),
    "qwen3_5": ("qwen3_vl.Qwen3VLProcessor", "qwen2_vl.Qwen2VLImageProcessorPil"),
    "qwen3_vl": ("qwen3_vl.Qwen3VLProcessor", "qwen2_vl.Qwen2VLImageProcessorPil"),
}


def picture(width=40, height=24, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_url_part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def text(words):
    return {"type": "text", "text": words}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def _import_class(name, prefix):
    """Some modules ask torchvision's image processor for functions that Pillow's has too."""
    family, name = name.split(".")
    package = f"transformers.models.{family}"
    alias = f"{package}.image_processing_{family}"
    pillows = f"{package}.image_processing_pil_{family}"
    if importlib.util.find_spec(pillows):
        sys.modules[alias] = importlib.import_module(pillows)
    try:
        return getattr(importlib.import_module(f"{package}.{prefix}_{family}"), name)
    finally:
        sys.modules.pop(alias, None)


def open_processor(folder, own_files=None):
    """transformers' processor, less the parts for video and sound, which need torchvision."""
    import transformers

    folder = Path(folder)
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    whole, for_images = map(
        _import_class, _CLASSES[model_type], ("processing", "image_processing_pil")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    parts = dict.fromkeys(whole.get_attributes()) | {
        "tokenizer": tokenizer,
        "image_processor": for_images.from_pretrained(own_files or folder),
    }
    file = folder / "processor_config.json"
    settings = json.loads(file.read_text()) if file.exists() else {}
    settings.pop("processor_class", None)
    with mock.patch.object(whole, "check_argument_for_proper_class"):
        return whole(**parts, **settings, chat_template=tokenizer.chat_template)


def reference_inputs(processor, messages, images, **keywords):
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(
        text=[prompt], images=images, return_tensors="pt", add_special_tokens=False, **keywords
    )
