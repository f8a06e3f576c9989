"""Texts and pairs of texts to token ids, with special tokens and truncation."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from manylora.errors import ContextLengthError, RequestError
from manylora.text.profile import TextProfile
from manylora.text.tokenizer import Frame, Tokenizer

Text = str | list[int]

_FEWEST_PROBED = 2**14
_CUT_TOKENS = 256
"""A word that is cut off may have this many more tokens than the whole of it."""
_NO_FRAME = Frame([], [], [])
_PLAIN_PAIR = Frame([], [], [], second_segment=0)


class Prompt(NamedTuple):
    token_ids: list[int]
    text: str | None = None
    second_segment: int | None = None
    prompt_length: int = 0
    """How many leading tokens are a sentence-transformers prompt."""
    template: str | None = None
    """The chat template that wrote the prompt, if one did."""


@dataclass(frozen=True, kw_only=True)
class TokenizeOptions:
    add_special_tokens: bool | None = None
    """None: yes for text, no for a rendered chat."""
    truncate_prompt_tokens: int | None = None
    """Keep this many tokens. -1: as many as the model takes."""
    truncation_side: str | None = None
    """Cut the finished tokens on the left or the right.

    None: cut the text and keep the special tokens.
    """
    prompt_name: str | None = None
    """One of a sentence-transformers model's prompts."""
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0

    def __post_init__(self) -> None:
        keep = self.truncate_prompt_tokens
        if keep is not None and (not isinstance(keep, int) or (keep < 1 and keep != -1)):
            raise RequestError(
                f"truncate_prompt_tokens is {keep!r}; use -1, or 1 or more.",
                "truncate_prompt_tokens",
            )
        if self.truncation_side not in (None, "left", "right"):
            raise RequestError(
                f"truncation_side is {self.truncation_side!r}; use left or right.",
                "truncation_side",
            )
        for name in ("max_tokens_per_query", "max_tokens_per_doc"):
            if not isinstance(value := getattr(self, name), int) or value < 0:
                raise RequestError(
                    f"{name} is {value!r}; use 0 for no limit, or a number of tokens.", name
                )


def too_long(count: object, most: int, room: str = "") -> ContextLengthError:
    # LiteLLM and LangChain know an overflow by these words.
    return ContextLengthError(
        f"This model's maximum context length is {most} tokens{room}, "
        f"and the prompt is too long: it has {count} tokens. "
        "Shorten it, or set truncate_prompt_tokens (-1 keeps as much as fits).",
        "prompt",
    )


def need_tokenizer(profile: TextProfile, purpose: str, param: str | None = None) -> Tokenizer:
    if profile.tokenizer is None:
        raise RequestError(
            f"{purpose} needs a tokenizer, but the engine was started with skip_tokenizer_init.",
            param,
        )
    return profile.tokenizer


