"""The part of a check that shows a picture, without which a vision tower's LoRA does nothing."""

import io
from base64 import b64encode
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from manylora.check.case import Case
from manylora.errors import ConfigError, RequestError
from manylora.images.decode import ImageDecoder
from manylora.images.pipeline import ImagePlan, plan_image, prepare_image, shrunk_image

_QUESTION = "What does this picture show? Name each shape and its colour, from left to right."


@dataclass(frozen=True)
class ImageProbe:
    file: bytes
    text: str
    """What follows the picture."""
    plan: ImagePlan
    feature_id: int
    token_ids: tuple[int, ...] = ()
    """The prompt and the reply, as the subject has given them."""
    num_scored: int = 0
    """How many of the last tokens the subject has scored."""

    @property
    def url(self) -> str:
        media_type = Image.open(io.BytesIO(self.file)).get_format_mimetype()
        return f"data:{media_type};base64,{b64encode(self.file).decode()}"

    @property
    def parts(self) -> list[dict[str, Any]]:
        return [
            {"type": "image_url", "image_url": {"url": self.url}},
            {"type": "text", "text": self.text},
        ]

    @property
    def num_features(self) -> int:
        """How many tokens the subject has made of the picture."""
        return self.token_ids.count(self.feature_id)

    def answered(
        self, prompt: list[int], reply: list[int], logprobs: list[float]
    ) -> tuple["ImageProbe", np.ndarray]:
        """Keep what follows the picture. `logprobs` are those of the last tokens."""
        if self.feature_id in reply:  # transformers would take it for a part of the picture
            end = reply.index(self.feature_id)
            logprobs = logprobs[: end - len(reply)]
            reply = reply[:end]
        token_ids = (*prompt, *reply)
        count = len(logprobs)
        if self.feature_id in token_ids:
            count = min(count, token_ids[::-1].index(self.feature_id))
        scored = np.array(logprobs[len(logprobs) - count :])
        return replace(self, token_ids=token_ids, num_scored=count), scored


def make_image_probe(case: Case, path: str | None, text: str | None) -> ImageProbe | None:
    """None if no picture was given, and the adapter has nothing that needs one."""
    sentences = case.sentences
    if case.base.task == "generate":
        can_show = not case.weights.invocation
    else:
        can_show = bool(sentences.messages and sentences.has_processor)
    if path is None and not (case.changes_tower and can_show):
        return None
    if not can_show:
        raise RequestError(
            "--image cannot check an aLoRA, or a model that pools without sentence-transformers' "
            "files for images. Remove it."
        )
    processor = case.images.processor_with(None)
    try:
        file = Path(path).expanduser().read_bytes() if path else _draw_sample()
        opened = ImageDecoder(case.args.max_image_pixels).open(file)
        plan = plan_image(opened, [case.images.limit], processor, case.model_spec.max_model_len)
    except (OSError, RequestError) as error:
        raise ConfigError(f"The picture {path or 'of the check'} cannot be used. {error}") from None
    return ImageProbe(file, text or _QUESTION, plan, case.model_spec.config.image_token_id)


def sentence_input(case: Case, probe: ImageProbe) -> dict[str, Any]:
    """The input of sentence-transformers, which has the adapter's processor but not its limit."""
    image = shrunk_image(probe.plan, ImageDecoder(case.args.max_image_pixels))
    return {"image": image, "text": probe.text}


def reference_inputs(case: Case, probe: ImageProbe) -> dict[str, Any]:
    """The arguments of transformers' model."""
    [(_, arrays)] = prepare_image(probe.plan, ImageDecoder(case.args.max_image_pixels))
    scale, shift = map(np.array, probe.plan.processor.scale_and_shift())
    pixels = arrays["pixel_values"]
    if "image_grid_thw" in arrays:  # a row for each patch, one colour after another
        values = pixels.reshape(len(pixels), 3, -1) * scale[:, None] + shift[:, None]
    elif "image_position_ids" in arrays:  # a row for each patch, one pixel after another
        values = pixels.reshape(-1, 3) * scale + shift
    else:
        values = pixels * scale[:, None, None] + shift[:, None, None]

    inputs = {name: torch.tensor(array) for name, array in arrays.items()}
    inputs["pixel_values"] = torch.tensor(values.reshape(pixels.shape))
    inputs["input_ids"] = torch.tensor([probe.token_ids])
    # Without these, transformers would give the picture the mask and the positions of text.
    types = (inputs["input_ids"] == probe.feature_id).long()
    model_type = case.model_spec.config.model_type
    if model_type == "gemma3":
        inputs["token_type_ids"] = types
    elif model_type.startswith(("qwen", "gemma4")):
        inputs["mm_token_type_ids"] = types
    return inputs


def _draw_sample() -> bytes:
    # Qwen's processors take this size as it is, so torchvision's rounding stays out of the gap.
    picture = Image.linear_gradient("L").resize((448, 224)).convert("RGB")
    draw = ImageDraw.Draw(picture)
    draw.ellipse((30, 80, 150, 200), "red")
    draw.rectangle((170, 110, 270, 210), "green")
    draw.polygon([(290, 200), (420, 200), (355, 70)], "blue")
    draw.text((130, 15), "Platform 9", "yellow", font_size=40)
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
