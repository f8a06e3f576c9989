"""Model families, and the way from a folder to a model that is ready to load."""

import json
from dataclasses import dataclass
from pathlib import Path

from manylora.adapters.sites import Base
from manylora.config import EngineConfig
from manylora.errors import ConfigError
from manylora.layers.checkpoint import Checkpoint
from manylora.layers.sitemap import SiteMap
from manylora.models.llama import Llama
from manylora.models.model import Model


@dataclass(frozen=True)
class Blueprint:
    """A model without its weights, and what its folder says about it."""

    model: Model
    architecture: str
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    labels: tuple[str, ...]

    def survey(self, checkpoint: Checkpoint) -> tuple[SiteMap, Base]:
        """The model's sites, and its description for the adapter loader. Reads no weights."""
        model = self.model
        sites = SiteMap(model, checkpoint)
        return sites, Base(
            architecture=self.architecture,
            task=model.task,
            sites=sites.sites,
            backbone=model.backbone,
            unused=model.unused,
            read=sites.read,
        )


def build(settings: EngineConfig) -> Blueprint:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(settings.model, **settings.hf_overrides)
    if config.model_type != "llama":
        raise ConfigError(f"The architecture {config.architectures} is unknown. Known: LlamaForCausalLM.")
    model = Llama(config, "generate")
    generation = Path(settings.model) / "generation_config.json"
    found = [
        config.eos_token_id,
        json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None,
    ]
    eos = {token for ids in found if ids is not None for token in (ids if isinstance(ids, list) else [ids])}
    return Blueprint(model, "LlamaForCausalLM", settings.max_model_len or model.max_positions, tuple(sorted(eos)), ())
