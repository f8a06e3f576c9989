"""Proposes draft tokens by finding where a sequence's last tokens occurred before.

It searches the request itself, and with the method "suffix" earlier answers too. Tokens are
searched as bytes, which keeps the loop in C.
"""

from array import array
from collections import OrderedDict

from manylora.config.engine import Speculation
from manylora.scheduler.drafts.proposals import Proposal, Source, owner_of
from manylora.scheduler.sequence import Sequence

_TOKEN_BYTES = array("I").itemsize
_MAX_HISTORY_BYTES = 2**17
"""Bounds one owner's earlier answers, since they are searched whole at every step."""
_MAX_TOTAL_BYTES = 2**26
"""Bounds all owners' earlier answers together."""
_END_OF_ANSWER = b"\xff" * _TOKEN_BYTES
_END_TOKEN = int.from_bytes(_END_OF_ANSWER)


class LookupProposer:
    def __init__(self, settings: Speculation) -> None:
        self._settings = settings
        self._histories: OrderedDict[tuple, bytes] = OrderedDict()
        self._total_bytes = 0

    def propose(self, sequence: Sequence, most: int) -> Proposal | None:
        """Propose up to `most` tokens that followed the longest match of the sequence's end."""
        source = _without_images(sequence)
        images = sequence.request.images
        own = source[images[-1].stop * _TOKEN_BYTES :] if images else source
        num_matched, offset = self._longest_match(own, source[:-_TOKEN_BYTES])
        history = self._histories.get(owner_of(sequence))
        if history:
            num_in_history, offset_in_history = self._longest_match(own, history)
            if num_in_history > num_matched:
                source = history
                num_matched = num_in_history
                offset = offset_in_history
        if not num_matched:
            return None

        if self._settings.method == "suffix":  # a short match says little about what lies far ahead
            most = min(most, sequence.num_in_flight + int(num_matched * self._settings.factor))
        draft = array("I", source[offset : offset + most * _TOKEN_BYTES]).tolist()
        if _END_TOKEN in draft:
            draft = draft[: draft.index(_END_TOKEN)]
        # Longer matches are right more often, so each power of two is a source of its own.
        length = 1 << (num_matched.bit_length() - 1)
        return Proposal(len(sequence.tokens), draft, Source("lookup", length / (length + 3)))

    def finish(self, sequence: Sequence) -> None:
        """Keep a finished answer, with the end of its prompt, for its owner's later requests."""
        if self._settings.method != "suffix":
            return
        start = max(sequence.num_prompt_tokens - self._settings.longest, 0)
        answer = _without_images(sequence)[start * _TOKEN_BYTES :]
        owner = owner_of(sequence)
        before = self._histories.pop(owner, b"")
        history = (before + answer + _END_OF_ANSWER)[-_MAX_HISTORY_BYTES:]
        self._histories[owner] = history
        self._total_bytes += len(history) - len(before)
        while self._total_bytes > _MAX_TOTAL_BYTES:
            _, oldest = self._histories.popitem(last=False)
            self._total_bytes -= len(oldest)

    def _longest_match(self, own: bytes, source: bytes) -> tuple[int, int]:
        """Return how many of the last tokens of `own` occur in `source`, and the byte after them.

        The length is found by bisection.
        """
        best = (0, 0)
        low = self._settings.shortest
        high = min(self._settings.longest, len(own) // _TOKEN_BYTES)
        length = low  # most steps find nothing, and learn that from one search
        while low <= high:
            offset = _find_tokens(source, own[-length * _TOKEN_BYTES :])
            if offset < 0:
                high = length - 1
            else:
                best = (length, offset + length * _TOKEN_BYTES)
                low = length + 1
            length = (low + high + 1) // 2
        return best


def _without_images(sequence: Sequence) -> bytes:
    """Return the tokens with their images blanked, so that no match or draft runs into one.

    Every image has the same placeholders, which say nothing about what follows.
    """
    tokens = sequence.tokens
    if sequence.request.images:
        tokens = tokens[:]
        for image in sequence.request.images:
            tokens[image.start : image.stop] = array("I", [_END_TOKEN]) * (image.stop - image.start)
    return tokens.tobytes()


def _find_tokens(source: bytes, tokens: bytes) -> int:
    offset = source.find(tokens)
    while offset > 0 and offset % _TOKEN_BYTES:  # these bytes straddle tokens
        offset = source.find(tokens, offset + 1)
    return offset
