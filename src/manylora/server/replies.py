"""The one chat path: from a request to its prompt, its sampling, and the format that its reply is read in."""

import logging
from dataclasses import replace
from typing import NamedTuple

from fastapi import Request

from manylora.chat.replies import formats
from manylora.chat.replies.parser import Piece, ReplyFormat, ReplyParser
from manylora.errors import RequestError
from manylora.frontend.params import SamplingParams
from manylora.frontend.replies import constrain, is_configured_for, prompt_tail, reasoning_format
from manylora.frontend.target import Target
from manylora.server.generation import sampling_params
from manylora.server.inputs import tokenize_chat
from manylora.server.schemas import AllowedTools, ChatRequest, Function, Object, Tool
from manylora.server.service import service_of
from manylora.text.chat import choose_template, text_of
from manylora.text.prompts import Prompt

logger = logging.getLogger(__name__)


class Turn(NamedTuple):
    prompt: Prompt
    params: SamplingParams
    format: ReplyFormat | None
    """None: the whole reply is content."""
    template: str
    hidden: frozenset[int] = frozenset()
    """Special tokens that are decoded only because the format's markers must be."""


class ReplyReader:
    """Reads one choice."""

    def __init__(self, target: Target, turn: Turn, include_reasoning: bool) -> None:
        self._target, self._hidden, self._include_reasoning = target, turn.hidden, include_reasoning
        self._parser = ReplyParser(turn.format) if turn.format else None
        self.reasoning: list[str] = []
        self.calls = 0

    def read(self, text: str, token_ids: list[int], final: bool) -> list[Piece]:
        if self._parser is None:
            return [Piece("content", text)] if text else []
        for token in self._hidden.intersection(token_ids):
            text = text.replace(self._target.tokenizer.token_text(token), "")
        pieces = self._parser.feed(text, final)
        self.reasoning += [piece.text for piece in pieces if piece.kind == "reasoning"]
        self.calls = self._parser.calls
        return pieces if self._include_reasoning else [piece for piece in pieces if piece.kind != "reasoning"]


def hint_at_reasoning(base: Target) -> None:
    template = (base.generates and base.text.tokenizer and base.text.tokenizer.chat_template) or ""
    if not base.args.reasoning_parser and formats.shown_reasoning(template) not in (None, formats.HARMONY):
        logger.info("The chat template reasons. That stays in `content`; --reasoning-parser auto moves it out.")


async def tokenize_turn(request: Request, target: Target, body: ChatRequest) -> Prompt:
    [prompt] = await tokenize_chat(request, target, body, body.messages, **_effort_variables(body.reasoning_effort))
    return prompt


async def prepare_turn(request: Request, target: Target, body: ChatRequest, wants_reasoning: bool = False) -> Turn:
    """`wants_reasoning`: the request itself asks for it apart from the answer."""
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs=true.", "top_logprobs")
    params = sampling_params(
        body,
        target,
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    prompt = await tokenize_turn(request, target, body)
    template = choose_template(target.tokenizer, body.chat_template, bool(body.tools))
    functions, forced = _callable(body)
    if forced and params.structured_outputs:
        raise RequestError("A forced tool call cannot also follow another constraint; keep one.", "tool_choice")

    known = reasoning_format(target, template)
    asked = bool(target.args.reasoning_parser) or wants_reasoning or not body.include_reasoning
    reasoning, tail = known or formats.THINK, prompt_tail(target, prompt.token_ids)
    format = ReplyFormat(
        reasoning=reasoning,
        splits=known is formats.HARMONY or asked,
        opened=tail.endswith(reasoning.open) or _continues_reasoning(body, prompt, reasoning),
        calls=_call_format(target, template, service_of(request).tool_format, forced) if functions else None,
        tools={function.name: function.parameters for function in functions},
        parallel=body.parallel_tool_calls and not isinstance(body.tool_choice, Tool),
    )
    may_reason = format.opened or (known is not None and not tail.endswith(reasoning.close))
    if may_reason and body.reasoning_effort == "none" and not body.chat_template_kwargs.get("enable_thinking"):
        params, may_reason = _without_reasoning(target, params, format), False

    structured = params.structured_outputs
    if (forced or structured) and not format.splits:  # the constraint starts at once, as in vLLM
        format, may_reason = replace(format, opened=False), False
    strict = {function.name for function in functions if function.strict}
    narrowed = isinstance(body.tool_choice, AllowedTools)
    wants_json = structured is not None and structured.constraint()[0] in ("json", "json_object")
    holds_calls = bool(functions) and (forced or bool(strict) or narrowed or wants_json)
    if holds_calls or (structured and (format.splits or target.args.reasoning_parser)):
        params = await target.run(
            constrain, target, params, format, reasons=may_reason, calls=holds_calls, forced=forced, strict=strict
        )
    if not (format.splits or format.calls):
        return Turn(prompt, params, None, template)
    params, hidden = _showing_markers(target, params, format)
    return Turn(prompt, params, format, template, hidden)


def _effort_variables(effort: str | None) -> Object:
    """Templates have three names for it."""
    if not effort:
        return {}
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}


