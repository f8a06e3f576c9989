"""Turns `thinking_token_budget` into the markers and tokens with which the engine enforces it."""

from collections.abc import Sequence

from manylora.chat.replies import formats
from manylora.chat.replies.parser import ReplyFormat
from manylora.errors import RequestError
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.params import SamplingParams
from manylora.protocol import ThinkingBudget
from manylora.text.prompts import need_tokenizer
from manylora.text.tokenizer import Tokenizer

_PARAM = "thinking_token_budget"


def has_budget(params: object) -> bool:
    return isinstance(params, SamplingParams) and params.thinking_token_budget not in (None, -1)


def budget_for(
    model: ModelHandle, params: SamplingParams, prompt: Sequence[int]
) -> ThinkingBudget | None:
    """The budget for one prompt, or None if the model has no reasoning to limit."""
    params.check()
    assert params.thinking_token_budget is not None
    tokenizer = need_tokenizer(model.text, _PARAM, _PARAM)
    reply = params.reply_format or _format_after(model, prompt)
    if reply is None:
        return None
    reasoning = reply.reasoning
    closing = reasoning.close + reasoning.next_part_opens
    closing_and_answer = closing + reasoning.answer_opens
    if reply.calls is None:  # otherwise the model chooses between a call and an answer
        closing = closing_and_answer
    closing_ids, closing_and_answer_ids = tokenizer.encode([closing, closing_and_answer])
    model.check_token_ids(closing_and_answer_ids, _PARAM)
    return ThinkingBudget(
        tokens=params.thinking_token_budget,
        open=reasoning.open,
        close=reasoning.close,
        answer_opens=reasoning.answer_opens,
        opened=reply.opened,
        closing=tuple(closing_ids),
        closing_again=tuple(closing_and_answer_ids),
    )


def _format_after(model: ModelHandle, prompt: Sequence[int]) -> ReplyFormat | None:
    """The format of the reply to a prompt that came without its messages."""
    parser = model.args.reasoning_parser or "auto"
    if parser == formats.NO_PARSER:
        raise RequestError(
            f"{_PARAM} needs a format of reasoning, but --reasoning-parser is none. Leave out one "
            "of them.",
            _PARAM,
        )
    shown = formats.shown_reasoning(model.tokenizer.chat_template or "")
    named = formats.named_reasoning(parser)
    reasoning = named or shown
    if model.text.own_templates:  # the flag describes the base's template
        reasoning = shown or named
    if reasoning is None:
        return None
    model.check_token_ids(prompt, "prompt")
    opened = _ends_in_reasoning(model.tokenizer, prompt, reasoning)
    return ReplyFormat(reasoning=reasoning, opened=opened)


def _ends_in_reasoning(
    tokenizer: Tokenizer, prompt: Sequence[int], reasoning: formats.ReasoningFormat
) -> bool:
    """Whether the prompt ends within reasoning.

    Only the text after the last special token counts, since earlier messages may quote markers.
    """
    start = len(prompt)
    while start and prompt[start - 1] not in tokenizer.vocabulary.special_ids:
        start -= 1
    # That token may itself be a part of the marker.
    before = tokenizer.decode(prompt[max(start - len(reasoning.open), 0) : start])
    text = before[-len(reasoning.open) :] + tokenizer.decode(prompt[start:])
    return text.rfind(reasoning.open) > text.rfind(reasoning.close)
