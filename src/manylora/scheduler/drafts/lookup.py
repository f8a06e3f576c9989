"""Guessing a sequence's next tokens from where its last ones occurred before."""

from array import array
from collections import OrderedDict

from manylora.config.engine import Speculation
from manylora.scheduler.sequence import Sequence

_TOKEN = array("I").itemsize
_BYTES_EACH, _BYTES_IN_ALL = 2**17, 2**26
"""Of earlier answers. A history is searched whole at every step."""
_END_OF_ANSWER = b"\xff" * _TOKEN


class Drafter:
    def __init__(self, settings: Speculation) -> None:
        self._settings = settings
        self._histories: OrderedDict[tuple, bytes] = OrderedDict()
        self._bytes = 0

    def draft(self, sequence: Sequence, most: int) -> list[int]:
        """What followed the longest earlier occurrence of the sequence's end."""
        own = sequence.tokens.tobytes()
        text, (matched, stop) = own, self._match(own, own[:-_TOKEN])
        if (history := self._histories.get(_owner(sequence))) and (
            other := self._match(own, history)
        )[0] > matched:
            text, (matched, stop) = history, other
        if self._settings.method == "suffix":  # a short match says little about what lies far ahead
            most = min(most, int(matched * self._settings.factor))
        guesses = array("I", text[stop : stop + most * _TOKEN] if matched else b"").tolist()
        end = int.from_bytes(_END_OF_ANSWER)
        return guesses[: guesses.index(end)] if end in guesses else guesses

    def remember(self, sequence: Sequence) -> None:
        """Keep a finished answer, after the end of its prompt, for later requests of the same
        owner.
        """
        if self._settings.method != "suffix":
            return
        answer = sequence.tokens[
            max(sequence.prompt_length - self._settings.longest, 0) :
        ].tobytes()
        before = self._histories.pop(owner := _owner(sequence), b"")
        self._histories[owner] = history = (before + answer + _END_OF_ANSWER)[-_BYTES_EACH:]
        self._bytes += len(history) - len(before)
        while self._bytes > _BYTES_IN_ALL:
            self._bytes -= len(self._histories.popitem(last=False)[1])

    def _match(self, own: bytes, text: bytes) -> tuple[int, int]:
        """How many of the last tokens of `own` occur in the text, and the byte at which they stop
        there.
        """
        best, low, high = (
            (0, 0),
            self._settings.shortest,
            min(self._settings.longest, len(own) // _TOKEN),
        )
        length = low  # most steps find nothing, and learn that from one search
        while low <= high:
            if (at := _find(text, own[-length * _TOKEN :])) < 0:
                high = length - 1
            else:
                best, low = (length, at + length * _TOKEN), length + 1
            length = (low + high + 1) // 2
        return best


def _owner(sequence: Sequence) -> tuple:
    return sequence.digest, sequence.request.tenant, sequence.request.cache_salt


def _find(text: bytes, tokens: bytes) -> int:
    at = text.find(tokens)
    while at > 0 and at % _TOKEN:  # these bytes straddle tokens
        at = text.find(tokens, at + 1)
    return at
