"""The Mamba-2 layer that Nemotron and Granite share."""

from dataclasses import replace

from torch import Tensor, nn

from manylora.layers import Batch, Heads, Linear, LinearOutput, Vector
from manylora.layers.convolution import Convolution
from manylora.layers.mamba import SelectiveScan
from manylora.layers.norm import GroupNorm


class Mamba2(nn.Module):
    """The KV heads of `heads` are the groups that share B and C."""

    def __init__(
        self,
        hidden_size: int,
        heads: Heads,
        *,
        state_size: int,
        taps: int,
        bias: bool,
        convolution_bias: bool,
        time_limits: tuple[float, float],
        eps: float,
    ) -> None:
        super().__init__()
        inner = heads.query
        shared = replace(heads, size=state_size).key_value
        scalars = replace(heads, size=1).query
        channels = inner + shared + shared
        self.in_proj = Linear(hidden_size, inner + channels + scalars, bias=bias)
        self.conv1d = Convolution(channels, taps, bias=convolution_bias, after=inner)
        self.A_log = Vector(scalars)
        self.dt_bias = Vector(scalars)
        self.D = Vector(scalars)
        self.norm = GroupNorm(inner, eps)
        self.scan = SelectiveScan(
            heads,
            state_size,
            time_limits,
            log_rates=self.A_log,
            time_bias=self.dt_bias,
            skip=self.D,
            norm=self.norm,
        )
        self.out_proj = Linear(inner, hidden_size, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        projected = self.in_proj(x, batch)
        scanned = self.scan(batch, projected, self.conv1d(batch, projected))
        return self.out_proj(scanned, batch)
