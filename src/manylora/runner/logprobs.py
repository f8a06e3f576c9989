"""What is reported about each position: its logprobs or logits, and the tokens that it was drawn among."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import Knob
from manylora.protocol import Logprobs, Sampling
from manylora.runner.copies import download, upload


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


Asking = list[tuple[int, Sampling]]


def by_mode(asking: Asking) -> Iterable[Asking]:
    groups: dict[tuple[str, bool], Asking] = {}
    for row, sampling in asking:
        groups.setdefault((sampling.logprobs_mode, sampling.sampling_mask), []).append((row, sampling))
    return groups.values()


class Report:
    """For rows of a step that ask for the same kind of values. Make it before their logits are changed."""

    def __init__(self, asking: Asking, logits: Tensor) -> None:
        self._rows, self._samplings = [row for row, _ in asking], [sampling for _, sampling in asking]
        self._mode = self._samplings[0].logprobs_mode
        self._places = upload(np.array(self._rows), logits.device)
        self._raw = logits[self._places] if self._mode.startswith("raw") else None
        self.cut_rows = [] if self._raw is not None else [row for row, sampling in asking if sampling.is_cut]
        """Those whose cut-off the sampling kernel must tell."""

    def launch(self, logits: Tensor, tokens: Tensor, knobs: Tensor) -> Callable[[], Iterable[tuple[int, Logprobs]]]:
        values = self._processed(logits[self._places], knobs[self._places]) if self._raw is None else self._raw
        masks = _finite_columns(values) if self._samplings[0].sampling_mask else None
        if self._mode.endswith("logprobs"):
            values = values.log_softmax(1)
        described = describe(values, tokens[self._places], [sampling.logprobs or 0 for sampling in self._samplings])

        def wait() -> Iterable[tuple[int, Logprobs]]:
            entries = described()
            if masks:
                entries = [entry._replace(sampling_mask=mask) for entry, mask in zip(entries, masks(), strict=True)]
            return zip(self._rows, entries, strict=True)

        return wait

    def _processed(self, logits: Tensor, knobs: Tensor) -> Tensor:
        """A greedy row has no temperature and no cut-off, as in vLLM."""
        if self.cut_rows:
            is_cut = upload(np.array([[sampling.is_cut] for sampling in self._samplings]), logits.device)
            logits.masked_fill_(is_cut & (logits < knobs[:, Knob.LOWEST, None]), -torch.inf)
        temperature = knobs[:, Knob.TEMPERATURE, None]
        return logits.div_(torch.where(temperature > 0, temperature, 1))


def _finite_columns(values: Tensor) -> Callable[[], list[np.ndarray]]:
    """They leave the device as one bit a column, and the host unpacks only the words that have any set."""
    kept = torch.nn.functional.pad(values > -torch.inf, (0, -values.shape[1] % 64)).view(torch.uint8)
    shifts = torch.arange(8, dtype=torch.uint8, device=values.device)
    packed = download((kept.view(len(kept), -1, 8) << shifts).sum(2, dtype=torch.uint8))

    def wait() -> list[np.ndarray]:
        words = packed().view(np.uint64)
        rows, places = words.nonzero()
        bits = np.unpackbits(words[rows, places].view(np.uint8), bitorder="little")
        word, bit = np.divmod(bits.nonzero()[0], 64)
        columns = (places[word] * 64 + bit).astype(np.int32)
        return np.split(columns, np.searchsorted(rows[word], np.arange(1, len(words))))

    return wait
