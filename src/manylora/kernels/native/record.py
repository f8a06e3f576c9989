"""A kernel's arguments, as 64-bit words.

A tensor becomes a pointer to its first element, and the kernel is compiled for its dtype. An int or
a float is read when the kernel runs. None, a bool, a string or a `Constant` reaches the
kernel's Python as it is, and each value of it gets code of its own.
"""

import functools
import struct
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

COUNTERS = 4
"""A call's words begin with a counter for each loop that threads share, then the thread count."""


class Constant(int):
    """An integer that is compiled into the kernel."""


@dataclass(frozen=True, eq=False)
class Signature:
    """Records with equal signatures share one object, which is quick to hash and to compare."""

    names: tuple[str, ...]
    kinds: tuple[Any, ...]


_shared_signature = functools.cache(Signature)


class Record:
    """Arguments that many calls share, and that are converted once. Kernels see attributes."""

    def __init__(self, **fields: Any) -> None:
        self._fields = fields  # keeps the tensors alive
        self._words = array("q")
        self.signature = _shared_signature(tuple(fields), append_words(self._words, fields))
        self.address = self._words.buffer_info()[0]


def append_words(words: "array[int]", fields: Mapping[str, Any]) -> tuple[Any, ...]:
    """Add a word for each field, and return what the kernel must be compiled for."""
    kinds: list[Any] = []
    for value in fields.values():
        kind = type(value)
        if kind is Tensor:
            words.append(value.data_ptr())
            kinds.append(value.dtype)
        elif kind is int:
            words.append(value)
            kinds.append(int)
        elif kind is Record:
            words.append(value.address)
            kinds.append(value.signature)
        elif kind is float:
            words.frombytes(struct.pack("d", value))
            kinds.append(float)
        else:
            words.append(0)
            kinds.append(value)
    return tuple(kinds)
