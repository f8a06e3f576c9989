"""How the base model and each adapter prepare images, from their files and from settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from manylora.errors import AdapterError, ConfigError, RequestError
from manylora.images.limit import SizeLimit
from manylora.images.processors import PROCESSORS
from manylora.images.processors.base import ImageProcessor, Settings
from manylora.sources.layout import IMAGE_LIMIT

Files = Mapping[str, bytes]
Keywords = Mapping[str, Any] | None
"""Settings as the keywords of a call to transformers' processor."""

_PROCESSOR = "processor_config.json"
_IMAGE_PROCESSOR = "preprocessor_config.json"
_WITHOUT_EFFECT = frozenset(
    {
        *("do_convert_rgb", "do_pad", "device", "use_fast", "backend", "disable_grouping"),
        *("fps", "num_frames", "do_sample_frames", "min_frames", "max_frames", "videos_kwargs"),
    }
)
"""Keywords of transformers' processors that change nothing for one RGB image."""


@dataclass(frozen=True, kw_only=True)
class ImageProfile:
    processor: ImageProcessor | None = None
    problem: str = "The base model is served as text only, so it cannot take an image. Send text."
    """Why no image can be taken, if there is no processor."""
    limit: SizeLimit = field(default_factory=SizeLimit)

    def processor_with(self, keywords: Keywords) -> ImageProcessor:
        """The processor under a request's `mm_processor_kwargs`."""
        if self.processor is None:
            raise RequestError(self.problem)
        try:
            return _with_keywords(self.processor, keywords)
        except ValueError as error:
            message = f"mm_processor_kwargs cannot be used: {error}."
            raise RequestError(message, "mm_processor_kwargs") from None


class ImageProfiles:
    """Reads the base's profile, and derives adapters' from it.

    Processor files that cannot be used stop only the requests that have images.
    """

    def __init__(
        self,
        model_type: str,
        config: Mapping[str, Any],
        files: Files,
        tokens: Mapping[str, Any],
        *,
        saved_keywords: Keywords = None,
        engine_keywords: Keywords = None,
    ) -> None:
        """`tokens` are the tokenizer's special tokens, by their names.

        `saved_keywords` are those that a sentence-transformers folder gives its processor.
        """
        self._kind = PROCESSORS[model_type]
        self._implied = _present({**self._kind.from_config(config), **tokens})
        self._engine_keywords = engine_keywords
        self._from_files: ImageProcessor | None = None
        self._as_saved: ImageProcessor | None = None
        self.base = ImageProfile(
            problem=f"The base model has no {_IMAGE_PROCESSOR}, which says how to prepare an "
            "image. Add it, or run `manylora pull` on the model while online."
        )
        try:
            self._from_files = self._read(files, {})
            if self._from_files:
                self._as_saved = _with_keywords(self._from_files, saved_keywords)
        except ValueError as error:
            self.base = ImageProfile(problem=_unusable("the base model", error))
        if self._as_saved:
            try:
                self.base = ImageProfile(processor=_with_keywords(self._as_saved, engine_keywords))
            except ValueError as error:
                raise ConfigError(f"mm_processor_kwargs cannot be used: {error}.") from None

    def for_adapter(self, name: str, files: Files, saved_keywords: Keywords = None) -> ImageProfile:
        limit = _read_limit(name, files)
        try:
            processor = self._own_processor(files, saved_keywords)
        except ValueError as error:
            return ImageProfile(problem=_unusable("the adapter", error), limit=limit)
        if processor is None:
            return replace(self.base, limit=limit)
        return ImageProfile(processor=processor, limit=limit)

    def _own_processor(self, files: Files, saved_keywords: Keywords) -> ImageProcessor | None:
        base = self._from_files
        inherited = {name: getattr(base, name) for name in self._kind.fixed} if base else {}
        own = self._read(files, inherited) or base
        if own is None:
            return None
        own = _with_keywords(own, saved_keywords)
        if self._as_saved is None or self.base.processor is None:
            return _with_keywords(own, self._engine_keywords)
        # Trainers save a copy of the base's files, which must not undo the engine's setting.
        return _changed(self.base.processor, _differences(self._as_saved, own))

    def _read(self, files: Files, inherited: Settings) -> ImageProcessor | None:
        outer = _object(files, _PROCESSOR)
        inner = outer.pop("image_processor", None) or _object(files, _IMAGE_PROCESSOR)
        if not inner:
            return None
        if not isinstance(inner, dict):
            raise ValueError(f"image_processor in {_PROCESSOR} is not an object")
        declared = str(inner.get("image_processor_type") or self._kind.type_prefixes[0])
        if not declared.startswith(self._kind.type_prefixes):
            raise ValueError(f"they are for a {declared:.100}, which is another family's")
        settings = self._implied | inherited
        for layer in (inner, outer):
            settings |= self._kind.flatten(_present(layer))
        for name in self._kind.only_by_keyword:
            settings.pop(name, None)
        return _convert(settings, self._kind)


def _with_keywords(processor: ImageProcessor, keywords: Keywords) -> ImageProcessor:
    if not keywords:
        return processor
    if not isinstance(keywords, Mapping) or not isinstance(keywords.get("images_kwargs", {}), dict):
        raise ValueError("they must be an object of settings")
    given = _present({**keywords, **keywords.get("images_kwargs", {})})
    given.pop("images_kwargs", None)
    settings = processor.flatten(given)
    known = [name for name in processor.__struct_fields__ if not name.endswith("_token")]
    unknown = [name for name in settings if name not in known and name not in _WITHOUT_EFFECT]
    if unknown:
        changeable = ", ".join(name for name in known if name not in processor.fixed)
        raise ValueError(f"there is no {unknown[0]!r:.50}; this model takes {changeable}")
    return _changed(processor, settings)


def _changed(processor: ImageProcessor, settings: Settings) -> ImageProcessor:
    changed = _convert(msgspec.structs.asdict(processor) | settings, type(processor))
    for name, value in _differences(processor, changed).items():
        if name in processor.fixed:
            needed = getattr(processor, name)
            raise ValueError(f"{name} is {value}, but the base's vision tower needs {needed}")
    return changed


def _differences(before: ImageProcessor, after: ImageProcessor) -> Settings:
    settings = msgspec.structs.asdict(after)
    return {name: value for name, value in settings.items() if value != getattr(before, name)}


def _convert(settings: Settings, kind: type[ImageProcessor]) -> ImageProcessor:
    for name in ("image_mean", "image_std"):
        if isinstance(settings.get(name), int | float):
            settings = settings | {name: [settings[name]] * 3}
    try:
        return msgspec.convert(settings, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(_plain(error)) from None


def _read_limit(name: str, files: Files) -> SizeLimit:
    try:
        return msgspec.convert(_object(files, IMAGE_LIMIT), SizeLimit, strict=False)
    except ValueError as error:
        raise AdapterError(
            f"The {IMAGE_LIMIT} of adapter {name!r} cannot be used: {_plain(error)}. Write whole "
            'numbers under max_width, max_height or max_pixels, such as {"max_width": 512}.'
        ) from None


def _object(files: Files, name: str) -> Settings:
    try:
        value = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} does not hold a JSON object")
    return value


def _present(settings: Mapping[str, Any]) -> Settings:
    """As in transformers, a null stands for the default."""
    return {name: value for name, value in settings.items() if value is not None}


def _plain(error: Exception) -> str:
    return str(error).replace("`$.", "`")[:300]


def _unusable(owner: str, error: ValueError) -> str:
    return (
        f"The processor files of {owner} cannot be used: {error}. Save them again with "
        "`processor.save_pretrained`."
    )
