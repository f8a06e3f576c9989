"""From an adapter's bytes to its changes at a base's sites."""

from collections.abc import Mapping

from manylora.adapters.config.activated import read_invocation
from manylora.adapters.config.choices import choose_sites
from manylora.adapters.config.quantization import check_quantization
from manylora.adapters.config.settings import CONFIG_FILE, Settings, read_settings
from manylora.adapters.config.spellings import respell
from manylora.adapters.config.trained_class import check_trained_class
from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.documents import read_document
from manylora.adapters.draft_head import without_untrained_head
from manylora.adapters.experts.forms import read_experts, take_experts, without_experts
from manylora.adapters.keys import place
from manylora.adapters.origin import scales_to_fold
from manylora.adapters.tensors.factors import add_factors
from manylora.adapters.tensors.files import find_file, read_tensors
from manylora.adapters.tensors.labels import read_labels
from manylora.adapters.tensors.replacements import replacements
from manylora.adapters.tensors.rescaled import SiteScales, fold_scales, without_scales
from manylora.adapters.towers import (
    refuse_unknown_scales,
    without_untrained_tower,
    without_zero_tower_lora,
)
from manylora.adapters.vocabulary import rows as vocabulary
from manylora.adapters.vocabulary.token_tables import resize_token_tables
from manylora.adapters.vocabulary.tokenizer import check_tokenizer
from manylora.weights.sites import AdapterWeights, Base, Change

_SCALE_NOISE = 1e-5


def load_adapter(
    files: Mapping[str, bytes], base: Base, name: str, threads: int = 1, *, join: bool = True
) -> AdapterWeights:
    """Check a PEFT LoRA folder against `base`, or raise one AdapterError that lists every problem.

    `files` maps relative paths to contents. The result's tensors may be views of them, and must not
    be written to. With `join=False`, experts' factors stay in `Change.pieces`, as the file has
    them, and are not copied into `a` and `b`.
    """
    diagnostics = Diagnostics(name)
    settings = read_settings(files, diagnostics)
    weights_file = find_file(files, "adapter_model")
    if weights_file is None:
        diagnostics.refuse(
            "adapter_model.safetensors",
            "missing. Give the folder that PEFT's save_pretrained wrote.",
        )
        raise diagnostics.error()
    tensors = read_tensors(weights_file, files[weights_file], diagnostics)
    if settings is None or tensors is None:
        raise diagnostics.error()
    _check_task(settings, files, base, diagnostics)
    config = read_document(files, CONFIG_FILE, diagnostics) or {}
    check_quantization(config, base, diagnostics)
    check_trained_class(config, base, diagnostics)
    base = without_untrained_head(base, tensors)
    all_sites = base.sites
    scales = None
    stored_scales = scales_to_fold(config, base, diagnostics)
    if stored_scales:
        scales = SiteScales(stored_scales, base)
        base = without_scales(base, scales)
    settings, tensors = respell(settings, tensors, base, diagnostics)
    tensors, experts = take_experts(tensors, base, diagnostics)
    base = without_experts(base)
    placed = place(without_zero_tower_lora(tensors, base), base, diagnostics)
    if not placed.roles and not any(layer.pairs for layer in experts):
        diagnostics.refuse(
            weights_file,
            "none of its tensors applies to this base model, so it would change nothing.",
        )
        raise diagnostics.error()

    base = without_untrained_tower(base, placed)
    choices = choose_sites(settings, placed, base, diagnostics)
    changes = replacements(settings, choices, placed, base, diagnostics)
    vocabulary.add_new_embeddings(changes, files, base, diagnostics)
    vocabulary.add_trained_tokens(changes, choices, placed, base, diagnostics)
    vocab_size = vocabulary.settle_size(changes, base, diagnostics)
    resize_token_tables(changes, vocab_size, choices, placed, base, diagnostics)
    check_tokenizer(files, vocab_size, diagnostics)
    labels = read_labels(changes, files, base, diagnostics)
    add_factors(changes, settings, choices, placed, base, diagnostics)
    for site, change in read_experts(experts, settings, diagnostics, threads).items():
        changes[site] = change.joined() if join else change
    # An adapter whose tensors leave the tower as it is shares the base's features.
    changes = {
        site: change
        for site, change in changes.items()
        if all_sites[site].stage == "text" or _has_effect(change)
    }
    invocation = read_invocation(settings, changes, base, vocab_size, diagnostics)
    changes = {
        site: change
        for site, change in changes.items()
        if any(v is not None for v in vars(change).values())
    }
    if scales and not diagnostics.refused:
        refuse_unknown_scales(changes, base, diagnostics)
        changes = fold_scales(changes, all_sites, scales, diagnostics)
    if diagnostics.refused:
        raise diagnostics.error()

    if not any(map(_has_effect, changes.values())):
        diagnostics.warn(
            weights_file,
            "the update is all zero, so this adapter changes nothing. Was it saved untrained?",
        )
    consumed = (CONFIG_FILE, "adapter_model.", "new_embeddings.", "value_head.")
    return AdapterWeights(
        changes=changes,
        rank=max((change.rank for change in changes.values()), default=0),
        vocab_size=vocab_size,
        labels=labels,
        invocation=invocation,
        is_folded=scales is not None,
        warnings=diagnostics.warnings,
        files={path: data for path, data in files.items() if not path.startswith(consumed)},
    )


def _check_task(
    settings: Settings, files: Mapping[str, bytes], base: Base, diagnostics: Diagnostics
) -> None:
    """Heads that would fit, or be passed over, and yet mean something else."""
    if settings.task_type in ("TOKEN_CLS", "QUESTION_ANS") and base.task == "classify":
        diagnostics.refuse(
            f'task_type = "{settings.task_type}"',
            "its head scores each token, not a whole input. Run it with PEFT.",
        )
    value_head = find_file(files, "value_head")
    if value_head:
        if base.task == "classify":
            diagnostics.refuse(
                value_head,
                'a separate reward head is not implemented. Train with task_type="SEQ_CLS".',
            )
        else:
            diagnostics.warn(
                value_head, f"left out: a value head has no part in the task {base.task!r}."
            )


def _has_effect(change: Change) -> bool:
    if any(part is not None for part in (change.weight, change.rows, change.size, change.bias)):
        return True
    if change.scale is not None and bool((change.scale - 1).abs().max() > _SCALE_NOISE):
        return True
    change = change.joined()
    return change.a is not None and change.b is not None and bool(change.b.any() and change.a.any())
