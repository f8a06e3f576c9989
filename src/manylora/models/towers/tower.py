"""What the engine needs from a vision tower, and what it gives one to run with."""

import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor, nn

from manylora.errors import RequestError
from manylora.kernels.table import Stage
from manylora.layers import Attention, Batch
from manylora.layers.layer import Layer
from manylora.protocol import PromptImage
from manylora.weights.sites import Site
from manylora.weights.tower_names import as_module_weight, spellings

Arrays = Mapping[str, np.ndarray]
"""What an image processor returns for one image."""
Encoding = Generator[None, None, Tensor]
"""A tower's pass. It pauses after each block, so that a large image can take several steps."""

_OUTER_MODULES = re.compile(r"^(model\.)+")
_BUFFERS = (".position_ids", ".inv_freq")
"""Older checkpoints store these tables, which follow from the config."""


class TowerCall(Protocol):
    """One pass over some images, each with its own adapter. Nothing here waits for the device."""

    @property
    def images(self) -> Sequence[PromptImage]: ...

    def upload(self, array: np.ndarray) -> Tensor: ...

    def pixels(self, image: PromptImage, array: np.ndarray, colour_dim: int) -> Tensor:
        """Upload some of an image's pixels, normalised and in the model's dtype."""

    def batch(
        self, stage: Stage, lengths: Sequence[Sequence[int]], angles: Tensor | None = None
    ) -> Batch:
        """Return a flat batch. Each image has spans of these lengths, which attend within."""


class Tower(nn.Module):
    """A vision tower with its projector. Its modules have their names in transformers' backbone.

    It is no part of the `Model`, so a step of text never meets it.
    """

    projectors: ClassVar[tuple[str, ...]]
    """The modules that run over features. The others run over patches."""
    unused: ClassVar[tuple[str, ...]] = ()
    """Modules that a checkpoint may have, and that do not affect the features."""
    patches_per_feature: int
    usual_features: int
    """An engine has room for an image of this many features, however small its device."""
    most_features: int
    """The most that the family's processor makes of an image with its published settings."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.width: int = config.text_config.hidden_size
        self.depth = 1
        """The vectors of that width in a feature: an embedding, and one a deepstack layer."""
        self.tile_patches: int | None = None
        """The most patches that attend to each other, if that is not all of an image's."""
        self.grid_merge = 0
        """For M-RoPE: the side of a feature, in patches. 0 if the decoder's positions are plain."""
        self.exact_features: int | None = None
        """The most features of an image that can be served exactly, if there is such a bound."""

    def encode(self, call: TowerCall) -> Encoding:
        """Return the features of all the call's images, in order, as [features, depth * width]."""
        raise NotImplementedError

    def count_features(self, arrays: Arrays) -> int:
        """Return how many features an image has. Raise RequestError if its arrays do not fit."""
        raise NotImplementedError

    def blank_image(self) -> Arrays:
        """Return a small image, on which the kernels can be compiled."""
        raise NotImplementedError

    def attends_both_ways(self, layer: Attention) -> bool:
        """Return whether the tokens of an image all see each other in this layer of the decoder."""
        return False

    def rotary_axes(self, pairs: int) -> np.ndarray:
        """For M-RoPE, return the axis of each rotated pair: 0 for time, 1 for row, 2 for column."""
        raise NotImplementedError

    def prepare_decoder(self, decoder: nn.Module) -> None:
        """Tell the decoder's layers, before they load, how to attend within an image."""
        for layer in decoder.modules():
            if isinstance(layer, Attention):
                layer.two_way_images = self.attends_both_ways(layer)

    def layers_and_sites(self) -> list[tuple[Layer, list[Site]]]:
        projectors = tuple(f"model.{name}." for name in self.projectors)
        found = []
        for path, layer in self.named_modules(prefix="model"):
            if isinstance(layer, Layer):
                stage: Stage = "projector" if f"{path}.".startswith(projectors) else "tower"
                # --quantization fp8 leaves a tower alone, as published FP8 checkpoints do.
                sites = [replace(site, stage=stage, quantizes=False) for site in layer.sites(path)]
                found.append((layer, sites))
        return found

    def owns(self, key: str) -> bool:
        """Return whether a checkpoint's tensor or module is the tower's or the projector's."""
        names = spellings(_OUTER_MODULES.sub("", f"{key}."))
        return any(name.partition(".")[0] in self._modules for name in names)

    def rename(self, key: str) -> str | None:
        """Return the name here of a tensor that it owns, or None if that has no use."""
        names = spellings(as_module_weight(_OUTER_MODULES.sub("", key)))
        name = next(filter(self._has_owner, names), names[-1])
        if name.endswith(_BUFFERS) or name.startswith(tuple(f"{each}." for each in self.unused)):
            return None
        return f"model.{name}"

    def _has_owner(self, name: str) -> bool:
        try:
            self.get_submodule(name.rpartition(".")[0])
        except AttributeError:
            return False
        return True


def feature_batch(call: TowerCall) -> Batch:
    """Return the projector's batch, which has a row for each feature."""
    return call.batch("projector", [[image.num_features] for image in call.images])


def expect(arrays: Arrays, name: str, *shape: int | None) -> np.ndarray:
    """Return one of an image's arrays if it has this shape, in which None is any size."""
    array = arrays.get(name)
    kinds = "uf" if name == "pixel_values" else "iu"
    if not isinstance(array, np.ndarray) or array.dtype.kind not in kinds:
        raise misfit(f"{name} is missing, or has the wrong type")
    sizes_fit = all(size in (None, found) for size, found in zip(shape, array.shape, strict=False))
    if array.ndim != len(shape) or not sizes_fit or not array.size:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise misfit(f"{name} has the shape {list(array.shape)}, not [{wanted}]")
    return array


def misfit(cause: str) -> RequestError:
    return RequestError(
        f"An image does not fit this model's vision tower: {cause}. Check that the image "
        "processor's settings belong to the model."
    )
