"""Which draft head a model is served with."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError
from manylora.models.drafting.assistant import Assistant
from manylora.models.drafting.mtp import MtpHead
from manylora.models.families import gemma4, llama
from manylora.models.loading import configs
from manylora.models.loading.sitemap import SiteMap
from manylora.models.loading.spec import ModelSpec
from manylora.weights.checkpoint import Checkpoint, FileCheckpoint, stored_keys
from manylora.weights.context import LoadContext
from manylora.weights.quantization import QuantConfig

logger = logging.getLogger(__name__)

_QWENS_LAYOUT = re.compile(r"mtp\.(pre_fc_norm_(embedding|hidden)|fc|layers\.0|norm)\.")
_ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


def with_mtp(spec: ModelSpec, settings: EngineConfig) -> ModelSpec:
    """Add the checkpoint's own head. Merged and quantized copies lack it, whatever their config."""
    speculation = settings.speculation
    if not speculation or not speculation.head_tokens or speculation.assistant:
        return spec
    is_named = speculation.method == "mtp"
    model = spec.model
    stacks = [each for each in model.modules() if type(each) is llama.Stack]
    if isinstance(model, llama.Llama) and stacks and model.task == "generate":
        is_random = settings.load_format == "dummy"
        if is_named if is_random else _has_mtp(Path(settings.model)):
            return replace(spec, mtp=MtpHead(model, stacks[0]))
    if is_named:
        logger.warning(
            "The checkpoint has no draft head in Qwen's layout, so drafts come only from each "
            'request. For Gemma 4, name its assistant as "model" in --speculative-config.'
        )
    return spec


def load_assistant(spec: ModelSpec, folder: Path, context: LoadContext) -> Assistant:
    from transformers import CONFIG_MAPPING

    fields = configs.read_fields(folder)
    stacks = [each for each in spec.model.modules() if isinstance(each, gemma4.Stack)]
    model_type = fields.get("model_type")
    if model_type not in _ASSISTANT_TYPES or model_type not in CONFIG_MAPPING or not stacks:
        raise ConfigError(
            f"--speculative-config names a {model_type} model to draft for {spec.architecture}, "
            'and only Gemma 4 can have one: its assistant. Leave "model" out.'
        )
    config = CONFIG_MAPPING[model_type].from_dict(fields)
    assistant = Assistant(config, stacks[0], spec.model.config)
    SiteMap(assistant, Checkpoint(FileCheckpoint(folder, str), QuantConfig())).load(context)
    return assistant


def _has_mtp(folder: Path) -> bool:
    keys = [key for key in stored_keys(folder) if key.startswith("mtp.")]
    return bool(keys) and all(map(_QWENS_LAYOUT.match, keys))
