"""Tells a marker that is the model's control token from the same text in ordinary tokens."""

from collections import deque
from collections.abc import Iterable

from manylora.text.tokenizer import Tokenizer

BREAK = "\ufdd0"
"""One of Unicode's noncharacters, which are reserved for use within a program."""


class SpelledMarkers:
    """Breaks each marker that ordinary tokens spell, so that no parser takes it for the token.

    Text may lag behind its tokens, so the two are matched by the markers' order.
    """

    def __init__(self, tokenizer: Tokenizer, marker: str, token: int) -> None:
        self._tokenizer = tokenizer
        self._marker = marker
        self._token = token
        self._is_spelled: deque[bool] = deque()
        """For each marker that the tokens have and the text has not yet shown."""
        self._token_tail = ""
        self._text_tail = ""

    def broken(self, text: str, token_ids: Iterable[int]) -> str:
        """The next text, with BREAK before the last character of each such marker."""
        keep = 1 - len(self._marker)
        for token in token_ids:
            spelled = self._token_tail + self._tokenizer.token_text(token)
            self._is_spelled += [token != self._token] * spelled.count(self._marker)
            self._token_tail = spelled[keep:]

        whole = self._text_tail + text
        first, *others = whole.split(self._marker)
        parts = [first]
        for following in others:
            is_spelled = self._is_spelled.popleft() if self._is_spelled else True
            parts += [self._marker[:-1], BREAK if is_spelled else "", self._marker[-1], following]
        result = "".join(parts)[len(self._text_tail) :]
        self._text_tail = whole[keep:]
        return result
