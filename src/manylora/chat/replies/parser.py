"""Splits one sequence's text into reasoning, content and tool calls.

The result does not depend on how it is cut up.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from manylora.chat.replies.calls import CallReader
from manylora.chat.replies.formats import HARMONY, LLAMA, THINK, XML, ReasoningFormat, ToolFormat
from manylora.chat.replies.parameters import FUNCTION_OPEN
from manylora.chat.replies.trailing import TrailingCalls

Kind = Literal["reasoning", "content", "call", "arguments"]

_CHANNEL = r"(?:<\|start\|>assistant)?<\|channel\|>"
_HEADER = r"(?:(?!<\|message\|>).){0,200}"
_HARMONY_FIELDS = {
    "reasoning": {
        "open_pattern": rf"{_CHANNEL}analysis(?! to=functions){_HEADER}<\|message\|>",
        "close": "<|end|>",
    },
    "content": {
        "close_pattern": rf"{_CHANNEL}(?:final|commentary)(?! to=functions){_HEADER}<\|message\|>"
        rf"|<\|(?:start|channel)\|>{_HEADER}\Z|<\|(?:end|return)\|>"
    },
}
_HARMONY_CALL = rf"(?:\A|<\|start\|>assistant|{_CHANNEL}\w+) to=functions\."


class Piece(NamedTuple):
    kind: Kind
    text: str
    """For a call, the tool's name. Its arguments follow."""


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What to expect of the replies to one prompt."""

    reasoning: ReasoningFormat = THINK
    splits: bool = False
    """Reasoning is taken out of the content.

    Either way, a call in it counts only if the reply ends there.
    """
    opened: bool = False
    """The prompt ends within the reasoning."""
    calls: ToolFormat | None = None
    tools: Mapping[str, Any] = field(default_factory=dict)
    """The schema of each tool that may be called."""
    parallel: bool = True
    needs_call_tag: bool = False
    """A `<function=` without `<tool_call>` before it is only text."""


class ReplyParser:
    """transformers' ResponseParser finds the regions.

    A `CallReader` takes over from it for the length of a call.
    """

    def __init__(self, format: ReplyFormat) -> None:
        self._format = format
        self._pieces: list[Piece] = []
        self._reader: CallReader | None = None
        self._regions = self._start(fresh=True)
        self._last: Kind = "content"
        self._space = ""
        """Held back, since space that borders on another kind of piece is markup."""
        self._trims = False
        self._began: set[Kind] = set()
        self.calls = 0
        """How many have been announced."""
        self.has_unfinished_call = False
        """One of them was cut off or is damaged, so that its arguments are not whole JSON."""
        self._passed_over = False
        self._trailing: TrailingCalls | None = None
        self._is_cut = False
        if format.opened:
            self._regions.feed(f"{format.reasoning.open} ")
            self._enter_reasoning("reasoning" if format.splits else "content")
            self._trims = format.splits

    def feed(self, text: str, final: bool = False, cut: bool = False) -> list[Piece]:
        """`cut`: the reply was ended by a limit, and not by the model."""
        self._is_cut = cut
        rest: str | None = text
        while rest is not None:
            if self._reader:
                rest = self._read_call(self._reader, rest, final)
            else:
                rest = self._read_regions(rest, final)
        if final and self._last == "content":
            self._add("content", self._space)
        pieces = self._pieces
        self._pieces = []
        return pieces

    def _start(self, fresh: bool) -> Any:
        """`fresh`: no content has come since the start or the last call."""
        from transformers.utils.chat_parsing import ResponseParser

        reasoning = self._format.reasoning
        calls = self._format.calls
        fields: dict[str, Any] = {"content": {}}
        if reasoning is HARMONY:
            fields |= _HARMONY_FIELDS
        else:
            # In the midst of an answer the tags are text. The first field by name wins a tie.
            fields["verbatim"] = {"open": reasoning.open, "close": reasoning.close}
            if fresh and self._format.splits:
                fields["reasoning"] = {
                    "open_pattern": rf"\A\s*{re.escape(reasoning.open)}",
                    "close": reasoning.close,
                }
        if calls and calls.name == "openai":
            fields["call"] = {"open_pattern": _HARMONY_CALL}
        elif calls and not calls.is_bare:
            fields["call"] = {"open": calls.open}
            if calls is XML and not self._format.needs_call_tag:
                fields["function"] = {"open": FUNCTION_OPEN}
        elif calls and fresh:
            start = rf"(?:\A|(?<={re.escape(reasoning.answer_opens or reasoning.close)}))\s*"
            tag = r"(?:<\|python_tag\|>\s*)?" if calls is LLAMA else ""
            fields["call"] = {"open_pattern": start + tag + re.escape(calls.open)}
        return ResponseParser({"start_anchor": "unused", "fields": fields}, prefix="")

    def _read_regions(self, text: str, final: bool) -> str | None:
        """The text after a call's opening marker, if one came."""
        events = self._regions.feed(text)
        written = len(events)
        if final:
            events += self._regions.finalize()[1]
        for index, event in enumerate(events):
            # `finalize` closes the last region even if its marker never came.
            is_unclosed = index >= written and index == len(events) - 1
            match event["field"], event["type"]:
                case "call" | "function" as name, _:
                    self._enter_call(FUNCTION_OPEN if name == "function" else "")
                    return "".join(later.get("text", "") for later in events[index:])
                case "reasoning" | "verbatim", "region_chunk" if self._trailing:
                    self._trailing.feed(event["text"])
                case "reasoning", "region_chunk":
                    self._text("reasoning", event["text"])
                case _, "region_chunk":
                    self._text("content", event["text"])
                case "reasoning", "region_open":
                    self._start_trimming()
                    self._enter_reasoning("reasoning")
                case "verbatim", "region_open":
                    self._text("content", self._format.reasoning.open)
                    self._enter_reasoning("content")
                case "reasoning" | "verbatim" as name, "region_close":
                    calls = self._leave_reasoning(ends_reply=is_unclosed and not self._is_cut)
                    if calls:
                        self._regions = self._start(fresh=False)
                        return calls
                    if name == "reasoning":
                        self._start_trimming()
                    elif not is_unclosed:
                        self._text("content", self._format.reasoning.close)
        return None

    def _enter_reasoning(self, kind: Kind) -> None:
        calls = self._format.calls
        if calls and not calls.is_bare and self._format.reasoning is not HARMONY:
            write = functools.partial(self._text, kind)
            self._trailing = TrailingCalls(calls, self._format.tools, write)

    def _leave_reasoning(self, ends_reply: bool) -> str:
        """The text of the calls that the reply ends with, if it does."""
        calls = self._trailing.end(ends_reply) if self._trailing else ""
        self._trailing = None
        return calls

    def _enter_call(self, opening: str) -> None:
        format = self._format
        assert format.calls
        self._reader = CallReader(format.calls, format.tools, self._call, self._arguments, opening)

    def _read_call(self, reader: CallReader, text: str, final: bool) -> str | None:
        """The text after the call, if it has ended."""
        assert self._format.calls
        rest = reader.feed(text, final, self._is_cut)
        if rest is None:
            return None
        if reader.unfinished and not self._passed_over:
            self.has_unfinished_call = True
        self._reader = None
        self._regions = self._start(fresh=bool(reader.calls) and not self._format.calls.is_bare)
        if reader.calls or not rest:
            self._start_trimming()
            return rest
        self._text("content", reader.opening)
        return rest.removeprefix(reader.opening)

    def _start_trimming(self) -> None:
        self._space = ""
        self._trims = True

    def _text(self, kind: Kind, text: str) -> None:
        text = (self._space + text).lstrip() if self._trims else self._space + text
        shown = text.rstrip()
        self._space = text[len(shown) :]
        if shown:
            if self._trims and kind in self._began:
                shown = "\n" + shown
            self._began.add(kind)
            self._trims = False
            self._last = kind
            self._add(kind, shown)

    def _call(self, name: str) -> None:
        self._passed_over = bool(self.calls) and not self._format.parallel
        if not self._passed_over:
            self.calls += 1
            self._pieces.append(Piece("call", name))

    def _arguments(self, text: str) -> None:
        if not self._passed_over:
            self._add("arguments", text)

    def _add(self, kind: Kind, text: str) -> None:
        if self._pieces and self._pieces[-1].kind == kind:
            text = self._pieces.pop().text + text
        if text:
            self._pieces.append(Piece(kind, text))
