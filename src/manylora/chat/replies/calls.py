"""Reads tool calls, and writes their arguments as JSON while they arrive.

transformers' ResponseParser gives a call only once it is whole, and ends it at a closing tag within a string.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from manylora.chat.replies import formats
from manylora.chat.replies.cursor import Cursor, CutOff, Reading, Write
from manylora.chat.replies.schemas import resolved, type_name, types_of

_GEMMA_QUOTE = '<|"|>'
_NAME = re.compile(r"[^\s<>\[\]{}]*")
_WORD = re.compile(r'[^{}\[\],:"<\n]*')
_SPACE = re.compile(r"\s*")
_SEPARATORS = re.compile(r"[\s,;]*")
_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_CONTROL = re.compile(r"[\x00-\x1f]")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ARGUMENT_KEYS = ("arguments", "parameters")


class _Malformed(Exception):
    pass


class CallReader:
    """Reads from an opening marker to the end of its calls. What proves to be no call of a known tool is given back."""

    def __init__(
        self, format: formats.ToolFormat, tools: Mapping[str, Any], on_call: Write, on_arguments: Write
    ) -> None:
        """`tools` has each tool's schema by name."""
        self._format, self._tools, self._on_call, self._write = format, tools, on_call, on_arguments
        self._cursor = Cursor(format.open)
        self._read_to = 0
        """Where the last call ended."""
        self._in_arguments = False
        self._surely_a_call = not format.is_bare
        self.calls = 0
        self._reading = self._read()

    def feed(self, text: str, final: bool) -> str | None:
        """None until the calls are over; then the text that belongs to none of them."""
        self._cursor.text += text
        self._cursor.ended = final
        try:
            next(self._reading)
        except StopIteration:
            return self._cursor.text[self._read_to :]
        except CutOff:
            return "" if self._surely_a_call else self._cursor.text[self._read_to :]
        return None

    def _read(self) -> Reading[None]:
        readers: Mapping[formats.ToolFormat, Callable[[], Reading[None]]] = {
            formats.HERMES: self._json_call,
            formats.XML: self._xml_call,
            formats.GEMMA: self._gemma_call,
            formats.GPT_OSS: self._harmony_call,
            formats.MISTRAL: self._mistral_calls,
            formats.LLAMA: self._json_calls,
            formats.JSON_LIST: self._json_list,
        }
        cursor, close = self._cursor, self._format.close
        if not self._format.is_bare:
            cursor.at = len(self._format.open)
        try:
            yield from readers[self._format]()
            if close:
                yield from cursor.take(close)
                self._read_to = cursor.at
        except _Malformed:
            if self._in_arguments:  # the call has been announced, so the rest of it cannot be content
                yield from cursor.before(close or "\n")
                self._read_to = cursor.at

    def _begin(self, name: Any) -> None:
        self._check(name)
        self.calls += 1
        self._in_arguments = True
        self._on_call(name)

    def _check(self, name: Any) -> None:
        if not isinstance(name, str) or name not in self._tools:
            raise _Malformed

    def _end(self) -> None:
        self._in_arguments = False
        self._read_to = self._cursor.at

    def _expect(self, literal: str) -> Reading[None]:
        if not (yield from self._cursor.take(literal)):
            raise _Malformed

    def _json_call(self) -> Reading[None]:
        """{"name": ..., "arguments": {...}}, in any order and with other members."""
        cursor = self._cursor
        name, arguments = None, None
        yield from self._expect("{")
        while (yield from cursor.peek()) == '"':
            key = yield from self._whole_value()
            yield from self._expect(":")
            if key == "name" and name is None:
                self._surely_a_call = True
                self._check(name := (yield from self._whole_value()))
            elif key in _ARGUMENT_KEYS and not self._in_arguments:
                if name and (yield from cursor.peek()) == "{":
                    self._begin(name)
                    yield from self._value(self._write)
                else:
                    arguments = yield from self._whole_value()
            elif name or key == "type" or not self._format.is_bare:
                yield from self._whole_value()
            else:  # an answer in JSON, which should stream
                raise _Malformed
            yield from cursor.take(",")
        yield from cursor.take("}")
        if not self._in_arguments:
            arguments = _parsed(arguments) if arguments and isinstance(arguments, str) else arguments or {}
            if not isinstance(arguments, dict):
                raise _Malformed
            self._begin(name)
            self._write(_json(arguments))
        self._end()

    def _json_calls(self) -> Reading[None]:
        while True:
            yield from self._json_call()
            yield from self._cursor.run(_SEPARATORS)
            self._end()
            if (yield from self._cursor.peek()) != "{":
                return

    def _json_list(self) -> Reading[None]:
        self._surely_a_call = True
        yield from self._expect("[")
        yield from self._json_calls()
        yield from self._cursor.take("]")
        self._end()

    def _mistral_calls(self) -> Reading[None]:
        """A JSON list, or in newer models NAME[ARGS]{...}."""
        cursor = self._cursor
        if (yield from cursor.peek()) == "[":
            yield from self._json_list()
            return
        self._check(name := (yield from cursor.run(_NAME)))
        if (yield from cursor.take("[CALL_ID]")):
            yield from cursor.run(_NAME)
        yield from cursor.take("[ARGS]")
        yield from self._object_of(name)

    def _gemma_call(self) -> Reading[None]:
        yield from self._expect("call:")
        yield from self._object_of((yield from self._cursor.run(_NAME)))

    def _harmony_call(self) -> Reading[None]:
        self._check(name := (yield from self._cursor.run(_NAME)))
        yield from self._cursor.before("<|message|>")
        yield from self._object_of(name)

    def _object_of(self, name: str) -> Reading[None]:
        if (yield from self._cursor.peek()) != "{":
            raise _Malformed
        self._begin(name)
        yield from self._value(self._write)
        self._end()

    def _xml_call(self) -> Reading[None]:
        cursor = self._cursor
        yield from self._expect("<function=")
        name = yield from cursor.run(_NAME)
        yield from self._expect(">")
        if (yield from cursor.peek()) == "{":  # how a schema that the tags cannot express is enforced
            yield from self._object_of(name)
        else:
            self._begin(name)
            self._write("{")
            separator = ""
            while (yield from cursor.take("<parameter=")):
                key = (yield from cursor.before(">")).strip()
                self._write(f"{separator}{_json(key)}: ")
                yield from self._xml_value(self._tools[name], key)
                separator = ", "
            self._write("}")
        yield from cursor.take("</function>")
        self._end()

    def _xml_value(self, schema: Any, key: str) -> Reading[None]:
        """Only the schema says whether 1 is a number. One line break on each side is markup, and other space is not."""
        properties = resolved(schema, schema).get("properties")
        types = types_of(properties.get(key), schema) if isinstance(properties, Mapping) else set()
        yield from self._cursor.take("\n", after_space=False)
        ends = ("\n</parameter>", "</parameter>")
        if types == {"string"}:
            yield from self._raw_string(ends, self._write)
        else:
            self._write(_typed((yield from self._cursor.before(*ends)), types))

    def _whole_value(self) -> Reading[Any]:
        parts: list[str] = []
        yield from self._value(parts.append)
        return _parsed("".join(parts))

    def _value(self, write: Write) -> Reading[None]:
        """One value in JSON, or in Gemma's dialect, which has bare keys and a token for its quotation mark."""
        cursor, depth = self._cursor, 0
        yield from cursor.peek()
        while True:
            character = cursor.text[cursor.at]
            if character in "{[]},:":
                cursor.at += 1
                depth += (character in "{[") - (character in "]}")
                write(character)
            elif character == '"':
                yield from self._string(write)
            elif (yield from cursor.take(_GEMMA_QUOTE)):
                yield from self._raw_string((_GEMMA_QUOTE,), write)
            elif word := (yield from cursor.run(_WORD)).strip():
                write(_json(word) if cursor.text[cursor.at] == ":" else _typed(word, set()))
            else:
                raise _Malformed
            if depth <= 0:
                return
            write(" " if (yield from cursor.run(_SPACE)) else "")

    def _string(self, write: Write) -> Reading[None]:
        cursor = self._cursor
        cursor.at += 1
        write('"')
        while True:
            write(_CONTROL.sub(lambda found: _json(found[0])[1:-1], cursor.advance(_STRING)))
            if cursor.text.startswith('"', cursor.at):
                break
            yield from cursor.wait()
        cursor.at += 1
        write('"')

    def _raw_string(self, ends: tuple[str, ...], write: Write) -> Reading[None]:
        write('"')
        yield from self._cursor.until(ends, lambda text: write(_json(text)[1:-1]))
        write('"')


def _parsed(text: str) -> Any:
    try:
        value = json.loads(text)
        _json(value)
    except (ValueError, RecursionError):
        raise _Malformed from None
    return value


def _json(value: Any) -> str:
    # Half of a surrogate pair can be written as an escape, but cannot be sent as UTF-8.
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def _typed(text: str, types: set[str]) -> str:
    """Unquoted text as JSON: a value of one of the types if it spells one, or else a string."""
    try:
        value = _parsed(_PYTHON_WORDS.get(text.strip(), text))
    except _Malformed:
        return _python_value(text) if types & {"array", "object"} and "string" not in types else _json(text)
    kind = type_name(value)
    fits = "string" not in types or kind in types or (kind == "integer" and "number" in types)
    return _json(value if fits and kind != "string" else text)


def _python_value(text: str) -> str:
    """Qwen3-Coder's first template printed lists and objects as Python does."""
    try:
        return _json(ast.literal_eval(text.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return _json(text)
