"""The part of pooling that runs on the device: one row for each span, and then its head."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.kernels.interface import Group, Mix, Spans
from manylora.kernels.table import Resident
from manylora.layers import Head
from manylora.models import Model
from manylora.models.pooling.recipe import ACTIVATIONS, Recipe, RecipeStep
from manylora.protocol import Pooling
from manylora.runner.copies import download, upload
from manylora.runner.tasks.pooling.activation import finish_vectors
from manylora.runner.tasks.pooling.recipes import Recipes

_PendingArrays = Callable[[], list[np.ndarray]]


class Pooler:
    def __init__(self, model: Model, recipes: Recipes, device: torch.device) -> None:
        self._model = model
        self._recipes = recipes
        self._device = device
        self._label_heads = [
            layer
            for layer in model.modules()
            if isinstance(layer, Head) and layer.resizes == "labels"
        ]

    def pool(
        self,
        hidden: Tensor,
        spans: Spans,
        token_ids: np.ndarray,
        params: Sequence[Pooling],
        heads: Mix | None,
    ) -> _PendingArrays:
        """Launch the work, and return a function that waits for one vector a span.

        `heads`, if given, applies every adapter's classifier in one launch.
        """
        groups = spans.groups
        recipes = [self._recipe_of(group.adapter) for group in groups]
        num_skipped = _num_skipped_tokens(spans, recipes, params)
        last_indices = _last_indices(spans, token_ids, recipes)
        modes = sorted({mode for recipe in recipes for mode in recipe.modes})
        pooled = {
            mode: self._reduce(hidden, spans, num_skipped, last_indices, mode) for mode in modes
        }
        if self._model.label_tokens:
            pooled = {mode: self._model.lm_head.mixed(x, groups) for mode, x in pooled.items()}
            wait_for_blocks = self._project_each_group(pooled, groups, recipes)
        elif heads:
            wait_for_blocks = self._classify_at_once(pooled[modes[0]], heads)
        else:
            wait_for_blocks = self._project_each_group(pooled, groups, recipes)

        def wait() -> list[np.ndarray]:
            vectors = []
            for block, recipe, group in zip(wait_for_blocks(), recipes, groups, strict=True):
                vectors += finish_vectors(block, recipe, params[group.first : group.stop])
            return vectors

        return wait

    def _recipe_of(self, adapter: Resident | None) -> Recipe:
        return adapter.layout.settings if adapter else self._recipes.base

    def _reduce(
        self,
        hidden: Tensor,
        spans: Spans,
        num_skipped: np.ndarray,
        last_indices: np.ndarray,
        mode: str,
    ) -> Tensor:
        """Return one float32 row for each span.

        Each reads only its own tokens: a product with a mask would spread another request's NaN.
        """
        if mode in ("cls", "lasttoken"):
            indices = spans.bounds[:-1] + num_skipped if mode == "cls" else last_indices
            return hidden.index_select(0, upload(indices, self._device)).float()

        counts = spans.counts - num_skipped
        tokens = np.flatnonzero(spans.positions >= np.repeat(num_skipped, spans.counts))
        offsets = np.cumsum(counts, dtype=np.int64) - counts
        bags = (upload(tokens, self._device), hidden.float(), upload(offsets, self._device))
        if mode == "max":
            return F.embedding_bag(*bags, mode="max")
        weights = spans.positions[tokens] + 1.0 if mode == "weightedmean" else np.ones(len(tokens))
        totals = np.add.reduceat(weights, offsets)
        if mode == "mean_sqrt_len_tokens":
            totals = np.sqrt(totals)
        shares = (weights / np.repeat(totals, counts)).astype(np.float32)
        return F.embedding_bag(*bags, mode="sum", per_sample_weights=upload(shares, self._device))

    def _classify_at_once(self, x: Tensor, heads: Mix) -> _PendingArrays:
        """Launch all classifiers together. The result waits for each group's logits."""
        wait_for_logits = download(self._model.classify(x, heads))
        widths = [self._label_heads[0].size(group.adapter) for group in heads.groups]

        def wait() -> list[np.ndarray]:
            logits = wait_for_logits()
            return [
                logits[group.first : group.stop, :width]
                for group, width in zip(heads.groups, widths, strict=True)
            ]

        return wait

    def _project_each_group(
        self, pooled: Mapping[str, Tensor], groups: Sequence[Group], recipes: Sequence[Recipe]
    ) -> _PendingArrays:
        """Launch one adapter's head at a time. The result waits for each group's output, flat."""
        outputs = []
        for group, recipe in zip(groups, recipes, strict=True):
            parts = [pooled[mode][group.first : group.stop] for mode in recipe.modes]
            x = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
            outputs.append(self._project(x, recipe, group.adapter))
        ends = np.cumsum([output.numel() for output in outputs])
        wait_for_all = download(torch.cat([output.flatten() for output in outputs]).float())
        return lambda: np.split(wait_for_all(), ends[:-1])

    def _project(self, x: Tensor, recipe: Recipe, adapter: Resident | None) -> Tensor:
        if recipe.label_tokens:
            return recipe.label_tokens.read(x)
        if self._model.task == "classify":
            return self._model.classify(x, adapter)
        get_tensor: Callable[[str], Tensor] = self._recipes.base_tensors.__getitem__
        if adapter and recipe.own_tensors:
            get_tensor = adapter.attachment
        for step in recipe.steps:
            x = _apply_step(step, x, get_tensor)
        return x


def _num_skipped_tokens(
    spans: Spans, recipes: Sequence[Recipe], params: Sequence[Pooling]
) -> np.ndarray:
    """Return how many tokens of an instruction each span leaves out. One token always stays."""
    num_skipped = np.zeros_like(spans.counts)
    for (_, first, stop), recipe in zip(spans.groups, recipes, strict=True):
        if not recipe.include_prompt:
            num_skipped[first:stop] = [each.prompt_length for each in params[first:stop]]
    return np.minimum(num_skipped, spans.counts - 1)


def _last_indices(spans: Spans, token_ids: np.ndarray, recipes: Sequence[Recipe]) -> np.ndarray:
    """Return the index of each span's last token that is not its recipe's pad token.

    That is the one that transformers scores, and the pad token is often also the end token.
    """
    indices = spans.bounds[1:] - 1
    for (_, first, stop), recipe in zip(spans.groups, recipes, strict=True):
        pad = recipe.pad_token_id
        if pad is None:
            continue
        for span in first + np.flatnonzero(token_ids[indices[first:stop]] == pad):
            start = spans.bounds[span]
            unpadded = np.flatnonzero(token_ids[start : indices[span]] != pad)
            indices[span] = start + unpadded.max(initial=0)
    return indices


def _apply_step(step: RecipeStep, x: Tensor, get_tensor: Callable[[str], Tensor]) -> Tensor:
    """Apply one of the sentence-transformers modules that follow pooling."""
    if step.kind == "normalize":
        return F.normalize(x)
    weight = get_tensor(f"{step.name}.weight")
    if step.kind == "layer_norm":
        return F.layer_norm(x, weight.shape, weight, get_tensor(f"{step.name}.bias"))
    bias = get_tensor(f"{step.name}.bias") if step.bias else None
    out = ACTIVATIONS[step.activation](F.linear(x, weight, bias))
    if step.residual == "none":
        return out
    if step.residual == "plain":
        return out + x
    return out + F.linear(x, get_tensor(f"{step.name}.residual"))
