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
_ELEMENT_OPEN = "<parameter"
_TAGS = (
    _PARAMETER_CLOSE,
    PARAMETER_OPEN,
    FUNCTION_CLOSE,
    FUNCTION_OPEN,
    XML.open,
    XML.close,
    _ELEMENT_OPEN,
)
"""Those that matter within a value. _ELEMENT_OPEN is last, since PARAMETER_OPEN starts with it."""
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
            yield from _ParameterReader(
                cursor, lambda text: write(escaped(text)), key, known - seen
            ).read()
            write('"')
        else:
            parts: list[str] = []
            yield from _ParameterReader(cursor, parts.append, key, known - seen).read()
            write(typed("".join(parts), types))
    if not (yield from cursor.take(FUNCTION_CLOSE)) and not (yield from cursor.sees(XML.close)):
        raise Malformed


def _read_key(cursor: Cursor) -> Reading[str]:
    """Read the rest of an opening tag, and return its key, or "" if the tag is broken."""
    key = yield from cursor.run(_KEY)
    if not (yield from cursor.take(">", after_space=False)):
        return ""
    return key.strip().strip("\"'")


class _ParameterReader:
    """Copies one value's text, and finds where it ends.

    One line break on each side of the value is markup, and other space is not. A value may itself
    hold tags, as a text about this format or an XML file does. The reader counts those that are
    open, so that their closing tags do not end the value.
    """

    def __init__(self, cursor: Cursor, write: Write, key: str, keys_to_come: set[str]) -> None:
        self._cursor = cursor
        self._write = write
        self._key = key
        self._keys_to_come = keys_to_come
        self._start = cursor.at
        self._is_inline = False
        """The value's own tags are not on lines of their own."""

        # What is open within the value.
        self._quoted_parameters = 0  # <parameter=KEY>
        self._in_quoted_function = False  # <function=NAME>
        self._quoted_calls = 0  # <tool_call>
        self._xml_elements = 0  # <parameter> or <parameter ...>

    def read(self) -> Reading[None]:
        cursor = self._cursor
        starts_with_break = yield from cursor.sees("\n", after_space=False)
        self._is_inline = not starts_with_break
        while True:
            yield from cursor.copy(_PLAIN, self._write)  # up to a line break or a "<"
            text_end = cursor.at
            starts_line = yield from cursor.take("\n", after_space=False)
            if (yield from self._take_end(text_end, starts_line)):
                return

            # What was taken belongs to the value.
            if cursor.at == text_end:
                cursor.at += 1  # a "<" that starts no tag
            text = cursor.text[text_end : cursor.at]
            if text_end == self._start:
                text = text.removeprefix("\n")
            self._write(text)

    def _take_end(self, text_end: int, starts_line: bool) -> Reading[bool]:
        """Take the tag that comes next, if one does, and say whether the value ends there."""
        cursor = self._cursor
        tag_start = cursor.at
        tag = yield from self._take_tag()
        if tag is None:
            return False
        if tag == _PARAMETER_CLOSE:
            return (yield from self._is_own_closing_tag(starts_line))

        ends = yield from self._ends_without_closing_tag(tag, starts_line)
        if not ends or self._quoted_parameters:
            return False
        self._check_unclosed(cursor.text[self._start : text_end])
        cursor.at = tag_start  # the tag is the caller's to read
        return True

    def _take_tag(self) -> Reading[str | None]:
        for tag in _TAGS:
            if (yield from self._cursor.take(tag, after_space=False)):
                return tag
        return None

    def _ends_without_closing_tag(self, tag: str, starts_line: bool) -> Reading[bool]:
        """Whether this tag shows that the model left `</parameter>` out. Otherwise, count it."""
        if tag == PARAMETER_OPEN:
            return (yield from self._is_next_parameter(starts_line))

        if tag == FUNCTION_CLOSE:
            if self._in_quoted_function:
                self._in_quoted_function = False
                return False
            return (yield from self._is_after_call())

        if tag == XML.close:
            if self._quoted_calls:
                self._quoted_calls -= 1
                return False
            if not starts_line:
                return False
            return (yield from self._is_after_call())

        if tag == FUNCTION_OPEN and starts_line:
            self._in_quoted_function = True
        elif tag == XML.open:
            self._quoted_calls += 1
        elif tag == _ELEMENT_OPEN and self._cursor.text[self._cursor.at] in " >":
            self._xml_elements += 1
        return False

    def _is_own_closing_tag(self, starts_line: bool) -> Reading[bool]:
        """Whether the `</parameter>` that was just taken closes the value itself."""
        if self._quoted_parameters:
            self._quoted_parameters -= 1
            return False

        ends_line = yield from self._cursor.sees("\n", after_space=False)
        may_be_markup = starts_line or ends_line or self._is_inline
        if may_be_markup and (yield from self._sees_more_markup()):
            return True

        if self._xml_elements:
            self._xml_elements -= 1
        elif starts_line:  # it may as well be the next opening tag that is broken
            raise Malformed
        return False

    def _sees_more_markup(self) -> Reading[bool]:
        """Whether the next parameter or the end of the call comes next. Nothing is taken."""
        cursor = self._cursor
        if (yield from cursor.sees(PARAMETER_OPEN, XML.close)):
            return True
        place = cursor.at
        ends_function = yield from cursor.take(FUNCTION_CLOSE)
        if ends_function and self._xml_elements:  # an XML file may have a </function> of its own
            ends_function = yield from self._is_after_call()
        cursor.at = place
        return ends_function

    def _is_next_parameter(self, starts_line: bool) -> Reading[bool]:
        """Whether the `<parameter=` that was just taken starts the call's next argument."""
        cursor = self._cursor
        place = cursor.at
        key = yield from _read_key(cursor)
        ends_line = yield from cursor.sees("\n", after_space=False)
        if not key:
            cursor.at = place
        may_be_markup = starts_line or self._is_inline or (key and ends_line)
        if not may_be_markup:
            return False
        is_quoted = self._quoted_parameters or self._in_quoted_function
        if key in self._keys_to_come and not is_quoted:
            return True
        self._quoted_parameters += 1
        return False

    def _is_after_call(self) -> Reading[bool]:
        """Whether what comes next can only follow the end of a call."""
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


def typed(text: str, types: set[str]) -> str:
    """Write unquoted text as JSON. Only the schema says whether 1 is a number."""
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
