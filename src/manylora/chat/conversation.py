"""A conversation as its client sent it. Every API translates to this."""

import inspect
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from manylora.errors import RequestError
from manylora.images.source import IMAGE_TYPES, read_image_part

Object = dict[str, Any]
Content = str | list[Object] | None
"""A string, or parts as `text_part` and `image_part` make them."""

INVALID_JSON = "invalid_json"
"""The one argument of a past call whose own arguments cannot be read."""

_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_READ_KEYS = ("role", "content", "tool_calls", "tool_call_id", *_REASONING_KEYS)
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_IMAGE_KEYS = ("image_url", "image_pil", "image")
_OTHER_MEDIA = (
    ("audio|video", "Audio and video are not supported"),
    ("embeds", "Embeddings are not taken in place of an image"),
    ("file|document", "Files and documents are not read"),
)
"""What a part's type or members may hold, and why such a part is refused."""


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

    @property
    def images(self) -> list[Any]:
        if not isinstance(self.content, list):
            return []
        return [part["image"] for part in self.content if is_image(part)]

    def as_dict(self) -> Object:
        content = self.content
        if isinstance(content, list):
            content = [{"type": "image"} if is_image(part) else part for part in content]
        message = {"role": self.role, "content": content, **self.others}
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
        return "\n".join(part["text"] for part in content if not is_image(part))
    return content or ""


def text_part(text: str) -> Object:
    return {"type": "text", "text": text}


def image_part(image: Any) -> Object:
    """`image` is an `ImageSource` as the part is read, and a number once it is to be rendered."""
    return {"type": "image", "image": image}


def is_image(part: Object) -> bool:
    return part["type"] == "image"


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(text for text in texts if text)


def joined(messages: Sequence[Message]) -> Message:
    """One message that holds what all of these hold, in the role and place of the first."""
    if len(messages) == 1:
        return messages[0]
    return replace(
        messages[0],
        content=joined_content(messages, "\n\n"),
        reasoning=paragraphs(message.reasoning for message in messages),
        calls=[call for message in messages for call in message.calls],
    )


def joined_content(messages: Sequence[Message], separator: str) -> Content:
    """One text, or parts if there are images."""
    filled = [message for message in messages if message.text or message.images]
    if len(filled) == 1:
        return filled[0].content
    if not any(message.images for message in filled):
        return separator.join(message.text for message in filled)
    parts: list[Object] = []
    for message in filled:
        own = message.content if isinstance(message.content, list) else [text_part(message.text)]
        if parts and not is_image(parts[-1]) and not is_image(own[0]):
            own = [text_part(parts.pop()["text"] + separator + own[0]["text"]), *own[1:]]
        parts += own
    return parts


def read_conversation(messages: Any, tools: Sequence[Any] | None = None) -> Conversation:
    """Translate the form that Chat Completions and transformers share."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("A conversation must be a list of one or more messages.", "messages")
    return Conversation(
        [_read_message(message, f"message {index}") for index, message in enumerate(messages)],
        [_read_tool(tool) for tool in tools or ()],
    )


def read_scored(content: Any, origin: str) -> str | Message:
    """The `content` of a query or a document: its text, or a message if it has images."""
    message = Message("user", read_content(content, "documents"), origin=origin)
    return message if message.images else message.text


def read_content(content: Any, param: str = "messages") -> Content:
    if content is None or isinstance(content, str):
        return content
    parts = content if isinstance(content, list | tuple) else [content]
    return [read_part(part, param) for part in parts]


def read_part(part: Any, param: str = "messages") -> Object:
    if isinstance(part, str):
        return text_part(part)
    if not isinstance(part, Mapping):
        raise RequestError(f"Content must be text or parts, not {type(part).__name__}.", param)
    kind = part.get("type", "text")
    text = part.get("refusal" if kind == "refusal" else "text")
    implies_image = "type" not in part and any(part.get(key) is not None for key in _IMAGE_KEYS)
    if kind in _TEXT_TYPES and isinstance(text, str):
        if implies_image:
            raise RequestError("A part has both text and an image; give each its own.", param)
        return text_part(text) if kind != "text" else {**part, "type": "text"}
    if kind in IMAGE_TYPES or implies_image:
        return image_part(read_image_part(part, param))
    for name in (kind, *part):
        for pattern, cause in _OTHER_MEDIA:
            if isinstance(name, str) and re.search(pattern, name):
                problem = f"{cause}, so a message cannot hold {name[:50]!r}. Send text or images."
                raise RequestError(problem, param)
    raise RequestError(f"A {kind!r:.50} part has no text. Send text or images.", param)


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
    if message.get("images"):  # as Ollama takes them
        problem = f"The `images` of {origin} are not read; make them image_url parts of `content`."
        raise RequestError(problem, "messages")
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
