"""From a conversation to its prompt, its sampling, and the reader of its replies."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from manylora.chat.conversation import Conversation
from manylora.chat.replies import formats
from manylora.chat.replies.control_token import BREAK, SpelledMarkers
from manylora.chat.replies.parser import Piece, ReplyFormat, ReplyParser
from manylora.chat.template import NO_EFFORTS, new_call_id
from manylora.errors import RequestError
from manylora.frontend import replies
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.outputs import CompletionOutput
from manylora.frontend.params import SamplingParams
from manylora.text.chat import ChatOptions
from manylora.text.prompts import Prompt, TokenizeOptions
from manylora.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """What a request asks of the reply, beside its sampling."""

    tools: Mapping[str, Any] = field(default_factory=dict)
    """The schema of each tool that may be called."""
    strict: Collection[str] = ()
    forced: bool = False
    """The reply must be a call."""
    narrowed: bool = False
    """The prompt lists tools that may not be called."""
    parallel: bool = True
    tool_format: str | None = None
    """The value of --tool-call-parser."""
    wants_reasoning: bool = False
    """The request itself asks for the reasoning apart from the answer."""
    include_reasoning: bool = True
    may_cut_reasoning: bool = False
    """Reasoning that the template cannot turn off is closed at once, and not refused."""


@dataclass(frozen=True, kw_only=True)
class PreparedChat:
    prompt: Prompt
    params: SamplingParams
    tokenizer: Tokenizer
    format: ReplyFormat | None = None
    """How the reply is divided, or None if all of it is content."""
    include_reasoning: bool = True
    hidden: frozenset[int] = frozenset()
    """Special tokens that are decoded only because the format's markers must be."""
    call_token: int | None = None
    """Set if only this token opens a call, and not the same text in other tokens."""

    def reader(self) -> "ReplyReader":
        return ReplyReader(self)

    def new_call_id(self) -> str:
        return new_call_id(self.prompt.template or "")


class ReplyReader:
    """Reads the text of one choice as reasoning, content and calls."""

    def __init__(self, chat: PreparedChat) -> None:
        self._chat = chat
        self._parser = ReplyParser(chat.format) if chat.format else None
        self._spelled: SpelledMarkers | None = None
        if chat.call_token is not None:
            marker = chat.tokenizer.token_text(chat.call_token)
            self._spelled = SpelledMarkers(chat.tokenizer, marker, chat.call_token)
        self.reasoning: list[str] = []
        self.calls = 0
        self.finish_reason: str | None = None
        """The engine's reason, or "length" after an unfinished call, so that no client runs it."""

    def read(self, completion: CompletionOutput) -> list[Piece]:
        text = completion.text
        self.finish_reason = completion.finish_reason
        if self._parser is None:
            return [Piece("content", text)] if text else []
        for token in self._chat.hidden.intersection(completion.token_ids):
            text = text.replace(self._chat.tokenizer.token_text(token), "")
        if self._spelled:
            text = self._spelled.broken(text, completion.token_ids)
        pieces = self._parser.feed(text, completion.finished(), cut=self.finish_reason != "stop")
        if self._spelled:
            pieces = [Piece(piece.kind, piece.text.replace(BREAK, "")) for piece in pieces]
        if self.finish_reason == "stop" and self._parser.has_unfinished_call:
            self.finish_reason = "length"
        self.reasoning += [piece.text for piece in pieces if piece.kind == "reasoning"]
        self.calls = self._parser.calls
        if self._chat.include_reasoning:
            return pieces
        return [piece for piece in pieces if piece.kind != "reasoning"]


async def prepare_chat(
    model: ModelHandle,
    conversation: Conversation,
    params: SamplingParams,
    *,
    template: ChatOptions,
    tokenize: TokenizeOptions,
    reply: ReplyOptions,
) -> PreparedChat:
    if reply.forced and params.structured_outputs:
        problem = "A forced tool call cannot also follow another constraint; keep one."
        raise RequestError(problem, "tool_choice")
    [prompt] = await model.tokenize_chats([conversation], template, tokenize)

    known = replies.reasoning_format(model, prompt.template or "")
    reasoning = known or formats.THINK
    tail = replies.prompt_tail(model, prompt.token_ids)
    continues = template.continue_final_message and _is_open(conversation, prompt, reasoning)
    holds_calls = _holds_calls(params, reply)
    is_qwen4 = model.info.architecture.startswith("Qwen4")
    format = ReplyFormat(
        reasoning=reasoning,
        splits=_splits(model, known, reply),
        opened=tail.endswith(reasoning.open) or continues,
        calls=_call_format(model, prompt, reply) if reply.tools else None,
        tools=reply.tools,
        parallel=reply.parallel,
        needs_call_tag=holds_calls or is_qwen4,
    )

    may_reason = format.opened or (known is not None and not tail.endswith(reasoning.close))
    is_switched_on = (template.chat_template_kwargs or {}).get("enable_thinking")
    if may_reason and template.reasoning_effort in NO_EFFORTS and not is_switched_on:
        params = _without_reasoning(params, format, reply)
        may_reason = _always_reasons(format)
    structured = params.structured_outputs
    if (reply.forced or structured) and not format.splits:  # the constraint starts at once
        format = replace(format, opened=False)
        may_reason = False
    budget = params.thinking_token_budget if may_reason else None
    params = replace(params, reply_format=format, thinking_token_budget=budget)

    if holds_calls or (structured and format.splits):
        params = await model.run(
            replies.constrain,
            model,
            params,
            format,
            reasons=may_reason,
            calls=holds_calls,
            forced=reply.forced,
            strict=reply.strict,
        )
    chat = PreparedChat(prompt=prompt, params=params, tokenizer=model.tokenizer)
    if not (format.splits or format.calls):
        return chat
    if is_qwen4 and format.calls is formats.XML:
        backend = model.tokenizer.vocabulary.backend
        chat = replace(chat, call_token=backend.token_to_id(format.calls.open))
    return _showing_markers(replace(chat, format=format, include_reasoning=reply.include_reasoning))


