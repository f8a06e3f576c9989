from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.convolution import CONVOLUTION, ConvolutionWeights
from manylora.layers.batch import Batch
from manylora.layers.mixer import MixerSize, RecurrentLayer
from manylora.layers.state import Recurrent, State
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Width
from manylora.weights.sites import Site


class Convolution(RecurrentLayer):
    """A causal Conv1d of each channel alone, which no adapter changes; see `ConvolutionWeights`.

    Its inputs come `after` those columns of the product that it is given.
    """

    kind = CONVOLUTION
    weights: ConvolutionWeights

    def __init__(
        self,
        channels: Width,
        taps: int,
        *,
        bias: bool,
        gated: bool = False,
        after: Width | None = None,
    ) -> None:
        super().__init__()
        self._channels = channels
        self._taps = taps
        self._has_bias = bias
        self._gated = gated
        self._after = after

    def sites(self, path: str) -> Sequence[Site]:
        self._path = path
        return ()

    def size(self, itemsize: int) -> MixerSize:
        width = self._taps * self._channels.whole
        return MixerSize(width, kept_bytes=4 * width, recurrent=True)

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        def read(name: str, *shape: int) -> Tensor:
            whole = checkpoint.open(f"{self._path}.{name}", (self._channels.whole, *shape))
            return self._channels.take(whole, 0, context.ranks).to(context.device).float().clone()

        self.weights = ConvolutionWeights(
            taps=read("weight", 1, self._taps).flatten(1).T.contiguous(),
            bias=read("bias") if self._has_bias else None,
            gated=self._gated,
            first=self._after.local(context.ranks) if self._after else 0,
        )

    def state(self) -> State:
        return Recurrent((tuple(self.weights.taps.shape),))

    def use_state(self, tensors: Sequence[Tensor], page_table: Tensor) -> None:
        self.weights = replace(self.weights, history=tensors[0], page_table=page_table)

    def advance(self, batch: Batch, x: LinearOutput, *more: Tensor) -> Tensor:
        return batch.kernels.mixer(CONVOLUTION).convolve(x, self.weights)
