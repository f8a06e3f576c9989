"""POST /v1/messages and its token count: Anthropic's Messages API, as a translation of a chat."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import Field

from manylora.errors import ManyloraError, RequestError
from manylora.server.blocks import Block, BlockAnswer, Translated, member, tool_call
from manylora.server.errors import for_anthropic
from manylora.server.identity import format_identity
from manylora.server.replies import prepare_turn, tokenize_turn
from manylora.server.route import json_response
from manylora.server.schemas import MAX_TOOLS, Body, ChatRequest, Messages, Name, Object, Phrases
from manylora.server.service import service_of
from manylora.text.chat import text_of

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    display: Name | None = None


class Choice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class OutputConfig(Body):
    effort: Name | None = None
    format: Object | None = None


class MessagesRequest(Translated):
    lacking = Translated.lacking | dict.fromkeys(("mcp_servers", "container"), "the server runs no tools")

    messages: Messages
    system: str | Annotated[list[Object], Field(fail_fast=True)] = ""
    max_tokens: int | None = None
    stop_sequences: Phrases | None = None
    tools: Annotated[list[Object], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Object | None = None


async def create(body: MessagesRequest, request: Request) -> Response:
    """Answer in the form of Anthropic's Messages API."""
    chat = _as_chat(body)
    with await service_of(request).engine.resolve(body.model) as model:
        turn = await prepare_turn(request, model, chat, wants_reasoning=body.thinking is not None)
        return await _Message(request, chat, model, turn).respond([turn.prompt], turn.params)


async def count_tokens(body: MessagesRequest, request: Request) -> Response:
    """The length of the prompt that /v1/messages would make."""
    chat = _as_chat(body)
    with await service_of(request).engine.resolve(body.model, runs=False) as model:
        prompt = await tokenize_turn(request, model, chat)
        return json_response({"input_tokens": len(prompt.token_ids)}, format_identity(model.name, model.digest))


def _as_chat(body: MessagesRequest) -> ChatRequest:
    messages = [{"role": "system", "content": body.system}] if body.system else []
    messages += [each for message in body.messages for each in _messages(message)]
    choice, thinking = body.tool_choice, body.thinking
    is_off = thinking is not None and thinking.type == "disabled"
    switches = {"enable_thinking": True, "thinking": True} if thinking and not is_off else {}
    format = body.output_config.format or body.output_format
    return body.as_chat(
        messages=messages,
        continue_final_message=messages[-1]["role"] == "assistant",
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        tools=list(map(_tool, body.tools)),
        tool_choice=_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort="none" if is_off else body.output_config.effort,
        include_reasoning=not (thinking and thinking.display == "omitted"),
        chat_template_kwargs=switches | body.chat_template_kwargs,
        response_format=format and {"type": format.get("type"), "json_schema": format},
    )


def _tool(tool: Object) -> Object:
    if (kind := tool.get("type")) not in (None, "custom"):
        message = f"The tool {str(kind)[:50]!r} is not supported: the server runs none. Give one with an input_schema."
        raise RequestError(message, "tools")
    return {"function": tool | {"parameters": tool.get("input_schema")}}


def _messages(message: Object) -> Iterator[Object]:
    """Each tool's result is a message of its own in a chat."""
    role, content = member(message, "role", str, "messages"), member(message, "content", str | list, "messages")
    if isinstance(content, str):
        yield {"role": role, "content": content}
        return
    parts, thoughts, calls, results = [], [], [], []
    for block in content:
        match member(block, "type", str, "messages"):
            case "thinking":
                thoughts.append(member(block, "thinking", str, "messages"))
            case "tool_use":
                call_id, name = (member(block, key, str, "messages") for key in ("id", "name"))
                calls.append(tool_call(call_id, name, member(block, "input", dict, "messages")))
            case "tool_result":
                text = ("Error: " if block.get("is_error") else "") + text_of(block)
                call_id = member(block, "tool_use_id", str, "messages")
                results.append({"role": "tool", "tool_call_id": call_id, "content": text})
            case _:
                parts.append(block)
    yield from results
    if parts or thoughts or calls or not results:
        yield {"role": role, "content": parts, "reasoning": "\n".join(thoughts) or None, "tool_calls": calls}


class _Message(BlockAnswer):
    id_prefix = "msg"
    whole_object = chunk_object = "message"

    def result(self) -> Object:
        whole = [block for block in self._blocks if block.kind != "call" or block.arguments() is not None]
        return self._envelope() | self._stop() | {"content": list(map(_content, whole))}

    def begin(self) -> Iterator[Object]:
        message = self._envelope()
        message["usage"]["output_tokens"] = 0
        yield {"type": "message_start", "message": message}

    def open(self, block: Block) -> Iterator[Object]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def delta(self, block: Block, text: str) -> Object:
        kind, field = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def close(self, block: Block) -> Iterator[Object]:
        yield {"type": "content_block_stop", "index": block.index}

    def end(self) -> Iterator[Object]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._envelope()["usage"]}
        yield {"type": "message_stop"}

    def failure(self, error: ManyloraError) -> Object:
        return for_anthropic(super().failure(error))

    def _envelope(self) -> dict[str, Any]:
        return {
            **{key: self._head[key] for key in ("id", "model", "system_fingerprint")},
            **dict.fromkeys(("stop_reason", "stop_sequence")),
            "type": "message",
            "role": "assistant",
            "content": [],
            "usage": {
                "input_tokens": self._prompt_tokens - self._cached_tokens,
                "cache_read_input_tokens": self._cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": self._completion_tokens,
            },
        }

    def _stop(self) -> Object:
        assert self._last
        sequence = self._last.stop_reason if isinstance(self._last.stop_reason, str) else None
        if self._last.finish_reason != "stop":
            reason = "max_tokens"
        elif sequence:
            reason = "stop_sequence"
        else:
            called = any(block.kind == "call" and block.arguments() is not None for block in self._blocks)
            reason = "tool_use" if called else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _content(block: Block) -> Object:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments() or {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