def _callable(body: ChatRequest) -> tuple[list[Function], bool]:
    """The tools that may be called, and whether one must be."""
    choice, functions = body.tool_choice or "auto", [tool.function for tool in body.tools or ()]
    if isinstance(choice, str):
        chosen, forced = [] if choice == "none" else functions, choice == "required"
    else:
        listed = [choice] if isinstance(choice, Tool) else choice.allowed_tools.tools
        names = {tool.function.name for tool in listed}
        if unknown := sorted(names - {function.name for function in functions}):
            raise RequestError(f"tool_choice names {unknown[0]!r}, which is not among the tools.", "tool_choice")
        chosen = [function for function in functions if function.name in names]
        forced = isinstance(choice, Tool) or choice.allowed_tools.mode == "required"
    if forced and not chosen:
        raise RequestError("tool_choice needs tools.", "tool_choice")
    return chosen, forced


def _call_format(target: Target, template: str, configured: str | None, forced: bool) -> formats.ToolFormat:
    shown, named = formats.shown_tools(template), formats.named_tools(configured) if configured else None
    if found := (named or shown) if is_configured_for(target, template) else (shown or named):
        return found
    if forced:
        return formats.JSON_LIST
    raise RequestError(
        f"This request's chat template shows no tool format that manylora reads ({formats.TOOL_FORMATS}). "
        'Set tool_choice to "required" or to one tool, or start the server with --tool-call-parser.',
        "tool_choice",
    )


def _continues_reasoning(body: ChatRequest, prompt: Prompt, reasoning: formats.ReasoningFormat) -> bool:
    if not body.continue_final_message or reasoning.open not in text_of(body.messages[-1]):
        return False
    text = prompt.text or ""
    return text.rfind(reasoning.open) > text.rfind(reasoning.close)


def _without_reasoning(target: Target, params: SamplingParams, format: ReplyFormat) -> SamplingParams:
    """The template has not closed the reasoning, so the model must not open it."""
    if format.opened or format.reasoning is formats.HARMONY:
        raise RequestError(
            'reasoning_effort is "none", but this chat template cannot turn reasoning off. '
            "Leave it out; include_reasoning=false hides the reasoning.",
            "reasoning_effort",
        )
    return replace(params, bad_words=[*(params.bad_words or ()), formats.MARKER.findall(format.reasoning.open)[0]])


def _showing_markers(
    target: Target, params: SamplingParams, format: ReplyFormat
) -> tuple[SamplingParams, frozenset[int]]:
    vocabulary = target.tokenizer.vocabulary
    markers = map(vocabulary.backend.token_to_id, formats.markers(format.reasoning, format.calls))
    needed = vocabulary.special_ids.intersection(markers)
    if not (needed and params.skip_special_tokens):
        return params, frozenset()
    return replace(params, skip_special_tokens=False), vocabulary.special_ids - needed
