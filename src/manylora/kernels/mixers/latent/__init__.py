"""Latent attention, whose cache holds one short vector for each token and all heads.

A head's key and value are kv_b_proj of that latent. They are never made: the key half of the matrix
multiplies the query instead, and the value half multiplies the attended latent. An adapter's
scale, bias and LoRA on kv_b_proj are divided in the same way, for each token's own adapter.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from manylora.kernels.interface import LinearOutput, MixerKind, NormWeights


@dataclass(frozen=True, kw_only=True)
class LatentWeights:
    heads: int
    latent_size: int
    plain_size: int
    """A query has this many values that meet its head's own key, and then the rotated ones."""
    rotated_size: int
    """The size of the one rotated key that all heads share."""
    value_size: int
    scale: float
    expansion: Tensor
    """kv_b_proj, as [heads, plain_size + value_size, latent_size]."""
    site: int
    """kv_b_proj's index in an adapter's table."""
    latent_norm: NormWeights
    query_norm: NormWeights | None
    """Set if queries are compressed too."""
    rotary: Tensor
    """[positions, 2, rotated pairs]: cosines and sines, in float32."""
    interleaved: bool
    """Neighbours rotate as a pair, in place of a value from each half."""
    query_gain: Tensor | None = None
    """A factor on the queries at each position."""
    cache_dtype: torch.dtype
    """A cache of uint8 holds e4m3, unscaled."""
    cache: Tensor | None = None
    """[slots, latent_size + rotated_size]. Without one, each span is a whole sequence."""
    page_table: Tensor | None = None

    @property
    def query_size(self) -> int:
        """The size of a compressed query, or 0."""
        return len(self.query_norm.weight) if self.query_norm else 0


class LatentOperations(Protocol):
    def store(self, compressed: LinearOutput, weights: LatentWeights) -> tuple[Tensor, Tensor]:
        """Take each token's compressed query, its latent and its shared key, side by side.

        Returns the normed queries, and the cache with the rest in it. If there is no cache, the
        second tensor has a row for each token of the step.
        """

    def attend(self, queries: LinearOutput, latents: Tensor, weights: LatentWeights) -> Tensor:
        """Return each head's output. `latents` is what `store` gave."""


LATENT: MixerKind[LatentOperations] = MixerKind(
    cpu=f"{__name__}.cpu:CpuLatent", cuda=f"{__name__}.cuda:CudaLatent"
)
