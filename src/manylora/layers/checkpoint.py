"""Base weights by name: from files, read slice by slice, or made up for benchmarks."""

import json
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from manylora.errors import ConfigError


class Checkpoint(Protocol):
    def has(self, name: str) -> bool: ...

    def open(self, name: str, shape: tuple[int, ...]) -> Any:
        """Something that slices into tensors. Raises ConfigError unless it exists and has that shape."""

    def unread(self) -> Collection[str]: ...


class FileCheckpoint:
    """The safetensors files of a folder. `rename` gives each key's name in the model, or None to pass it over."""

    def __init__(self, folder: Path, rename: Callable[[str], str | None]) -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        self._stamps = {path: _stamp(path) for path in _weight_files(folder)}
        for path in self._stamps:
            with _open(path) as file:
                keys = file.keys()
            self._places |= {name: (path, key) for key in keys if (name := rename(key))}
        self._unread = set(self._places)

    def has(self, name: str) -> bool:
        return name in self._places

    def open(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self._places:
            raise ConfigError(f"The checkpoint in {self._folder} has no tensor {name}. Is it the model of its config?")
        path, key = self._places[name]
        if _stamp(path) != self._stamps[path]:  # adapters are compared with the base long after it was loaded
            raise ConfigError(f"{path} has changed or vanished since the base model was loaded. Start it again.")
        # Opened anew each time, so that no file stays mapped, or counted as memory, after its tensor is copied.
        tensor = _open(path).get_slice(key)
        if tuple(tensor.get_shape()) != shape:
            raise ConfigError(f"{key} in {path} has shape {tensor.get_shape()}, but config.json implies {list(shape)}.")
        if tensor.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise ConfigError(f"{key} in {path} is {tensor.get_dtype()}. Serve the unquantized base model.")
        self._unread.discard(name)
        return tensor

    def unread(self) -> Collection[str]:
        return self._unread


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"{path} cannot be read ({error}). Download or copy it again.") from None


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if (index := folder / "model.safetensors.index.json").exists():
        try:
            return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        except (ValueError, KeyError) as error:
            raise ConfigError(f"{index} is damaged ({error!r}). Download or copy it again.") from None
    raise ConfigError(
        f"{folder} has no model.safetensors or model.safetensors.index.json. Save the model with transformers' "
        "save_pretrained, or pass --load-format dummy to run on random weights."
    )


class RandomCheckpoint:
    """The same random values for a name on every rank and at every read."""

    def __init__(self, seed: int, device: torch.device, dtype: torch.dtype) -> None:
        self._seed, self._device, self._dtype = seed, device, dtype

    def has(self, name: str) -> bool:
        return True

    def open(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        is_norm = len(shape) == 1 and name.endswith(".weight")
        tensor = torch.empty(shape, device=self._device, dtype=self._dtype)
        return tensor.normal_(float(is_norm), 0.02, generator=generator)

    def unread(self) -> Collection[str]:
        return ()
