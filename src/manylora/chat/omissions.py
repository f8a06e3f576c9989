"""Finds what a chat template leaves out without a word, as most do with a role that they do not
know.

A template may also trim, escape or cut a message's text, so only a second rendering, with a mark in
place of each text and call, can tell.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from manylora.chat.conversation import Message

# Digits pass through filters unchanged.
_MARK = "7319{:07}0461"
_MARKS = re.compile(r"""(text\\?['"]: ?\\?['"])?(7319\d{7}0461)""")
"""The first group matches where a list of parts was printed as Python or JSON."""


def is_surely_whole(messages: Sequence[Message], text: str) -> bool:
    """Whether this is an ordinary chat whose strings are all in the prompt: it needs no marks."""
    position = 0
    for index, message in enumerate(messages):
        is_ordinary = message.role in ("user", "assistant") or (message.role, index) == (
            "system",
            0,
        )
        if not is_ordinary or message.calls or isinstance(message.content, list):
            return False
        content = message.text.strip()
        found = text.find(content, position)
        if found < 0:
            return False
        position = found + len(content)
    return True


def marked(messages: Sequence[Message]) -> list[Message]:
    """The same turns, with a mark of its own in place of each text and of each call's name."""
    marks = map(_MARK.format, itertools.count())
    return [_marked(message, marks) for message in messages]


def lost(marked: Sequence[Message], text: str) -> dict[int, str]:
    """What the rendering of marked messages lacks, in words, by the position of the message."""
    shown = {mark for printed_as_data, mark in _MARKS.findall(text) if not printed_as_data}
    found = {}
    for position, message in enumerate(marked):
        if not shown.issuperset(call.name for call in message.calls):
            found[position] = (
                f"the tool calls of {message.origin}. "
                "Use a template that renders tool_calls, or write them into the content."
            )
        elif not shown.issuperset(message.text.split()):
            found[position] = (
                f"{message.origin}, whose role is {message.role[:50]!r}. "
                "Check the role's spelling, and whether the template takes it in that place."
            )
    return found


def _marked(message: Message, marks: Iterator[str]) -> Message:
    content = message.content
    if isinstance(content, list):
        content = [part | {"text": next(marks)} if part.get("text") else part for part in content]
    elif content:
        content = next(marks)
    calls = [call._replace(name=next(marks)) for call in message.calls]
    return replace(message, content=content, calls=calls)
