"""The lists of modules in quantization configs. Each library reads its lists in its own way."""

import fnmatch
import re
from collections.abc import Iterable
from functools import cached_property

from manylora.errors import ConfigError


class ModuleNames:
    """Holds a module if one of the regular expressions matches the start of its name."""

    def __init__(self, expressions: Iterable[str]) -> None:
        self._expressions = list(expressions)

    def __contains__(self, name: str) -> bool:
        return any(pattern.match(name) for pattern in self._patterns)

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        """Compiled at their first use, since a quantized checkpoint is read without them."""
        try:
            return [re.compile(expression) for expression in self._expressions]
        except re.error as error:
            raise ConfigError(
                f"quantization_config lists modules by {error.pattern!r}, which is no regular "
                f"expression ({error.msg}). Mend that entry."
            ) from None


def as_in_transformers(entries: Iterable[str]) -> ModuleNames:
    """An entry is the end of a name, or a regular expression for the module or a parent."""
    expressions = []
    for entry in entries:
        expressions.append(rf"(?:{entry.removesuffix('.')})(\.|$)")
        expressions.append(rf".*{re.escape(entry)}$")
    return ModuleNames(expressions)


def as_in_awq(entries: Iterable[str]) -> ModuleNames:
    """An entry is any part of a name."""
    return ModuleNames(f".*{re.escape(entry)}" for entry in entries)


def as_in_modelopt(entries: Iterable[str]) -> ModuleNames:
    """An entry is a shell pattern for the module or one of its parents."""
    expressions = []
    for entry in entries:
        expressions.append(fnmatch.translate(entry))
        expressions.append(fnmatch.translate(f"{entry}.*"))
    return ModuleNames(expressions)


def as_in_compressed_tensors(entries: Iterable[str]) -> ModuleNames:
    """An entry is a name, a regular expression after `re:`, or the class `Linear`."""
    expressions = []
    for entry in entries:
        if entry == "Linear":
            expressions.append("")
        elif entry.startswith("re:"):
            expressions.append(entry.removeprefix("re:"))
        else:
            expressions.append(rf"{re.escape(entry)}(\.|$)")
    return ModuleNames(expressions)
