"""What is reported about each position: its logprobs or logits, and the tokens that it was drawn
among.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import SamplingColumn
from manylora.protocol import Logprobs, Sampling
from manylora.runner.backends.interface import Backend
from manylora.runner.copies import download, upload


def describe(
    logits: Tensor, tokens: Tensor, tops: Sequence[int], backend: Backend, normalise: bool = True
) -> Callable[[], list[Logprobs]]:
    """Each row's token, with as many of the likeliest as `tops` says.

    The result waits for the device.
    """
    logprob_stats = download(backend.logprob_stats(logits, tokens))
    best = (
        [download(part) for part in logits.topk(min(max(tops), logits.shape[1]))]
        if any(tops)
        else []
    )

    @np.errstate(invalid="ignore")  # an overflow gives NaN, which the scheduler reports
    def wait() -> list[Logprobs]:
        own, rank, peak, log_mass = logprob_stats().T
        if not normalise:
            peak = log_mass = np.zeros_like(own)
        values, ranks = (own - peak - log_mass).tolist(), rank.astype(int).tolist()
        entries = [
            Logprobs(value, place, [], []) for value, place in zip(values, ranks, strict=True)
        ]
        if best:
            top_values, top_ids = (
                (best[0]() - peak[:, None] - log_mass[:, None]).tolist(),
                best[1]().tolist(),
            )
            for entry, row_values, row_ids, top in zip(
                entries, top_values, top_ids, tops, strict=True
            ):
                # Past a request's own vocabulary, the batch is padded with minus infinity.
                count = min(top, len(row_ids) - row_values.count(-torch.inf))
                entry.top_ids[:], entry.top_logprobs[:] = row_ids[:count], row_values[:count]
        return entries

    return wait


Asking = list[tuple[int, Sampling]]


def by_mode(asking: Asking) -> Iterable[Asking]:
    groups: dict[tuple[str, bool], Asking] = {}
    for row, sampling in asking:
        groups.setdefault((sampling.logprobs_mode, sampling.sampling_mask), []).append(
            (row, sampling)
        )
    return groups.values()


class Report:
    """For rows of a step that ask for the same kind of values.

    Make it before their logits are changed.
    """

    def __init__(self, asking: Asking, logits: Tensor, will_change: bool) -> None:
        self._rows, self._samplings = (
            [row for row, _ in asking],
            [sampling for _, sampling in asking],
        )
        self._mode = self._samplings[0].logprobs_mode
        is_raw = self._mode.startswith("raw")
        needs_no_copy = is_raw and len(asking) == len(logits) and not will_change
        self._places = slice(None) if needs_no_copy else upload(np.array(self._rows), logits.device)
        self._raw = logits[self._places] if is_raw else None
        self.cut_rows = (
            [] if self._raw is not None else [row for row, sampling in asking if sampling.is_cut]
        )
        """Those whose cut-off the sampling kernel must tell."""

    def launch(
        self, logits: Tensor, tokens: Tensor, knobs: Tensor, backend: Backend
    ) -> Callable[[], Iterable[tuple[int, Logprobs]]]:
        values = (
            self._processed(logits[self._places], knobs[self._places])
            if self._raw is None
            else self._raw
        )
        masks = _finite_columns(values) if self._samplings[0].sampling_mask else None
        tops = [sampling.logprobs or 0 for sampling in self._samplings]
        described = describe(
            values, tokens[self._places], tops, backend, self._mode.endswith("logprobs")
        )

        def wait() -> Iterable[tuple[int, Logprobs]]:
            entries = described()
            if masks:
                entries = [
                    entry._replace(sampling_mask=mask)
                    for entry, mask in zip(entries, masks(), strict=True)
                ]
            return zip(self._rows, entries, strict=True)

        return wait

    def _processed(self, logits: Tensor, knobs: Tensor) -> Tensor:
        """A greedy row has no temperature and no cut-off, as in vLLM."""
        if self.cut_rows:
            is_cut = upload(
                np.array([[sampling.is_cut] for sampling in self._samplings]), logits.device
            )
            logits.masked_fill_(
                is_cut & (logits < knobs[:, SamplingColumn.LOWEST, None]), -torch.inf
            )
        temperature = knobs[:, SamplingColumn.TEMPERATURE, None]
        return logits.div_(torch.where(temperature > 0, temperature, 1))


def _finite_columns(values: Tensor) -> Callable[[], list[np.ndarray]]:
    """They leave the device as one bit a column, and the host unpacks only the words that have any
    set.
    """
    kept = torch.nn.functional.pad(values > -torch.inf, (0, -values.shape[1] % 64)).view(
        torch.uint8
    )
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
