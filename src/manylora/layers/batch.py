from typing import NamedTuple

from torch import Tensor

from manylora.kernels.interface import Kernels


class ImageFeatures(NamedTuple):
    """What the vision tower has made of the images among a step's tokens."""

    indices: Tensor
    """The tokens of the flat batch that are images'."""
    values: Tensor
    """[those tokens, depth, width]: their embeddings, and what the first layers' outputs gain."""


class Batch(NamedTuple):
    """One step's tokens, flat and unpadded. Models pass it to every layer."""

    token_ids: Tensor
    positions: Tensor
    token_types: Tensor
    kernels: Kernels
    images: ImageFeatures | None = None
    angles: Tensor | None = None
    """A rotary table with a row for each token, in a step where positions have several axes."""
    verifies: bool = False
    """Whether the step has draft tokens, which recurrent layers may have to take back."""

    def with_images(self, embeddings: Tensor) -> Tensor:
        """Return the embeddings, with the images' features in place of their placeholders'."""
        if self.images is None:
            return embeddings
        return embeddings.index_copy(0, self.images.indices, self.images.values[:, 0])

    def with_deepstack(self, residual: Tensor, layer: int) -> Tensor:
        """Return the residual, with any features that Qwen3-VL adds to this layer's output."""
        if self.images is None or layer + 1 >= self.images.values.shape[1]:
            return residual
        return residual.index_add(0, self.images.indices, self.images.values[:, layer + 1])

    def narrow(self, *states: Tensor) -> tuple["Batch", list[Tensor]]:
        """After the last attention, keep only the token of each span that is read.

        See `FastPath`.
        """
        assert self.kernels.narrowed
        index, kernels = self.kernels.narrowed
        narrowed = Batch(
            token_ids=self.token_ids.index_select(0, index),
            positions=self.positions.index_select(0, index),
            token_types=self.token_types.index_select(0, index),
            kernels=kernels,
        )
        return narrowed, [state.index_select(0, index) for state in states]