def _splits(model: ModelHandle, known: formats.ReasoningFormat | None, reply: ReplyOptions) -> bool:
    """Whether reasoning is taken out of the content."""
    if known is formats.HARMONY or reply.wants_reasoning or not reply.include_reasoning:
        return True
    parser = model.args.reasoning_parser
    if parser:
        return parser != formats.NO_PARSER
    return known is not None


def _holds_calls(params: SamplingParams, reply: ReplyOptions) -> bool:
    """Whether calls are held to their tools' schemas."""
    structured = params.structured_outputs
    wants_json = structured is not None and structured.constraint()[0] in ("json", "json_object")
    return bool(reply.tools and (reply.forced or reply.strict or reply.narrowed or wants_json))


def _call_format(model: ModelHandle, prompt: Prompt, reply: ReplyOptions) -> formats.ToolFormat:
    template = prompt.template or ""
    shown = formats.shown_tools(template)
    named = formats.named_tools(reply.tool_format) if reply.tool_format else None
    found = shown or named
    if replies.is_configured_for(model, template):
        found = named or shown
    if found in formats.SECTIONED and not reply.forced:
        _check_listed(reply.tools, template, prompt.text or "")
    if found:
        return found
    if reply.forced:
        return formats.JSON_LIST
    raise RequestError(
        "This request's chat template shows no tool format that manylora reads "
        f'({formats.TOOL_FORMATS}). Set tool_choice to "required" or to one tool, or start the '
        "server with --tool-call-parser.",
        "tool_choice",
    )


def _check_listed(tools: Collection[str], template: str, prompt: str) -> None:
    """DeepSeek's templates render calls, but leave it to the system message to list the tools."""
    unlisted = [name for name in tools if name not in prompt]
    if unlisted and not re.search(r"\btools\b", template):
        raise RequestError(
            "This request's chat template does not show tools to the model, so it would not know "
            f"of {unlisted[0][:100]!r}. Describe the tools in the system message, or use a "
            "template that lists them.",
            "tools",
        )


def _is_open(
    conversation: Conversation, prompt: Prompt, reasoning: formats.ReasoningFormat
) -> bool:
    """Whether the message that is continued breaks off within its reasoning."""
    if reasoning.open not in conversation.messages[-1].text:
        return False
    text = prompt.text or ""
    return text.rfind(reasoning.open) > text.rfind(reasoning.close)


def _always_reasons(format: ReplyFormat) -> bool:
    return format.opened or format.reasoning is formats.HARMONY


def _without_reasoning(
    params: SamplingParams, format: ReplyFormat, reply: ReplyOptions
) -> SamplingParams:
    """The template has not closed the reasoning, so the model must not write any."""
    if not _always_reasons(format):
        opener = formats.MARKER.findall(format.reasoning.open)[0]
        return replace(params, bad_words=[*(params.bad_words or ()), opener])
    if reply.may_cut_reasoning:
        return replace(params, thinking_token_budget=0)
    raise RequestError(
        'reasoning_effort is "none", but this chat template cannot turn reasoning off. '
        "Leave it out; thinking_token_budget=0 closes the reasoning at once.",
        "reasoning_effort",
    )


def _showing_markers(chat: PreparedChat) -> PreparedChat:
    """The reader must see the format's markers, even those that are special tokens."""
    assert chat.format
    vocabulary = chat.tokenizer.vocabulary
    markers = formats.markers(chat.format.reasoning, chat.format.calls)
    needed = vocabulary.special_ids.intersection(map(vocabulary.backend.token_to_id, markers))
    if not (needed and chat.params.skip_special_tokens):
        return chat
    params = replace(chat.params, skip_special_tokens=False)
    return replace(chat, params=params, hidden=vocabulary.special_ids - needed)
