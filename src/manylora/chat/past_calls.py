"""Earlier calls in the form that the model wrote them, where its template leaves that to us."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from manylora.chat.conversation import Message, ToolCall
from manylora.chat.replies import formats


def as_written(messages: Sequence[Message], template: str) -> Sequence[Message]:
    format = formats.shown_tools(template)
    if format is formats.KIMI:
        return _with_names_in_ids(messages)
    if format is formats.LFM and "tool_calls" not in template:
        return [_with_calls_in_content(message) for message in messages]
    return messages


def _with_names_in_ids(messages: Sequence[Message]) -> list[Message]:
    """Kimi's template prints a call's id and not its name, so the id must be functions.NAME:N."""
    new_ids: dict[Any, str] = {}
    count = 0
    result = []
    for message in messages:
        calls = []
        for call in message.calls:
            prefix = f"functions.{call.name}:"
            new_id = f"{prefix}{count}"
            if re.fullmatch(rf"{re.escape(prefix)}\d+", str(call.id)):
                new_id = call.id
            new_ids[call.id] = new_id
            calls.append(call._replace(id=new_id))
            count += 1
        call_id = message.call_id and new_ids.get(message.call_id, message.call_id)
        result.append(replace(message, calls=calls, call_id=call_id))
    return result


def _with_calls_in_content(message: Message) -> Message:
    """LFM2's first templates print only a message's content."""
    if not message.calls:
        return message
    calls = ", ".join(map(_python_call, message.calls))
    content = f"{message.text}{formats.LFM.open}[{calls}]{formats.LFM.close}"
    return replace(message, content=content, calls=())


def _python_call(call: ToolCall) -> str:
    if not isinstance(call.arguments, dict):
        return f"{call.name}({call.arguments!r})"
    arguments = ", ".join(f"{key}={value!r}" for key, value in call.arguments.items())
    return f"{call.name}({arguments})"
