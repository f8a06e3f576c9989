"""The base and the adapter under check, read as the engine reads them but without loading the
model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from manylora.adapters import AdapterWeights, Base, load_adapter
from manylora.adapters.tensors.rescaled import SiteScales, without_scales
from manylora.config.architectures import ModelRegistry
from manylora.config.args import EngineArgs
from manylora.errors import AdapterError
from manylora.frontend.image_settings import ImageSettings
from manylora.frontend.rescaling import with_rescaling
from manylora.images.profile import ImageProfile
from manylora.models.loading.spec import ModelSpec, read_model_spec
from manylora.models.loading.towers import with_tower
from manylora.protocol import AdapterRef
from manylora.sources import DiskCache, fetch_model, read_adapter
from manylora.text.profile import TextProfiles
from manylora.text.sentences import Sentences
from manylora.weights.checkpoint import FileCheckpoint


@dataclass(frozen=True, kw_only=True)
class Case:
    args: EngineArgs
    folder: Path
    """The base's."""
    model_spec: ModelSpec
    base: Base
    ref: AdapterRef
    files: Mapping[str, bytes]
    weights: AdapterWeights
    scales: SiteScales | None
    """Set if the engine folds them into the adapter. `base` and `weights` are without them."""
    tokenizer: Any
    """The adapter's if it has one, as transformers loads it."""
    sentences: Sentences
    images: ImageProfile

    @property
    def changes_tower(self) -> bool:
        return any(self.base.sites[name].stage != "text" for name in self.weights.changes)

    @property
    def base_vocab_size(self) -> int:
        sites = self.base.sites.values()
        return next((site.inputs for site in sites if site.kind == "embedding" and site.resizes), 0)

    @property
    def label_count(self) -> int:
        return len(self.weights.labels or self.model_spec.labels)


def open_case(args: EngineArgs, ref: AdapterRef) -> Case:
    """Raises AdapterError if the adapter is refused."""
    folder = fetch_model(args.model, args.revision)
    config = args.engine_config(str(folder), ModelRegistry.registered())
    config = with_rescaling(config, args, DiskCache())
    model_spec = with_tower(read_model_spec(config), config)
    _, base = model_spec.survey(FileCheckpoint(folder, model_spec.rename))
    files = read_adapter(ref, int(args.max_adapter_bytes))
    weights = load_adapter(files, base, ref.name)
    scales = None
    if weights.is_folded:  # PEFT is given the adapter as it is, and the base without its scales
        assert base.rescaling and base.rescaling.scales
        scales = SiteScales(base.rescaling.scales, base)
        base = without_scales(base, scales)
        weights = replace(load_adapter(files, base, ref.name), warnings=weights.warnings)
    profiles = TextProfiles(folder, folder, trust_remote_code=args.trust_remote_code)
    model_type = model_spec.config.model_type if model_spec.tower else None
    image_settings = ImageSettings(args, folder, model_type, profiles.base)
    text = image_settings.for_adapter(ref, files, profiles.for_adapter(ref.name, files))
    assert text.tokenizer
    if base.task != "generate" and (problem := text.sentences.problem()):
        raise AdapterError(f"The adapter {ref.name!r} is refused:", [problem])
    return Case(
        args=args,
        folder=folder,
        model_spec=model_spec,
        base=base,
        ref=ref,
        files=files,
        weights=weights,
        scales=scales,
        tokenizer=text.tokenizer.hf,
        sentences=text.sentences,
        images=text.images,
    )
