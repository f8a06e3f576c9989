"""Texts and pairs of texts to token ids, with special tokens and truncation."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from manylora.errors import ContextLengthError, RequestError
from manylora.protocol import PromptImage
from manylora.text.profile import TextProfile
from manylora.text.tokenizer import Frame, Tokenizer
from manylora.text.unicode import check_unicode

Text = str | list[int]

_FEWEST_PROBED = 2**14
"""A very long text is refused by its start, which has at least this many characters."""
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
    images: Sequence[PromptImage] = ()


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
    mm_processor_kwargs: Mapping[str, Any] | None = None
    """Settings of the image processor, for this call."""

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
            value = getattr(self, name)
            if not isinstance(value, int) or value < 0:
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


class _Defaults(NamedTuple):
    """How a model's texts are encoded where a request does not say."""

    add_special_tokens: bool
    lower_case: bool
    cuts_left: bool
    instruction: str
    output_tokens: int
    """The room that a prompt must leave for its output."""


_GENERATION_DEFAULTS = _Defaults(
    add_special_tokens=True, lower_case=False, cuts_left=True, instruction="", output_tokens=1
)


def _pooling_defaults(profile: TextProfile) -> _Defaults:
    tokenizer = profile.tokenizer
    return _Defaults(
        add_special_tokens=profile.sentences.add_special_tokens,
        lower_case=profile.lower_case,
        cuts_left=tokenizer is not None and tokenizer.hf.truncation_side == "left",
        instruction=profile.default_prompt,
        output_tokens=0,
    )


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
        """`must_fit` says that the prompts are to be run, and not only counted."""
        defaults = _GENERATION_DEFAULTS if generates else _pooling_defaults(profile)
        self._profile = profile
        self.options = options
        self._max_length = max_length
        self._max_characters = max(2**20, 32 * max_length)  # bounds the time spent tokenizing
        self._lowers = defaults.lower_case
        self._framed = defaults.add_special_tokens
        if options.add_special_tokens is not None:
            self._framed = options.add_special_tokens
        self.cuts_left = defaults.cuts_left
        if options.truncation_side:
            self.cuts_left = options.truncation_side == "left"

        self._keep = options.truncate_prompt_tokens
        if self._keep == -1:
            self._keep = max_length - defaults.output_tokens
        elif self._keep and self._keep > max_length:
            raise RequestError(
                f"truncate_prompt_tokens is {self._keep}, but the model takes {max_length} "
                "tokens; use -1 for that.",
                "truncate_prompt_tokens",
            )

        name = options.prompt_name
        self.instruction = defaults.instruction
        if name is not None:
            if name not in profile.prompts:
                known = ", ".join(profile.prompts) or "none"
                message = f"The model has no prompt named {name!r}; it has: {known}."
                raise RequestError(message, "prompt_name")
            self.instruction = profile.prompts[name]
        length = profile.sentences.lengths.get(name or "")
        if length:
            self._keep = min(self._keep or max_length, length)
        is_cut = self._keep or options.max_tokens_per_query or options.max_tokens_per_doc
        self._most_tokens = max_length if must_fit and not is_cut else None

    @property
    def cuts_text(self) -> bool:
        """Whether inputs may be cut, and not by a side that the request chose."""
        return bool(self._keep) and not self.options.truncation_side

    def rendered(self, texts: Sequence[str], outlines: Sequence[str] = ()) -> list[Prompt]:
        """Encode rendered chats, which hold their instruction already.

        One that is cut keeps the end that two `outlines` share, unless it has an image: so does
        sentence-transformers.
        """
        suffix = self._shared_suffix(outlines) if outlines else []
        processor = self._profile.images.processor
        prompts = []
        for text, token_ids in zip(texts, self._encode(texts, ""), strict=True):
            frame = self._rendered_frame(text)
            prompt = self._single(token_ids, frame, text, 0)
            end = len(prompt.token_ids) - len(frame.after)
            has_image = processor is not None and processor.image_token in text
            if suffix and not has_image and len(prompt.token_ids) < len(token_ids) + frame.size:
                kept = suffix[-end:]
                prompt.token_ids[end - len(kept) : end] = kept
            prompts.append(prompt)
        return prompts

    def singles(self, items: Sequence[Text]) -> list[Prompt]:
        # Where inputs become messages, a text that comes here is a whole prompt already.
        instruction = "" if self._profile.sentences.messages else self.instruction
        encoded = self._encode(items, instruction)
        frame = self._single_frame()
        length = 0
        if instruction and self._profile.tokenizer:
            length = len(self._encode([""], instruction)[0]) + len(frame.before)
        return [
            self._single(token_ids, frame, item, length)
            if isinstance(item, str)
            else Prompt(self._cut(token_ids))
            for item, token_ids in zip(items, encoded, strict=True)
        ]

    def pairs(self, queries: Sequence[Text], documents: Sequence[Text]) -> list[Prompt]:
        frame = _PLAIN_PAIR
        tokenizer = self._profile.tokenizer
        if tokenizer:
            frame = tokenizer.pair_frame
            if not self._framed:
                frame = _NO_FRAME if frame.second_segment is None else _PLAIN_PAIR
        firsts = self._encode(queries, self.instruction)
        seconds = self._encode(documents, "")
        return [
            self._pair(first, second, frame) for first, second in zip(firsts, seconds, strict=True)
        ]

    def shorten(self, items: Sequence[Text], most: int) -> list[Text]:
        """The leading `most` tokens of each item, as text where it was text."""
        if not most:
            return list(items)
        tokenizer = self._profile.tokenizer
        shortened: list[Text] = []
        for item, token_ids in zip(items, self._encode(items, ""), strict=True):
            if len(token_ids) <= most:
                shortened.append(item)
            elif tokenizer and isinstance(item, str):
                shortened.append(tokenizer.decode(token_ids[:most]))
            else:
                shortened.append(token_ids[:most])
        return shortened

    def _single_frame(self) -> Frame:
        if self._profile.tokenizer and self._framed:
            return self._profile.tokenizer.single_frame
        return _NO_FRAME

    def _rendered_frame(self, text: str) -> Frame:
        bos = need_tokenizer(self._profile, "A chat").hf.bos_token
        if self.options.add_special_tokens is None and bos and text.startswith(bos):
            return _NO_FRAME
        return self._single_frame()

    def _shared_suffix(self, outlines: Sequence[str]) -> list[int]:
        first, second = self._encode(outlines, "")
        matches = map(operator.eq, reversed(first), reversed(second))
        num_shared = sum(takewhile(bool, matches))
        if num_shared >= min(len(first), len(second)):
            return []
        return first[len(first) - num_shared :]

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
        if not most:
            return
        start = max(8 * most, _FEWEST_PROBED)
        if len(text) <= 2 * start:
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
            if self.cuts_left:
                text = text[-self._max_characters :]
            else:
                text = text[: self._max_characters]
        check_unicode(text, "prompt")
        if self._lowers:
            return need_tokenizer(self._profile, "Text").vocabulary.lower(text)
        return text

    def _cut(self, token_ids: list[int], reserved: int = 0) -> list[int]:
        if not self._keep or len(token_ids) + reserved <= self._keep:
            return token_ids
        room = self._room(reserved)
        return token_ids[-room:] if self.cuts_left else token_ids[:room]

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
        if not self.options.truncation_side:
            token_ids = self._cut(token_ids, frame.size)
        framed = frame.before + token_ids + frame.after
        kept = self._cut(framed)
        dropped = len(framed) - len(kept) if self.cuts_left else 0
        return Prompt(kept, text, None, min(max(prompt_length - dropped, 0), len(kept)))

    def _pair(self, first: list[int], second: list[int], frame: Frame) -> Prompt:
        first = first[: self.options.max_tokens_per_query or None]
        second = second[: self.options.max_tokens_per_doc or None]
        length = len(first) + len(second) + frame.size
        if self._keep and not self.options.truncation_side and length > self._keep:
            room = self._room(frame.size)
            first_length, second_length = _longest_first(len(first), len(second), room)
            if self.cuts_left:
                first = first[len(first) - first_length :]
                second = second[len(second) - second_length :]
            else:
                first = first[:first_length]
                second = second[:second_length]
        framed = frame.before + first + frame.between + second + frame.after
        kept = self._cut(framed)
        if frame.second_segment is None:
            return Prompt(kept)
        start = frame.second_segment + len(first)
        if self.cuts_left:
            start -= len(framed) - len(kept)
        if start >= len(kept):
            return Prompt(kept)
        return Prompt(kept, second_segment=max(start, 0))


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that tokenizers keeps: the shorter whole if it fits in half, else half each."""
    shorter = min(first, second, room // 2)
    if first > second:
        return room - shorter, shorter
    return shorter, room - shorter
