"""JSON bodies: the limits on their shape, and the one place where their bytes are decoded."""

import codecs
from typing import Any

import msgspec
import numpy as np

from manylora.errors import RequestError

MAX_NESTING = 64
MAX_VALUES = 3_000_000
MAX_OBJECTS = 500_000
"""Strings, lists and objects, each of which costs the event loop many times what a number does."""

PIECE_BYTES = 2**20
"""A body is scanned in pieces, so that no call holds the interpreter's lock for long."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
# As int8: an opening bracket is 1, a closing one -1 and a comma 0. Quotes stay as they are.
_DEPTH_CHANGES = bytes.maketrans(b"[{]},", b"\x01\x01\xff\xff\x00")


def decode_json(data: bytes, kind: Any = Any, subject: str = "The body") -> Any:
    """Parse strict JSON in UTF-8, which has no NaN, no Infinity and no lone surrogate.

    Valid JSON that is not of `kind` raises msgspec.ValidationError, for the caller to explain.
    Text that `kind` skips or keeps raw is not decoded, so the router pays little for a long prompt.
    """
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=kind)
    except msgspec.ValidationError as error:
        if kind is not Any:
            raise
        cause: Exception = error  # a number is out of range
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = error
    raise RequestError(f"{subject} is not valid JSON in UTF-8: {cause}.")


def shape_problem(body: bytes) -> str | None:
    """Say which limit a whole body breaks, if any."""
    is_short = len(body) < MAX_OBJECTS
    if is_short and body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return None
    return ShapeScanner().feed(body)


class ShapeScanner:
    """Finds JSON that is too deep or has too many parts, in linear time and without parsing it."""

    def __init__(self) -> None:
        self._depth = 0
        self._num_values = 0
        self._num_objects = 0.0  # each quote counts as half a string
        self._in_string = False
        self._ends_in_backslash = False

    def feed(self, data: bytes) -> str | None:
        """Scan the next bytes of the body, and say which limit it breaks so far, if any."""
        for start in range(0, len(data), PIECE_BYTES):
            problem = self._scan(self._without_escapes(data[start : start + PIECE_BYTES]))
            if problem:
                return problem
        return None

    def _without_escapes(self, text: bytes) -> bytes:
        """Drop escaped backslashes and quotes, so that each quote left starts or ends a string."""
        if self._ends_in_backslash:
            text = text[1:]
            self._ends_in_backslash = False
        if b"\\" not in text:
            return text
        text = text.replace(b"\\\\", b"")
        self._ends_in_backslash = text.endswith(b"\\")
        return text.replace(b'\\"', b"")

    def _scan(self, text: bytes) -> str | None:
        if self._in_string and b'"' not in text:
            return None
        marks = np.frombuffer(text.translate(_DEPTH_CHANGES, _NOT_STRUCTURE), np.int8)
        if not marks.size:
            return None
        is_quote = marks == ord('"')
        in_string = np.logical_xor.accumulate(is_quote) ^ self._in_string
        changes = marks[~(in_string | is_quote)]

        deepest = self._depth + changes.cumsum(dtype=np.int32).max(initial=0)
        if deepest > MAX_NESTING:
            return f"The JSON body nests more than {MAX_NESTING} levels deep."
        self._depth += int(changes.sum())
        self._in_string = in_string[-1]

        self._num_values += int(np.count_nonzero(changes == 0))
        self._num_objects += int(np.count_nonzero(changes == 1)) + np.count_nonzero(is_quote) / 2
        if self._num_objects > MAX_OBJECTS:
            return (
                f"The JSON body has over {MAX_OBJECTS:,} strings, lists and objects. Split the "
                "request."
            )
        if self._num_values > MAX_VALUES:
            return f"The JSON body has over {MAX_VALUES:,} values. Split the request."
        return None
