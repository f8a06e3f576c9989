"""Fits a conversation to what a template can take, and changes no more than that needs."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from manylora.chat.conversation import (
    Content,
    Conversation,
    Message,
    Object,
    is_image,
    joined_content,
    text_part,
)
from manylora.chat.template import NO_EFFORTS, Template, effort_variables
from manylora.chat.turns import rearranged, results_in_order

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_LOOPS_OVER_CONTENT = re.compile(r"for\s+\w+\s+in\s+\w+(\.content\b|\[['\"]content['\"]\])")
_PLACES = {
    "system": (("system", "user"), 0),
    "developer": (("developer", "user"), 0),
    "late system": (("user", "system", "assistant", "user"), 1),
    "late developer": (("user", "developer", "assistant", "user"), 1),
    "user": (("user",), 0),
    "assistant": (("user", "assistant", "user"), 1),
    "call": (("user", "text and call", "tool"), 1),
    "tool": (("user", "call", "tool"), 2),
    "query": (("query", "document"), 0),
    "document": (("query", "document"), 1),
}
"""Where each kind of message is tried: the turns of a probe, and its position among them."""


class ImageMarkup(NamedTuple):
    placeholder: str
    """The token that a prompt has once for each image."""
    marker: str
    """The text that stands for an image where the template writes none. It holds that token."""


def adapt(
    conversation: Conversation,
    template: Template,
    content_format: str,
    *,
    continues: bool,
    markup: ImageMarkup | None = None,
) -> Iterator[Conversation]:
    """The forms to try: the turns as they were sent, and then rearranged, if any rule applies.

    `continues` says that the model goes on with the last message. A conversation with images
    needs `markup`.
    """
    if content_format == "inferred":
        content_format = "openai" if _LOOPS_OVER_CONTENT.search(template.source) else "string"
    tools = [_tool(tool, template) for tool in conversation.tools]
    messages = list(conversation.messages)
    if any(message.role == "developer" for message in messages) and not template.knows_developer:
        messages = _developer_as_system(messages)
    ordered = results_in_order(messages)
    if ordered != messages and not template.shows_ids:
        messages = ordered

    def form(turns: Sequence[Message]) -> Conversation:
        if markup:
            turns = _with_images_shown(turns, template, content_format, markup)
        return Conversation(_spelt(turns, template, content_format), tools)

    yield form(messages)
    turns = rearranged(ordered, template, continues)
    # Images are matched with their placeholders by order.
    if turns != messages and _images(turns) == _images(messages):
        yield form(turns)


def variables_for_effort(effort: str, template: Template) -> Object:
    """The effort as asked, or else the nearest that the template takes, the higher of two."""
    if effort in NO_EFFORTS:
        word = next(filter(template.takes_effort, (effort, *NO_EFFORTS)), None)
        return effort_variables(word) if word else {"enable_thinking": False, "thinking": False}
    if effort in EFFORTS:
        level = EFFORTS.index(effort)
        highest_first = reversed(EFFORTS)  # the sort is stable, so a tie goes to the higher
        nearest = sorted(highest_first, key=lambda other: abs(EFFORTS.index(other) - level))
        effort = next(filter(template.takes_effort, nearest), effort)
    return effort_variables(effort)


def _developer_as_system(messages: Sequence[Message]) -> list[Message]:
    """Neighbours are joined, since many templates take one system message only."""
    result = []
    for instructs, group in groupby(
        messages, lambda message: message.role in ("system", "developer")
    ):
        run = list(group)
        if not instructs:
            result += run
        elif len(run) == 1:
            result.append(replace(run[0], role="system"))
        elif _images(run):
            result.append(replace(run[0], role="system", content=joined_content(run, "\n")))
        else:
            text = "\n".join(message.text for message in run)
            result.append(replace(run[0], role="system", content=text))
    return result


def _images(messages: Sequence[Message]) -> list[Any]:
    return [image for message in messages for image in message.images]


def _with_images_shown(
    messages: Sequence[Message], template: Template, content_format: str, markup: ImageMarkup
) -> list[Message]:
    """An image that the template would drop, as in a tool's result, becomes its marker."""
    result = []
    for index, message in enumerate(messages):
        if isinstance(message.content, list) and message.images:
            place = _place(message, index)
            if content_format == "string" or not template.shows_images(*place, markup.placeholder):
                marker = text_part(markup.marker)
                content = [marker if is_image(part) else part for part in message.content]
                message = replace(message, content=content)
        result.append(message)
    return result


def _place(message: Message, index: int) -> tuple[tuple[str, ...], int]:
    place = message.role
    if message.calls:
        place = "call"
    elif index > 0 and place in ("system", "developer"):
        place = f"late {place}"
    return _PLACES.get(place, _PLACES["user"])


def _spelt(messages: Sequence[Message], template: Template, content_format: str) -> list[Message]:
    """The same turns, with content, arguments and ids in forms that the template reads."""
    result = []
    for index, message in enumerate(messages):
        content = _content(message, index, template, content_format)
        if content is not message.content:
            message = replace(message, content=content)
        if message.calls and template.needs_arguments_as_text:
            calls = [call._replace(arguments=_json(call.arguments)) for call in message.calls]
            message = replace(message, calls=calls)
        if (message.calls or message.call_id is not None) and template.needs_short_ids:
            calls = [call._replace(id=_short_id(call.id)) for call in message.calls]
            message = replace(message, calls=calls, call_id=_short_id(message.call_id))
        result.append(message)
    return result


def _content(message: Message, index: int, template: Template, content_format: str) -> Content:
    content = message.content
    if message.images:
        return content
    if content_format == "string":
        return message.text
    if content_format == "openai":
        if isinstance(content, str):
            return [text_part(content)]
        return content or []
    if message.calls and not message.text:
        forms = template.empty_contents
        return content if content in forms else next(iter(forms), "")
    if not content:
        return [text_part("")] if template.needs_parts else ""

    turns, position = _place(message, index)
    parts = min(len(content), 2) if isinstance(content, list) else 0
    if template.takes_content(turns, position, parts):
        return content
    if template.takes_content(turns, position, 0):
        return message.text
    if template.takes_content(turns, position, 1) or template.needs_parts:
        return [text_part(message.text)]
    return message.text  # the probe says nothing, and most templates take a string


def _tool(tool: Object, template: Template) -> Object:
    function = tool.get("function")
    if not isinstance(function, dict):
        return tool
    for key in ("description", "parameters"):
        if function.get(key) is None and key in template.needed_members:
            function = function | {key: template.needed_members[key]}
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    if isinstance(properties, dict) and template.needs_defaults_as_text:
        properties = {name: _default_as_text(schema) for name, schema in properties.items()}
        function = function | {"parameters": function["parameters"] | {"properties": properties}}
    return tool | {"function": function}


def _default_as_text(schema: Any) -> Any:
    if not isinstance(schema, dict) or not (schema.get("enum") or schema.get("oneOf")):
        return schema
    if isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": _json(schema["default"])}


def _short_id(call_id: Any) -> Any:
    """A client may have its ids from elsewhere. A call and its result get the same new one."""
    if call_id is None or _SHORT_ID.fullmatch(str(call_id)):
        return call_id
    return hashlib.sha256(str(call_id).encode(errors="replace")).hexdigest()[:9]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
