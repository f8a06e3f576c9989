"""Follows a sequence's reasoning token by token, and closes it when its budget is spent."""

import codecs
import enum
import sys
from collections import deque
from collections.abc import Callable

from manylora.protocol import ThinkingBudget

_MAX_OVERRUN = 3
"""Tokens past the budget that may complete a character."""


class _Phase(enum.Enum):
    BEFORE = enum.auto()
    REASONING = enum.auto()
    ANSWER = enum.auto()


class Thinking:
    """One sequence's use of its budget. Markers are found as text, however they are tokenized."""

    def __init__(self, budget: ThinkingBudget, decode: Callable[[list[int]], bytes]) -> None:
        self._budget = budget
        self._decode = decode
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._phase = _Phase.REASONING if budget.opened else _Phase.BEFORE
        self._text = ""
        """The end of the text since the last marker."""
        self._left = budget.tokens
        self._closing = budget.closing
        self._forced: deque[int] = deque()

    @property
    def forced_token(self) -> int | None:
        """The token that must come next, if the reasoning is being closed."""
        if self._forced:
            return self._forced[0]
        if self._phase is not _Phase.REASONING or self._left > 0:
            return None
        partial_character, _ = self._decoder.getstate()
        if partial_character and self._left > -_MAX_OVERRUN:
            return None
        return self._closing[0]

    @property
    def num_free_tokens(self) -> int:
        """How many of the next tokens are sure not to be forced."""
        if self._forced:
            return 0
        if self._phase is _Phase.ANSWER:
            return sys.maxsize
        return max(self._left, 0)

    def accept(self, token: int) -> None:
        if token != self.forced_token:
            self._forced.clear()  # a grammar has chosen another way on
        elif self._forced:
            self._forced.popleft()
        else:
            self._forced.extend(self._closing[1:])
            self._closing = self._budget.closing_again
        if self._phase is _Phase.ANSWER:
            return
        self._text += self._decoder.decode(self._decode([token]))
        if self._phase is _Phase.REASONING:
            self._left -= 1
            self._look_for_close()
        else:
            self._look_for_open()

    def _look_for_close(self) -> None:
        close = self._budget.close
        if close not in self._text:
            self._text = self._text[-len(close) :]
            return
        self._text = ""
        self._phase = _Phase.BEFORE if self._budget.answer_opens else _Phase.ANSWER

    def _look_for_open(self) -> None:
        budget = self._budget
        if budget.answer_opens:
            opens = budget.open in self._text
            answers = budget.answer_opens in self._text
            self._text = self._text[-len(budget.open + budget.answer_opens) :]
        else:  # in the midst of an answer, the marker is only text
            self._text = self._text.lstrip()
            opens = self._text.startswith(budget.open)
            answers = not budget.open.startswith(self._text)
        if opens:
            self._text = ""
            self._phase = _Phase.REASONING
        elif answers:
            self._phase = _Phase.ANSWER
