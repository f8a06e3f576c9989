"""A conversation as its client sent it. Every API translates to this."""

import inspect
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from manylora.errors import RequestError

Object = dict[str, Any]
Content = str | list[Object] | None
"""A string, or text parts in the form {"type": "text", "text": ...}."""

INVALID_JSON = "invalid_json"
"""The one argument of a past call whose own arguments cannot be read."""

_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_READ_KEYS = ("role", "content", "tool_calls", "tool_call_id", *_REASONING_KEYS)
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_MEDIA = re.compile("image|video|audio|file|document")


class ToolCall(NamedTuple):
    name: str
    arguments: Any
    id: Any = None
    sent: Mapping[str, Any] | None = None
    """The call as Chat Completions had it, whose other members and order are kept."""

    def as_dict(self) -> Object:
        call = dict(self.sent or {"id": self.id, "type": "function", "function": {}})
        call["function"] = {**call["function"], "name": self.name, "arguments": self.arguments}
        if self.id is not None:
            call["id"] = self.id
        return call


@dataclass(frozen=True)
class Message:
    role: str
    content: Content = None
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    call_id: Any = None
    """The call that this message is the result of."""
    others: Mapping[str, Any] = field(default_factory=dict)
    """Further members, which reach the template unread."""
    origin: str = "a message"
    """What errors call it, such as "message 3"."""

    @property
    def text(self) -> str:
        return text_of(self.content)

    def as_dict(self) -> Object:
        message = {"role": self.role, "content": self.content, **self.others}
        if self.reasoning:
            message |= dict.fromkeys(_REASONING_KEYS, self.reasoning)
        if self.calls:
            message["tool_calls"] = [call.as_dict() for call in self.calls]
        if self.call_id is not None:
            message["tool_call_id"] = self.call_id
        return message


class Conversation(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[Object] = ()
    """The definitions that the prompt lists."""


def text_of(content: Content) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content)
    return content or ""


def text_part(text: str) -> Object:
    return {"type": "text", "text": text}


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(text for text in texts if text)


def joined(messages: Sequence[Message]) -> Message:
    """One message that holds what all of these hold, in the role and place of the first."""
    if len(messages) == 1:
        return messages[0]
    contents = [message.content for message in messages if message.text]
    return replace(
        messages[0],
        content=contents[0] if len(contents) == 1 else paragraphs(map(text_of, contents)),
        reasoning=paragraphs(message.reasoning for message in messages),
        calls=[call for message in messages for call in message.calls],
    )


def read_conversation(messages: Any, tools: Sequence[Any] | None = None) -> Conversation:
    """Translate the form that Chat Completions and transformers share."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("A conversation must be a list of one or more messages.", "messages")
    return Conversation(
        [_read_message(message, f"message {index}") for index, message in enumerate(messages)],
        [_read_tool(tool) for tool in tools or ()],
    )


def read_content(content: Any, param: str = "messages") -> Content:
    if content is None or isinstance(content, str):
        return content
    parts = content if isinstance(content, list | tuple) else [content]
    return [read_part(part, param) for part in parts]


def read_part(part: Any, param: str = "messages") -> Object:
    if isinstance(part, str):
        return text_part(part)
    if not isinstance(part, Mapping):
        raise RequestError(f"Content must be text, not {type(part).__name__}.", param)
    kind = part.get("type", "text")
    text = part.get("refusal" if kind == "refusal" else "text")
    if kind in _TEXT_TYPES and isinstance(text, str):
        return text_part(text) if kind != "text" else {**part, "type": "text"}
    for name in (kind, *part):
        if isinstance(name, str) and _MEDIA.search(name):
            raise RequestError(
                f"The base model is served as text only, so a message cannot hold {name[:50]!r}. "
                "Send text.",
                param,
            )
    raise RequestError(f"Only text is supported, but a {kind!r:.50} part has no text.", param)


def read_arguments(text: str) -> Any:
    """Parse a call's arguments, or wrap their text if it is not valid JSON.

    An agent keeps a call that was cut off in its history, and could not go on if that were refused.
    """
    try:
        arguments = json.loads(text or "{}")
        # The API's edge cannot see a lone surrogate that is escaped within this text.
        json.dumps(arguments, ensure_ascii=False).encode()
        return arguments
    except (ValueError, RecursionError):
        return {INVALID_JSON: text}


def _read_message(message: Any, origin: str) -> Message:
    if hasattr(message, "model_dump"):
        message = message.model_dump()
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(
            f"Each message must be an object with a role; {origin} is not.", "messages"
        )
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple):
        calls = [calls]
    reasoning = next(filter(None, map(message.get, _REASONING_KEYS)), "")
    if not isinstance(reasoning, str):
        raise RequestError(f"The reasoning of {origin} must be a string.", "messages")
    present = {key: value for key, value in message.items() if value is not None}
    return Message(
        message["role"],
        read_content(message.get("content")),
        reasoning,
        [_read_call(call, origin) for call in calls],
        _read_id(message.get("tool_call_id"), origin),
        {key: value for key, value in present.items() if key not in _READ_KEYS},
        origin,
    )


def _read_call(call: Any, origin: str) -> ToolCall:
    """OpenAI sends arguments as a JSON string, and templates expect an object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise RequestError(
            f"Each tool call of {origin} must be an object with a function.", "messages"
        )
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = read_arguments(arguments)
    return ToolCall(function.get("name", ""), arguments, _read_id(call.get("id"), origin), call)


def _read_id(call_id: Any, origin: str) -> Any:
    if not isinstance(call_id, str | int | None):
        raise RequestError(f"The id of a tool call in {origin} must be a string.", "messages")
    return call_id


def _read_tool(tool: Any) -> Object:
    if inspect.isroutine(tool):
        from transformers.utils import get_json_schema

        return get_json_schema(tool)
    if not isinstance(tool, Mapping):
        raise RequestError("Each tool must be a JSON definition or a Python function.", "tools")
    return dict(tool)
