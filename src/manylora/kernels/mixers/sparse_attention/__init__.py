"""Attention over the groups of tokens that an indexer has chosen."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from manylora.kernels.interface import LinearOutput, MixerKind
from manylora.kernels.mixers.attention import AttentionWeights


@dataclass(frozen=True, kw_only=True)
class SparseAttentionWeights(AttentionWeights):
    """Causal and gated, with plain scores and no window."""

    group_size: int
    dense_tokens: int
    """A sequence's first tokens, which attend to all before them."""


class SparseAttentionOperations(Protocol):
    def store(self, qkv: LinearOutput, weights: SparseAttentionWeights) -> Tensor:
        """As attention's."""

    def attend_to(self, heads: Tensor, chosen: Tensor, weights: SparseAttentionWeights) -> Tensor:
        """Each later token attends to its `chosen` groups, and to the group that is incomplete."""


SPARSE_ATTENTION: MixerKind[SparseAttentionOperations] = MixerKind(
    cpu=f"{__name__}.cpu:CpuSparseAttention", cuda=f"{__name__}.cuda:CudaSparseAttention"
)
