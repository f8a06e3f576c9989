from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.mamba import MAMBA, MambaWeights
from manylora.layers.batch import Batch
from manylora.layers.mixer import MixerSize, RecurrentLayer
from manylora.layers.norm import GroupNorm
from manylora.layers.state import Recurrent, State
from manylora.layers.vector import Vector
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Heads


class SelectiveScan(RecurrentLayer):
    """Mamba-2 after its convolution, with the gated norm; see `MambaWeights`.

    `heads` counts the heads, and the groups that they form.
    """

    kind = MAMBA
    weights: MambaWeights

    def __init__(
        self,
        heads: Heads,
        state_size: int,
        time_limits: tuple[float, float],
        *,
        log_rates: Vector,
        time_bias: Vector,
        skip: Vector,
        norm: GroupNorm,
    ) -> None:
        super().__init__()
        self._heads = heads
        self._state_size = state_size
        self._time_limits = time_limits
        self._borrowed = log_rates, time_bias, skip, norm

    def size(self, itemsize: int) -> MixerSize:
        width = self._heads.query.whole * self._state_size
        return MixerSize(width, kept_bytes=4 * width, recurrent=True)

    def _gather(self, context: LoadContext) -> MambaWeights:
        heads = self._heads
        log_rates, time_bias, skip, norm = self._borrowed
        self._ranks = context.ranks
        return MambaWeights(
            heads=heads.query.local(context.ranks) // heads.size,
            groups=heads.key_value.local(context.ranks) // heads.size,
            head_size=heads.size,
            state_size=self._state_size,
            rates=-log_rates.values.exp(),
            time_bias=time_bias.values,
            time_limits=self._time_limits,
            skip=skip.values,
            norm=norm.weights,
        )

    def state(self) -> State:
        weights = self.weights
        return Recurrent(((weights.heads, weights.head_size, weights.state_size),))

    def use_state(self, tensors: Sequence[Tensor], page_table: Tensor) -> None:
        self.weights = replace(self.weights, state=tensors[0], page_table=page_table)

    def advance(self, batch: Batch, x: LinearOutput, *more: Tensor) -> Tensor:
        [convolved] = more
        mamba = batch.kernels.mixer(MAMBA)
        y = mamba.scan(x, convolved, self.weights)
        return mamba.norm(y, self.weights, self._shared_mean_squares(y))

    def _shared_mean_squares(self, y: Tensor) -> Tensor | None:
        """Return each token's mean square over this rank's group, if other ranks share that."""
        ranks = self._ranks
        sharers = self._heads.sharers(ranks)
        if sharers == 1:
            return None
        group = ranks.rank // sharers
        sums = y.new_zeros(ranks.size, len(y)).float()
        sums[group] = y.float().square().sum(1)
        group_width = self._heads.query.whole // self._heads.kv_count
        return ranks.all_reduce(sums)[group] / group_width
