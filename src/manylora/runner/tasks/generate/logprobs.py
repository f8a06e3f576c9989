"""What is reported about a position: logprobs or logits, and the tokens that were drawn among."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.kernels.interface import SamplingColumn
from manylora.protocol import Logprobs, Sampling
from manylora.runner.backends.interface import Backend
from manylora.runner.copies import download, upload

_Requests = list[tuple[int, Sampling]]
"""Rows of a step's logits, each with its request's settings."""


def launch_logprobs(
    logits: Tensor, tokens: Tensor, tops: Sequence[int], backend: Backend, normalise: bool = True
) -> Callable[[], list[Logprobs]]:
    """Launch the logprobs of each row's token, and of as many of the likeliest as `tops` says.

    Returns a function that waits for them. Without `normalise`, they are logits.
    """
    wait_for_stats = download(backend.logprob_stats(logits, tokens))
    wants_top = any(tops)
    if wants_top:
        likeliest = logits.topk(min(max(tops), logits.shape[1]))
        wait_for_top_logits = download(likeliest.values)
        wait_for_top_ids = download(likeliest.indices)

    @np.errstate(invalid="ignore")  # an overflow gives NaN, which the scheduler reports
    def wait() -> list[Logprobs]:
        token_logits, ranks, peaks, log_sums = wait_for_stats().T
        if not normalise:
            peaks = log_sums = np.zeros_like(token_logits)
        values = (token_logits - peaks - log_sums).tolist()
        entries = [
            Logprobs(value, rank, [], [])
            for value, rank in zip(values, ranks.astype(int).tolist(), strict=True)
        ]
        if not wants_top:
            return entries
        top_values = (wait_for_top_logits() - peaks[:, None] - log_sums[:, None]).tolist()
        top_ids = wait_for_top_ids().tolist()
        for entry, row_values, row_ids, top in zip(entries, top_values, top_ids, tops, strict=True):
            # Past a request's own vocabulary, the batch is padded with minus infinity.
            count = min(top, len(row_ids) - row_values.count(-torch.inf))
            entry.top_ids.extend(row_ids[:count])
            entry.top_logprobs.extend(row_values[:count])
        return entries

    return wait


def group_by_mode(requests: _Requests) -> Iterable[_Requests]:
    """Divide rows by the kind of values that they ask for."""
    groups: dict[tuple[str, bool], _Requests] = {}
    for row, sampling in requests:
        mode = (sampling.logprobs_mode, sampling.sampling_mask)
        groups.setdefault(mode, []).append((row, sampling))
    return groups.values()


class LogprobsGroup:
    """The rows of a step that ask for the same kind of values.

    Make it before their logits are changed, so that it can keep the raw ones.
    """

    def __init__(self, requests: _Requests, logits: Tensor, will_change: bool) -> None:
        self._rows = [row for row, _ in requests]
        self._samplings = [sampling for _, sampling in requests]
        self._mode = self._samplings[0].logprobs_mode
        is_raw = self._mode.startswith("raw")

        self._index: slice | Tensor
        if is_raw and len(requests) == len(logits) and not will_change:
            self._index = slice(None)  # a view, which saves a copy of the logits
        else:
            self._index = upload(np.array(self._rows), logits.device)

        self._raw_logits: Tensor | None = None
        self.cut_rows: list[int] = []
        """The rows whose lowest kept logit the sampling kernel must write to its settings."""
        if is_raw:
            self._raw_logits = logits[self._index]
        else:
            self.cut_rows = [row for row, sampling in requests if sampling.is_cut]

    def launch(
        self, logits: Tensor, tokens: Tensor, settings: Tensor, backend: Backend
    ) -> Callable[[], Iterable[tuple[int, Logprobs]]]:
        """Launch the work after sampling. Return a function that waits for each row's entry."""
        values = self._raw_logits
        if values is None:
            values = self._processed(logits[self._index], settings[self._index])
        wait_for_masks = None
        if self._samplings[0].sampling_mask:
            wait_for_masks = _launch_finite_columns(values)
        tops = [sampling.logprobs or 0 for sampling in self._samplings]
        normalise = self._mode.endswith("logprobs")
        wait_for_entries = launch_logprobs(values, tokens[self._index], tops, backend, normalise)

        def wait() -> Iterable[tuple[int, Logprobs]]:
            entries = wait_for_entries()
            if wait_for_masks:
                entries = [
                    entry._replace(sampling_mask=mask)
                    for entry, mask in zip(entries, wait_for_masks(), strict=True)
                ]
            return zip(self._rows, entries, strict=True)

        return wait

    def _processed(self, logits: Tensor, settings: Tensor) -> Tensor:
        """Apply the cut-offs and the temperature in place. A greedy row has neither, as in vLLM."""
        if self.cut_rows:
            host_is_cut = np.array([[sampling.is_cut] for sampling in self._samplings])
            is_cut = upload(host_is_cut, logits.device)
            lowest_kept = settings[:, SamplingColumn.LOWEST, None]
            logits.masked_fill_(is_cut & (logits < lowest_kept), -torch.inf)
        temperature = settings[:, SamplingColumn.TEMPERATURE, None]
        return logits.div_(torch.where(temperature > 0, temperature, 1))


def _launch_finite_columns(values: Tensor) -> Callable[[], list[np.ndarray]]:
    """Return a function that waits for the columns of each row that are above minus infinity.

    They leave the device as one bit a column, and the host unpacks only the words with a bit set.
    """
    padding = -values.shape[1] % 64
    is_finite = F.pad(values > -torch.inf, (0, padding)).view(torch.uint8)
    shifts = torch.arange(8, dtype=torch.uint8, device=values.device)
    packed = (is_finite.view(len(is_finite), -1, 8) << shifts).sum(2, dtype=torch.uint8)
    wait_for_bytes = download(packed)

    def wait() -> list[np.ndarray]:
        words = wait_for_bytes().view(np.uint64)
        rows, word_columns = words.nonzero()
        bits = np.unpackbits(words[rows, word_columns].view(np.uint8), bitorder="little")
        word, bit = np.divmod(bits.nonzero()[0], 64)
        columns = (word_columns[word] * 64 + bit).astype(np.int32)
        return np.split(columns, np.searchsorted(rows[word], np.arange(1, len(words))))

    return wait
