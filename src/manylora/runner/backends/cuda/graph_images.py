"""The tensors from which a CUDA graph reads a step's images. Each has a row for every token."""

from torch import Tensor

from manylora.layers.batch import ImageFeatures
from manylora.runner.backends.interface import StepImages


def allocate(example: StepImages, tokens: int) -> StepImages:
    def like(tensor: Tensor) -> Tensor:
        return tensor.new_zeros(tokens, *tensor.shape[1:])

    indices, values = example.features
    angles = None if example.angles is None else like(example.angles)
    return StepImages(ImageFeatures(like(indices), like(values)), angles)


def first(images: StepImages, tokens: int) -> StepImages:
    """Return views of the first rows, for a smaller graph."""
    indices, values = images.features
    angles = None if images.angles is None else images.angles[:tokens]
    return StepImages(ImageFeatures(indices[:tokens], values[:tokens]), angles)


def fill(inputs: StepImages, images: StepImages) -> None:
    """Copy a step's images into a graph's inputs.

    Spare rows change nothing: they set the first feature's embedding again, and add zeros to it.
    """
    indices, values = inputs.features
    count = len(images.features.indices)
    indices[:count] = images.features.indices
    values[:count] = images.features.values
    indices[count:] = images.features.indices[0]
    values[count:, 0] = images.features.values[0, 0]
    values[count:, 1:] = 0
    if inputs.angles is not None and images.angles is not None:
        inputs.angles[: len(images.angles)] = images.angles
