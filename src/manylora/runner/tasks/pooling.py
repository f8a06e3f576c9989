"""From hidden states to embeddings and scores: pooling and heads on the device, the last activation
on the host.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.config.engine import EngineConfig
from manylora.errors import AdapterError, ConfigError, RequestError
from manylora.kernels.interface import Group, Mix, Spans
from manylora.kernels.table import Resident
from manylora.layers import Head
from manylora.models import Decoder, Model
from manylora.models.families.padding import own_pad_id
from manylora.models.pooling.label_tokens import read_logit_score
from manylora.models.pooling.recipe import (
    ACTIVATIONS,
    MODES,
    Recipe,
    RecipeError,
    Step,
    folder_files,
    list_modules,
    read_classifier,
    read_embedder,
    read_json,
)
from manylora.protocol import Pooling, Request
from manylora.runner.copies import download, upload
from manylora.weights.context import LoadContext
from manylora.weights.sites import AdapterWeights

logger = logging.getLogger(__name__)

_TYPE_NAMES = ("pooling_type", "seq_pooling_type")
_SWITCH_NAMES = ("use_activation", "normalize", "activation", "softmax")


class Pooler:
    def __init__(self, model: Model, settings: EngineConfig, context: LoadContext) -> None:
        self._model, self._device = model, context.device
        self._untrained = [
            name for name, layer in model.named_modules() if getattr(layer, "untrained", False)
        ]
        self._labels = [
            layer
            for layer in model.modules()
            if isinstance(layer, Head) and layer.resizes == "labels"
        ]
        self._overrides = {
            name: value for name, value in settings.pooler_config.items() if value is not None
        }
        self._skips_pads = (
            isinstance(model, Decoder) and model.task == "classify" and not model.label_tokens
        )
        self._base_files = folder_files(Path(settings.model))
        try:
            recipe, tensors = self._read_base(Path(settings.model))
        except RecipeError as error:
            raise ConfigError(f"{settings.model} cannot be served: {error}") from None
        self._recipe = _override(recipe, self._overrides)
        self._tensors = {
            name: context.put(tensor, torch.float32) for name, tensor in tensors.items()
        }
        # An embedder's adapters may pool in their own way.
        self.reads_firsts = model.task == "classify" and self._recipe.modes == ("cls",)

    def _read_base(self, folder: Path) -> tuple[Recipe, dict[str, Tensor]]:
        model, files = self._model, folder_files(folder)
        if model.task == "classify":
            return read_classifier(files, model.config.to_dict(), self._plain_classifier()), {}
        if list_modules(files):
            return read_embedder(files, model.config.hidden_size)
        if not self._overrides.keys() & _TYPE_NAMES:
            logger.warning(
                "%s does not say how to pool; using %s. --pooler-config sets it.",
                folder,
                model.pooling,
            )
        return Recipe(
            modes=(model.pooling,), dimensions=model.config.hidden_size, activation="normalize"
        ), {}

    def _plain_classifier(self) -> Recipe:
        model = self._model
        pad = model.config.pad_token_id if self._skips_pads else None
        return Recipe(
            modes=(model.pooling,),
            activation="probabilities",
            label_tokens=model.label_tokens,
            pad_token_id=pad,
        )

    def prepare(self, weights: AdapterWeights) -> tuple[dict[str, Tensor], Recipe]:
        """An adapter's tensors that belong to no site, and its recipe: its folder's, or else the
        base's.
        """
        files, config = weights.files.get, self._model.config
        try:
            if self._model.task == "embed":
                if "modules.json" not in weights.files:
                    return {}, self._recipe
                recipe, tensors = read_embedder(files, config.hidden_size)
                return tensors, replace(recipe, own_tensors=True)
            if tokens := read_logit_score(files):
                if not self._model.label_tokens:
                    raise RecipeError(
                        "modules.json has LogitScore, but the base is served with a "
                        "classification head. Serve it with "
                        """--hf-overrides '{"classifier_from_token": ["no", "yes"], "method": "from_2_way_softmax"}'."""
                    )
            elif modules := list_modules(files):
                raise RecipeError(
                    f"modules.json has {modules[0][0]} after the Transformer, but the base is "
                    "served as a classifier. Serve an embedder's adapter with --convert embed."
                )
            inherited = self._recipe
            # The base's activation is for another problem.
            if len(weights.labels) not in (0, config.num_labels):
                inherited = _override(self._plain_classifier(), self._overrides)
            if tokens := tokens or inherited.label_tokens:
                tokens.check(weights.vocab_size)
            pad = (
                own_pad_id(files, self._base_files, config.pad_token_id)
                if self._skips_pads
                else None
            )
            inherited = replace(inherited, label_tokens=tokens, pad_token_id=pad)
            return {}, read_classifier(files, read_json(files, "config.json"), inherited)
        except RecipeError as error:
            raise AdapterError(
                "The adapter's pooling settings cannot be applied.", [str(error)]
            ) from None

    def check(self, request: Request) -> None:
        assert isinstance(request.params, Pooling)
        if self._untrained and request.adapter is None:
            raise RequestError(
                f"The base model has no weights for {', '.join(self._untrained)}, so its scores "
                "would be random. Name an adapter that brings its own head.",
                "model",
            )
        widest = request.adapter.dimensions if request.adapter else self._recipe.dimensions
        if (dimensions := request.params.dimensions) is not None and not 1 <= dimensions <= widest:
            cure = f"use 1 to {widest}" if widest else "a classifier takes none"
            raise RequestError(f"dimensions is {dimensions}; {cure}.", "dimensions")

    def pool(
        self,
        hidden: Tensor,
        spans: Spans,
        token_ids: np.ndarray,
        params: Sequence[Pooling],
        mix: Mix | None,
    ) -> Callable[[], list[np.ndarray]]:
        """Launch the work without waiting for the device.

        The result waits, and gives one vector a span.
        """
        spans = spans.firsts if self._model.narrows else spans
        recipes: list[Recipe] = [
            g.adapter.layout.settings if g.adapter else self._recipe for g in spans.groups
        ]
        skipped = np.zeros_like(spans.counts)
        for (_, first, stop), recipe in zip(spans.groups, recipes, strict=True):
            if not recipe.include_prompt:
                skipped[first:stop] = [own.prompt_length for own in params[first:stop]]
        skipped = np.minimum(skipped, spans.counts - 1)
        modes = sorted({mode for recipe in recipes for mode in recipe.modes})
        lasts = _last_rows(spans, token_ids, recipes)
        pooled = {mode: self._reduce(hidden, spans, skipped, lasts, mode) for mode in modes}
        if self._model.label_tokens:
            pooled, mix = (
                {mode: self._model.lm_head.mixed(x, spans.groups) for mode, x in pooled.items()},
                None,
            )
        blocks = (
            self._at_once(pooled[modes[0]], mix)
            if mix
            else self._in_turn(pooled, spans.groups, recipes)
        )
        members = [params[first:stop] for _, first, stop in spans.groups]
        return lambda: [
            vector
            for group in zip(blocks(), recipes, members, strict=True)
            for vector in _finish(*group)
        ]

    def _at_once(self, x: Tensor, mix: Mix) -> Callable[[], list[np.ndarray]]:
        """Each group's logits."""
        arrival = download(self._model.classify(x, mix))
        sizes = [self._labels[0].size(group.adapter) for group in mix.groups]

        def collect() -> list[np.ndarray]:
            logits = arrival()
            return [
                logits[first:stop, :size]
                for (_, first, stop), size in zip(mix.groups, sizes, strict=True)
            ]

        return collect

    def _in_turn(
        self, pooled: Mapping[str, Tensor], groups: Sequence[Group], recipes: Sequence[Recipe]
    ) -> Callable[[], list[np.ndarray]]:
        """Each group's logits or embeddings, flat."""
        results = []
        for (adapter, first, stop), recipe in zip(groups, recipes, strict=True):
            parts = [pooled[mode][first:stop] for mode in recipe.modes]
            results.append(
                self._project(parts[0] if len(parts) == 1 else torch.cat(parts, 1), recipe, adapter)
            )
        ends = np.cumsum([result.numel() for result in results])
        arrival = download(torch.cat([result.flatten() for result in results]).float())
        return lambda: np.split(arrival(), ends[:-1])

    def _reduce(
        self, hidden: Tensor, spans: Spans, skipped: np.ndarray, lasts: np.ndarray, mode: str
    ) -> Tensor:
        """One row a span. Each reads its own tokens only: a product with a mask would spread a
        stranger's NaN.
        """
        if mode in ("cls", "lasttoken"):
            rows = spans.bounds[:-1] + skipped if mode == "cls" else lasts
            return hidden.index_select(0, upload(rows, self._device)).float()
        counts = spans.counts - skipped
        tokens = np.flatnonzero(spans.positions >= np.repeat(skipped, spans.counts))
        offsets = np.cumsum(counts, dtype=np.int64) - counts
        bags = upload(tokens, self._device), hidden.float(), upload(offsets, self._device)
        if mode == "max":
            return F.embedding_bag(*bags, mode="max")
        weights = spans.positions[tokens] + 1.0 if mode == "weightedmean" else np.ones(len(tokens))
        totals = np.add.reduceat(weights, offsets) ** (0.5 if mode == "mean_sqrt_len_tokens" else 1)
        shares = (weights / np.repeat(totals, counts)).astype(np.float32)
        return F.embedding_bag(*bags, mode="sum", per_sample_weights=upload(shares, self._device))

    def _project(self, x: Tensor, recipe: Recipe, adapter: Resident | None) -> Tensor:
        if recipe.label_tokens:
            return recipe.label_tokens.read(x)
        if self._model.task == "classify":
            return self._model.classify(x, adapter)
        for step in recipe.steps:
            x = _apply(
                step,
                x,
                adapter.attachment if adapter and recipe.own_tensors else self._tensors.__getitem__,
            )
        return x


