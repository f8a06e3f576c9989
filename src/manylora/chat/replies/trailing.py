"""Finds the calls that a model makes at the end of reasoning which it never closes."""

import contextlib
from collections.abc import Mapping
from typing import Any

from manylora.chat.replies.calls import CallReader
from manylora.chat.replies.cursor import Cursor, CutOff, Reading, Write
from manylora.chat.replies.formats import ToolFormat

_MAX_REREADS = 8
"""A model in a loop may open calls without end, and each would be read to the end of the reply."""


class TrailingCalls:
    """Passes reasoning on, but holds calls back until other text shows that they were quoted."""

    def __init__(self, format: ToolFormat, tools: Mapping[str, Any], write: Write) -> None:
        self._format = format
        self._tools = tools
        self._write = write
        self._cursor = Cursor("")
        self._held_from: int | None = None
        self._has_calls = False
        """All that is held is finished calls."""
        self._rereads = 0
        """How often an unfinished call was searched for a sound one that begins within it."""
        self._reading = self._read()

    def feed(self, text: str) -> None:
        self._cursor.text += text
        next(self._reading)

    def end(self, ends_reply: bool) -> str:
        """The text of the calls, if the reply ends with them. Otherwise it is passed on."""
        cursor = self._cursor
        cursor.ended = True
        with contextlib.suppress(CutOff):
            next(self._reading)
        held = cursor.text[cursor.at if self._held_from is None else self._held_from :]
        if ends_reply and self._has_calls:
            return held
        self._write(held)
        return ""

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        marker = self._format.open
        while True:
            yield from cursor.until((marker,), self._write)
            start = self._held_from = cursor.at - len(marker)
            while (yield from self._take_calls()):
                self._has_calls = yield from cursor.is_at_end()
                if not (yield from cursor.take(marker)):
                    break
            self._held_from = None
            self._write(cursor.text[start : cursor.at])

    def _take_calls(self) -> Reading[bool]:
        """Whether sound calls follow the marker."""
        cursor = self._cursor
        reader = CallReader(self._format, self._tools, _ignore, _ignore)
        fed = cursor.at
        while True:
            rest = reader.feed(cursor.text[fed:], cursor.ended)
            fed = len(cursor.text)
            if rest is not None:
                break
            yield
        is_sound = reader.calls > 0 and not reader.unfinished
        if reader.unfinished:
            self._rereads += 1
        if is_sound or self._rereads > _MAX_REREADS:
            cursor.at = max(cursor.at, fed - len(rest))
        return is_sound


def _ignore(text: str) -> None:
    pass
