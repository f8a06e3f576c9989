"""Types and ranges for a dataclass's fields, declared with `Annotated` and checked by msgspec."""

import dataclasses
import re
import sys
from numbers import Integral, Real
from typing import Any, NamedTuple, get_args

import msgspec
from msgspec import Meta

INT64_MAX = 2**63 - 1
FLOAT_MAX = sys.float_info.max


def whole_number(low: int = -INT64_MAX - 1, high: int = INT64_MAX) -> Meta:
    if high < INT64_MAX:
        description = f"a whole number from {low} to {high}"
    elif low > -INT64_MAX:
        description = f"a whole number of {low} or more, within 64 bits"
    else:
        description = "a whole number within 64 bits"
    return Meta(ge=low, le=high, description=description)


def number(low: float, high: float) -> Meta:
    return Meta(ge=low, le=high, description=f"a number from {low:g} to {high:g}")


def fraction() -> Meta:
    return Meta(gt=0, le=1, description="a number above 0 and at most 1")


def one_of(*choices: str) -> Meta:
    pattern = "|".join(re.escape(choice) for choice in choices)
    return Meta(pattern=rf"\A(?:{pattern})\Z", description=f"one of {', '.join(choices)}")


class Violation(NamedTuple):
    field: str
    message: str


class _Rule(NamedTuple):
    name: str
    default: Any
    holder: type
    """A struct with this one field, since msgspec compiles a struct's constraints only once."""
    description: str


class Constraints:
    """Checks the fields of a dataclass whose annotation has a `Meta` with a description.

    The class stays a plain dataclass, and its values are not converted.
    """

    def __init__(self, cls: type, skip: type | None = None) -> None:
        """The fields that `cls` inherits from `skip` are not checked."""
        skipped = dataclasses.fields(skip) if skip else ()
        self._rules = []
        for field in dataclasses.fields(cls):
            description = _description(field.type)
            if description and field not in skipped:
                holder = msgspec.defstruct("Holder", [("value", field.type)], array_like=True)
                self._rules.append(_Rule(field.name, field.default, holder, description))

    def violation(self, instance: object) -> Violation | None:
        """The first field whose value is not allowed, or None."""
        for name, default, holder, description in self._rules:
            value = getattr(instance, name)
            if value is default or _fits(value, holder) or _fits(builtin(value), holder):
                continue
            return Violation(name, f"{name} is {value!r:.200}; use {description}.")
        return None


def _description(annotation: Any) -> str | None:
    if isinstance(annotation, Meta):
        return annotation.description
    for part in get_args(annotation):
        description = _description(part)
        if description:
            return description
    return None


def _fits(value: Any, holder: type) -> bool:
    try:
        msgspec.convert((value,), holder)
    except msgspec.ValidationError:
        return False
    return True


def builtin(value: Any) -> Any:
    """Replace NumPy's numbers, ranges and subclasses, which msgspec refuses, with built-ins."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, list | tuple | set | frozenset):
        return [builtin(item) for item in value]
    if isinstance(value, dict):
        return {key: builtin(item) for key, item in value.items()}
    return value
