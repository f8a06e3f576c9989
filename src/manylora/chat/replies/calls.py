"""Reads tool calls, and writes their arguments as JSON while they arrive.

transformers' ResponseParser gives a call only once it is whole, and ends it at a closing tag
within a string. Here a call's last brace is written only when the whole call has proved sound,
so the arguments of a damaged call never parse.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from manylora.chat.replies import formats
from manylora.chat.replies.cursor import Cursor, CutOff, Malformed, Reading, Write
from manylora.chat.replies.key_values import KEY_OPEN, read_key_values
from manylora.chat.replies.parameters import (
    FUNCTION_CLOSE,
    FUNCTION_OPEN,
    PARAMETER_OPEN,
    read_parameters,
)
from manylora.chat.replies.values import (
    GEMMA_QUOTE,
    ValueReader,
    from_json,
    read_key,
    read_value,
    to_json,
)

_NAME = re.compile(r"[^\s<>\[\]{}]*")
_PYTHON_NAME = re.compile(r"""[^\s<>\[\]{}(),="']*""")
_KIMI_ID = re.compile(r"(?:functions\.)?(?P<name>.*?)(?::\d+)?")
_SPACE = re.compile(r"\s*")
_SEPARATORS = re.compile(r"[\s,;]*")
_SPARE_BRACES = re.compile(r"\}*")
_ANYTHING = re.compile(r".*", re.DOTALL)
_ARGUMENT_KEYS = ("arguments", "parameters")
_REMARK_KEYS = frozenset({"id", "type", "index"})


