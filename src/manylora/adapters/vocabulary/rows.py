"""Rows of the embedding and the head: added tokens, trainable tokens, and the vocabulary that
results.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch

from manylora.adapters.config.choices import SiteChoices, vocabulary_sites
from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.keys import Placed
from manylora.adapters.tensors.files import find_file, read_tensors
from manylora.adapters.tensors.matrices import changed_height, height, width, with_rows
from manylora.adapters.tensors.replacements import DAMAGED, WRONG_BASE
from manylora.weights.sites import Base, Change

_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
SAVE_EMBEDDINGS = (
    "Resize the model's embeddings, train, and save with save_pretrained(..., "
    "save_embedding_layers=True)."
)


def add_new_embeddings(
    changes: dict[str, Change], files: Mapping[str, bytes], base: Base, diagnostics: Diagnostics
) -> None:
    """The rows of added tokens, in the separate file that early vLLM read."""
    name = find_file(files, "new_embeddings")
    if name is None or (tensors := read_tensors(name, files[name], diagnostics)) is None:
        return
    embedding, head = vocabulary_sites(base)
    inputs = tensors.pop("input_embeddings", None)
    outputs = tensors.pop("output_embeddings", None)
    if tensors or inputs is None:
        diagnostics.refuse(
            name, f"should hold input_embeddings and output_embeddings only. {SAVE_EMBEDDINGS}"
        )
        return
    for site, rows in (
        (embedding, inputs),
        (head, inputs if outputs is None and head and head.tied_to else outputs),
    ):
        if site is None or rows is None:
            continue
        if rows.shape[1:] != (width(site),) or not rows.is_floating_point():
            diagnostics.refuse(
                name, f"its rows are not {width(site)} floats each, as the base's are. {WRONG_BASE}"
            )
            continue
        change = changes.get(site.name, Change())
        size = height(site) + len(rows)
        if changed_height(site, change) == height(site) and change.weight is None:
            changes[site.name] = with_rows(
                replace(change, size=size), torch.arange(height(site), size), rows
            )
            continue
        own = change.rows if change.weight is None else change.weight
        if (
            own is None
            or changed_height(site, change) != size
            or not torch.allclose(own[-len(rows) :].float(), rows.float(), rtol=2**-7, atol=1e-6)
        ):
            diagnostics.refuse(
                name,
                "disagrees with the matrix in the adapter's weights. Remove it: PEFT never reads "
                "it.",
            )


def add_trained_tokens(
    changes: dict[str, Change],
    choices: SiteChoices,
    placed: Placed,
    base: Base,
    diagnostics: Diagnostics,
) -> None:
    """PEFT calls these rows a delta, but they replace the base's."""
    stored = {
        name: roles[_TOKEN_ROWS] for name, roles in placed.roles.items() if _TOKEN_ROWS in roles
    }
    token_ids = dict(choices.token_ids)
    embedding, head = vocabulary_sites(base)
    if embedding and head and head.tied_to and (ids := token_ids.get(embedding.name)):
        token_ids.setdefault(head.name, ids)
        if token_ids[head.name] == ids and embedding.name in stored:
            stored[head.name] = stored[embedding.name]
    for name in stored.keys() - token_ids.keys():
        diagnostics.refuse(
            stored[name].key, f"trainable_token_indices does not name its module. {DAMAGED}"
        )
    for name, ids in token_ids.items():
        site = base.sites[name]
        change = changes.get(name, Change())
        rows = stored.get(name)
        size = changed_height(site, change)
        new_ids = [token for token in ids if token >= size]
        subject = f"trainable_token_indices for {name}"
        has_lora = (
            name in choices.loras and name in choices.token_ids
        )  # a head that only follows the embedding may have one
        if site.kind not in ("embedding", "head") or has_lora or name in choices.saved:
            diagnostics.refuse(
                subject,
                "only for an embedding or a head that has no LoRA and is not saved. Train again.",
            )
        elif rows is None:
            diagnostics.refuse(
                f"{name}.{_TOKEN_ROWS}",
                f"missing, though trainable_token_indices is set. {DAMAGED}",
            )
        elif rows.tensor.shape != (len(ids), width(site)):
            diagnostics.refuse(
                f"{rows} for {[len(ids), width(site)]}", f"disagrees with the indices. {DAMAGED}"
            )
        elif len(set(ids)) != len(ids):
            diagnostics.refuse(
                subject, "names a token twice, so its row is undefined. Train with distinct ids."
            )
        elif new_ids and (
            change.weight is not None or not site.has_token_rows or max(ids) >= size + len(new_ids)
        ):
            diagnostics.refuse(
                subject, f"id {max(ids)} is past the {size} rows that are known. {SAVE_EMBEDDINGS}"
            )
        else:
            resized = replace(change, size=size + len(new_ids)) if new_ids else change
            changes[name] = with_rows(resized, torch.tensor(ids), rows.tensor)


def settle_size(changes: dict[str, Change], base: Base, diagnostics: Diagnostics) -> int:
    """The one size of the vocabulary.

    A side that was not stored can be cut to it, but not extended.
    """
    sites = [site for site in vocabulary_sites(base) if site]
    if not sites:
        return 0
    sizes = {site: changed_height(site, changes.get(site.name, Change())) for site in sites}
    size = next((size for site, size in sizes.items() if size != height(site)), height(sites[0]))
    for site in sites:
        change = changes.get(site.name, Change())
        if sizes[site] == size:
            continue
        if (
            size < sizes[site] == height(site)
            and change.weight is None
            and change.rows is None
            and not site.bias
        ):
            changes[site.name] = replace(change, size=size)
        else:
            diagnostics.refuse(
                f"{site.name}.weight",
                f"has {sizes[site]} rows, but the adapter's vocabulary is {size}. "
                f"{SAVE_EMBEDDINGS}",
            )
    return size
