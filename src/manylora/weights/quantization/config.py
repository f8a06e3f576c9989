"""What a quantization config comes down to, and how its fields and tensors are checked."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from manylora.errors import ConfigError
from manylora.kernels.formats import QuantizedMatrix
from manylora.weights.quantization.names import ModuleNames
from manylora.weights.sites import Site

Quantizer = Callable[[Tensor], QuantizedMatrix]
"""Rounds a matrix into a format, with no calibration."""

_CACHE_FIELDS = ("kv_cache_scheme", "kv_cache_quant_algo")
"""They offer scales for a KV cache in 8 bits, and leave the weights alone. --kv-cache-dtype chooses
our cache.
"""


class Module(NamedTuple):
    """One linear module's tensors in a checkpoint."""

    name: str
    outputs: int
    inputs: int
    read: Callable[[str], Tensor | None]
    """By the rest of its name. None if there is none."""

    def get(self, tensor: str, *shape: int) -> Tensor:
        found = self.read(tensor)
        if found is None:
            raise self.damaged(f"it has no {tensor}")
        if shape and found.shape != shape:
            raise self.damaged(f"its {tensor} has shape {list(found.shape)}, not {list(shape)}")
        return found

    def first_of(self, tensor: str, other: str) -> Tensor:
        """A tensor that has either name."""
        found = self.read(tensor)
        return self.get(other) if found is None else found

    def groups(self, tensor: str, count: int) -> Tensor:
        """The group of each input, from a tensor that lists them."""
        groups = self.get(tensor, self.inputs).long().cpu()
        if groups.min() < 0 or groups.max() >= count:
            raise self.damaged(f"its {tensor} names groups outside its {count}")
        return groups

    def damaged(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{self.name} does not agree with quantization_config: {cause}. "
            "Check that config.json belongs to these weights."
        )


@dataclass(frozen=True, kw_only=True)
class QuantConfig:
    """In a quantized checkpoint, the tensors decide which modules are quantized, not the config's
    lists of names.
    """

    name: str = ""
    """Such as "awq". Empty for a base that is not quantized."""
    read: Callable[[Module], QuantizedMatrix] | None = None
    """For a module that has no floating-point `weight`."""
    at_load: bool = False
    """Floating-point weights are quantized as they are read."""
    quantizer: Callable[[Site], Quantizer | None] | None = None
    """How each site is quantized then, by the config's lists of names.

    It gives None for one that is left alone.
    """


def is_inner_matrix(site: Site) -> bool:
    """Whether quantizers take the site unless told otherwise.

    They leave heads, embeddings and routers alone.
    """
    return site.kind in ("linear", "experts") and site.quantizes


def all_but(skipped: ModuleNames, quantizer: Quantizer) -> partial[Quantizer | None]:
    """A `QuantConfig.quantizer` that treats all sites alike, but for those that are skipped."""
    return partial(_unless_skipped, skipped, quantizer)


def _unless_skipped(skipped: ModuleNames, quantizer: Quantizer, site: Site) -> Quantizer | None:
    if not is_inner_matrix(site) or site.name in skipped:
        return None
    return quantizer


class Fields:
    """An object of a quantization config.

    A field that nothing asks for is refused, unless it is empty.
    """

    def __init__(self, values: Any, path: str = "quantization_config") -> None:
        if not isinstance(values, Mapping):
            raise ConfigError(
                f"{path} is {json.dumps(values)}; it must be a JSON object. Mend config.json."
            )
        self._left = dict(values)
        self._path = path

    def choice(self, name: str, choices: Sequence[Any], default: Any = None) -> Any:
        value = self._left.pop(name, None)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        if value not in choices:
            raise self.refusal(
                name, value, f"Implemented: {', '.join(json.dumps(each) for each in choices)}."
            )
        return choices[choices.index(value)]

    def size(self, name: str) -> int | None:
        """None for a whole row."""
        value = self._left.pop(name, None)
        if value is None or value == -1:
            return None
        if type(value) is not int or value < 1:
            raise self.refusal(name, value, "It must be a whole number of 1 or more, or -1.")
        return value

    def block(self, name: str) -> tuple[int, int] | None:
        value = self._left.pop(name, None)
        if value is None:
            return None
        if (
            not isinstance(value, list)
            or len(value) != 2
            or not all(type(n) is int and n > 0 for n in value)
        ):
            raise self.refusal(name, value, "It must be two whole numbers, such as [128, 128].")
        return value[0], value[1]

    def has(self, name: str) -> bool:
        return self._left.get(name) is not None

    def names(self, name: str) -> list[str]:
        value = self._left.pop(name, None) or []
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise self.refusal(name, value, "It must be a list of module names.")
        return value

    def child(self, name: str) -> "Fields | None":
        value = self._left.pop(name, None)
        return Fields(value, f"{self._path}.{name}") if value else None

    def children(self) -> dict[str, "Fields"]:
        """Every field that is left and is not null. Each must be an object."""
        names = [name for name in self._left if self.has(name)]
        return {name: Fields(self._left.pop(name), f"{self._path}.{name}") for name in names}

    def finish(self, harmless: Collection[str] = ()) -> None:
        for name, value in self._left.items():
            if value and name not in harmless and name not in _CACHE_FIELDS:
                raise self.refusal(name, value, "Serve a checkpoint that was quantized without it.")

    def refusal(self, name: str, value: Any, cure: str) -> ConfigError:
        return ConfigError(
            f"{self._path}.{name} is {json.dumps(value):.200}, which is not implemented. {cure}"
        )