def _last_rows(spans: Spans, token_ids: np.ndarray, recipes: Sequence[Recipe]) -> np.ndarray:
    """transformers scores the last token that is not the pad token, which is often also the end
    token.
    """
    rows = spans.bounds[1:] - 1
    for (_, first, stop), recipe in zip(spans.groups, recipes, strict=True):
        if (pad := recipe.pad_token_id) is not None:
            for span in first + np.flatnonzero(token_ids[rows[first:stop]] == pad):
                start = spans.bounds[span]
                rows[span] = start + np.flatnonzero(token_ids[start : rows[span]] != pad).max(
                    initial=0
                )
    return rows


def _apply(step: Step, x: Tensor, tensor: Callable[[str], Tensor]) -> Tensor:
    if step.kind == "normalize":
        return F.normalize(x)
    weight = tensor(f"{step.name}.weight")
    if step.kind == "layer_norm":
        return F.layer_norm(x, weight.shape, weight, tensor(f"{step.name}.bias"))
    out = ACTIVATIONS[step.activation](
        F.linear(x, weight, tensor(f"{step.name}.bias") if step.bias else None)
    )
    if step.residual == "none":
        return out
    return out + (x if step.residual == "plain" else F.linear(x, tensor(f"{step.name}.residual")))


def _finish(block: np.ndarray, recipe: Recipe, params: Sequence[Pooling]) -> list[np.ndarray]:
    """One adapter's results, with each run of equal wishes done at once."""
    rows = block.reshape(len(params), -1)
    vectors: list[np.ndarray] = []
    for (switch, dimensions), run in groupby(
        params, lambda own: (own.use_activation, own.dimensions)
    ):
        x = rows[len(vectors) : len(vectors) + len(list(run))]
        width = dimensions or recipe.dimensions or None
        # sentence-transformers cuts to its truncate_dim after normalising; a request's own wishes
        # give unit length.
        kept = x if switch is None and dimensions is None else x[:, :width]
        with np.errstate(all="ignore"):
            out = _activate(kept, _activation(recipe, switch), recipe.multi_label)[:, :width]
        out[~np.isfinite(x).all(1)] = np.nan  # a sigmoid or a cut must not hide an overflow
        vectors.extend(out)
    return vectors


