"""POST /v1/responses: OpenAI's Responses API without stored state, as a translation of a chat."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from fastapi import Request, Response

from manylora.errors import ManyloraError
from manylora.frontend.chat import PreparedChat
from manylora.frontend.model_handle import ModelHandle
from manylora.http.errors import for_responses
from manylora.server.routes.blocks import BlocksWriter, ReplyBlock
from manylora.server.routes.inputs import prepare
from manylora.server.routes.openai.responses_input import ResponsesRequest, translate
from manylora.server.routes.openai.responses_tools import CUSTOM_INPUT, Toolbox
from manylora.server.routes.route import resolve_model
from manylora.server.routes.schemas import ChatSettings, Object
from manylora.server.service import CallerOf

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "top_p",
    "truncation",
}
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "content": "output_text"}


async def respond(body: ResponsesRequest, request: Request, caller: CallerOf) -> Response:
    """Answer in the form of OpenAI's Responses API. Nothing is stored."""
    with await resolve_model(request, caller, body) as model:
        settings, conversation, toolbox = await model.run(translate, body)
        chat = await prepare(
            request, model, settings, conversation, wants_reasoning=body.reasoning is not None
        )
        writer = _ResponsesWriter(request, settings, model, chat, body, toolbox)
        return await writer.respond([chat.prompt], chat.params)


class _ResponsesWriter(BlocksWriter):
    id_prefix = "resp"
    whole_object = chunk_object = "response"

    def __init__(
        self,
        request: Request,
        settings: ChatSettings,
        model: ModelHandle,
        chat: PreparedChat,
        body: ResponsesRequest,
        toolbox: Toolbox,
    ) -> None:
        super().__init__(request, settings, model, chat)
        self._tools = toolbox.tools
        self._body = body
        self._numbers = itertools.count()

    def result(self) -> Object:
        is_cut = self._reader.finish_reason != "stop"
        [reasoning] = self._model.tokenizer.encode(["".join(self._reader.reasoning)])
        response = self._envelope("incomplete" if is_cut else "completed")
        if self._reader.finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response | {
            "output": [self._item(block) for block in self._blocks],
            "usage": {
                "input_tokens": self._prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": self._cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": self._completion_tokens,
                "output_tokens_details": {
                    "reasoning_tokens": min(len(reasoning), self._completion_tokens)
                },
                "total_tokens": self._prompt_tokens + self._completion_tokens,
            },
        }

    def begin(self) -> Iterator[Object]:
        for name in "created", "in_progress":
            yield {"type": f"response.{name}", "response": self._envelope("in_progress")}

    def open(self, block: ReplyBlock) -> Iterator[Object]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event(block, "content_part.added", part=_part(block))

    def delta(self, block: ReplyBlock, text: str) -> Iterator[Object]:
        if block.kind != "call":
            yield self._event(block, f"{_TEXT_TYPES[block.kind]}.delta", delta=text, logprobs=[])
        elif self._tools[block.name].kind == "function":
            yield self._event(block, "function_call_arguments.delta", delta=text)

    def close(self, block: ReplyBlock) -> Iterator[Object]:
        if block.kind == "call":
            yield from self._close_call(block)
        else:
            yield self._event(
                block, f"{_TEXT_TYPES[block.kind]}.done", text=block.text, logprobs=[]
            )
            yield self._event(block, "content_part.done", part=_part(block))
        yield {
            "type": "response.output_item.done",
            "output_index": block.index,
            "item": self._item(block),
        }

    def end(self) -> Iterator[Object]:
        response = self.result()
        yield {"type": f"response.{response['status']}", "response": response}

    def failure(self, error: ManyloraError) -> Object:
        return for_responses(super().failure(error))

    def encode(self, chunks: Iterable[Object]) -> bytes:
        return super().encode(chunk | {"sequence_number": next(self._numbers)} for chunk in chunks)

    def _envelope(self, status: str) -> Object:
        body = self._body
        head = dict(self._head)
        head["created_at"] = head.pop("created")
        return {
            **head,
            **body.model_dump(include={*_ECHOED, "reasoning", "text", "tool_choice", "tools"}),
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            "status": status,
            "store": False,
            "output": [],
        }

    def _id(self, block: ReplyBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{block.index}_{self._head['id']}"

    def _item(self, block: ReplyBlock) -> Object:
        is_cut = block is self._blocks[-1] and self._reader.finish_reason not in (None, "stop")
        item: Object = {"id": self._id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            return item | self._call(block)
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _call(self, block: ReplyBlock) -> Object:
        """A call, in the form of the tool that the function stands for."""
        tool = self._tools[block.name]
        arguments = block.arguments()
        status = "incomplete" if arguments is None else "completed"
        item: Object = {"call_id": block.call_id, "status": status}
        if tool.kind == "tool_search":
            return item | {
                "type": "tool_search_call",
                "execution": "client",
                "arguments": arguments or {},
            }
        item["name"] = tool.name
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.kind == "function":
            return item | {"type": "function_call", "arguments": block.text}
        text = (arguments or {}).get(CUSTOM_INPUT)
        if not isinstance(text, str):
            return item | {"type": "custom_tool_call", "input": "", "status": "incomplete"}
        return item | {"type": "custom_tool_call", "input": text}

    def _close_call(self, block: ReplyBlock) -> Iterator[Object]:
        item = self._call(block)
        if item["type"] == "function_call":
            yield self._event(
                block, "function_call_arguments.done", name=item["name"], arguments=block.text
            )
        elif item["type"] == "custom_tool_call":
            yield self._event(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._event(block, "custom_tool_call_input.done", input=item["input"])

    def _event(self, block: ReplyBlock, name: str, /, **fields: Any) -> Object:
        place = {"item_id": self._id(block), "output_index": block.index, "content_index": 0}
        return {"type": f"response.{name}", **place, **fields}


def _part(block: ReplyBlock) -> Object:
    part = {"type": _TEXT_TYPES[block.kind], "text": block.text}
    if block.kind == "reasoning":
        return part
    return part | {"annotations": [], "logprobs": []}
