"""Pictures for tests, and what transformers' own processors make of them."""

import base64
import importlib
import io
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

_CLASSES = {
    "gemma3": ("Gemma3Processor", "Gemma3ImageProcessorPil"),
    "gemma4": ("Gemma4Processor", "Gemma4ImageProcessorPil"),
    "idefics3": ("Idefics3Processor", "Idefics3ImageProcessorPil"),
    "mistral3": ("PixtralProcessor", "PixtralImageProcessorPil"),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", "Qwen2VLImageProcessorPil"),
    "qwen3_5": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil"),
    "qwen3_vl": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil"),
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


def _pixtral_processor():
    """Its module imports a function from torchvision's image processor, which Pillow's has too."""
    package = "transformers.models.pixtral"
    name = f"{package}.image_processing_pixtral"
    sys.modules[name] = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    try:
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[name]


def open_processor(folder, own_files=None):
    """transformers' processor, less the parts for video and sound, which need torchvision."""
    import transformers

    folder = Path(folder)
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    whole, for_images = (getattr(transformers, name) for name in _CLASSES[model_type])
    if model_type == "mistral3":
        whole = _pixtral_processor()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    parts = dict.fromkeys(whole.get_attributes()) | {
        "tokenizer": tokenizer,
        "image_processor": for_images.from_pretrained(own_files or folder),
    }
    file = folder / "processor_config.json"
    settings = json.loads(file.read_text()) if file.exists() else {}
    with mock.patch.object(whole, "check_argument_for_proper_class"):
        return whole(**parts, **settings, chat_template=tokenizer.chat_template)


def reference_inputs(processor, messages, images, **keywords):
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(
        text=[prompt], images=images, return_tensors="pt", add_special_tokens=False, **keywords
    )