class PromptEncoder:
    """One call's options, applied to one model's texts.

    Token ids pass through, and are only ever cut.
    """

    def __init__(
        self,
        profile: TextProfile,
        options: TokenizeOptions,
        max_length: int,
        generates: bool,
        must_fit: bool = False,
    ) -> None:
        """`must_fit`: they are to be run, and not only counted."""
        self._profile = profile
        self._options = options
        framed = options.add_special_tokens
        self._framed = (
            (generates or profile.sentences.add_special_tokens) if framed is None else framed
        )
        self._lowers = profile.lower_case and not generates
        usual = generates or (
            profile.tokenizer is not None and profile.tokenizer.hf.truncation_side == "left"
        )
        self._cuts_left = options.truncation_side == "left" if options.truncation_side else usual
        self._max_length = max_length
        self._max_characters = max(2**20, 32 * max_length)
        self._keep = options.truncate_prompt_tokens
        if self._keep == -1:
            self._keep = max_length - generates
        elif self._keep and self._keep > max_length:
            raise RequestError(
                f"truncate_prompt_tokens is {self._keep}, but the model takes {max_length} "
                "tokens; use -1 for that.",
                "truncate_prompt_tokens",
            )
        name = options.prompt_name
        if name is not None and name not in profile.prompts:
            known = ", ".join(profile.prompts) or "none"
            raise RequestError(
                f"The model has no prompt named {name!r}; it has: {known}.", "prompt_name"
            )
        self.instruction = (
            profile.prompts[name]
            if name is not None
            else ""
            if generates
            else profile.default_prompt
        )
        if length := profile.sentences.lengths.get(name or ""):
            self._keep = min(self._keep or max_length, length)
        is_cut = self._keep or options.max_tokens_per_query or options.max_tokens_per_doc
        self._most_tokens = max_length if must_fit and not is_cut else None

    @property
    def cuts_text(self) -> bool:
        """Inputs may be cut, and not by a side that the request chose."""
        return bool(self._keep) and not self._options.truncation_side

    def rendered(self, texts: Sequence[str], outlines: Sequence[str] = ()) -> list[Prompt]:
        """Chats that hold their instruction already.

        One that is cut keeps the end that two `outlines` share.
        """
        suffix: list[int] = []
        if outlines:
            first, second = self._encode(outlines, "")
            shared = sum(takewhile(bool, map(operator.eq, reversed(first), reversed(second))))
            suffix = first[len(first) - shared :] if shared < min(len(first), len(second)) else []
        frame = (
            self._profile.tokenizer.single_frame
            if self._profile.tokenizer and self._framed
            else _NO_FRAME
        )
        prompts = []
        for text, token_ids in zip(texts, self._encode(texts, ""), strict=True):
            prompt = self._single(token_ids, frame, text, 0)
            if suffix and not frame.after and len(prompt.token_ids) < len(token_ids):
                kept = suffix[-len(prompt.token_ids) :]
                prompt.token_ids[-len(kept) :] = kept
            prompts.append(prompt)
        return prompts

    def singles(self, items: Sequence[Text]) -> list[Prompt]:
        encoded = self._encode(items, self.instruction)
        frame, length = _NO_FRAME, 0
        if self._profile.tokenizer and self._framed:
            frame = self._profile.tokenizer.single_frame
        if self.instruction and self._profile.tokenizer:
            length = len(self._encode([""], self.instruction)[0]) + len(frame.before)
        return [
            self._single(token_ids, frame, item, length)
            if isinstance(item, str)
            else Prompt(self._cut(token_ids))
            for item, token_ids in zip(items, encoded, strict=True)
        ]

    def pairs(self, queries: Sequence[Text], documents: Sequence[Text]) -> list[Prompt]:
        frame = _PLAIN_PAIR
        if tokenizer := self._profile.tokenizer:
            frame = tokenizer.pair_frame
            if not self._framed:
                frame = _NO_FRAME if frame.second_segment is None else _PLAIN_PAIR
        firsts, seconds = self._encode(queries, self.instruction), self._encode(documents, "")
        return [
            self._pair(first, second, frame) for first, second in zip(firsts, seconds, strict=True)
        ]

    def shorten(self, items: Sequence[Text], most: int) -> list[Text]:
        """The leading `most` tokens of each item, as text where it was text."""
        if not most:
            return list(items)
        decode = self._profile.tokenizer.decode if self._profile.tokenizer else None
        return [
            item
            if len(ids) <= most
            else decode(ids[:most])
            if decode and isinstance(item, str)
            else ids[:most]
            for item, ids in zip(items, self._encode(items, ""), strict=True)
        ]

    def _encode(self, items: Sequence[Text], instruction: str) -> list[list[int]]:
        texts = list(dict.fromkeys(item for item in items if isinstance(item, str)))
        if not texts:
            return list(items)  # type: ignore[arg-type]
        tokenizer = need_tokenizer(self._profile, "A text prompt", "prompt")
        prepared = [self._prepare(instruction + text) for text in texts]
        self._check_start(max(prepared, key=len), tokenizer)
        encoded = tokenizer.encode(prepared)
        by_text = dict(zip(texts, encoded, strict=True))
        return [by_text[item] if isinstance(item, str) else item for item in items]

    def _check_start(self, text: str, tokenizer: Tokenizer) -> None:
        """Refuse a text whose start alone is too long, without tokenizing the rest."""
        most = self._most_tokens
        if not most or len(text) <= 2 * (start := max(8 * most, _FEWEST_PROBED)):
            return
        count = len(tokenizer.encode([text[:start]])[0]) - _CUT_TOKENS
        if count > most:
            raise too_long(f"over {count}", most)

    def _prepare(self, text: str) -> str:
        if len(text) > self._max_characters:
            if not self._keep:
                raise ContextLengthError(
                    f"This model's maximum context length is {self._max_length} tokens, and the "
                    f"prompt is too long: it has {len(text):,} characters. "
                    "Shorten it, or set truncate_prompt_tokens.",
                    "prompt",
                )
            text = (
                text[-self._max_characters :] if self._cuts_left else text[: self._max_characters]
            )
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError:
                raise RequestError(
                    "A text holds half of a surrogate pair; send valid Unicode.", "prompt"
                ) from None
        return (
            need_tokenizer(self._profile, "Text").vocabulary.lower(text) if self._lowers else text
        )

    def _cut(self, token_ids: list[int], reserved: int = 0) -> list[int]:
        if not self._keep or len(token_ids) + reserved <= self._keep:
            return token_ids
        room = self._room(reserved)
        return token_ids[-room:] if self._cuts_left else token_ids[:room]

    def _room(self, reserved: int) -> int:
        assert self._keep
        if self._keep <= reserved:
            raise RequestError(
                f"truncate_prompt_tokens is {self._keep}, which leaves no room beside {reserved} "
                "special tokens.",
                "truncate_prompt_tokens",
            )
        return self._keep - reserved

    def _single(self, token_ids: list[int], frame: Frame, text: str, prompt_length: int) -> Prompt:
        if not self._options.truncation_side:
            token_ids = self._cut(token_ids, frame.size)
        framed = frame.before + token_ids + frame.after
        kept = self._cut(framed)
        dropped = len(framed) - len(kept) if self._cuts_left else 0
        return Prompt(kept, text, None, min(max(prompt_length - dropped, 0), len(kept)))

    def _pair(self, first: list[int], second: list[int], frame: Frame) -> Prompt:
        first = first[: self._options.max_tokens_per_query or None]
        second = second[: self._options.max_tokens_per_doc or None]
        if (
            self._keep
            and not self._options.truncation_side
            and len(first) + len(second) + frame.size > self._keep
        ):
            first_length, second_length = _longest_first(
                len(first), len(second), self._room(frame.size)
            )
            if self._cuts_left:
                first, second = (
                    first[len(first) - first_length :],
                    second[len(second) - second_length :],
                )
            else:
                first, second = first[:first_length], second[:second_length]
        framed = frame.before + first + frame.between + second + frame.after
        kept = self._cut(framed)
        if frame.second_segment is None:
            return Prompt(kept)
        start = (
            frame.second_segment + len(first) - (len(framed) - len(kept) if self._cuts_left else 0)
        )
        return Prompt(kept, None, max(start, 0) if start < len(kept) else None)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that tokenizers keeps: the shorter text whole if it fits in half, else half each."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
