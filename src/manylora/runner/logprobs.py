from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from manylora.protocol import Logprobs
from manylora.runner.copies import download


def describe(logprobs: Tensor, tokens: Tensor, tops: Sequence[int]) -> Callable[[], list[Logprobs]]:
    """Each row's token, with as many of the likeliest as `tops` says. The result waits for the device."""
    chosen = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])
    ranks = (logprobs > chosen).sum(1, keepdim=True) + 1
    best = logprobs.topk(min(max(tops), logprobs.shape[1]))
    values, ids = download(torch.cat([chosen, best.values], 1)), download(torch.cat([ranks, best.indices], 1))

    def wait() -> list[Logprobs]:
        rows = []
        for row_values, row_ids, top in zip(values().tolist(), ids().tolist(), tops, strict=True):
            # Past a request's own vocabulary, the batch is padded with minus infinity.
            stop = 1 + min(top, len(row_ids) - 1 - row_values[1:].count(-torch.inf))
            rows.append(Logprobs(row_values[0], row_ids[0], row_ids[1:stop], row_values[1:stop]))
        return rows

    return wait
