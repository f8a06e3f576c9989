"""Reads Qwen's `<parameter=KEY>` tags, and writes them as a JSON object.

Values are not escaped, and models leave closing tags out, so what follows a tag decides whether
it is markup or a part of the value.
"""

import ast
import re
from collections.abc import Mapping
from typing import Any

from manylora.chat.replies.cursor import Cursor, Malformed, Reading, Write
from manylora.chat.replies.formats import XML
from manylora.chat.replies.schemas import member_schema, resolved, type_name, types_of
from manylora.chat.replies.values import PYTHON_WORDS, escaped, from_json, to_json

FUNCTION_OPEN = "<function="
FUNCTION_CLOSE = "</function>"
PARAMETER_OPEN = "<parameter="

_PARAMETER_CLOSE = "</parameter>"
_KEY = re.compile(r"[^<>\n]*")
_PLAIN = re.compile(r"[^<\n]*")


def read_parameters(cursor: Cursor, write: Write, schema: Any) -> Reading[None]:
    """Read to the end of the function. The object's last brace is left for the caller to write."""
    properties = resolved(schema, schema).get("properties")
    known = set(properties) if isinstance(properties, Mapping) else set()
    seen: set[str] = set()
    write("{")
    while (yield from cursor.take(PARAMETER_OPEN)):
        key = yield from _read_key(cursor)
        if not key or key in seen:
            raise Malformed
        separator = ", " if seen else ""
        write(f"{separator}{to_json(key)}: ")
        seen.add(key)
        types = types_of(member_schema(schema, key, schema), schema)
        if types == {"string"}:
            write('"')
            yield from _Value(cursor, lambda text: write(escaped(text)), key, known - seen).read()
            write('"')
        else:
            parts: list[str] = []
            yield from _Value(cursor, parts.append, key, known - seen).read()
            write(_typed("".join(parts), types))
    if not (yield from cursor.take(FUNCTION_CLOSE)) and not (yield from cursor.sees(XML.close)):
        raise Malformed


def _read_key(cursor: Cursor) -> Reading[str]:
    """Empty if the tag is broken."""
    key = yield from cursor.run(_KEY)
    if not (yield from cursor.take(">", after_space=False)):
        return ""
    return key.strip().strip("\"'")


