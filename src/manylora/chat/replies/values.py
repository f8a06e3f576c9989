"""Reads values in JSON and in the dialects that models slip into, and writes them as JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any

from manylora.chat.replies.cursor import Cursor, Malformed, Reading, Write
from manylora.chat.replies.schemas import member_schema, resolved, types_of

GEMMA_QUOTE = '<|"|>'
PYTHON_WORDS: Mapping[str, str] = {"True": "true", "False": "false", "None": "null"}

_MAX_DEPTH = 64
_BARE_KEY = re.compile(r"""[^{}\[\],:="'<\n]*""")
_BARE_VALUE = re.compile(r"""[^{}\[\],:="'<>|\n]*""")
_BARE_PYTHON_VALUE = re.compile(r"""[^{}\[\](),:="'<>|\n]*""")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_UNESCAPED = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]*")


def to_json(value: Any) -> str:
    # Half of a surrogate pair can be written as an escape, but cannot be sent as UTF-8.
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()


def escaped(text: str) -> str:
    """The text as it stands within a JSON string."""
    return to_json(text)[1:-1]


def from_json(text: str) -> Any:
    try:
        value = json.loads(text)
        to_json(value)
    except (ValueError, RecursionError):
        raise Malformed from None
    return value


class ValueReader:
    """Takes any kind of quotation mark, bare keys, `=` for `:`, Python's words and a last comma.

    Whatever could be read in two ways is `Malformed`.
    """

    def __init__(self, cursor: Cursor, write: Write, schema: Any = None) -> None:
        self._cursor = cursor
        self._write = write
        self._root = schema
        self.has_inner_object = False
        self._quotes_keys = False
        """The model writes JSON or Python, in which bare text is code or a comment."""
        self._in_python_call = False

    def read(self) -> Reading[None]:
        yield from self._value(self._root, depth=0)

    def read_unclosed_object(self) -> Reading[set[str]]:
        """Read a whole object, but leave its last brace for the caller to write.

        Returns its keys.
        """
        return (yield from self._members(self._root, depth=0))

    def read_keywords(self) -> Reading[None]:
        """Read a Python call's `key=value, ...)` as an object, without its last brace."""
        self._in_python_call = True
        self._quotes_keys = True
        yield from self._pairs(self._root, 0, ")")

    def _value(self, schema: Any, depth: int) -> Reading[None]:
        if depth > _MAX_DEPTH:
            raise Malformed
        first = yield from self._cursor.peek()
        if first == "{":
            self.has_inner_object = True
            yield from self._members(schema, depth)
            self._write("}")
        elif first == "[":
            yield from self._array(schema, depth, "[]")
        elif first == "(" and self._in_python_call:
            yield from self._array(schema, depth, "()")
        elif not (yield from _read_string(self._cursor, self._write)):
            yield from self._word(schema)

    def _members(self, schema: Any, depth: int) -> Reading[set[str]]:
        yield from self._cursor.expect("{")
        return (yield from self._pairs(schema, depth, "}"))

    def _pairs(self, schema: Any, depth: int, bracket: str) -> Reading[set[str]]:
        cursor = self._cursor
        keys: set[str] = set()
        self._write("{")
        while not (yield from cursor.take(bracket)):
            is_quoted = yield from cursor.sees('"', "'")
            key = yield from read_key(cursor)
            if key in keys:
                raise Malformed
            is_declared = member_schema(schema, key, self._root) is not None
            if is_quoted:
                self._quotes_keys = True
            elif self._quotes_keys and not (key.isidentifier() or is_declared):
                raise Malformed
            separator = ", " if keys else ""
            self._write(f"{separator}{to_json(key)}: ")
            keys.add(key)
            yield from self._value(member_schema(schema, key, self._root), depth + 1)
            yield from self._comma_or(bracket)
        return keys

    def _array(self, schema: Any, depth: int, brackets: str) -> Reading[None]:
        cursor = self._cursor
        items = resolved(schema, self._root).get("items")
        separator = ""
        yield from cursor.expect(brackets[0])
        self._write("[")
        while not (yield from cursor.take(brackets[1])):
            self._write(separator)
            yield from self._value(items, depth + 1)
            if not separator and (yield from cursor.peek()) == ")":  # (1) is no tuple
                raise Malformed
            separator = ", "
            yield from self._comma_or(brackets[1])
        self._write("]")

    def _comma_or(self, bracket: str) -> Reading[None]:
        if (yield from self._cursor.peek()) != bracket:
            yield from self._cursor.expect(",")

    def _word(self, schema: Any) -> Reading[None]:
        """Only the schema can say that a word without quotation marks is a string."""
        pattern = _BARE_PYTHON_VALUE if self._in_python_call else _BARE_VALUE
        word = (yield from self._cursor.run(pattern)).strip()
        literal = PYTHON_WORDS.get(word, word)
        if _LITERAL.fullmatch(literal):
            from_json(literal)  # a number may be out of range
            self._write(literal)
        elif self._quotes_keys:
            raise Malformed
        elif word and types_of(schema, self._root) - {"null"} == {"string"}:
            self._write(to_json(word))
        else:
            raise Malformed


def read_value(cursor: Cursor) -> Reading[Any]:
    parts: list[str] = []
    yield from ValueReader(cursor, parts.append).read()
    return from_json("".join(parts))


def read_key(cursor: Cursor) -> Reading[str]:
    """A member's name, and the sign that follows it."""
    parts: list[str] = []
    if (yield from _read_string(cursor, parts.append)):
        key = from_json("".join(parts))
    else:
        key = (yield from cursor.run(_BARE_KEY)).strip()
        if not key:
            raise Malformed
    if not (yield from cursor.take("=")):
        yield from cursor.expect(":")
    return key


def _read_string(cursor: Cursor, write: Write) -> Reading[bool]:
    """False if no string comes next."""
    if (yield from cursor.take(GEMMA_QUOTE)):
        write('"')
        yield from cursor.until((GEMMA_QUOTE,), lambda text: write(escaped(text)))
    elif (yield from cursor.peek()) in _UNESCAPED:
        write('"')
        yield from _read_quoted(cursor, write)
    else:
        return False
    write('"')
    return True


def _read_quoted(cursor: Cursor, write: Write) -> Reading[None]:
    r"""A backslash that escapes nothing stands for itself, as in "\d+"."""
    quote = yield from cursor.character()
    has_escapes = False
    has_backslashes = False
    while True:
        yield from cursor.copy(_UNESCAPED[quote], lambda text: write(escaped(text)))
        if (yield from cursor.character()) == quote:
            return
        letter = yield from cursor.character()
        digits = ""
        if letter in "ux":
            digits = yield from cursor.run(_HEX_DIGITS)
        if letter in "\"'":
            write(escaped(letter))
        elif letter in "\\/bfnrt" or (letter == "u" and len(digits) >= 4):
            has_escapes = True
            write(f"\\{letter}{digits}")
        elif letter == "x" and len(digits) >= 2 and quote == "'":
            has_escapes = True
            write(f"\\u00{digits}")
        else:
            has_backslashes = True
            write(escaped(f"\\{letter}{digits}"))
        if has_escapes and has_backslashes:  # in "C:\new\docs", \n is no line break
            raise Malformed
