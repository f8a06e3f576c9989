"""Softmax attention over a paged cache of keys and values."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from manylora.kernels.interface import LinearOutput, MixerKind, NormWeights
from manylora.kernels.native.record import Constant, Record


@dataclass(frozen=True, kw_only=True)
class AttentionWeights:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: bool
    window: int | None
    """The furthest distance at which a query sees a key: a causal sliding window, less one."""
    soft_cap: float | None
    rotary: Tensor | None
    """[positions, 2, rotated pairs]: cosines and sines, in float32."""
    query_norm: NormWeights | None = None
    key_norm: NormWeights | None = None
    norms_values: bool = False
    query_gain: Tensor | None = None
    """A factor on the queries at each position."""
    sinks: Tensor | None = None
    """A logit for each head, in softmax's denominator only."""
    gated: bool = False
    """Each query is followed by its gate."""
    two_way_images: bool = False
    """A causal query also sees the keys up to its entry in `Spans.last_keys`."""
    stores: bool = True
    """False: the product has queries alone, and the cache is another layer's."""
    cache: Tensor | None = None
    """[2, slots, kv_heads, head_size]. Without one, each span is a whole sequence."""
    page_table: Tensor | None = None
    """[rows, pages]. Its entries before the window may be stale."""

    @property
    def has_plain_scores(self) -> bool:
        """Whether a library's attention, which knows only a scale and a mask, gives our result."""
        return self.soft_cap is None and self.sinks is None

    @property
    def caches_fp8(self) -> bool:
        """A cache of uint8 holds e4m3, unscaled.

        Queries then see every key as it is stored, even their own.
        """
        return self.cache is not None and self.cache.dtype == torch.uint8

    @cached_property
    def record(self) -> Record:
        """The same fields, for the CPU's kernels."""
        cache = self.cache
        if cache is not None and self.caches_fp8:
            cache = cache.view(torch.float8_e4m3fn)
        return Record(
            heads=self.heads,
            kv_heads=self.kv_heads,
            size=self.head_size,
            # Layers that agree in these two share their code.
            size_bound=Constant(max(128, self.head_size)),
            heads_together=Constant(min(4, self.heads // self.kv_heads)),
            gated=self.gated,
            scale=float(self.scale),
            soft_cap=None if self.soft_cap is None else float(self.soft_cap),
            sinks=self.sinks,
            rotary=None if self.rotary is None else self.rotary.contiguous(),
            pairs=0 if self.rotary is None else self.rotary.shape[2],
            cache=cache,
            slots=0 if cache is None else cache.shape[1],
            page_table=self.page_table,
            pages=0 if self.page_table is None else self.page_table.stride(0),
        )


class AttentionOperations(Protocol):
    def store(self, qkv: LinearOutput, weights: AttentionWeights) -> Tensor:
        """Normalise and rotate the heads, and write keys and values to the cache.

        This may overwrite `qkv`.
        """

    def attend(self, heads: Tensor, weights: AttentionWeights) -> Tensor: ...


ATTENTION: MixerKind[AttentionOperations] = MixerKind(
    cpu=f"{__name__}.cpu:CpuAttention", cuda=f"{__name__}.cuda:CudaAttention"
)