class _Value:
    """One value's text. One line break on each side of it is markup, and other space is not."""

    def __init__(self, cursor: Cursor, write: Write, key: str, keys_to_come: set[str]) -> None:
        self._cursor = cursor
        self._write = write
        self._key = key
        self._keys_to_come = keys_to_come
        self._start = cursor.at
        self._is_inline = False
        """Its tags are not on lines of their own."""
        self._quoted_parameters = 0
        """How many `<parameter=KEY>` are open within it, as in a text about this format."""
        self._in_quoted_function = False
        self._quoted_calls = 0
        """How many `<tool_call>` are open within it."""
        self._elements = 0
        """How many `<parameter>` or `<parameter ...>` are open within it, as in an XML file."""

    def read(self) -> Reading[None]:
        cursor = self._cursor
        self._is_inline = not (yield from cursor.sees("\n", after_space=False))
        while True:
            yield from cursor.copy(_PLAIN, self._write)
            place = cursor.at
            starts_line = yield from cursor.take("\n", after_space=False)
            if (yield from self._take_end(place, starts_line)):
                return
            if cursor.at == place:
                cursor.at += 1
            text = cursor.text[place : cursor.at]
            self._write(text.removeprefix("\n") if place == self._start else text)

    def _take_end(self, place: int, starts_line: bool) -> Reading[bool]:
        """Whether the value ends here. If it does not, a tag that is taken is a part of it."""
        cursor = self._cursor
        if (yield from cursor.take(_PARAMETER_CLOSE, after_space=False)):
            return (yield from self._closes(starts_line))
        tag_start = cursor.at
        if (yield from cursor.take(PARAMETER_OPEN, after_space=False)):
            ends = yield from self._is_next_parameter(starts_line)
        elif (yield from cursor.take(FUNCTION_CLOSE, after_space=False)):
            ends = not self._in_quoted_function and (yield from self._is_after_call())
            self._in_quoted_function = False
        elif (yield from cursor.take(FUNCTION_OPEN, after_space=False)):
            ends = False
            self._in_quoted_function |= starts_line
        elif (yield from cursor.take(XML.open, after_space=False)):
            ends = False
            self._quoted_calls += 1
        elif (yield from cursor.take(XML.close, after_space=False)):
            ends = starts_line and not self._quoted_calls and (yield from self._is_after_call())
            self._quoted_calls = max(self._quoted_calls - 1, 0)
        else:
            ends = False
            if (yield from cursor.take("<parameter", after_space=False)):
                self._elements += cursor.text[cursor.at] in " >"
        if not ends or self._quoted_parameters:
            return False
        self._check_unclosed(cursor.text[self._start : place])
        cursor.at = tag_start
        return True

    def _closes(self, starts_line: bool) -> Reading[bool]:
        """Whether the closing tag that was just taken is the value's own."""
        cursor = self._cursor
        if self._quoted_parameters:
            self._quoted_parameters -= 1
            return False
        ends_line = yield from cursor.sees("\n", after_space=False)
        if not (starts_line or ends_line or self._is_inline):
            self._elements = max(self._elements - 1, 0)
            return False
        if (yield from cursor.sees(PARAMETER_OPEN, XML.close)):
            return True
        place = cursor.at
        ends = yield from cursor.take(FUNCTION_CLOSE)
        if ends and self._elements:
            ends = yield from self._is_after_call()
        cursor.at = place
        if ends:
            return True
        if self._elements:
            self._elements -= 1
        elif starts_line:  # it may as well be the next opening tag that is broken
            raise Malformed
        return False

    def _is_next_parameter(self, starts_line: bool) -> Reading[bool]:
        place = self._cursor.at
        key = yield from _read_key(self._cursor)
        ends_line = yield from self._cursor.sees("\n", after_space=False)
        if not key:
            self._cursor.at = place
        if not (starts_line or self._is_inline or (key and ends_line)):
            return False
        is_quoted = self._quoted_parameters or self._in_quoted_function
        if key in self._keys_to_come and not is_quoted:
            return True
        self._quoted_parameters += 1
        return False

    def _is_after_call(self) -> Reading[bool]:
        if (yield from self._cursor.is_at_end()):
            return not self._cursor.is_cut
        return (yield from self._cursor.sees(XML.close, XML.open, FUNCTION_OPEN))

    def _check_unclosed(self, text: str) -> None:
        """Without its closing tag, a value must hold nothing that might be what is left of one."""
        last_line = text.rstrip().rpartition("\n")[2]
        last_tag = last_line[last_line.rfind("<") :] if "<" in last_line else ""
        is_remnant = last_tag and _PARAMETER_CLOSE.startswith(last_tag.rstrip(">"))
        if is_remnant or last_tag == f"</{self._key}>" or last_tag.startswith("</param"):
            raise Malformed
        if any(part in text for part in ("parameter>", FUNCTION_OPEN, FUNCTION_CLOSE)):
            raise Malformed


def _typed(text: str, types: set[str]) -> str:
    """Unquoted text as JSON. Only the schema says whether 1 is a number."""
    may_be_string = not types or "string" in types
    try:
        value = from_json(PYTHON_WORDS.get(text.strip(), text))
    except Malformed:
        return to_json(text) if may_be_string else _python_value(text)
    kind = type_name(value)
    if kind == "string":
        return to_json(text if may_be_string else value)
    fits = "string" not in types or kind in types or (kind == "integer" and "number" in types)
    return to_json(value if fits else text)


def _python_value(text: str) -> str:
    """Qwen3-Coder's first template printed lists and objects as Python does."""
    if not text.lstrip().startswith(("[", "{")):
        raise Malformed
    try:
        return to_json(ast.literal_eval(text.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise Malformed from None
