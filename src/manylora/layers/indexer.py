"""Qwen4's sparse attention: an indexer chooses groups of tokens, and attention reads only those."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from manylora.config.engine import PAGE_TOKENS
from manylora.errors import ConfigError
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.indexer import INDEXER, IndexerWeights
from manylora.kernels.mixers.sparse_attention import SPARSE_ATTENTION, SparseAttentionWeights
from manylora.layers.attention import Attention
from manylora.layers.batch import Batch
from manylora.layers.mixer import Mixer, MixerSize
from manylora.layers.norm import RMSNorm
from manylora.layers.rotary import Rotary
from manylora.layers.state import Paged, State
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Heads


class GroupChooser(Mixer):
    """Chooses groups of `group_size` tokens, up to `budget` tokens; see `IndexerWeights`.

    Every rank does all of this. `norms` are those of the queries and the key.
    """

    kind = INDEXER
    weights: IndexerWeights

    def __init__(
        self,
        heads: Heads,
        group_size: int,
        budget: int,
        rotary: Rotary,
        norms: tuple[RMSNorm, RMSNorm],
    ) -> None:
        super().__init__()
        if PAGE_TOKENS % group_size:
            raise ConfigError(
                f"config.json gives the indexer groups of {group_size} tokens, and only sizes "
                f"that divide {PAGE_TOKENS} are implemented. Serve another model."
            )
        self._heads = heads
        self._group_size = group_size
        self._budget = budget
        self._rotary = rotary
        self._norms = norms

    def size(self, itemsize: int) -> MixerSize:
        key_size = self._heads.size // self._group_size
        return MixerSize(self._heads.count * key_size // 2, kept_bytes=key_size * itemsize)

    def _gather(self, context: LoadContext) -> IndexerWeights:
        query_norm, key_norm = self._norms
        self._dtype = context.dtype
        return IndexerWeights(
            heads=self._heads.count,
            head_size=self._heads.size,
            group_size=self._group_size,
            top=self._budget // self._group_size,
            query_norm=query_norm.weights,
            key_norm=key_norm.weights,
            rotary=self._rotary.table(context),
        )

    def state(self) -> State:
        shape = (self.weights.slot_size,)
        return Paged(shape, self._dtype, window=None, parts=1, tokens_per_slot=self._group_size)

    def use_state(self, tensors: Sequence[Tensor], page_table: Tensor) -> None:
        self.weights = replace(self.weights, cache=tensors[0][0], page_table=page_table)

    def forward(self, x: LinearOutput, batch: Batch) -> Tensor:
        weights = self.weights
        if batch.angles is not None:
            weights = replace(weights, rotary=batch.angles)
        return batch.kernels.mixer(INDEXER).select(x, weights)


class SparseAttention(Attention):
    """Gated attention to what `chooser` picks."""

    kind = SPARSE_ATTENTION
    weights: SparseAttentionWeights

    def __init__(
        self, heads: Heads, chooser: GroupChooser, rotary: Rotary, norms: tuple[RMSNorm, RMSNorm]
    ) -> None:
        super().__init__(heads, rotary=rotary, norms=norms, gated=True)
        self._chooser = (chooser,)

    def _gather(self, context: LoadContext) -> SparseAttentionWeights:
        [chooser] = self._chooser
        return SparseAttentionWeights(
            **vars(super()._gather(context)),
            group_size=chooser.weights.group_size,
            dense_tokens=chooser.weights.dense_tokens,
        )

    def attend_to(self, qkv: LinearOutput, chosen: Tensor, batch: Batch) -> Tensor:
        heads = self.store(qkv, batch)
        return batch.kernels.mixer(SPARSE_ATTENTION).attend_to(heads, chosen, self.weights)
