"""Further embeddings with a row for each token, which transformers resizes with the vocabulary."""

from dataclasses import replace

import torch

from manylora.adapters.config.choices import SiteChoices, vocabulary_sites
from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.keys import Placed
from manylora.adapters.tensors.matrices import (
    base_weight,
    changed_height,
    height,
    mean_row,
    with_rows,
)
from manylora.weights.sites import Base, Change, Site

_MEAN_TOLERANCE = 0.01
"""As a share of a row's length. Random rows are about 1 from the mean."""


def resize_token_tables(
    changes: dict[str, Change],
    size: int,
    choices: SiteChoices,
    placed: Placed,
    base: Base,
    diagnostics: Diagnostics,
) -> None:
    """Give each table the adapter's `size`, with the rows that training had."""
    for site in base.sites.values():
        if site.resizes != "token_table":
            continue
        change = changes.get(site.name, Change())
        rows = changed_height(site, change)
        if rows == size:
            continue
        is_stored = change.weight is not None or rows != height(site)
        if is_stored:
            diagnostics.refuse(
                f"{site.name}.weight",
                f"has {rows} rows, but the adapter's vocabulary is {size}. Save it with the "
                "embedding and the head.",
            )
        elif size < rows:
            if change.rows is None:
                changes[site.name] = replace(change, size=size)
        elif _was_resized_with_means(choices, placed, base):
            changes[site.name] = _with_mean_rows(site, change, size, base)
        else:
            diagnostics.refuse(
                site.name,
                "the adapter adds tokens, but their rows of this table are in no file, and "
                f'nothing shows how they were initialised. Add "{site.name.rpartition(".")[2]}" '
                "to modules_to_save, and save it again.",
            )


def _was_resized_with_means(choices: SiteChoices, placed: Placed, base: Base) -> bool:
    """One call resizes all tables, so the new rows in a frozen copy of the embedding show how it
    filled them.
    """
    embedding, _ = vocabulary_sites(base)
    assert embedding
    roles = placed.roles.get(embedding.name, {})
    frozen = roles.get("original_module.weight") or roles.get("base_layer.weight")
    if frozen is None and embedding.name not in choices.saved:
        frozen = roles.get("weight")
    if frozen is None or frozen.tensor.ndim != 2 or len(frozen.tensor) <= height(embedding):
        return False
    old = frozen.tensor[: height(embedding)]
    new = frozen.tensor[height(embedding) :].float()
    usual_length = old[:: max(1, len(old) // 1024)].float().norm(dim=1).median()
    return bool((new - mean_row(old)).norm(dim=1).max() < _MEAN_TOLERANCE * usual_length)


def _with_mean_rows(site: Site, change: Change, size: int, base: Base) -> Change:
    ids = torch.arange(height(site), size)
    rows = mean_row(base_weight(base, site)).repeat(len(ids), 1)
    return with_rows(replace(change, size=size), ids, rows)
