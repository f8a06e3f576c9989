"""POST /v1/responses: OpenAI's Responses API without stored state, as a translation of a chat."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import Field

from manylora.errors import ManyloraError, RequestError
from manylora.frontend.target import Target
from manylora.server.blocks import Block, BlockAnswer, Translated, member, tool_call
from manylora.server.replies import Turn, prepare_turn
from manylora.server.schemas import MAX_MESSAGES, MAX_TOOLS, Body, ChatRequest, Name, Object
from manylora.server.service import service_of
from manylora.text.chat import text_of

_STATELESS = "the server stores no conversation, so send all of its items in `input`"
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p", "truncation"}
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "content": "output_text"}


class Reasoning(Body):
    effort: Name | None = None


class TextOptions(Body):
    lacking = {"verbosity": "say it in the prompt"}
    neutral = {"verbosity": "medium"}

    format: Object = {"type": "text"}


class ResponsesRequest(Translated):
    lacking = (
        Translated.lacking
        | dict.fromkeys(("previous_response_id", "conversation", "store", "background", "prompt"), _STATELESS)
        | {"top_logprobs": "use /v1/chat/completions", "context_management": "shorten the input"}
    )

    input: str | Annotated[list[Object], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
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


async def respond(body: ResponsesRequest, request: Request) -> Response:
    """Answer in the form of OpenAI's Responses API. Nothing is stored."""
    chat = _as_chat(body)
    with await service_of(request).engine.resolve(body.model) as model:
        turn = await prepare_turn(request, model, chat, wants_reasoning=body.reasoning is not None)
        return await _Response(request, chat, model, turn, body).respond([turn.prompt], turn.params)


def _as_chat(body: ResponsesRequest) -> ChatRequest:
    if "message.output_text.logprobs" in body.include:
        raise RequestError("include cannot ask for logprobs here; use /v1/chat/completions.", "include")
    format = body.text.format
    return body.as_chat(
        messages=_messages(body),
        max_tokens=body.max_output_tokens,
        tools=[_tool(tool, "tools") for tool in body.tools],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning and body.reasoning.effort,
        response_format={"type": format.get("type"), "json_schema": format if "schema" in format else None},
        truncate_prompt_tokens=-1 if body.truncation == "auto" else None,
    )


def _tool(tool: Object, param: str) -> Object:
    if (kind := member(tool, "type", str, param)) != "function":
        raise RequestError(f"The tool {kind[:50]!r} is not supported: the server runs none. Use a function.", param)
    return {"type": "function", "function": tool}


def _tool_choice(choice: str | Object) -> str | Object:
    if isinstance(choice, str):
        return choice
    if choice.get("type") != "allowed_tools":
        return _tool(choice, "tool_choice")
    tools = [_tool(tool, "tool_choice") for tool in member(choice, "tools", list, "tool_choice")]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def _messages(body: ResponsesRequest) -> list[Object]:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    opening = list(itertools.takewhile(lambda item: item.get("role") in ("system", "developer"), items))
    # Templates take one set of instructions, at the start.
    instructions = "\n\n".join(filter(None, [body.instructions, *map(text_of, opening)]))
    messages: list[Object] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items[len(opening) :]:
        _add(messages, _message(item))
    return messages


def _message(item: Object) -> Object:
    match item.get("type") or "message":
        case "message":
            return {"role": member(item, "role", str, "input"), "content": item.get("content")}
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            texts = [member(part, "text", str, "input") for part in (parts if isinstance(parts, list) else [parts])]
            return {"role": "assistant", "reasoning": "\n".join(texts)}
        case "function_call":
            call = tool_call(*(member(item, key, str, "input") for key in ("call_id", "name", "arguments")))
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            output = member(item, "output", str | list, "input")
            return {"role": "tool", "tool_call_id": member(item, "call_id", str, "input"), "content": output}
        case "item_reference":
            raise RequestError(f"An item_reference is not supported; {_STATELESS}.", "input")
        case other:
            raise RequestError(f"An item of the type {str(other)[:50]!r} is not supported in input.", "input")


