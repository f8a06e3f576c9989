from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from manylora.errors import ConfigError
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.latent import LATENT, LatentWeights
from manylora.kernels.table import Entry
from manylora.layers.batch import Batch
from manylora.layers.linear import Linear
from manylora.layers.mixer import Mixer, MixerSize
from manylora.layers.norm import RMSNorm
from manylora.layers.rotary import Rotary
from manylora.layers.state import Paged, State
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Heads, Width
from manylora.weights.sites import Change, Site


class LatentSizes(NamedTuple):
    """See `LatentWeights`."""

    heads: int
    latent: int
    plain: int
    rotated: int
    value: int

    def by_head(self, size: int) -> Width:
        """A width with `size` values for each head. Ranks share the heads."""
        return Heads(self.heads, self.heads, size).query


class LatentAttention(Mixer):
    """Latent attention, with the kv_b_proj that it absorbs. It stands where that module does.

    Every rank keeps the whole cache.
    """

    kind = LATENT
    weights: LatentWeights

    def __init__(
        self,
        sizes: LatentSizes,
        rotary: Rotary,
        *,
        scale: float,
        interleaved: bool,
        latent_norm: RMSNorm,
        query_norm: RMSNorm | None,
    ) -> None:
        super().__init__()
        self._sizes = sizes
        self._rotary = rotary
        self._scale = scale
        self._interleaved = interleaved
        self._norms = latent_norm, query_norm
        self._expansion = (Linear(sizes.latent, sizes.by_head(sizes.plain + sizes.value)),)

    def size(self, itemsize: int) -> MixerSize:
        sizes = self._sizes
        width = sizes.heads * (sizes.plain + sizes.rotated + sizes.value) // 2
        return MixerSize(width, kept_bytes=(sizes.latent + sizes.rotated) * itemsize)

    def sites(self, path: str) -> Sequence[Site]:
        return self._expansion[0].sites(path)

    def pack(self, part: int, change: Change) -> Entry:
        return self._expansion[0].pack(part, change)

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        sizes = self._sizes
        latent_norm, query_norm = self._norms
        rotary = self._rotary.table(context)
        if 2 * rotary.shape[2] != sizes.rotated:
            raise ConfigError(
                f"config.json's head_dim and partial_rotary_factor rotate {2 * rotary.shape[2]} "
                f"values of a head, but its qk_rope_head_dim is {sizes.rotated}. Mend it."
            )
        [linear] = self._expansion
        # Each head multiplies by it from both sides, which no packed format allows.
        linear.load(sites, first, checkpoint, context.unpacked())
        matrix = context.put(linear.weights.weight.dense())
        del linear.weights
        expansion = matrix.view(-1, sizes.plain + sizes.value, sizes.latent)
        self.weights = LatentWeights(
            heads=len(expansion),
            latent_size=sizes.latent,
            plain_size=sizes.plain,
            rotated_size=sizes.rotated,
            value_size=sizes.value,
            scale=self._scale,
            expansion=expansion,
            site=first,
            latent_norm=latent_norm.weights,
            query_norm=query_norm.weights if query_norm else None,
            rotary=rotary,
            interleaved=self._interleaved,
            query_gain=self._rotary.query_gain(context),
            cache_dtype=context.cache_dtype or context.dtype,
        )

    def state(self) -> State:
        width = self._sizes.latent + self._sizes.rotated
        return Paged((width,), self.weights.cache_dtype, None, parts=1)

    def use_state(self, tensors: Sequence[Tensor], page_table: Tensor) -> None:
        self.weights = replace(self.weights, cache=tensors[0][0], page_table=page_table)

    def store(self, compressed: LinearOutput, batch: Batch) -> tuple[Tensor, Tensor]:
        """See `LatentOperations.store`."""
        return batch.kernels.mixer(LATENT).store(compressed, self.weights)

    def forward(self, queries: LinearOutput, latents: Tensor, batch: Batch) -> Tensor:
        return batch.kernels.mixer(LATENT).attend(queries, latents, self.weights)
