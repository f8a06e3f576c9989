"""Finds the recipe by which the base model, and each adapter, turns hidden states into a result."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manylora.config.engine import EngineConfig
from manylora.errors import AdapterError, ConfigError
from manylora.models import Decoder, Model
from manylora.models.families.padding import own_pad_id
from manylora.models.pooling.label_tokens import read_logit_score
from manylora.models.pooling.recipe import (
    MODES,
    Recipe,
    RecipeError,
    folder_files,
    list_modules,
    read_classifier,
    read_embedder,
    read_json,
)
from manylora.runner.tasks.pooling.activation import choose_activation
from manylora.weights.context import LoadContext
from manylora.weights.sites import AdapterWeights

logger = logging.getLogger(__name__)

# vLLM's spellings of the two settings of --pooler-config.
_TYPE_NAMES = ("pooling_type", "seq_pooling_type")
_ACTIVATION_NAMES = ("use_activation", "normalize", "activation", "softmax")


class Recipes:
    """It is pickled for the processes that read adapters, so it must not hold the backend."""

    def __init__(self, model: Model, config: EngineConfig, context: LoadContext) -> None:
        self._model = model
        self._overrides = {
            name: value for name, value in config.pooler_config.items() if value is not None
        }
        is_decoder_classifier = isinstance(model, Decoder) and model.task == "classify"
        self._skips_pads = is_decoder_classifier and not model.label_tokens
        self._base_files = folder_files(Path(config.model))
        try:
            recipe, tensors = self._read_base(Path(config.model))
        except RecipeError as error:
            raise ConfigError(f"{config.model} cannot be served: {error}") from None
        self.base = _override(recipe, self._overrides)
        self.base_tensors = {
            name: context.put(tensor, torch.float32) for name, tensor in tensors.items()
        }

    def read_adapter(self, weights: AdapterWeights) -> tuple[dict[str, Tensor], Recipe]:
        """Return an adapter's tensors that belong to no site, and its own recipe or the base's."""
        try:
            if self._model.task == "classify":
                return {}, self._read_classifier_adapter(weights)
            if "modules.json" not in weights.files:
                return {}, self.base
            recipe, tensors = read_embedder(weights.files.get, self._model.config.hidden_size)
            return tensors, replace(recipe, own_tensors=True)
        except RecipeError as error:
            raise AdapterError(
                "The adapter's pooling settings cannot be applied.", [str(error)]
            ) from None

    def _read_base(self, folder: Path) -> tuple[Recipe, dict[str, Tensor]]:
        model = self._model
        files = self._base_files
        if model.task == "classify":
            return read_classifier(files, model.config.to_dict(), self._plain_classifier()), {}
        if list_modules(files):
            return read_embedder(files, model.config.hidden_size)
        if self._overrides.keys().isdisjoint(_TYPE_NAMES):
            logger.warning(
                "%s does not say how to pool; using %s. --pooler-config sets it.",
                folder,
                model.pooling,
            )
        width = model.config.hidden_size
        return Recipe(modes=(model.pooling,), dimensions=width, activation="normalize"), {}

    def _plain_classifier(self) -> Recipe:
        model = self._model
        return Recipe(
            modes=(model.pooling,),
            activation="probabilities",
            label_tokens=model.label_tokens,
            pad_token_id=model.config.pad_token_id if self._skips_pads else None,
        )

    def _read_classifier_adapter(self, weights: AdapterWeights) -> Recipe:
        files = weights.files.get
        config = self._model.config
        label_tokens = read_logit_score(files)
        if label_tokens and not self._model.label_tokens:
            raise RecipeError(
                "modules.json has LogitScore, but the base is served with a classification head. "
                """Serve it with --hf-overrides '{"classifier_from_token": ["no", "yes"], """
                """"method": "from_2_way_softmax"}'."""
            )
        if not label_tokens:
            modules = list_modules(files)
            if modules:
                raise RecipeError(
                    f"modules.json has {modules[0][0]} after the Transformer, but the base is "
                    "served as a classifier. Serve an embedder's adapter with --convert embed."
                )

        inherited = self.base
        if len(weights.labels) not in (0, config.num_labels):
            # The base's activation is for another problem.
            inherited = _override(self._plain_classifier(), self._overrides)
        label_tokens = label_tokens or inherited.label_tokens
        if label_tokens:
            label_tokens.check(weights.vocab_size)
        pad_token_id = None
        if self._skips_pads:
            pad_token_id = own_pad_id(files, self._base_files, config.pad_token_id)
        inherited = replace(inherited, label_tokens=label_tokens, pad_token_id=pad_token_id)
        return read_classifier(files, read_json(files, "config.json"), inherited)


def _override(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """Apply --pooler-config to a recipe."""
    for name, value in overrides.items():
        if name in _TYPE_NAMES:
            mode = str(value).lower()
            if mode == "last":
                mode = "lasttoken"
            if mode not in MODES:
                raise ConfigError(
                    f"--pooler-config has {name} {value!r}; use CLS, MEAN, LAST or MAX."
                )
            if len(recipe.modes) > 1:
                raise ConfigError(
                    f"--pooler-config has {name}, but the model joins {recipe.modes}. Remove it."
                )
            recipe = replace(recipe, modes=(mode,))
        elif name in _ACTIVATION_NAMES and isinstance(value, bool):
            recipe = replace(recipe, activation=choose_activation(recipe, value))
        else:
            raise ConfigError(
                f"--pooler-config has {name}: {value!r}. It takes pooling_type, and "
                "use_activation (true or false)."
            )
    return recipe
