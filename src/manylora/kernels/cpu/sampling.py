import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import SamplingColumn


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """One token a row, or -1 if the row has no usable logits.

    Each row has its `SamplingColumn`s. The draw picks from the cumulative distribution in
    vocabulary order. Tokens that tie at a cut-off are all kept.
    """
    peak, tokens = logits.max(1)
    usable = peak.isfinite()
    rows = torch.nonzero((settings[:, 0] > 0) & usable)[:, 0]
    if len(rows):
        temperature, top_k, top_p, min_p, draw, lowest = settings[rows].split(1, 1)
        mass = ((logits[rows] - peak[rows, None]) / temperature).exp()
        mass *= mass >= min_p
        if (top_k > 0).any() or (top_p < 1).any():
            mass *= mass >= _cut_off(mass, top_k.long(), top_p)
        if lowest.any():
            settings[rows, SamplingColumn.LOWEST] = (
                logits[rows].masked_fill_(mass == 0, torch.inf).amin(1)
            )
        total = mass.double().cumsum(1)
        tokens[rows] = torch.searchsorted(total, draw * total[:, -1:], right=True)[:, 0]
    return torch.where(usable, tokens, -1).int()


def mask(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """Leave each of these rows only the tokens whose bit is set in its int32 words.

    Tokens past the words have none.
    """
    for row, words in zip(rows.tolist(), masks.numpy(), strict=True):
        bits = np.unpackbits(words.view(np.uint8), count=logits.shape[1], bitorder="little")
        logits[row].masked_fill_(torch.from_numpy(bits == 0), -torch.inf)


def logprob_stats(logits: Tensor, tokens: Tensor) -> Tensor:
    """For each row: its token's logit and rank, the peak, and the log of the total mass relative to
    the peak's.
    """
    own = logits.gather(1, tokens.long().clamp(min=0)[:, None])
    rank = (logits > own).sum(1) + 1
    return torch.stack([own[:, 0], rank.float(), logits.amax(1), -logits.log_softmax(1).amax(1)], 1)


def _cut_off(mass: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    top_k = torch.where(top_k > 0, top_k, mass.shape[1]).clamp(max=mass.shape[1])
    ranked = mass.topk(int(top_k.max())).values
    by_count = ranked.gather(1, top_k - 1)
    kept = (mass * (mass >= by_count)).sum(1, keepdim=True)
    last = torch.searchsorted(ranked.cumsum(1), top_p * kept).clamp(max=top_k - 1)
    return torch.where(top_p < 1, ranked.gather(1, last), by_count)
