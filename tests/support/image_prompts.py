"""Prompts with random images as the engine takes them, and transformers' logprobs for them."""

import hashlib

import numpy as np
import torch

from manylora.protocol import PromptImage
from tests.support.engine import random_prompt
from tests.support.vision import IMAGE_TOKEN, PATCH, VISION_FAMILIES

SAMPLING = {"max_tokens": 4, "suppressed_tokens": tuple(range(IMAGE_TOKEN, IMAGE_TOKEN + 4))}
"""transformers finds images and videos by their ids, so it cannot follow an answer that has one."""
_SCALE = (0.012, 0.014, 0.013)
_SHIFT = (-1.5, -1.7, -1.6)
_SEPARATOR = IMAGE_TOKEN + 1
_GEMMA4_FEATURES = 70
"""Its processor pads every image to this many."""


class ImagePrompt(list):
    """Token ids with their images. A piece is a length of text, or (rows, columns, seed)."""

    def __init__(self, family, *pieces):
        self.model_type = VISION_FAMILIES[family].model_type
        self.images = []
        self._normalised = []
        for index, piece in enumerate(pieces):
            if isinstance(piece, int):
                self += random_prompt(piece, index)
            else:
                self._add_image(*piece)

    def _add_image(self, rows, columns, seed):
        shape, colour_dim, others, runs = _describe(self.model_type, rows, columns)
        pixels = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
        later_dims = (1,) * (len(shape) - colour_dim - 1)
        scale, shift = np.array([_SCALE, _SHIFT], np.float32).reshape(2, 3, *later_dims)
        normalised = pixels * scale + shift
        if self.model_type.startswith(("qwen", "gemma4")):  # these flatten each patch
            pixels = pixels.reshape(*shape[:-2], -1)
            normalised = normalised.reshape(pixels.shape)

        ranges = []
        for run in runs:
            self.append(_SEPARATOR)
            ranges.append((len(self), len(self) + run))
            self += [IMAGE_TOKEN] * run
        self._normalised.append(torch.from_numpy(normalised))
        image = PromptImage(
            identity=hashlib.sha256(f"{rows} {columns} {seed}".encode()).digest(),
            ranges=tuple(ranges),
            arrays={"pixel_values": pixels, **others},
            scale=_SCALE,
            shift=_SHIFT,
        )
        self.images.append(image)

    def reference_inputs(self, generated=(), plain=False):
        """With `plain`, images get the positions and the causal mask of text."""
        ids = torch.tensor([[*self, *generated]])
        types = torch.zeros_like(ids)
        inputs = {"input_ids": ids}
        if not self.images:
            return inputs
        for image in self.images:
            types[0, image.start : image.stop] = 0 if plain else 1
        pixels = self._normalised
        for name in self.images[0].arrays.keys() - {"pixel_values"}:
            inputs[name] = torch.cat([torch.tensor(image.arrays[name]) for image in self.images])
        if self.model_type == "mistral3":
            height, width = inputs["image_sizes"].max(0).values.tolist()
            pad = torch.nn.functional.pad
            pixels = [pad(x, (0, width - x.shape[3], 0, height - x.shape[2])) for x in pixels]
        elif self.model_type == "gemma3":
            inputs["token_type_ids"] = types
        elif self.model_type.startswith(("qwen", "gemma4")):
            inputs["mm_token_type_ids"] = types
        if plain and self.model_type.startswith("qwen"):
            inputs["position_ids"] = torch.arange(ids.shape[1]).expand(3, 1, -1)
        is_tiled = self.model_type in ("idefics3", "smolvlm")
        return inputs | {"pixel_values": torch.cat(pixels, int(is_tiled))}


def _describe(model_type, rows, columns):
    """The pixels' shape and their colours' dimension, the other arrays, and the runs of tokens."""
    cells = rows * columns
    if model_type.startswith("qwen"):
        grid = np.array([[1, 2 * rows, 2 * columns]])
        return (4 * cells, 3, 2 * PATCH**2), 1, {"image_grid_thw": grid}, [cells]
    if model_type == "gemma3":
        return (1, 3, 40, 40), 1, {}, [25]
    if model_type.startswith("gemma4"):
        merge = 3 if model_type == "gemma4" else 1
        positions = np.full((1, _GEMMA4_FEATURES * merge**2, 2), -1)
        real = np.indices((columns * merge, rows * merge)).T.reshape(-1, 2)
        positions[0, : len(real)] = real
        shape = (*positions.shape[:2], (3 * PATCH // merge) ** 2, 3)
        return shape, 3, {"image_position_ids": positions}, [cells]
    if model_type == "mistral3":
        size = (2 * PATCH * rows, 2 * PATCH * columns)
        return (1, 3, *size), 1, {"image_sizes": np.array([size])}, [columns] * rows
    return (1, rows, 3, 24, 24), 2, {}, [9] * rows


@torch.no_grad()
def image_gaps(answer, reference, plain=False):
    """The distance of each logprob that was returned from the reference model's."""
    assert answer.last.error is None, answer.last.error
    prompt = answer.prompt
    if isinstance(prompt, ImagePrompt):
        inputs = prompt.reference_inputs(answer.tokens[:-1], plain)
    else:
        inputs = {"input_ids": torch.tensor([prompt + answer.tokens[:-1]])}
    for module in reference.modules():
        if hasattr(module, "rope_deltas"):  # Qwen keeps these from its last call
            module.rope_deltas = None
    logprobs = reference(**inputs, use_cache=False).logits[0].float().log_softmax(-1)
    theirs = logprobs.gather(1, torch.tensor([*prompt[1:], *answer.tokens])[:, None])[:, 0]
    ours = torch.tensor([entry.logprob for entry in answer.prompt_logprobs + answer.logprobs])
    return (ours - theirs[-len(ours) :]).abs().numpy()
