"""Tool calls in generated text: the Hermes/Qwen and Llama 3 formats, and the JSON that a forced choice produces."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from manylora.errors import ConfigError, RequestError

_OPEN, _CLOSE, _PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"


class ToolCall(NamedTuple):
    index: int  # type: ignore[assignment]
    name: str
    arguments: str


def tool_format(name: str) -> str:
    """The format behind one of vLLM's --tool-call-parser names."""
    formats = {"hermes": "hermes", "qwen": "hermes", "qwen25": "hermes", "llama3_json": "llama3_json"}
    if name not in formats:
        raise ConfigError(f"The tool call parser {name!r} is not supported; use hermes or llama3_json.")
    return formats[name]


def detect_format(chat_template: str | None) -> str | None:
    if chat_template and _OPEN in chat_template:
        return "hermes"
    if chat_template and "<|start_header_id|>" in chat_template and "tool" in chat_template:
        return "llama3_json"
    return None


def forced_schema(tools: Sequence[Mapping[str, Any]], name: str | None = None, parallel: bool = True) -> dict[str, Any]:
    """The JSON schema of a list of calls: one call to the named tool, or else one or more to any."""
    functions = [tool.get("function", tool) for tool in tools]
    functions = [function for function in functions if name in (None, function.get("name"))]
    if not functions:
        missing = f"names {name!r}, which is not among the tools" if name else "needs tools"
        raise RequestError(f"tool_choice {missing}.", "tool_choice")
    no_arguments = {"type": "object", "properties": {}, "additionalProperties": False}
    definitions = {
        f"tool{index}": _rebased({"type": "object", **(function.get("parameters") or no_arguments)}, f"tool{index}")
        for index, function in enumerate(functions)
    }
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": function.get("name")}, "arguments": {"$ref": f"#/$defs/{key}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for key, function in zip(definitions, functions, strict=True)
    ]
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    return schema if parallel and name is None else schema | {"maxItems": 1}


def _rebased(schema: Any, key: str) -> Any:
    """Keep a schema's references to itself true once it lies under $defs/key."""
    if isinstance(schema, list):
        return [_rebased(item, key) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {name: _rebased(value, key) for name, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = f"#/$defs/{key}{target[1:]}"
    return moved


class ToolParser:
    """Splits one sequence's text into content and calls. The result does not depend on how the text is cut up."""

    def __init__(self, format: str, tool_names: Collection[str]) -> None:
        self._step = self._tagged if format == "hermes" else self._bare
        self._names = tool_names
        self._buffer = ""
        self._content = ""
        self._calls: list[ToolCall] = []
        self._count = 0
        self._is_prose = False
        self._after_call = False

    def feed(self, text: str, final: bool = False) -> tuple[str, list[ToolCall]]:
        self._buffer += text
        # A long buffer is an open call, not worth parsing again until it may have closed.
        if final or "}" in text or ">" in text or len(self._buffer) - len(text) < 256:
            while self._step(final):
                pass
        found = self._content, self._calls
        self._content, self._calls = "", []
        return found

    def _tagged(self, final: bool) -> bool:
        """Hermes: each call is JSON between tags, anywhere in the text."""
        if self._after_call:
            self._buffer = self._buffer.lstrip()
        text = self._buffer
        start = text.find(_OPEN)
        if start < 0:
            held = next(size for size in range(len(_OPEN), -1, -1) if text.endswith(_OPEN[:size]))
            self._emit(len(text) if final else len(text[: len(text) - held].rstrip()))
            return False
        if before := len(text[:start].rstrip()):
            self._emit(before)
            return True
        body = start + len(_OPEN)
        value, end = _json_at(text, body)
        rest = text[end:].lstrip()
        if value is not None and (rest.startswith(_CLOSE) or (final and _CLOSE.startswith(rest))):
            if self._take(value):
                self._buffer = rest[len(_CLOSE) :]
            else:
                self._emit(min(len(text) - len(rest) + len(_CLOSE), len(text)))
            return True
        if final or (value is not None and not _CLOSE.startswith(rest)):
            self._emit(body)
            return True
        return False

    def _bare(self, final: bool) -> bool:
        """Llama 3 and forced calls: the text opens with JSON objects, alone or in a list."""
        if not self._is_prose:
            separators = " \t\r\n;,]" if self._count else " \t\r\n["
            rest = self._buffer.lstrip().removeprefix(_PYTHON_TAG).lstrip(separators)
            value, end = _json_at(rest, 0)
            if self._take(value):
                self._buffer = rest[end:]
                return True
            if not rest and self._count:
                return False
            if not final and value is None and (rest.startswith("{") or _PYTHON_TAG.startswith(rest)):
                return False
            self._is_prose = True
        self._emit(len(self._buffer))
        return False

    def _emit(self, length: int) -> None:
        self._content += self._buffer[:length]
        self._buffer = self._buffer[length:]
        self._after_call &= not length

    def _take(self, value: Any) -> bool:
        if value is None or not isinstance(name := value.get("name"), str) or name not in self._names:
            return False
        arguments = value.get("arguments", value.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = _json_at(arguments, 0)[0]
        if not isinstance(arguments, dict):
            return False
        # Half of a surrogate pair can be written as an escape, but cannot be sent as UTF-8.
        text = json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
        self._calls.append(ToolCall(self._count, name, text))
        self._count += 1
        self._after_call = True
        return True


def _json_at(text: str, start: int) -> tuple[dict[str, Any] | None, int]:
    """The whole JSON object that follows `start`, if there is one yet, and where it ends."""
    start = len(text) - len(text[start:].lstrip())
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, start) if text.startswith("{", start) else (None, start)
    except (ValueError, RecursionError):
        return None, start
