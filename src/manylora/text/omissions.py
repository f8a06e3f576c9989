"""Finds messages that a chat template leaves out without a word, as most do with a role that they do not know.

A template may also trim, escape or cut a message's text, so only a second rendering, with a mark in place of each
text, can tell. An ordinary conversation whose texts are all in the prompt is spared it.
"""

from collections.abc import Sequence
from typing import Any

from manylora.errors import RequestError
from manylora.text.chat import text_of

Conversation = list[dict[str, Any]]

_CONTENT, _CALL = "7319{}0461", "7319{}0462"
"""Digits pass through filters unchanged."""


def probes(conversations: Sequence[Conversation], texts: Sequence[str]) -> list[Conversation]:
    """One for each shape of conversation that is in doubt."""
    doubtful = {
        tuple((message["role"], "tool_calls" in message, bool(text_of(message))) for message in messages): messages
        for messages, text in zip(conversations, texts, strict=True)
        if not _is_surely_whole(messages, text)
    }
    return [[_marked(message, index) for index, message in enumerate(messages)] for messages in doubtful.values()]


def check(probe: Conversation, text: str, first: int = 0) -> None:
    """Of the messages from the `first` on."""
    for index, message in enumerate(probe[first:], first):
        role = message["role"][:50]
        if "tool_calls" in message:  # many templates put the calls in place of the content
            if _CALL.format(index) not in text:
                raise RequestError(
                    f"The chat template would leave out the tool calls of message {index}. "
                    "Use a template that renders tool_calls, or write them into the content.",
                    "messages",
                )
        elif text_of(message) and _CONTENT.format(index) not in text:
            raise RequestError(
                f"The chat template would leave out message {index}, whose role is {role!r}. "
                "Check the role's spelling, and whether the template takes it in that place.",
                "messages",
            )


def _is_surely_whole(messages: Conversation, text: str) -> bool:
    at = 0
    for index, message in enumerate(messages):
        role = message["role"]
        if "tool_calls" in message or not (role in ("user", "assistant") or (role, index) == ("system", 0)):
            return False
        content = text_of(message).strip()
        if (found := text.find(content, at)) < 0:
            return False
        at = found + len(content)
    return True


def _marked(message: dict[str, Any], index: int) -> dict[str, Any]:
    marked, mark = dict(message), _CONTENT.format(index)
    if text_of(message):
        marked["content"] = mark if isinstance(message["content"], str) else [{"type": "text", "text": mark}]
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [call | {"function": call["function"] | {"name": _CALL.format(index)}} for call in calls]
    return marked
