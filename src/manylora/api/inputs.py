"""The forms that prompts and per-prompt arguments take in vLLM's Python API."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from typing import Any, NamedTuple, NotRequired, TypedDict

from manylora.errors import RequestError
from manylora.frontend.model_handle import ModelHandle
from manylora.text.prompts import Prompt, Text, TokenizeOptions


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    token_type_ids: NotRequired[list[int]]
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt
_FIELDS = frozenset(TokensPrompt.__annotations__)


class PromptInput(NamedTuple):
    content: Text
    text: str | None = None
    """What the caller says that the ids spell."""
    second_segment: int | None = None
    cache_salt: str = ""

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
        return Prompt(prompt.token_ids, self.text, start)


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
        raise RequestError(f"A prompt cannot have {extra}: only text and ids are served.", "prompt")

    text = prompt.get("prompt")
    salt = prompt.get("cache_salt") or ""
    if prompt.get("prompt_token_ids") is None:
        if not isinstance(text, str):
            message = "A prompt needs text under 'prompt', or ids under 'prompt_token_ids'."
            raise RequestError(message, "prompt")
        return PromptInput(text, cache_salt=salt)
    token_ids = _ids(prompt["prompt_token_ids"])
    second_segment = None
    if prompt.get("token_type_ids") is not None:
        second_segment = _second_segment(_ids(prompt["token_type_ids"]), len(token_ids))
    return PromptInput(token_ids, text, second_segment, salt)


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
    prompts = await model.tokenize([each.content for each in inputs], options)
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
