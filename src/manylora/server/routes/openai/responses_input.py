"""A request of OpenAI's Responses API, and its translation to a conversation."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Annotated, Literal

from pydantic import Field

from manylora.chat.conversation import (
    INVALID_JSON,
    Conversation,
    Message,
    ToolCall,
    joined,
    read_arguments,
    read_content,
)
from manylora.errors import RequestError
from manylora.server.routes.blocks import Translated, member
from manylora.server.routes.openai.responses_tools import CUSTOM_INPUT, SEARCH, Toolbox, flat_name
from manylora.server.routes.schemas import (
    MAX_MESSAGES,
    MAX_TOKENS_NAMES,
    MAX_TOOLS,
    Body,
    ChatSettings,
    Name,
    Object,
)

_STATELESS = "the server stores no conversation, so send all of its items in `input`"


class Reasoning(Body):
    effort: Name | None = None


class TextOptions(Body):
    format: Object = {"type": "text"}
    verbosity: Name | None = None
    """A hint that no template reads. Codex sends it unasked, so it cannot be refused."""


class ResponsesRequest(Translated):
    lacking = {
        **Translated.lacking,
        **dict.fromkeys(
            ("previous_response_id", "conversation", "store", "background", "prompt"), _STATELESS
        ),
        **dict.fromkeys(("reasoning_effort", "thinking"), "use `reasoning.effort`"),
        "top_logprobs": "use /v1/chat/completions",
        "context_management": "shorten the input",
        "response_format": "use `text.format`",
        "system": "use `instructions`",
    }
    synonyms = {**Translated.synonyms, **dict.fromkeys(MAX_TOKENS_NAMES, "max_output_tokens")}

    input: (
        str | Annotated[list[Object], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    )
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Annotated[list[Object], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: str | Object = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    text: TextOptions = TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: Annotated[list[str], Field(fail_fast=True)] = []
    metadata: Object = {}


def translate(body: ResponsesRequest) -> tuple[ChatSettings, Conversation, Toolbox]:
    if "message.output_text.logprobs" in body.include:
        raise RequestError(
            "include cannot ask for logprobs here; use /v1/chat/completions.", "include"
        )
    toolbox = Toolbox(body.tools)
    messages = _messages(body, toolbox)
    format = body.text.format
    settings = body.settings(
        max_tokens=body.max_output_tokens,
        tools=[tool.definition for tool in toolbox.tools.values()],
        tool_choice=toolbox.choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning and body.reasoning.effort,
        response_format={
            "type": format.get("type"),
            "json_schema": format if "schema" in format else None,
        },
        truncate_prompt_tokens=-1 if body.truncation == "auto" else None,
    )
    return settings, Conversation(messages, toolbox.listed), toolbox


def _messages(body: ResponsesRequest, toolbox: Toolbox) -> list[Message]:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    messages = [_message(item, f"input item {index}", toolbox) for index, item in enumerate(items)]
    if body.instructions:
        messages.insert(0, Message("system", body.instructions, origin="the instructions"))
    opening = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
    turns = [[replace(joined(opening), role="system")]] if opening else []
    for message in messages[len(opening) :]:
        if turns and _continues(turns[-1], message):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [joined(turn) for turn in turns]


def _continues(turn: Sequence[Message], item: Message) -> bool:
    """One turn of the assistant comes as several items: its reasoning, its text, and each call."""
    last = turn[-1]
    if not last.role == item.role == "assistant":
        return False
    if not last.text:
        return True
    is_second_answer = bool(item.text) and len(turn) <= 2 and not turn[0].calls
    return not (is_second_answer or item.reasoning)


def _message(item: Object, origin: str, toolbox: Toolbox) -> Message:
    match item.get("type") or "message":
        case "message":
            role = member(item, "role", str, "input")
            return Message(role, read_content(item.get("content"), "input"), origin=origin)
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            texts = [
                member(part, "text", str, "input")
                for part in (parts if isinstance(parts, list) else [parts])
            ]
            return Message("assistant", "", "\n".join(texts), origin=origin)
        case "function_call" | "custom_tool_call" | "tool_search_call":
            return Message("assistant", "", calls=[_call(item)], origin=origin)
        case "function_call_output" | "custom_tool_call_output":
            output = read_content(member(item, "output", str | list, "input"), "input")
            return Message(
                "tool", output, call_id=member(item, "call_id", str, "input"), origin=origin
            )
        case "tool_search_output":
            found = json.dumps(
                toolbox.add(member(item, "tools", list, "input")), ensure_ascii=False
            )
            return Message(
                "tool", found, call_id=member(item, "call_id", str, "input"), origin=origin
            )
        case "item_reference":
            raise RequestError(f"An item_reference is not supported; {_STATELESS}.", "input")
        case other:
            raise RequestError(
                f"The type of {origin}, {str(other)[:50]!r}, is not supported.", "input"
            )


def _call(item: Object) -> ToolCall:
    call_id = member(item, "call_id", str, "input")
    if item["type"] == "tool_search_call":
        return ToolCall(SEARCH, member(item, "arguments", dict, "input"), call_id)
    name = flat_name(item.get("namespace"), member(item, "name", str, "input"))
    if item["type"] == "custom_tool_call":
        return ToolCall(name, {CUSTOM_INPUT: member(item, "input", str, "input")}, call_id)
    text = member(item, "arguments", str, "input")
    arguments = read_arguments(text)
    if not isinstance(arguments, dict):
        arguments = {INVALID_JSON: text}
    return ToolCall(name, arguments, call_id)
