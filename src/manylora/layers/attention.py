from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from manylora.adapters.sites import Site
from manylora.kernels.interface import AttentionWeights, Product
from manylora.layers.batch import Batch
from manylora.layers.checkpoint import Checkpoint
from manylora.layers.layer import Layer, LoadContext
from manylora.layers.norm import RMSNorm
from manylora.layers.parallel import Heads
from manylora.layers.rotary import Rotary


class Attention(Layer):
    """From a fused query, key and value product to the input of the output projection.

    With `reach`, a token sees only those at most that far away. `norms` are for each head's query and key, before
    the rotation; they must also be attributes of the parent module, assigned before this layer.
    """

    def __init__(
        self,
        heads: Heads,
        *,
        rotary: Rotary | None = None,
        causal: bool = True,
        scale: float | None = None,
        reach: int | None = None,
        soft_cap: float | None = None,
        norms: tuple[RMSNorm, RMSNorm] | None = None,
    ) -> None:
        super().__init__()
        self._heads, self._rotary, self._causal, self._norms = heads, rotary, causal, norms
        self._scale, self._reach, self._soft_cap = scale or heads.size**-0.5, reach, soft_cap

    def sites(self, path: str) -> Sequence[Site]:
        return ()

    def load(self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext) -> None:
        heads = self._heads
        self.weights = AttentionWeights(
            heads=heads.query.local(context.ranks) // heads.size,
            kv_heads=heads.key_value.local(context.ranks) // heads.size,
            head_size=heads.size,
            scale=self._scale,
            causal=self._causal,
            reach=self._reach if self._reach is not None and self._reach < context.max_positions else None,
            soft_cap=self._soft_cap,
            rotary=self._rotary.table(context) if self._rotary else None,
            query_norm=self._norms[0].weights if self._norms else None,
            key_norm=self._norms[1].weights if self._norms else None,
        )

    def use_cache(self, cache: Tensor) -> None:
        self.weights = replace(self.weights, cache=cache)

    def forward(self, qkv: Product, batch: Batch) -> Tensor:
        return batch.kernels.attend(qkv, self.weights)
