"""Qwen4's indexer, which chooses the groups of earlier tokens that each token attends to."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from manylora.kernels.interface import LinearOutput, MixerKind, NormWeights


@dataclass(frozen=True, kw_only=True)
class IndexerWeights:
    """The product holds `heads` queries and one raw key.

    A group's key is the mean of its tokens' raw keys, normalised, and rotated as its first token
    is. Its score is the sum over the heads of relu(query . key).
    """

    heads: int
    head_size: int
    group_size: int
    top: int
    """The complete groups that a token chooses."""
    query_norm: NormWeights
    key_norm: NormWeights
    rotary: Tensor
    """[positions, 2, rotated pairs]: cosines and sines, in float32."""
    cache: Tensor | None = None
    """[groups, slot_size]. Without one, each span is a whole sequence."""
    page_table: Tensor | None = None

    @property
    def slot_size(self) -> int:
        """A slot has a group's key, its tokens' raw keys, and its first token's row of `rotary`.

        With those, a group can be completed in a later step, and again after a rejected draft.
        """
        return (1 + self.group_size) * self.head_size + 2 * self.rotary.shape[2]

    @property
    def dense_tokens(self) -> int:
        """A sequence's first tokens, which have too few complete groups to leave any out."""
        return (self.top + 1) * self.group_size - 1


class IndexerOperations(Protocol):
    def select(self, x: LinearOutput, weights: IndexerWeights) -> Tensor:
        """Return [tokens, top]: each token's best complete groups, the earlier of equal ones.

        The rows of a sequence's `dense_tokens` mean nothing.
        """


INDEXER: MixerKind[IndexerOperations] = MixerKind(
    cpu=f"{__name__}.cpu:CpuIndexer", cuda=f"{__name__}.cuda:CudaIndexer"
)
