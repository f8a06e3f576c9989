"""The original's tensors, read a few rows at a time from a folder, the Hub or S3."""

import json
from collections.abc import Callable
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from manylora.errors import SourceError
from manylora.sources.tree import Tree
from manylora.weights.sites import Site
from manylora.weights.stacks import MIXTRAL_NAMES, halves

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100 * 2**20
_DTYPES = MappingProxyType({"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16})


class MismatchError(Exception):
    """The base is not the named model, rescaled and rounded.

    The message is a clause that says why.
    """


class _Stored(NamedTuple):
    file: str
    start: int
    dtype: str
    shape: tuple[int, ...]


class Original:
    """Reads parts of the original's weights. `rename` gives each key's name in the served model."""

    def __init__(self, tree: Tree, rename: Callable[[str], str | None]) -> None:
        self._tree = tree
        self._tensors: dict[str, _Stored] = {}
        try:
            for file in self._weight_files():
                for key, stored in self._read_header(file).items():
                    name = rename(key)
                    if name:
                        self._tensors[name] = stored
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise SourceError(
                f"The weights of {tree} are damaged ({error!r:.200}). Copy them again."
            ) from None

    def vector(self, name: str, width: int) -> Tensor:
        return self._rows(self._find(name, (width,)), 0, 1)[0]

    def embeddings(self, site: Site, start: int, stop: int) -> Tensor:
        """Rows of an embedding, which the original may have padded to another size."""
        name = f"{site.name}.weight"
        rows = self._find(name).shape[0]
        stored = self._find(name, (max(rows, stop), site.outputs))
        return self._rows(stored, start, stop)

    def matrix(self, site: Site, expert: int, start: int) -> Tensor:
        """The rows from `start` on, as [outputs, inputs]. Only a site of experts heeds `expert`."""
        if site.experts:
            return self._expert_matrix(site, expert, start)
        name = f"{site.name}.weight"
        if site.transposed:
            stored = self._find(name, (site.inputs, site.outputs))
            return self._rows(stored, 0, site.inputs).T[start:]
        return self._rows(self._find(name, (site.outputs, site.inputs)), start, site.outputs)

    def _expert_matrix(self, site: Site, expert: int, start: int) -> Tensor:
        path, _, part = site.name.rpartition(".")
        for spelling in part, MIXTRAL_NAMES[part]:
            name = f"{path}.{expert}.{spelling}.weight"
            if name in self._tensors:
                return self._rows(
                    self._find(name, (site.outputs, site.inputs)), start, site.outputs
                )

        name = site.name
        height = site.outputs
        own_rows = slice(0, None)
        if part != "down_proj" and name not in self._tensors:
            name = f"{path}.gate_up_proj"
            height = 2 * site.outputs
            own_rows = halves(site)[part == "up_proj"]
        upright = (site.experts, height, site.inputs)
        if site.transposed or self._find(name).shape != upright:
            stored = self._find(name, (site.experts, site.inputs, height))
            whole = self._rows(stored, expert * site.inputs, (expert + 1) * site.inputs)
            return whole.T[own_rows][start:]
        rows = range(expert * height, (expert + 1) * height)[own_rows][start:]
        return self._rows(self._find(name), rows[0], rows[-1] + 1)[:: rows.step]

    def _find(self, name: str, shape: tuple[int, ...] | None = None) -> _Stored:
        stored = self._tensors.get(name)
        if stored is None:
            raise MismatchError(f"it has no {name}")
        if stored.dtype not in _DTYPES:
            raise MismatchError(f"it is quantized itself: {name} is {stored.dtype}")
        if shape and stored.shape != shape:
            raise MismatchError(f"its {name} has the shape {list(stored.shape)}, not {list(shape)}")
        return stored

    def _rows(self, stored: _Stored, start: int, stop: int) -> Tensor:
        """Read rows in float32. All dimensions but the last count as rows."""
        dtype = _DTYPES[stored.dtype]
        row_bytes = stored.shape[-1] * dtype.itemsize
        data = self._read(stored.file, stored.start + start * row_bytes, (stop - start) * row_bytes)
        return torch.frombuffer(bytearray(data), dtype=dtype).view(stop - start, -1).float()

    def _read(self, file: str, start: int, size: int) -> bytes:
        data = self._tree.read_range(file, start, start + size)
        if len(data) != size:
            raise SourceError(f"{file} in {self._tree} is cut off. Copy or download it again.")
        return data

    def _weight_files(self) -> list[str]:
        files = self._tree.list("").files
        if _SINGLE_FILE in files:
            return [_SINGLE_FILE]
        if _INDEX not in files:
            raise SourceError(f"{self._tree} has no {_SINGLE_FILE} or {_INDEX}.")
        shards = sorted(set(json.loads(self._tree.read(_INDEX))["weight_map"].values()))
        for shard in shards:
            if shard not in files:
                raise SourceError(f"{self._tree} lacks {shard}. Copy or download it again.")
        return shards

    def _read_header(self, file: str) -> dict[str, _Stored]:
        size = int.from_bytes(self._read(file, 0, 8), "little")
        if not 0 < size <= _MAX_HEADER_BYTES:
            raise ValueError(f"{file} is not a safetensors file")
        header = json.loads(self._read(file, 8, size))
        header.pop("__metadata__", None)
        return {
            key: _Stored(
                file, 8 + size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"])
            )
            for key, entry in header.items()
        }
