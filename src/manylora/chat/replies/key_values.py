"""Reads GLM's `<arg_key>` and `<arg_value>` tags, and writes them as a JSON object."""

from typing import Any

from manylora.chat.replies.cursor import Cursor, Malformed, Reading, Write
from manylora.chat.replies.formats import GLM
from manylora.chat.replies.parameters import typed
from manylora.chat.replies.schemas import member_schema, types_of
from manylora.chat.replies.values import escaped, to_json

KEY_OPEN, KEY_CLOSE, VALUE_OPEN, VALUE_CLOSE = GLM.other_markers


def read_key_values(cursor: Cursor, write: Write, schema: Any) -> Reading[None]:
    """Read to the end of the call. The object's last brace is left for the caller to write."""
    seen: set[str] = set()
    write("{")
    while not (yield from cursor.sees(GLM.close)):
        yield from cursor.expect(KEY_OPEN)
        parts: list[str] = []
        yield from _copy_until(cursor, KEY_CLOSE, parts.append)
        key = "".join(parts).strip()
        if not key or key in seen:
            raise Malformed
        separator = ", " if seen else ""
        write(f"{separator}{to_json(key)}: ")
        seen.add(key)
        yield from cursor.expect(VALUE_OPEN)
        yield from _read_value(cursor, write, types_of(member_schema(schema, key, schema), schema))


def _read_value(cursor: Cursor, write: Write, types: set[str]) -> Reading[None]:
    if types == {"string"}:
        write('"')
        yield from _copy_until(cursor, VALUE_CLOSE, lambda text: write(escaped(text)))
        write('"')
    else:
        parts: list[str] = []
        yield from _copy_until(cursor, VALUE_CLOSE, parts.append)
        write(typed("".join(parts), types))


def _copy_until(cursor: Cursor, tag: str, write: Write) -> Reading[None]:
    """Nothing is escaped, so any other of the four tags shows that this one was left out."""
    yield from cursor.until(GLM.other_markers, write)
    if not cursor.text.endswith(tag, 0, cursor.at):
        raise Malformed