class CallReader:
    """Reads from an opening marker to the end of its calls.

    What proves to be no call of a known tool is given back.
    """

    def __init__(
        self,
        format: formats.ToolFormat,
        tools: Mapping[str, Any],
        on_call: Write,
        on_arguments: Write,
        opening: str = "",
    ) -> None:
        """`tools` has each tool's schema by name. `opening` is the marker, if not the format's."""
        self._format = format
        self._tools = tools
        self._on_call = on_call
        self._write = on_arguments
        self.opening = opening or format.open
        self._is_tagged = not format.is_bare and self.opening == format.open
        self._cursor = Cursor(self.opening)
        self._read_to = 0
        """Where the last call ended."""
        self._surely_a_call = self._is_tagged
        self.calls = 0
        self.unfinished = False
        """The last call has been announced, and has not yet proved sound."""
        self._reading = self._read()

    def feed(self, text: str, final: bool, cut: bool = False) -> str | None:
        """None until the calls are over; then the text that belongs to none of them."""
        self._cursor.text += text
        self._cursor.ended = final
        self._cursor.is_cut = cut
        try:
            next(self._reading)
        except StopIteration:
            return self._cursor.text[self._read_to :]
        except CutOff:
            return "" if self._surely_a_call else self._cursor.text[self._read_to :]
        return None

    def _read(self) -> Reading[None]:
        readers: Mapping[formats.ToolFormat, Callable[[], Reading[None]]] = {
            formats.HERMES: self._json_calls,
            formats.XML: self._xml_calls,
            formats.GEMMA: self._gemma_call,
            formats.GPT_OSS: self._harmony_call,
            formats.MISTRAL: self._mistral_calls,
            formats.LLAMA: self._json_calls,
            formats.JSON_LIST: self._json_list,
            formats.GLM: self._glm_call,
            formats.LFM: self._python_calls,
            **dict.fromkeys(formats.SECTIONED, self._section),
        }
        cursor = self._cursor
        if self._is_tagged:
            cursor.at = len(self.opening)
        try:
            yield from readers[self._format]()
            if self._format.close and (yield from cursor.take(self._format.close)):
                self._read_to = cursor.at
        except Malformed:
            if self.unfinished:  # it has been announced, so the rest of it cannot be content
                yield from self._skip_call()
                self._read_to = cursor.at

    def _skip_call(self) -> Reading[None]:
        cursor = self._cursor
        if self._format.close:
            yield from cursor.before(self._format.close)
        elif self._is_tagged:
            yield from cursor.before(self.opening)
            cursor.at -= len(self.opening)
        else:
            yield from cursor.copy(_ANYTHING, lambda _: None)

    def _check(self, name: Any) -> None:
        if not isinstance(name, str) or name not in self._tools:
            raise Malformed

    def _begin(self, name: Any) -> None:
        self._check(name)
        self.calls += 1
        self.unfinished = True
        self._on_call(name)

    def _finish(self) -> None:
        self._write("}")
        self.unfinished = False
        self._read_to = self._cursor.at

    def _check_end(self) -> Reading[None]:
        """A stray quotation mark or brace may have ended the arguments before their real end."""
        cursor = self._cursor
        try:
            yield from cursor.run(_SPARE_BRACES)
            place = cursor.at
            space = yield from cursor.run(_SPACE)
            is_over = yield from self._sees_end(after_line_break="\n" in space)
        except CutOff:
            return
        if not is_over and not (yield from self._sees_only_prose()):
            raise Malformed
        cursor.at = place

    def _sees_only_prose(self) -> Reading[bool]:
        """In a format with no closing tag, arguments that went on would have another brace."""
        cursor = self._cursor
        if self._format.close or (yield from cursor.sees(",", '"', "'")):
            return False
        place = cursor.at
        stops = ("}", self.opening) if self._is_tagged else ("}",)
        try:
            yield from cursor.before(*stops)
            return cursor.text[cursor.at - 1] != "}"
        except CutOff:
            return not cursor.is_cut
        finally:
            cursor.at = place

    def _sees_end(self, after_line_break: bool) -> Reading[bool]:
        cursor = self._cursor
        format = self._format
        following = yield from cursor.peek()
        if (yield from cursor.sees(*filter(None, (format.open, format.close)))):
            return True
        if format is formats.GEMMA or (yield from cursor.sees(GEMMA_QUOTE)):
            return False
        if format is formats.GPT_OSS:
            return (yield from cursor.sees("<|"))
        place = cursor.at
        yield from cursor.run(_SEPARATORS)
        has_next_call = yield from cursor.sees("{")
        cursor.at = place
        if has_next_call or format is formats.HERMES:
            return has_next_call
        return following in "]<" or (after_line_break and following.isalpha())

    def _json_call(self) -> Reading[None]:
        """{"name": ..., "arguments": {...}}, in any order."""
        cursor = self._cursor
        name = None
        arguments = None
        may_lack_brace = False
        yield from cursor.expect("{")
        while (yield from cursor.peek()) in "\"'":
            key = yield from read_key(cursor)
            may_lack_brace = False
            if key == "name" and name is None:
                self._surely_a_call = True
                name = yield from read_value(cursor)
                self._check(name)
            elif key in _ARGUMENT_KEYS and not self.unfinished and arguments is None:
                if name and (yield from cursor.peek()) == "{":
                    may_lack_brace = yield from self._stream_arguments(name)
                else:
                    arguments = yield from read_value(cursor)
            elif key in _REMARK_KEYS and (name or key == "type" or self._is_tagged):
                yield from read_value(cursor)
            else:  # an argument that has strayed, or an answer in JSON, which should stream
                raise Malformed
            if not (yield from cursor.take(",")):
                break
            may_lack_brace = False
        if not (yield from cursor.take("}")) and not may_lack_brace:
            raise Malformed
        yield from self._check_end()
        if not self.unfinished:
            self._write_whole(name, arguments)
        self._finish()

    def _stream_arguments(self, name: str) -> Reading[bool]:
        """Returns whether a brace that is found missing afterwards can only be the call's own."""
        self._begin(name)
        reader = ValueReader(self._cursor, self._write, self._tools[name])
        keys = yield from reader.read_unclosed_object()
        return not reader.has_inner_object and keys.isdisjoint(_REMARK_KEYS)

    def _write_whole(self, name: Any, arguments: Any) -> None:
        if arguments in (None, "", []):
            arguments = {}
        elif isinstance(arguments, str):
            arguments = from_json(arguments)
        if not isinstance(arguments, dict):
            raise Malformed
        self._begin(name)
        self._write(to_json(arguments).removesuffix("}"))

    def _json_calls(self) -> Reading[None]:
        while True:
            yield from self._json_call()
            yield from self._cursor.run(_SEPARATORS)
            self._read_to = self._cursor.at
            if (yield from self._cursor.peek()) != "{":
                return

    def _json_list(self) -> Reading[None]:
        self._surely_a_call = True
        yield from self._cursor.expect("[")
        yield from self._json_calls()
        yield from self._cursor.take("]")
        self._read_to = self._cursor.at

    def _mistral_calls(self) -> Reading[None]:
        """A JSON list, or in newer models NAME[ARGS]{...}."""
        cursor = self._cursor
        if (yield from cursor.peek()) == "[":
            yield from self._json_list()
            return
        name = yield from cursor.run(_NAME)
        self._check(name)
        if (yield from cursor.take("[CALL_ID]")):
            yield from cursor.run(_NAME)
        yield from cursor.take("[ARGS]")
        yield from self._object_call(name)

    def _gemma_call(self) -> Reading[None]:
        yield from self._cursor.expect("call:")
        name = yield from self._cursor.run(_NAME)
        yield from self._object_call(name)

    def _harmony_call(self) -> Reading[None]:
        name = yield from self._cursor.run(_NAME)
        self._check(name)
        yield from self._cursor.before("<|message|>")
        yield from self._object_call(name)

    def _object_call(self, name: str) -> Reading[None]:
        if (yield from self._cursor.peek()) != "{":
            raise Malformed
        yield from self._stream_arguments(name)
        yield from self._check_end()
        self._finish()

    def _glm_call(self) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.peek()
        name = yield from cursor.run(_NAME)
        self._check(name)
        # JSON is how a schema that the tags cannot express is enforced.
        if (yield from cursor.sees("{")):
            yield from self._stream_arguments(name)
            yield from self._check_followed_by(self._format.close)
        elif (yield from cursor.sees(KEY_OPEN, self._format.close)):
            self._begin(name)
            yield from read_key_values(cursor, self._write, self._tools[name])
        else:
            raise Malformed
        self._finish()

    def _python_calls(self) -> Reading[None]:
        """[NAME(KEY=VALUE, ...), ...]"""
        cursor = self._cursor
        yield from cursor.take("[")
        while True:
            yield from self._python_call()
            yield from cursor.take(",")
            self._read_to = cursor.at
            if (yield from cursor.take("]")) or (yield from cursor.sees(self._format.close)):
                self._read_to = cursor.at
                return

    def _python_call(self) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.peek()
        name = yield from cursor.run(_PYTHON_NAME)
        self._check(name)
        yield from cursor.expect("(")
        # JSON is how a schema that keywords cannot express is enforced.
        if (yield from cursor.take("**")):
            yield from self._stream_arguments(name)
            yield from cursor.expect(")")
        else:
            self._begin(name)
            yield from ValueReader(cursor, self._write, self._tools[name]).read_keywords()
        yield from self._check_end_of_python_call()
        self._finish()

    def _check_end_of_python_call(self) -> Reading[None]:
        """A stray parenthesis may have ended it before its last arguments."""
        cursor = self._cursor
        place = cursor.at
        if not (yield from cursor.is_at_end()) and (yield from cursor.take(",")):
            yield from cursor.peek()
            name = yield from cursor.run(_PYTHON_NAME)
            yield from self._check_followed_by("(" if name else "]")
        else:
            yield from self._check_followed_by("]", self._format.close)
        cursor.at = place

    def _check_followed_by(self, *literals: str) -> Reading[None]:
        """The end of the text will do too."""
        try:
            is_followed = yield from self._cursor.sees(*literals)
        except CutOff:
            return
        if not is_followed:
            raise Malformed

    def _section(self) -> Reading[None]:
        call_open, _, call_close = self._format.other_markers
        cursor = self._cursor
        yield from cursor.expect(call_open)
        while True:
            name = yield from self._sectioned_name()
            if (yield from cursor.peek()) != "{":
                raise Malformed
            yield from self._stream_arguments(name)
            yield from self._check_followed_by("```", call_close, self._format.close)
            self._finish()
            yield from cursor.take("```")
            yield from cursor.take(call_close)
            self._read_to = cursor.at
            if not (yield from cursor.take(call_open)):
                return

    def _sectioned_name(self) -> Reading[str]:
        """Read a call up to its JSON, in the spelling of either DeepSeek or of Kimi."""
        cursor = self._cursor
        yield from cursor.peek()
        name = yield from cursor.run(_NAME)
        yield from cursor.expect(self._format.other_markers[1])
        if self._format is formats.KIMI:
            call_id = _KIMI_ID.fullmatch(name)
            assert call_id
            name = call_id["name"]
        elif name == "function" and (yield from cursor.peek()) != "{":
            name = yield from cursor.run(_NAME)
            yield from cursor.take("```json")
        self._check(name)
        return name

    def _xml_calls(self) -> Reading[None]:
        yield from self._xml_call()
        while (yield from self._cursor.sees(FUNCTION_OPEN)):
            yield from self._xml_call()

    def _xml_call(self) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.expect(FUNCTION_OPEN)
        name = yield from cursor.run(_NAME)
        yield from cursor.expect(">")
        self._check(name)
        # JSON is how a schema that the tags cannot express is enforced.
        if self._is_tagged and (yield from cursor.sees("{")):
            yield from self._stream_arguments(name)
            if not (yield from cursor.sees(self._format.close)):
                yield from cursor.expect(FUNCTION_CLOSE)
        elif (yield from cursor.sees(PARAMETER_OPEN, FUNCTION_CLOSE, self._format.close)):
            self._surely_a_call = True
            self._begin(name)
            yield from read_parameters(cursor, self._write, self._tools[name])
        else:
            raise Malformed
        yield from self._check_end_of_function()
        self._finish()

    def _check_end_of_function(self) -> Reading[None]:
        """The tag that seemed to close it may have been a part of a value."""
        cursor = self._cursor
        try:
            if self._is_tagged:
                is_over = yield from cursor.sees(self._format.close, self.opening, FUNCTION_OPEN)
            else:
                is_over = not (yield from cursor.sees(PARAMETER_OPEN, "</parameter>"))
        except CutOff:
            return
        if not is_over:
            raise Malformed
