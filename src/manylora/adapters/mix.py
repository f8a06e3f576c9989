"""The weighted sum of plain LoRAs.

It is one more LoRA, with their ranks side by side, as in PEFT's `cat`.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from manylora.adapters.diagnostics import Diagnostics
from manylora.errors import ErrorText, Name
from manylora.sources.layout import TOKENIZER_FILES
from manylora.weights.sites import AdapterWeights, Change

_MERGE = "Only plain LoRA can be summed or scaled. Leave it out of the mix."
_EXTRAS = {
    "scale": "it has DoRA's magnitudes",
    "bias": "it has biases of its own",
    "weight": "it replaces whole modules (modules_to_save)",
    **dict.fromkeys(("row_ids", "rows", "size"), "it has trained or added tokens"),
}
_TEXT_FILES = (*TOKENIZER_FILES, ".jinja", "chat_template.json", "generation_config.json")
"""The front end compares what these mean."""


class Part(NamedTuple):
    name: str
    weights: AdapterWeights
    factor: float


def mix_adapters(name: str, parts: Sequence[Part]) -> AdapterWeights:
    diagnostics = Diagnostics(name)
    first = parts[0]
    sites: dict[str, list[tuple[Change, float]]] = {}
    for part in parts:
        subject = ErrorText("its part ", Name(part.name))
        for site, change in part.weights.changes.items():
            sites.setdefault(site, []).append((change, part.factor))
            for field, extra in _EXTRAS.items():
                if getattr(change, field) is not None:
                    diagnostics.refuse(subject, f"{extra}. {_MERGE}")
        if part.weights.invocation != first.weights.invocation:
            diagnostics.refuse(
                subject,
                ErrorText(
                    "it and ",
                    Name(first.name),
                    " do not have the same aLoRA invocation. Leave one out.",
                ),
            )
        if _pooling_files(part.weights.files) != _pooling_files(first.weights.files):
            diagnostics.refuse(
                subject,
                ErrorText(
                    "its pooling or label files differ from those of ",
                    Name(first.name),
                    ". Make them equal.",
                ),
            )
    if diagnostics.refused:
        raise diagnostics.error()
    changes = {site: _concatenate(terms) for site, terms in sites.items()}
    return AdapterWeights(
        changes=changes,
        rank=max((change.rank for change in changes.values()), default=0),
        vocab_size=first.weights.vocab_size,
        labels=first.weights.labels,
        invocation=first.weights.invocation,
        warnings=tuple(
            ErrorText(Name(part.name), ": ", warning)
            for part in parts
            for warning in part.weights.warnings
        ),
        files=first.weights.files,
    )


def _concatenate(terms: Sequence[tuple[Change, float]]) -> Change:
    a = torch.cat([change.a for change, _ in terms if change.a is not None])
    b = torch.cat(
        [change.b.float() * factor for change, factor in terms if change.b is not None], 1
    )
    if terms[0][0].slices is None:
        return Change(a=a, b=b)
    slices = [change.slices for change, _ in terms if change.slices is not None]
    a_rows, a_starts = _regroup(
        slices, 1, [len(change.a) for change, _ in terms if change.a is not None]
    )
    b_rows, b_starts = _regroup(
        slices, 2, [change.b.shape[1] for change, _ in terms if change.b is not None]
    )
    ranks = torch.stack(slices)[:, :, 0].sum(0)
    return Change(
        a=a[a_rows], b=b.T[b_rows].T, slices=torch.stack([ranks, a_starts, b_starts], 1).int()
    )


def _regroup(
    slices: Sequence[Tensor], side: int, lengths: Sequence[int]
) -> tuple[list[int], Tensor]:
    """The order of rows that puts each expert's together, and where each begins.

    What all parts share stays shared.
    """
    offsets = list(accumulate(lengths, initial=0))
    rows = list[int]()
    starts = dict[tuple, int]()
    experts = [
        tuple((each[side], each[0]) for each in own)
        for own in torch.stack(list(slices), 1).tolist()
    ]
    for own in dict.fromkeys(experts):
        starts[own] = len(rows)
        for offset, (first, rank) in zip(offsets, own, strict=False):
            rows += range(offset + first, offset + first + rank)
    return rows, torch.tensor([starts[own] for own in experts])


def _pooling_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {path: data for path, data in files.items() if not path.endswith(_TEXT_FILES)}
