"""The forms that prompts and per-prompt arguments take in vLLM's Python API."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from typing import Any, NamedTuple, NotRequired, TypedDict

from manylora.chat.conversation import read_scored
from manylora.errors import RequestError
from manylora.frontend.images import ImagePrompt
from manylora.frontend.input_processor import Scored
from manylora.frontend.model_handle import ModelHandle
from manylora.images.source import ImageSource, image_source
from manylora.text.prompts import Prompt, Text, TokenizeOptions


class _PromptExtras(TypedDict, total=False):
    cache_salt: str
    multi_modal_data: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    multi_modal_uuids: Mapping[str, Any] | None
    """Not read, since an image is known by its pixels."""


class TextPrompt(_PromptExtras):
    prompt: str


class TokensPrompt(_PromptExtras):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    token_type_ids: NotRequired[list[int]]


PromptType = str | list[int] | TextPrompt | TokensPrompt
_FIELDS = frozenset(TokensPrompt.__annotations__)


class PromptInput(NamedTuple):
    content: Text
    text: str | None = None
    """What the caller says that the ids spell."""
    second_segment: int | None = None
    cache_salt: str = ""
    images: Sequence[ImageSource] = ()

    def complete(self, prompt: Prompt, cut_left: bool) -> Prompt:
        """Add what the caller gave beside the ids, which may since have been truncated."""
        if self.text is None and self.second_segment is None:
            return prompt
        start = self.second_segment
        if start is not None:
            if cut_left:
                num_dropped = len(self.content) - len(prompt.token_ids)
                start = max(start - num_dropped, 0)
            if start >= len(prompt.token_ids):
                start = None
        return Prompt(prompt.token_ids, self.text, start, images=prompt.images)


def list_prompts(prompts: Any) -> list[Any]:
    """Make a list of prompts from one prompt, or from a sequence or an array of them."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        return [prompts]
    prompts = list(prompts)
    if prompts and isinstance(prompts[0], Integral):  # the token ids of one prompt
        return [prompts]
    return prompts


def read_input(prompt: Any) -> PromptInput:
    if isinstance(prompt, str):
        return PromptInput(prompt)
    if not isinstance(prompt, dict):
        return PromptInput(_ids(prompt))
    if not _FIELDS.issuperset(prompt):
        extra = ", ".join(sorted(prompt.keys() - _FIELDS))
        raise RequestError(
            f"A prompt cannot have {extra}: it takes text, ids and images.", "prompt"
        )

    text = prompt.get("prompt")
    salt = prompt.get("cache_salt") or ""
    images = _images(prompt)
    if prompt.get("prompt_token_ids") is None:
        if not isinstance(text, str):
            message = "A prompt needs text under 'prompt', or ids under 'prompt_token_ids'."
            raise RequestError(message, "prompt")
        return PromptInput(text, cache_salt=salt, images=images)
    token_ids = _ids(prompt["prompt_token_ids"])
    second_segment = None
    if prompt.get("token_type_ids") is not None:
        second_segment = _second_segment(_ids(prompt["token_type_ids"]), len(token_ids))
    return PromptInput(token_ids, text, second_segment, salt, images)


def read_scored_input(item: Any, origin: str) -> Scored:
    """A query or a document: a prompt, or {"content": parts} as in a message."""
    if isinstance(item, dict) and item.keys() == {"content"}:
        return read_scored(item["content"], origin)
    given = read_input(item)
    if given.images:
        message = 'A query or a document takes its images as parts: give {"content": [...]}.'
        raise RequestError(message, "multi_modal_data")
    return given.content


def _images(prompt: Mapping[str, Any]) -> list[ImageSource]:
    data = prompt.get("multi_modal_data") or {}
    if not isinstance(data, Mapping):
        message = 'multi_modal_data must be a dict such as {"image": picture}.'
        raise RequestError(message, "multi_modal_data")
    images = []
    for kind, value in data.items():
        items = value if isinstance(value, list | tuple) else [value]
        if value is None or not items:
            continue
        if kind != "image":
            raise RequestError(
                f"multi_modal_data has {kind!r}, but audio and video are not supported; it takes "
                "only 'image'.",
                "multi_modal_data",
            )
        for index, item in enumerate(items):
            source = image_source(item, f"image {index} of a prompt")
            images.append(source._replace(processor_kwargs=prompt.get("mm_processor_kwargs")))
    return images


def _ids(value: Any) -> list[int]:
    if type(value) is list:
        return value
    if isinstance(value, list | tuple | range):
        return list(value)
    listed = value.tolist() if hasattr(value, "tolist") else None
    if isinstance(listed, list):
        return listed
    raise RequestError(
        f"A prompt must be text, token ids or a dict of them, not {type(value).__name__}.", "prompt"
    )


def _second_segment(types: list[int], length: int) -> int | None:
    """Where a pair's second text starts, or None if there is only one."""
    start = types.count(0)
    if types != [0] * start + [1] * (length - start) or len(types) != length:
        raise RequestError(
            "token_type_ids must be zeros and then ones, one for each token.", "token_type_ids"
        )
    return start if start < length else None


def per_prompt(value: Any, count: int, name: str) -> Sequence[Any]:
    """One item for each prompt, from an argument that is one value or a list."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise RequestError(
            f"There are {count} prompts, but {name} has {len(value)} items; give one, or one each.",
            name,
        )
    return value


async def tokenize_inputs(
    model: ModelHandle, inputs: Sequence[PromptInput], options: TokenizeOptions
) -> list[Prompt]:
    contents = [
        ImagePrompt(each.content, each.images) if each.images else each.content for each in inputs
    ]
    prompts = await model.tokenize(contents, options)
    cut_left = options.truncation_side == "left"
    return [each.complete(prompt, cut_left) for each, prompt in zip(inputs, prompts, strict=True)]


def tokenize_options(given: Mapping[str, Any] | None) -> TokenizeOptions:
    """Read `tokenization_kwargs`, where transformers' `truncation` and `max_length` also work."""
    options = {name: value for name, value in (given or {}).items() if value is not None}
    if options.pop("truncation", False) not in (False, "do_not_truncate"):
        options.setdefault("truncate_prompt_tokens", options.pop("max_length", -1))
    known = [field.name for field in fields(TokenizeOptions)]
    unknown = sorted(options.keys() - known)
    if unknown:
        message = (
            f"tokenization_kwargs cannot have {', '.join(unknown)}; it takes {', '.join(known)}."
        )
        raise RequestError(message, "tokenization_kwargs")
    return TokenizeOptions(**options)
