"""What a quantization config comes down to, and how its fields and tensors are checked."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from manylora.adapters.sites import Site
from manylora.errors import ConfigError
from manylora.kernels.formats import Codes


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

    def damaged(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{self.name} does not agree with quantization_config: {cause}. "
            "Check that config.json belongs to these weights."
        )


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """Which modules are quantized is decided by their tensors, not by the config's lists of names."""

    name: str = ""
    """Such as "awq". Empty for a base that is not quantized."""
    read: Callable[[Module], Codes] | None = None
    """For a module that has no floating-point `weight`."""
    quantize: Callable[[Tensor], Codes] | None = None
    """Into this format, with no calibration."""
    at_load: bool = False
    """Floating-point weights are quantized as they are read."""
    skips: Callable[[Site], bool] = lambda site: site.kind != "linear"
    """What is left alone then."""
    rescaled: bool = False
    """Layers' inputs were rescaled before rounding, so they are not the original model's."""


class Fields:
    """An object of a quantization config. A field that nothing asks for is refused, unless it is empty."""

    def __init__(self, values: Any, path: str = "quantization_config") -> None:
        if not isinstance(values, Mapping):
            raise ConfigError(f"{path} is {json.dumps(values)}; it must be a JSON object. Mend config.json.")
        self._left, self._path = dict(values), path

    def choice(self, name: str, choices: Sequence[Any], default: Any = None) -> Any:
        value = self._left.pop(name, None)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        if value not in choices:
            raise self.refusal(name, value, f"Implemented: {', '.join(json.dumps(each) for each in choices)}.")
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
        if not isinstance(value, list) or len(value) != 2 or not all(type(n) is int and n > 0 for n in value):
            raise self.refusal(name, value, "It must be two whole numbers, such as [128, 128].")
        return value[0], value[1]

    def names(self, name: str) -> list[str]:
        value = self._left.pop(name, None) or []
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise self.refusal(name, value, "It must be a list of module names.")
        return value

    def child(self, name: str) -> "Fields | None":
        value = self._left.pop(name, None)
        return Fields(value, f"{self._path}.{name}") if value else None

    def children(self) -> list["Fields"]:
        return [child for name in list(self._left) if (child := self.child(name))]

    def finish(self, harmless: Collection[str] = ()) -> None:
        for name, value in self._left.items():
            if value and name not in harmless:
                without = json.dumps({"quantization_config": {name: None}})
                cache = f"To serve it with our own KV cache types, pass --hf-overrides '{without}'."
                raise self.refusal(name, value, cache if name.startswith("kv_cache") else _ANOTHER)

    def refusal(self, name: str, value: Any, cure: str) -> ConfigError:
        return ConfigError(f"{self._path}.{name} is {json.dumps(value):.200}, which is not implemented. {cure}")


_ANOTHER = "Serve a checkpoint that was quantized without it."
