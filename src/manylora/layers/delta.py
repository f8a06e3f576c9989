from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from manylora.errors import ConfigError
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.delta import DELTA, DeltaWeights
from manylora.layers.batch import Batch
from manylora.layers.mixer import MixerSize, RecurrentLayer
from manylora.layers.norm import RMSNorm
from manylora.layers.state import Recurrent, State
from manylora.layers.vector import Vector
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Heads


class GatedDelta(RecurrentLayer):
    """The gated delta rule, with the convolution before it and the gated norm after it.

    See `DeltaWeights`. `heads` counts the value heads, and the key heads that they share.
    """

    kind = DELTA
    weights: DeltaWeights

    def __init__(
        self,
        heads: Heads,
        value_size: int,
        convolution: Vector,
        log_rates: Vector,
        time_bias: Vector,
        norm: RMSNorm,
        sigmoid_gate: bool = False,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.value_size = value_size
        self._sigmoid_gate = sigmoid_gate
        self._borrowed = convolution, log_rates, time_bias, norm
        if any(size < 16 or size.bit_count() > 1 for size in (heads.size, value_size)):
            raise ConfigError(
                f"config.json gives the delta layers heads of {heads.size} by {value_size}, and "
                "only powers of two from 16 up are implemented. Serve another model."
            )

    def size(self, itemsize: int) -> MixerSize:
        width = self.heads.query.whole * self.value_size
        return MixerSize(width, kept_bytes=4 * width, recurrent=True)

    def _gather(self, context: LoadContext) -> DeltaWeights:
        heads = self.heads
        convolution, log_rates, time_bias, norm = self._borrowed
        return DeltaWeights(
            heads=heads.query.local(context.ranks) // heads.size,
            key_heads=heads.key_value.local(context.ranks) // heads.size,
            key_size=heads.size,
            value_size=self.value_size,
            convolution=convolution.values.flatten(1).T.contiguous(),
            rates=-log_rates.values.exp(),
            time_bias=time_bias.values,
            norm=norm.weights,
            sigmoid_gate=self._sigmoid_gate,
        )

    def state(self) -> State:
        weights = self.weights
        matrices = weights.heads, weights.value_size, weights.key_size
        return Recurrent((matrices, tuple(weights.convolution.shape)))

    def use_state(self, tensors: Sequence[Tensor], page_table: Tensor) -> None:
        self.weights = replace(
            self.weights, state=tensors[0], history=tensors[1], page_table=page_table
        )

    def advance(self, batch: Batch, x: LinearOutput, *more: Tensor) -> Tensor:
        return batch.kernels.mixer(DELTA).recur(x, self.weights)
