import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import SamplingColumn


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """One token a row, or -1 if the row has no usable logits.

    Each row has its `SamplingColumn`s. The draw picks from the cumulative distribution in
    vocabulary order. Tokens that tie at a cut-off are all kept.
    """
    # NumPy finds a row's peak ten times as fast as PyTorch.
    tokens = logits.numpy().argmax(1)
    peaks = logits.numpy()[np.arange(len(tokens)), tokens]
    usable = np.isfinite(peaks)
    rows = np.flatnonzero((settings.numpy()[:, SamplingColumn.TEMPERATURE] > 0) & usable)
    if len(rows):
        temperature, top_k, top_p, min_p, draw, lowest = settings[rows].split(1, 1)
        mass = ((logits[rows] - torch.from_numpy(peaks[rows, None])) / temperature).exp()
        mass *= mass >= min_p
        if (top_k > 0).any() or (top_p < 1).any():
            mass *= mass >= _cut_off(mass, top_k.long(), top_p)
        if lowest.any():
            settings[rows, SamplingColumn.LOWEST] = (
                logits[rows].masked_fill_(mass == 0, torch.inf).amin(1)
            )
        total = mass.double().cumsum(1)
        tokens[rows] = torch.searchsorted(total, draw * total[:, -1:], right=True)[:, 0].numpy()
    return torch.from_numpy(np.where(usable, tokens, -1).astype(np.int32))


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
    width = mass.shape[1]
    top_k = torch.where(top_k < width, top_k, 0)
    # Together, the tokens below this have less mass than top_p leaves out, so they need no sorting.
    negligible = (1 - top_p) * mass.sum(1, keepdim=True) / width
    candidates = torch.where(top_p < 1, (mass >= negligible).sum(1, keepdim=True), 1)
    counts = torch.where(top_k > 0, top_k, candidates.clamp(min=1))
    ranked = mass.topk(int(counts.max())).values
    by_count = torch.where(top_k > 0, ranked.gather(1, counts - 1), 0)
    kept = (mass * (mass >= by_count)).sum(1, keepdim=True)
    last = torch.searchsorted(ranked.cumsum(1), top_p * kept).clamp(max=counts - 1)
    return torch.where(top_p < 1, ranked.gather(1, last), by_count)
