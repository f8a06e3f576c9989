"""A request of Anthropic's Messages API, and its translation to a conversation."""

import base64
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from manylora.chat.conversation import (
    Content,
    Conversation,
    Message,
    ToolCall,
    is_image,
    read_content,
    read_part,
    text_part,
)
from manylora.errors import RequestError
from manylora.server.routes import hosted
from manylora.server.routes.blocks import Translated, member
from manylora.server.routes.schemas import (
    MAX_TOOLS,
    Body,
    ChatSettings,
    Messages,
    Name,
    Object,
    Phrases,
)

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_BILLING = "x-anthropic-billing-header:"
_SIGNED = "manylora.1."
_NOT_FOR_THE_MODEL = (
    "type",
    "cache_control",
    "defer_loading",
    "eager_input_streaming",
    "allowed_callers",
)
"""Members of a tool that speak to the API. Some change from turn to turn."""


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Name | None = None


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class OutputConfig(Body):
    effort: Name | None = None
    format: Object | None = None


class MessagesRequest(Translated):
    lacking = {
        **Translated.lacking,
        **dict.fromkeys(("mcp_servers", "container"), "the server runs no tools"),
        **dict.fromkeys(
            ("reasoning", "reasoning_effort"), "use `thinking` and `output_config.effort`"
        ),
        "response_format": "use `output_config.format`",
        "instructions": "use `system`",
        "parallel_tool_calls": "use `tool_choice.disable_parallel_tool_use`",
    }
    neutral = Translated.neutral | {"parallel_tool_calls": True}

    messages: Messages
    system: str | Annotated[list[Object], Field(fail_fast=True)] = ""
    max_tokens: int | None = None
    stop_sequences: Phrases | None = None
    tools: Annotated[list[Object], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Object | None = None
    speed: Name | None = None
    """Anthropic's fast mode, which changes no answer. It is no misspelling of `seed`."""


class _ToolReferences:
    """The text of each `tool_reference`. A definition is shown once, however often it is named."""

    def __init__(self, tools: Mapping[str, Object]) -> None:
        self._tools = tools
        self._shown: set[str] = set()

    def text(self, name: str) -> str:
        if name not in self._tools:  # its MCP server may have gone since
            return f"The tool {name} is no longer available."
        if name in self._shown:
            return f"The tool {name} is defined above.\n"
        self._shown.add(name)
        return json.dumps(self._tools[name], ensure_ascii=False) + "\n"


def signature_of(thinking: str) -> str:
    """Carries omitted thinking to the next turn, since clients send a signature back.

    It is no secret.
    """
    return _SIGNED + base64.b64encode(thinking.encode()).decode()


def translate(body: MessagesRequest) -> tuple[ChatSettings, Conversation]:
    tools = _tools(body)
    references = _ToolReferences(tools)
    messages = list(_system(body.system))
    for index, message in enumerate(body.messages):
        messages += _messages(message, f"message {index}", references)

    thinking = body.thinking
    is_off = thinking is not None and thinking.type == "disabled"
    switches = {"enable_thinking": True, "thinking": True} if thinking and not is_off else {}
    format = body.output_config.format or body.output_format
    settings = body.settings(
        continue_final_message=messages[-1].role == "assistant",
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        tools=list(tools.values()),
        tool_choice=_CHOICES.get(body.tool_choice.type)
        or {"function": {"name": body.tool_choice.name}},
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        reasoning_effort="none" if is_off else body.output_config.effort,
        thinking_token_budget=thinking and thinking.budget_tokens,
        chat_template_kwargs=switches | body.chat_template_kwargs,
        response_format=format and {"type": format.get("type"), "json_schema": format},
    )
    deferred = _deferred(body)
    listed = [tool for name, tool in tools.items() if name not in deferred]
    return settings, Conversation(messages, listed or list(tools.values()))


def _tools(body: MessagesRequest) -> dict[str, Object]:
    """The tools that the client runs, by name, in the form that templates read."""
    tools = {}
    left_out = {}
    for tool in body.tools:
        kind = str(tool.get("type") or "custom")
        if kind != "custom":
            hosted.leave_out(kind)
            left_out[str(tool.get("name"))] = kind
            continue
        function = {
            "parameters" if key == "input_schema" else key: value
            for key, value in tool.items()
            if key not in _NOT_FOR_THE_MODEL
        }
        tools[member(tool, "name", str, "tools")] = {"type": "function", "function": function}
    choice = body.tool_choice
    if choice.type == "tool" and choice.name in left_out:
        raise hosted.cannot_force(left_out[choice.name])
    if choice.type == "any" and left_out and not tools:
        raise hosted.cannot_force(next(iter(left_out.values())))
    return tools


def _deferred(body: MessagesRequest) -> set[str]:
    """The tools that the model learns of from a `tool_reference`, which keeps the prefix."""
    if any(str(tool.get("type")).startswith("tool_search") for tool in body.tools):
        return set()  # the search that would find them is left out
    names = {str(tool.get("name")) for tool in body.tools if tool.get("defer_loading")}
    return names - {body.tool_choice.name}


def _system(system: str | list[Object]) -> Iterator[Message]:
    """The system prompt without Claude Code's billing line, which would defeat the prefix cache."""
    content = read_content(system, "system")
    if isinstance(content, list):
        parts = content
        content = []
        for part in parts:
            if is_image(part):
                content.append(part)
            elif _without_billing(part["text"]):
                content.append(text_part(_without_billing(part["text"])))
    elif content:
        content = _without_billing(content)
    if content:
        yield Message("system", content, origin="the system prompt")


def _without_billing(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING) else text


def _messages(message: Object, origin: str, references: _ToolReferences) -> Iterator[Message]:
    """Each tool's result is a message of its own in a conversation."""
    role = member(message, "role", str, "messages")
    content = member(message, "content", str | list, "messages")
    if isinstance(content, str):
        yield Message(role, content, origin=origin)
        return
    parts = []
    thoughts = []
    calls = []
    results = []
    for block in content:
        match member(block, "type", str, "messages"):
            case "thinking":
                thoughts.append(_thought(block))
            case "redacted_thinking":
                pass  # only the model that wrote it can read it
            case "tool_use":
                call_id = member(block, "id", str, "messages")
                name = member(block, "name", str, "messages")
                calls.append(ToolCall(name, member(block, "input", dict, "messages"), call_id))
            case "tool_result":
                call_id = member(block, "tool_use_id", str, "messages")
                results.append(
                    Message("tool", _result(block, references), call_id=call_id, origin=origin)
                )
            case _:
                parts.append(_part(block, references))
    yield from results
    if parts or thoughts or calls or not results:
        yield Message(role, parts or "", "\n".join(filter(None, thoughts)), calls, origin=origin)


def _thought(block: Object) -> str:
    text = member(block, "thinking", str, "messages")
    signature = str(block.get("signature"))
    if text or not signature.startswith(_SIGNED):
        return text
    try:
        return base64.b64decode(signature.removeprefix(_SIGNED), validate=True).decode()
    except ValueError:
        problem = "The signature of a thinking block is damaged; send it back as it came."
        raise RequestError(problem, "messages") from None


def _result(block: Object, references: _ToolReferences) -> Content:
    content = block.get("content") or ""
    prefix = "Error: " if block.get("is_error") else ""
    if isinstance(content, str):
        return prefix + content
    parts = [
        _part(part, references) for part in (content if isinstance(content, list) else [content])
    ]
    if not prefix:
        return parts
    if is_image(parts[0]):
        return [text_part(prefix), *parts]
    return [text_part(prefix + parts[0]["text"]), *parts[1:]]


def _part(block: Any, references: _ToolReferences) -> Object:
    if not isinstance(block, dict) or block.get("type") != "tool_reference":
        part = read_part(block)
        return part if is_image(part) else text_part(part["text"])
    return text_part(references.text(member(block, "tool_name", str, "messages")))
