"""An RMS norm over groups of a row, with a weight for every column, in PyTorch."""

from torch import Tensor

from manylora.kernels.interface import NormWeights, Spans
from manylora.kernels.table import Field


def group_norm(
    x: Tensor, groups: int, weights: NormWeights, spans: Spans, mean_squares: Tensor | None = None
) -> Tensor:
    """Each token takes its own adapter's weight. `mean_squares` stands in for those of x."""
    grouped = x.float().unflatten(1, (groups, -1))
    if mean_squares is None:
        mean_squares = grouped.square().mean(2)
    unit = (grouped * (mean_squares.view(-1, groups, 1) + weights.eps).rsqrt()).flatten(1)
    out = unit * weights.weight
    for adapter, first, stop in spans.groups:
        gain = adapter.tensor(weights.site, Field.SCALE, x.shape[1]) if adapter else None
        if gain is not None:
            tokens = slice(spans.bounds[first], spans.bounds[stop])
            out[tokens] = unit[tokens] * gain
    return out.to(x.dtype)
