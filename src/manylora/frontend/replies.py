"""Which formats a target's replies are in, and the sampling that keeps a reply to them."""

from collections.abc import Collection
from dataclasses import replace

from manylora.chat.replies import formats
from manylora.chat.replies.constraints import ReplyGrammar
from manylora.chat.replies.parser import ReplyFormat
from manylora.frontend.params import SamplingParams, StructuredOutputsParams
from manylora.frontend.target import Target
from manylora.text.grammar import as_rule, compile_source

_TAIL_TOKENS = 32


class _WholeReply(StructuredOutputsParams):
    """A grammar that already has room for the reasoning."""


def is_configured_for(target: Target, template: str) -> bool:
    """The flags describe the base's template. Any other speaks for itself first."""
    return not target.text.own_templates and template == (target.tokenizer.chat_template or "")


def reasoning_format(target: Target, template: str) -> formats.ReasoningFormat | None:
    shown = formats.shown_reasoning(template)
    named = formats.named_reasoning(target.args.reasoning_parser or "auto")
    return (named or shown) if is_configured_for(target, template) else (shown or named)


def prompt_tail(target: Target, token_ids: list[int]) -> str:
    return target.tokenizer.decode(token_ids[-_TAIL_TOKENS:]).rstrip()


def constrain(
    target: Target,
    params: SamplingParams,
    format: ReplyFormat,
    *,
    reasons: bool,
    calls: bool = False,
    forced: bool = False,
    strict: Collection[str] = (),
) -> SamplingParams:
    """Put the request's own constraint, if it has one, into the grammar of a whole reply. This blocks."""
    tokenizer, answer = target.tokenizer, None
    if structured := params.structured_outputs or params.guided_decoding:
        spacing = structured.disable_any_whitespace, structured.whitespace_pattern
        answer = as_rule(compile_source(tokenizer, *structured.constraint(), *spacing))
    grammar = ReplyGrammar(tokenizer.vocabulary, format)
    source = grammar.write(answer=answer, calls=calls, forced=forced, strict=strict, reasons=reasons)
    return replace(params, structured_outputs=_WholeReply(grammar=source), guided_decoding=None)


def waits_for_reasoning(target: Target, params: object) -> bool:
    """Whether `after_reasoning` has to change these parameters."""
    if not (target.args.reasoning_parser and isinstance(params, SamplingParams)):
        return False
    structured = params.structured_outputs or params.guided_decoding
    return isinstance(structured, StructuredOutputsParams) and not isinstance(structured, _WholeReply)


def reasoning_state(target: Target, token_ids: list[int]) -> str:
    """The marker that a prompt ends with, if it opens or closes the reasoning."""
    reasoning = reasoning_format(target, target.tokenizer.chat_template or "")
    tail = prompt_tail(target, token_ids)
    return next(filter(tail.endswith, reasoning[:2]), "") if reasoning else ""


def after_reasoning(target: Target, params: SamplingParams, state: str) -> SamplingParams:
    """For a prompt that came without its messages."""
    reasoning = reasoning_format(target, target.tokenizer.chat_template or "")
    if reasoning is None or state == reasoning.close:
        return params
    return constrain(target, params, ReplyFormat(reasoning=reasoning, opened=state == reasoning.open), reasons=True)
