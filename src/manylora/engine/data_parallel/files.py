"""The files that a worker may lack: the base model, and the code of registered architectures."""

import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path

from manylora.errors import SourceError
from manylora.sources.fingerprint import fingerprint_files
from manylora.sources.layout import model_files
from manylora.sources.tree import LocalTree


def base_files(folder: Path, weights: bool) -> list[str]:
    return model_files(LocalTree(folder), weights)


def fingerprint(folder: Path, names: list[str]) -> str | None:
    """Tells copies of a model from other models without reading them whole.

    None if a file cannot be read.
    """
    try:
        return fingerprint_files(folder, names)
    except SourceError:
        return None


def architecture_sources(architectures: Mapping[str, str | type]) -> dict[str, bytes]:
    """The Python files of each module or package that defines one, by their paths below the import
    path.
    """
    modules = (
        model.partition(":")[0] if isinstance(model, str) else model.__module__
        for model in architectures.values()
    )
    sources = {}
    packages = {module.partition(".")[0] for module in modules}
    for package in packages - {"__main__", "manylora", *sys.stdlib_module_names}:
        spec = importlib.util.find_spec(package)
        if spec is None:
            continue
        for place in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
            for file in place.rglob("*.py") if place.is_dir() else [place]:
                sources[str(file.relative_to(place.parent))] = file.read_bytes()
    return sources
