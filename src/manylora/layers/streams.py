from torch import Tensor

from manylora.kernels.mixers.streams import STREAMS, Injection, StreamWeights
from manylora.layers.batch import Batch
from manylora.layers.linear import Linear
from manylora.layers.mixer import Mixer, MixerSize
from manylora.layers.norm import GroupNorm
from manylora.weights.context import LoadContext


class Streams(Mixer):
    """Blends `count` residual streams into a block's input, through gates of low `rank`.

    `down` gives that rank, and then may give a logit for each stream's share of the block's output.
    """

    kind = STREAMS
    weights: StreamWeights

    def __init__(self, count: int, rank: int, norm: GroupNorm, down: Linear, up: Linear) -> None:
        super().__init__()
        self._count = count
        self._rank = rank
        self._borrowed = norm, down, up

    def size(self, itemsize: int) -> MixerSize:
        return MixerSize(width=0, kept_bytes=0)

    def _gather(self, context: LoadContext) -> StreamWeights:
        norm, _, _ = self._borrowed
        return StreamWeights(count=self._count, rank=self._rank, norm=norm.weights)

    def forward(
        self, streams: Tensor, injection: Injection | None, batch: Batch
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Add the last block's output. Return a block's input, the streams and their shares."""
        _, down, up = self._borrowed
        operations = batch.kernels.mixer(STREAMS)
        streams, normed = operations.inject(streams, injection, self.weights)
        narrow, shares = operations.activate(down(normed, batch), self.weights)
        return operations.blend(normed, up(narrow, batch), self.weights), streams, shares
