"""The way from a folder to a model that is ready to load."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from manylora.config.engine import EngineConfig, Rescaling
from manylora.errors import ConfigError
from manylora.models.drafting.head import DraftHead
from manylora.models.loading import configs
from manylora.models.loading.families import choose_task, find_family, is_built_in, is_own_type
from manylora.models.loading.own_code import check_auto_map, served_classes
from manylora.models.loading.quantization import read_quant_config
from manylora.models.loading.sitemap import SiteMap
from manylora.models.model import Model
from manylora.models.pooling.label_tokens import OVERRIDES, find_label_tokens
from manylora.models.pooling.recipe import LabelTokens, RecipeError, describes_embedder
from manylora.models.towers.tower import Tower
from manylora.weights.checkpoint import Checkpoint, Tensors
from manylora.weights.quantization import QuantConfig
from manylora.weights.sites import Base, Site

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSpec:
    """A model without its weights, and what its folder says about it."""

    model: Model
    architecture: str
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    labels: tuple[str, ...]
    quant_config: QuantConfig
    classes: frozenset[str] | None
    rescaling: Rescaling | None
    config: Any
    """The whole model's config, of which `model.config` may be only the language model's part."""
    tower: Tower | None = None
    mtp: DraftHead | None = None
    """A draft head among the checkpoint's own tensors."""

    def rename(self, key: str) -> str | None:
        """The name here of a checkpoint's tensor, or None if it has no use."""
        if self.tower and self.tower.owns(key):
            return self.tower.rename(key)
        if self.mtp and key.startswith("mtp."):
            return key
        return self.model.rename(key)

    def survey(self, tensors: Tensors) -> tuple[SiteMap, Base]:
        """The model's sites, and its description for the adapter loader."""
        model = self.model
        checkpoint = Checkpoint(tensors, self.quant_config)
        sites = SiteMap(model, checkpoint, self.tower, self.mtp)
        head = sites.sites.get("lm_head")
        if head and head.tied_to and "lm_head.weight" in checkpoint.unread():
            stored = checkpoint.open("lm_head.weight", (head.outputs, head.inputs))[:]
            if self.quant_config.at_load:
                embeddings = checkpoint.weight(head)[:]  # not yet rounded
            else:
                embeddings = sites.read(f"{head.tied_to}.weight")
            if not torch.equal(stored, embeddings.to(stored.dtype)):
                logger.warning(
                    "config.json ties lm_head to the embeddings, but their weights differ; using "
                    "both."
                )
                model.lm_head.untie()
                sites = SiteMap(model, checkpoint, self.tower, self.mtp)
        unused = (*model.unused, *_draft_modules(model))
        if self.tower:
            unused = (*(name for name in unused if not self.tower.owns(name)), *self.tower.unused)
        return sites, Base(
            architecture=self.architecture,
            task=model.task,
            sites=sites.sites,
            backbone=model.backbone,
            unused=unused,
            classes=self.classes,
            quantization=self.quant_config.name,
            rescaling=self.rescaling,
            has_quantized_tower=any(
                _is_quantized_in_tower(site, tensors) for site in sites.sites.values()
            ),
            read=sites.read,
            stored=tensors.stored,
        )


def _is_quantized_in_tower(site: Site, tensors: Tensors) -> bool:
    if site.stage == "text" or site.kind != "linear" or not site.is_linear_module:
        return False
    return not tensors.is_plain(f"{site.name}.weight", (site.outputs, site.inputs))


def read_model_spec(settings: EngineConfig) -> ModelSpec:
    folder = Path(settings.model)
    stored = configs.read_fields(folder)
    fields = configs.override(stored, settings.hf_overrides)
    configs.check_fields(fields, folder)
    quant_config = read_quant_config(settings, fields, stored)
    architecture, family = find_family(fields, settings)
    config = configs.make_config(fields, family, settings)
    if is_built_in(family):
        configs.check_overrides(
            settings.hf_overrides, {**stored, **dict.fromkeys(OVERRIDES)}, config
        )
        if family.model_type and not is_own_type(family, stored):
            configs.check_borrowed(stored, fields, family)
    # A registered name may say nothing about the task, where the one that it overrides does.
    names = [architecture, *map(str, stored.get("architectures") or [])]
    tokens = _label_tokens(settings, fields, stored, config)
    if tokens:
        if "generate" not in family.tasks:
            raise ConfigError(
                f"{architecture} has no logits over its vocabulary to score by. Serve a causal "
                "model."
            )
        model = family(config, "generate")
        model.task = "classify"
        model.pooling = "lasttoken"
        model.label_tokens = tokens
        labels = [f"LABEL_{index}" for index in range(len(tokens.ids))]
    else:
        task = choose_task(
            settings, family, names, pools=describes_embedder(folder), labelled="id2label" in fields
        )
        model = family(config, task)
        labels = (
            [str(label) for _, label in sorted(config.id2label.items())]
            if model.task == "classify"
            else []
        )
    classes = None
    if is_built_in(family) and architecture not in settings.architectures:
        classes = served_classes(stored, model)
        if settings.model_impl != "transformers":
            check_auto_map(fields, model)
    return ModelSpec(
        model,
        architecture,
        configs.choose_length(model, settings.max_model_len),
        configs.end_tokens(folder, config, model.config),
        tuple(labels),
        quant_config,
        classes,
        settings.rescaling,
        config,
    )


def _draft_modules(model: Model) -> list[str]:
    """The modules that only draft tokens for speculation, and so never change the output."""
    first = getattr(model.config, "num_hidden_layers", 0)
    count = getattr(model.config, "num_nextn_predict_layers", None) or 0
    return ["mtp", *(f"{model.backbone}.layers.{first + index}" for index in range(count))]


def _label_tokens(
    settings: EngineConfig, fields: dict[str, Any], stored: dict[str, Any], config: Any
) -> LabelTokens | None:
    if settings.runner == "generate" or settings.convert == "embed":
        return None
    try:
        tokens = find_label_tokens(Path(settings.model), fields, stored)
        if tokens:
            tokens.check(config.get_text_config().vocab_size)
    except RecipeError as error:
        raise ConfigError(f"{settings.model} cannot be served: {error}") from None
    return tokens
