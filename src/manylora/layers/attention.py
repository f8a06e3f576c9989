from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from manylora.kernels.interface import LinearOutput, MixerKind
from manylora.kernels.mixers.attention import ATTENTION, AttentionWeights
from manylora.layers.batch import Batch
from manylora.layers.mixer import Mixer, MixerSize
from manylora.layers.norm import RMSNorm
from manylora.layers.rotary import Rotary
from manylora.layers.state import Paged, Shared, State
from manylora.layers.vector import Vector
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Heads


class Attention(Mixer):
    """From a fused query, key and value product to the input of the output projection.

    With `window`, a token sees only those at most that far away. `norms` are for each head's query
    and key, before the rotation, and `norms_values` gives values such a norm without weights.
    `sinks` has a logit for each head that only enters softmax's denominator. If `gated`, each query
    is followed by a gate of its size, whose sigmoid multiplies the head's output. A layer that
    `shares` an earlier one's keys and values takes a product of queries alone.
    """

    kind: ClassVar[MixerKind] = ATTENTION
    weights: AttentionWeights

    def __init__(
        self,
        heads: Heads,
        *,
        rotary: Rotary | None = None,
        causal: bool = True,
        scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        norms: tuple[RMSNorm, RMSNorm] | None = None,
        norms_values: bool = False,
        sinks: Vector | None = None,
        gated: bool = False,
        shares: "Attention | None" = None,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.rotary = rotary
        self._causal = causal
        self._gated = gated
        self._scale = scale or heads.size**-0.5
        self.window = window
        self.two_way_images = False
        """Whether the tokens of an image all see each other. A vision tower sets this."""
        self._soft_cap = soft_cap
        self._norms = norms
        self._norms_values = norms_values
        self.stores = shares is None
        self._borrowed = sinks, shares

    def size(self, itemsize: int) -> MixerSize:
        kept_bytes = 2 * self.heads.key_value.whole * itemsize if self.stores else 0
        return MixerSize(self.heads.query.whole, kept_bytes, self.window)

    def _gather(self, context: LoadContext) -> AttentionWeights:
        heads = self.heads
        sinks, _ = self._borrowed
        self._dtype = context.cache_dtype or context.dtype
        window = self.window
        if window is not None and window >= context.max_positions:
            window = None  # it would never hide a key
        return AttentionWeights(
            heads=heads.query.local(context.ranks) // heads.size,
            kv_heads=heads.key_value.local(context.ranks) // heads.size,
            head_size=heads.size,
            scale=self._scale,
            causal=self._causal,
            window=window,
            soft_cap=self._soft_cap,
            rotary=self.rotary.table(context) if self.rotary else None,
            query_gain=self.rotary.query_gain(context) if self.rotary else None,
            query_norm=self._norms[0].weights if self._norms else None,
            key_norm=self._norms[1].weights if self._norms else None,
            norms_values=self._norms_values,
            sinks=sinks.values if sinks else None,
            gated=self._gated,
            two_way_images=self.two_way_images,
            stores=self.stores,
        )

    def state(self) -> State:
        _, shares = self._borrowed
        if shares:
            return Shared(shares)
        return Paged(
            (self.weights.kv_heads, self.weights.head_size), self._dtype, self.weights.window
        )

    def use_state(self, tensors: Sequence[Tensor], page_table: Tensor) -> None:
        self.weights = replace(self.weights, cache=tensors[0], page_table=page_table)

    def forward(self, qkv: LinearOutput, batch: Batch) -> Tensor:
        return self.attend(self.store(qkv, batch), batch)

    def store(self, qkv: LinearOutput, batch: Batch) -> Tensor:
        """The heads, normalised and rotated.

        The keys and values also go to the cache, if there is one.
        """
        weights = self.weights
        if batch.angles is not None:
            weights = replace(weights, rotary=batch.angles)
        return batch.kernels.mixer(self.kind).store(qkv, weights)

    def attend(self, heads: Tensor, batch: Batch, shared: Tensor | None = None) -> Tensor:
        """`shared` is what `store` gave in the layer that this one shares."""
        weights = self.weights
        if shared is not None and weights.cache is None:
            heads = torch.cat([heads, shared[:, -2 * weights.kv_heads * weights.head_size :]], 1)
        return batch.kernels.mixer(self.kind).attend(heads, weights)
