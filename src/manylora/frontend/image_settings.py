"""Adds to a model's text settings how it prepares images."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from manylora.config.args import EngineArgs
from manylora.images.profile import ImageProfile, ImageProfiles
from manylora.protocol import AdapterRef
from manylora.sources.cache import DiskCache
from manylora.sources.fetch import read_processor_files
from manylora.sources.hub import unfetched_image_files
from manylora.text.profile import TextProfile

_TOKEN_NAMES = ("image_token", "boi_token", "eoi_token", "fake_image_token", "global_image_token")
"""The special tokens that transformers' processors ask their tokenizer for."""


class ImageSettings:
    def __init__(
        self,
        args: EngineArgs,
        folder: Path,
        model_type: str | None,
        base: TextProfile,
        cache: DiskCache | None = None,
    ) -> None:
        """`model_type` is None if the engine takes no images."""
        self._profiles: ImageProfiles | None = None
        self._base = ImageProfile()
        if model_type:
            hf = base.tokenizer.hf if base.tokenizer else None
            self._profiles = ImageProfiles(
                model_type,
                json.loads((folder / "config.json").read_bytes()),
                read_processor_files(args.model, folder, cache),
                {name: getattr(hf, name, None) for name in _TOKEN_NAMES},
                saved_keywords=base.sentences.image_keywords,
                engine_keywords=args.mm_processor_kwargs,
            )
            self._base = self._profiles.base
        elif args.language_model_only:
            self._base = ImageProfile(
                problem="The base model is served as text only, by --language-model-only or "
                "--limit-mm-per-prompt. Send text, or start without that."
            )

    def for_base(self, text: TextProfile) -> TextProfile:
        return replace(text, images=self._base)

    def for_adapter(
        self, ref: AdapterRef, files: Mapping[str, bytes], text: TextProfile
    ) -> TextProfile:
        images = self._base
        if self._profiles:
            images = self._profiles.for_adapter(ref.name, files, text.sentences.image_keywords)
            missing = unfetched_image_files(Path(ref.path))
            if missing:
                images = ImageProfile(
                    problem=f"The adapter has a {missing[0]} on the Hub that was never downloaded, "
                    "so it cannot take an image. Run `manylora pull` on it while online."
                )
        return text if images == text.images else replace(text, images=images)
