"""The Mamba-2 layer that Nemotron and Granite share."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from manylora.layers import Batch, Heads, Linear, LinearOutput, Vector
from manylora.layers.convolution import Convolution
from manylora.layers.mamba import SelectiveScan
from manylora.layers.norm import GroupNorm


@dataclass(frozen=True, kw_only=True)
class MambaShape:
    hidden_size: int
    heads: Heads
    """Its KV heads are the groups that share B and C."""
    state_size: int
    taps: int
    bias: bool
    convolution_bias: bool
    time_limits: tuple[float, float]
    eps: float


class Mamba2(nn.Module):
    def __init__(self, shape: MambaShape) -> None:
        super().__init__()
        inner = shape.heads.query
        shared = replace(shape.heads, size=shape.state_size).key_value
        scalars = replace(shape.heads, size=1).query
        channels = inner + shared + shared
        self.in_proj = Linear(shape.hidden_size, inner + channels + scalars, bias=shape.bias)
        self.conv1d = Convolution(channels, shape.taps, bias=shape.convolution_bias, after=inner)
        self.A_log = Vector(scalars)
        self.dt_bias = Vector(scalars)
        self.D = Vector(scalars)
        self.norm = GroupNorm(inner, shape.eps)
        self.scan = SelectiveScan(
            shape.heads,
            shape.state_size,
            shape.time_limits,
            log_rates=self.A_log,
            time_bias=self.dt_bias,
            skip=self.D,
            norm=self.norm,
        )
        self.out_proj = Linear(inner, shape.hidden_size, bias=shape.bias)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        projected = self.in_proj(x, batch)
        scanned = self.scan(batch, projected, self.conv1d(batch, projected))
        return self.out_proj(scanned, batch)
