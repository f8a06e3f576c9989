"""Which formats a model's replies are in, and the sampling that keeps a reply to them."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from manylora.chat.replies import formats
from manylora.chat.replies.constraints import ReplyGrammar
from manylora.chat.replies.parser import ReplyFormat
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.params import SamplingParams, StructuredOutputsParams
from manylora.text.grammar import as_rule, compile_source
from manylora.text.prompts import Prompt

_TAIL_TOKENS = 32
"""Enough of a prompt's end to hold any marker of reasoning."""


class ReasoningState(NamedTuple):
    """How the reply to a prompt may reason."""

    format: formats.ReasoningFormat
    opened: bool


def is_configured_for(model: ModelHandle, template: str) -> bool:
    """Whether this is the base's template, which is the one that the parser flags describe."""
    return not model.text.own_templates and template == (model.tokenizer.chat_template or "")


def reasoning_format(model: ModelHandle, template: str) -> formats.ReasoningFormat | None:
    shown = formats.shown_reasoning(template)
    named = formats.named_reasoning(model.args.reasoning_parser or "auto")
    if is_configured_for(model, template):
        return named or shown
    return shown or named


def prompt_tail(model: ModelHandle, token_ids: list[int]) -> str:
    return model.tokenizer.decode(token_ids[-_TAIL_TOKENS:]).rstrip()


def constrain(
    model: ModelHandle,
    params: SamplingParams,
    format: ReplyFormat,
    *,
    reasons: bool,
    calls: bool = False,
    forced: bool = False,
    strict: Collection[str] = (),
) -> SamplingParams:
    """Put the request's own constraint, if it has one, into the grammar of a whole reply.

    This blocks, so call it on a thread.
    """
    tokenizer = model.tokenizer
    answer = None
    structured = params.structured
    if structured:
        spacing = structured.disable_any_whitespace, structured.whitespace_pattern
        answer = as_rule(compile_source(tokenizer, *structured.constraint(), *spacing))
    grammar = ReplyGrammar(tokenizer.vocabulary, format)
    source = grammar.write(
        answer=answer, calls=calls, forced=forced, strict=strict, reasons=reasons
    )
    return replace(
        params, structured_outputs=StructuredOutputsParams(grammar=source), guided_decoding=None
    )


def reasoning_state(model: ModelHandle, params: object, prompt: Prompt) -> ReasoningState | None:
    """The reasoning that a request's constraint has to wait for, if any."""
    # A prepared chat has its grammar.
    if not isinstance(params, SamplingParams) or params.reply_format:
        return None
    parser = model.args.reasoning_parser
    structured = params.structured
    if parser == formats.NO_PARSER or not isinstance(structured, StructuredOutputsParams):
        return None
    tokenizer = model.text.tokenizer
    if tokenizer is None:
        return None
    format = reasoning_format(model, prompt.template or tokenizer.chat_template or "")
    if not format:
        return None
    model.check_token_ids(prompt.token_ids, "prompt")
    tail = prompt_tail(model, prompt.token_ids)
    opened = tail.endswith(format.open)
    # Plain text is no turn of a chat, so nothing suggests that reasoning comes next.
    expects_reasoning = opened or prompt.template or parser
    if not expects_reasoning or tail.endswith(format.close):
        return None
    return ReasoningState(format, opened)


def after_reasoning(
    model: ModelHandle, params: SamplingParams, state: ReasoningState
) -> SamplingParams:
    format = ReplyFormat(reasoning=state.format, opened=state.opened)
    return constrain(model, params, format, reasons=True)
