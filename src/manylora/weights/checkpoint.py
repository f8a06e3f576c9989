"""Base weights by name: from files, read slice by slice, or made up for benchmarks."""

import contextlib
import json
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from manylora.errors import ConfigError
from manylora.kernels.formats import QuantizedMatrix
from manylora.weights.quantization import Module, QuantConfig, Quantizer
from manylora.weights.sites import Site

_FLOATS = ("F64", "F32", "F16", "BF16")
_CPU = torch.device("cpu")
_CACHE_SCALES = (
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_scale",
    ".prob_scale",
    ".k_zero_point",
    ".v_zero_point",
    ".k_proj.output_scale",
    ".v_proj.output_scale",
)
"""A calibrated KV cache's tensors, which ours does not use."""


class Tensors(Protocol):
    def has(self, name: str) -> bool: ...

    def open(self, name: str, shape: tuple[int, ...]) -> Any:
        """Something that slices into tensors.

        Raises ConfigError unless it exists and has that shape.
        """

    def is_plain(self, name: str, shape: tuple[int, ...]) -> bool:
        """It exists, has that shape, and is of 16 bits or more."""

    def stored(self, name: str) -> Tensor | None:
        """A whole tensor of any type."""

    def unread(self) -> Collection[str]: ...

    def many_reads(self) -> contextlib.AbstractContextManager[None]:
        """Files stay open inside it.

        A layer of experts is hundreds of tensors, and each opening parses a header.
        """


class Checkpoint:
    """Tensors, and the scheme by which the matrices among them are quantized."""

    def __init__(self, tensors: Tensors, quant_config: QuantConfig) -> None:
        self._tensors = tensors
        self.quant_config = quant_config
        self.open = tensors.open
        self.stored = tensors.stored
        self.many_reads = tensors.many_reads
        self.is_plain = tensors.is_plain

    def has(self, name: str) -> bool:
        """A quantized weight counts, whatever it is called."""
        packed = (
            (f"{name}_packed", f"{name.removesuffix('weight')}qweight")
            if self.quant_config.read
            else ()
        )
        return any(map(self._tensors.has, (name, *packed)))

    def unread(self) -> Collection[str]:
        return {
            name
            for name in self._tensors.unread()
            if not (self.quant_config.name and name.endswith(_CACHE_SCALES))
        }

    def weight(self, site: Site) -> Any:
        """As `open`, for a site without codes."""
        name = f"{site.tied_to or site.name}.weight"
        if site.stored_shape:
            return self.open(name, site.stored_shape)[:].reshape(_stored_shape(site))
        return self.open(name, _stored_shape(site))

    def codes(self, site: Site, device: torch.device = _CPU) -> QuantizedMatrix | None:
        """A site's whole weight, if it is quantized.

        Its rows are the outputs, or an embedding's tokens.
        """
        if site.stored_shape:
            return None
        name = site.tied_to or site.name
        shape = _stored_shape(site)
        if self.quant_config.at_load:
            quantize = self.quantizer(site)
            if quantize is None:
                return None
            weight = self.weight(site)[:].to(device)
            return quantize(weight.T if site.transposed else weight)
        if not self.quant_config.read or self._tensors.is_plain(f"{name}.weight", shape):
            return None

        def read(tensor: str) -> Tensor | None:
            found = self.stored(f"{name}.{tensor}")
            return None if found is None else found.to(device, copy=True)

        rows, columns = shape[::-1] if site.transposed else shape
        module = Module(name, rows, columns, read)
        # AutoGPTQ stores zeros for none.
        if not site.bias and (bias := read("bias")) is not None and bias.any():
            raise module.damaged("it has a bias, which the model lacks")
        return self.quant_config.read(module)

    def quantizer(self, site: Site) -> Quantizer | None:
        """How the site's weight is quantized as it loads, if it is."""
        if not self.quant_config.at_load or not self.quant_config.quantizer:
            return None
        return self.quant_config.quantizer(site)


def _stored_shape(site: Site) -> tuple[int, int]:
    return (
        (site.inputs, site.outputs)
        if site.transposed or site.kind == "embedding"
        else (site.outputs, site.inputs)
    )


