"""Generated tokens to text, piece by piece, ending at a stop string."""

from collections.abc import Sequence

from manylora.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 6
_MAX_UNFINISHED_TOKENS = 256
"""A run of tokens that each end inside a character is taken for garbage at this length."""


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded behind the tokens that came just
    before it.

    tokenizers' DecodeStream works the same way, but cannot give up the bytes of an unfinished
    character at the end.
    """

    __slots__ = ("_context", "_context_text", "_decode", "_skip_special", "_unread", "_vocabulary")

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool
    ) -> None:
        self._decode = tokenizer.vocabulary.backend.decode
        self._skip_special = skip_special_tokens
        self._unread: list[int] = []
        self._vocabulary = tokenizer.vocabulary
        self._context = [] if self._vocabulary.decodes_alone else list(prompt[-_CONTEXT_TOKENS:])
        self._context_text = self._decode(self._context, skip_special_tokens)
        while "\ufffd" in self._context_text:
            del self._context[0]
            self._context_text = self._decode(self._context, skip_special_tokens)

    def feed(self, token_ids: list[int], final: bool = False) -> str:
        vocabulary = self._vocabulary
        unread = self._unread + token_ids
        if (
            vocabulary.decodes_alone
            and len(unread) == 1
            and unread[0] not in vocabulary.added_tokens
        ):
            # Cached, and shared with logprobs.
            text = vocabulary.token_bytes(unread[0]).decode(errors="replace")
        else:
            text = self._decode(self._context + unread, self._skip_special)
        if not final and text.endswith("\ufffd") and len(unread) < _MAX_UNFINISHED_TOKENS:
            self._unread = unread
            return ""
        self._unread = []
        if vocabulary.decodes_alone:
            return text
        if text == self._context_text:
            return ""
        # A stray byte token garbles the byte tokens before it.
        follows = text.startswith(self._context_text)
        alone = "" if final and follows else self._decode(unread, self._skip_special)
        new = text[len(self._context_text) :] if follows else alone
        if alone.endswith("\ufffd"):
            self._context = []
            self._context_text = ""
        else:
            self._context = unread
            self._context_text = alone
        return new


class StopScanner:
    """Finds the first stop string, and holds back text that may turn out to start one."""

    __slots__ = ("_held", "_inclusive", "_initials", "_stops", "found")

    def __init__(self, stops: Sequence[str], inclusive: bool) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._inclusive = inclusive
        self._held = ""
        self.found: str | None = None

    def feed(self, new: str, *, armed: bool = True, final: bool = False) -> str:
        """The text that is now safe to show.

        While not armed, stop strings pass as ordinary text.
        """
        text = self._held + new
        if self._initials.isdisjoint(text):
            return text
        if armed:
            matches = []
            for stop in self._stops:
                # A match must end in the new text.
                start = text.find(stop, max(len(self._held) - len(stop) + 1, 0))
                if start >= 0:
                    matches.append((start + len(stop), start, stop))
            if matches:
                end, start, self.found = min(matches)
                return text[:end] if self._inclusive else text[:start]
        safe = len(text)
        if not final:
            starts = (at for at in range(len(text)) if self._may_start(text, at))
            safe = next(starts, safe)
        self._held = text[safe:]
        return text[:safe]

    def _may_start(self, text: str, at: int) -> bool:
        if text[at] not in self._initials:
            return False
        tail = text[at:]
        return any(stop.startswith(tail) for stop in self._stops)
