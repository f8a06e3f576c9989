"""Architectures that users bring. Nothing here imports them: the engine's process does that."""

import re
from importlib.metadata import entry_points
from typing import ClassVar

from manylora.errors import ConfigError

_ENTRY_POINTS = "manylora.models"


class ModelRegistry:
    """Maps a name in config.json's `architectures` to a subclass of manylora.models.Model."""

    _models: ClassVar[dict[str, str | type]] = {}

    @classmethod
    def register_model(cls, model_arch: str, model_cls: str | type) -> None:
        """Serve `model_arch` with a class, or "module:Class", in engines that start later.

        It replaces any class that was registered for this name.
        """
        if not isinstance(model_arch, str) or not model_arch:
            raise ConfigError(
                f"model_arch is {model_arch!r}; use the name in config.json's `architectures`."
            )
        is_path = isinstance(model_cls, str) and re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", model_cls)
        if not is_path and not isinstance(model_cls, type):
            raise ConfigError(
                f'model_cls is {model_cls!r}; use a class, or a string like "module:Class".'
            )
        cls._models[model_arch] = model_cls

    @classmethod
    def registered(cls) -> dict[str, str | type]:
        """The architectures registered here, and those of installed packages' entry points."""
        installed: dict[str, str | type] = {
            point.name: point.value for point in entry_points(group=_ENTRY_POINTS)
        }
        return installed | cls._models