def _activation(recipe: Recipe, switch: bool | None) -> str | None:
    if switch is None:
        return recipe.activation
    return (
        (recipe.activation or ("normalize" if recipe.dimensions else "probabilities"))
        if switch
        else None
    )


def _activate(x: np.ndarray, activation: str | None, multi_label: bool) -> np.ndarray:
    if activation is None:
        return x
    if activation == "normalize":
        return (
            x / np.maximum(np.linalg.norm(x.astype(np.float64), axis=1, keepdims=True), 1e-12)
        ).astype(np.float32)
    if activation == "Tanh":
        return np.tanh(x)
    if activation == "Sigmoid" or multi_label or x.shape[1] == 1:
        return 1 / (1 + np.exp(-x))
    odds = np.exp(x - x.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def _override(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """Apply --pooler-config."""
    for name, value in overrides.items():
        if name in _TYPE_NAMES:
            mode = {"last": "lasttoken"}.get(str(value).lower(), str(value).lower())
            if mode not in MODES:
                raise ConfigError(
                    f"--pooler-config has {name} {value!r}; use CLS, MEAN, LAST or MAX."
                )
            if len(recipe.modes) > 1:
                raise ConfigError(
                    f"--pooler-config has {name}, but the model joins {recipe.modes}. Remove it."
                )
            recipe = replace(recipe, modes=(mode,))
        elif name in _SWITCH_NAMES and isinstance(value, bool):
            recipe = replace(recipe, activation=_activation(recipe, value))
        else:
            raise ConfigError(
                f"--pooler-config has {name}: {value!r}. It takes pooling_type, and "
                "use_activation (true or false)."
            )
    return recipe