def _add(messages: list[Object], message: Object) -> None:
    """One turn of the assistant comes as several items: its reasoning, its text, and each call."""
    last = messages[-1] if messages else {}
    if not last.get("role") == message["role"] == "assistant":
        messages.append(message)
    elif "tool_calls" in message:
        last.setdefault("tool_calls", []).extend(message["tool_calls"])
    elif last.keys() & message.keys() == {"role"}:
        last |= message
    else:
        messages.append(message)


class _Response(BlockAnswer):
    id_prefix = "resp"
    whole_object = chunk_object = "response"

    def __init__(self, request: Request, chat: ChatRequest, model: Target, turn: Turn, body: ResponsesRequest) -> None:
        super().__init__(request, chat, model, turn)
        self._body = body
        self._numbers = itertools.count()

    def result(self) -> Object:
        assert self._last
        is_cut = self._last.finish_reason != "stop"
        [reasoning] = self._model.tokenizer.encode(["".join(self._reader.reasoning)])
        return self._envelope("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if self._last.finish_reason == "length" else None,
            "output": [self._item(block) for block in self._blocks],
            "usage": {
                "input_tokens": self._prompt_tokens,
                "input_tokens_details": {"cached_tokens": self._cached_tokens},
                "output_tokens": self._completion_tokens,
                "output_tokens_details": {"reasoning_tokens": min(len(reasoning), self._completion_tokens)},
                "total_tokens": self._prompt_tokens + self._completion_tokens,
            },
        }

    def begin(self) -> Iterator[Object]:
        for name in "created", "in_progress":
            yield {"type": f"response.{name}", "response": self._envelope("in_progress")}

    def open(self, block: Block) -> Iterator[Object]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event(block, "content_part.added", part=_part(block))

    def delta(self, block: Block, text: str) -> Object:
        if block.kind == "call":
            return self._event(block, "function_call_arguments.delta", delta=text)
        return self._event(block, f"{_TEXT_TYPES[block.kind]}.delta", delta=text, logprobs=[])

    def close(self, block: Block) -> Iterator[Object]:
        if block.kind == "call":
            yield self._event(block, "function_call_arguments.done", name=block.name, arguments=block.text)
        else:
            yield self._event(block, f"{_TEXT_TYPES[block.kind]}.done", text=block.text, logprobs=[])
            yield self._event(block, "content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def end(self) -> Iterator[Object]:
        response = self.result()
        yield {"type": f"response.{response['status']}", "response": response}

    def failure(self, error: ManyloraError) -> Object:
        body = super().failure(error)
        return body | {"type": "error", "code": body["error"]["type"], "message": body["error"]["message"]}

    def encode(self, chunks: Iterable[Object]) -> bytes:
        return super().encode(chunk | {"sequence_number": next(self._numbers)} for chunk in chunks)

    def _envelope(self, status: str) -> Object:
        body, head = self._body, dict(self._head)
        head["created_at"] = head.pop("created")
        return {
            **head,
            **body.model_dump(include={*_ECHOED, "reasoning", "text", "tool_choice", "tools"}),
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            "status": status,
            "store": False,
            "output": [],
        }

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{block.index}_{self._head['id']}"

    def _item(self, block: Block) -> Object:
        assert self._last
        is_cut = block is self._blocks[-1] and self._last.finish_reason not in (None, "stop")
        item: Object = {"id": self._id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            item["status"] = "incomplete" if block.arguments() is None else "completed"
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _event(self, block: Block, name: str, /, **fields: Any) -> Object:
        place = {"item_id": self._id(block), "output_index": block.index, "content_index": 0}
        return {"type": f"response.{name}", **place, **fields}


def _part(block: Block) -> Object:
    part = {"type": _TEXT_TYPES[block.kind], "text": block.text}
    return part if block.kind == "reasoning" else part | {"annotations": [], "logprobs": []}
