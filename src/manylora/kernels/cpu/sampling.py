import torch
from torch import Tensor


def sample(logits: Tensor, knobs: Tensor) -> Tensor:
    """One token a row, or -1 if the row has no usable logits.

    A row of `knobs` is temperature, top-k, top-p, min-p and a uniform draw, which picks from the cumulative
    distribution in vocabulary order. Tokens that tie at a cut-off are all kept.
    """
    peak, tokens = logits.max(1)
    usable = peak.isfinite()
    if len(rows := torch.nonzero((knobs[:, 0] > 0) & usable)[:, 0]):
        temperature, top_k, top_p, min_p, draw = knobs[rows].split(1, 1)
        mass = ((logits[rows] - peak[rows, None]) / temperature).exp()
        mass *= mass >= min_p
        if (top_k > 0).any() or (top_p < 1).any():
            mass *= mass >= _cut_off(mass, top_k.long(), top_p)
        total = mass.double().cumsum(1)
        tokens[rows] = torch.searchsorted(total, draw * total[:, -1:], right=True)[:, 0]
    return torch.where(usable, tokens, -1).int()


def _cut_off(mass: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    top_k = torch.where(top_k > 0, top_k, mass.shape[1]).clamp(max=mass.shape[1])
    ranked = mass.topk(int(top_k.max())).values
    by_count = ranked.gather(1, top_k - 1)
    kept = (mass * (mass >= by_count)).sum(1, keepdim=True)
    last = torch.searchsorted(ranked.cumsum(1), top_p * kept).clamp(max=top_k - 1)
    return torch.where(top_p < 1, ranked.gather(1, last), by_count)