class FileCheckpoint:
    """The safetensors files of a folder.

    `rename` gives each key's name in the model, or None to pass it over.
    """

    def __init__(self, folder: Path, rename: Callable[[str], str | None]) -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        self._stamps = {path: _stamp(path) for path in _weight_files(folder)}
        self._floats: dict[str, tuple[int, ...]] = {}
        for path in self._stamps:
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118
                    name = rename(key)
                    if name:
                        self._places[name] = path, key
                        tensor = file.get_slice(key)
                        if tensor.get_dtype() in _FLOATS:
                            self._floats[name] = tuple(tensor.get_shape())
        self._unread = set(self._places)
        self._kept: dict[Path, Any] | None = None

    def has(self, name: str) -> bool:
        return name in self._places

    def open(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self._places:
            raise ConfigError(
                f"The checkpoint in {self._folder} has no tensor {name}. Is it the model of its "
                "config?"
            )
        path, key = self._places[name]
        tensor = self._file(path).get_slice(key)
        if tuple(tensor.get_shape()) != shape:
            raise ConfigError(
                f"{key} in {path} has shape {tensor.get_shape()}, but config.json implies "
                f"{list(shape)}."
            )
        if tensor.get_dtype() not in _FLOATS:
            raise ConfigError(
                f"{key} in {path} is {tensor.get_dtype()}, which no quantization_config in "
                "config.json explains. Check that config.json belongs to these weights."
            )
        self._unread.discard(name)
        return tensor

    def is_plain(self, name: str, shape: tuple[int, ...]) -> bool:
        return self._floats.get(name) == shape

    def stored(self, name: str) -> Tensor | None:
        if name not in self._places:
            return None
        self._unread.discard(name)
        path, key = self._places[name]
        return self._file(path).get_tensor(key)

    def unread(self) -> Collection[str]:
        return self._unread

    @contextlib.contextmanager
    def many_reads(self) -> Iterator[None]:
        self._kept = {}
        try:
            yield
        finally:
            self._kept = None

    def _file(self, path: Path) -> Any:
        """Opened anew each time, so that no file stays mapped, or counted as memory, after its
        tensor is copied.
        """
        # Adapters are compared with the base long after it was loaded.
        if _stamp(path) != self._stamps[path]:
            raise ConfigError(
                f"{path} has changed or vanished since the base model was loaded. Start it again."
            )
        if self._kept is None:
            return _open(path)
        if path not in self._kept:
            self._kept[path] = _open(path)
        return self._kept[path]


def stored_keys(folder: Path) -> Iterator[str]:
    """The names of a checkpoint's tensors, as its files have them."""
    for path in _weight_files(folder):
        with _open(path) as file:
            yield from file.keys()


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
    single = folder / "model.safetensors"
    if single.exists():
        return [single]
    index = folder / "model.safetensors.index.json"
    if index.exists():
        try:
            return [
                folder / name
                for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            ]
        except (ValueError, KeyError) as error:
            raise ConfigError(
                f"{index} is damaged ({error!r}). Download or copy it again."
            ) from None
    raise ConfigError(
        f"{folder} has no model.safetensors or model.safetensors.index.json. Save the model with "
        "transformers' save_pretrained, or pass --load-format dummy to run on random weights."
    )


class RandomCheckpoint:
    """The same random values for a name on every rank and at every read."""

    def __init__(self, seed: int, device: torch.device, dtype: torch.dtype) -> None:
        self._seed = seed
        self._device = device
        self._dtype = dtype

    def has(self, name: str) -> bool:
        return True

    def open(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(
            zlib.crc32(f"{self._seed} {name}".encode())
        )
        is_norm = len(shape) == 1 and name.endswith(".weight")
        tensor = torch.empty(shape, device=self._device, dtype=self._dtype)
        return tensor.normal_(float(is_norm), 0.02, generator=generator)

    def is_plain(self, name: str, shape: tuple[int, ...]) -> bool:
        return True

    def stored(self, name: str) -> None:
        return None

    def unread(self) -> Collection[str]:
        return ()

    def many_reads(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
