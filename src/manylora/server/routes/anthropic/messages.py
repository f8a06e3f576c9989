"""POST /v1/messages and its token count: Anthropic's Messages API, as a translation of a chat."""

from collections.abc import Iterator
from typing import Any

from fastapi import Request, Response

from manylora.errors import ManyloraError, UnavailableError
from manylora.frontend.chat import PreparedChat
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.outputs import RequestOutput
from manylora.http.errors import for_anthropic
from manylora.http.identity import format_identity
from manylora.server.routes.anthropic.messages_input import MessagesRequest, signature_of, translate
from manylora.server.routes.blocks import BlocksWriter, ReplyBlock
from manylora.server.routes.inputs import chat_options, prepare, tokenize_options
from manylora.server.routes.route import json_response, resolve_model
from manylora.server.routes.schemas import ChatSettings, Object
from manylora.server.service import CallerOf

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


async def create(body: MessagesRequest, request: Request, caller: CallerOf) -> Response:
    """Answer in the form of Anthropic's Messages API."""
    with await resolve_model(request, caller, body) as model:
        settings, conversation = await model.run(translate, body)
        thinking = body.thinking
        chat = await prepare(
            request,
            model,
            settings,
            conversation,
            wants_reasoning=thinking is not None,
            may_cut_reasoning=True,
        )
        omits_thinking = thinking is not None and thinking.display == "omitted"
        writer = _MessageWriter(request, settings, model, chat, omits_thinking)
        return await writer.respond([chat.prompt], chat.params)


async def count_tokens(body: MessagesRequest, request: Request, caller: CallerOf) -> Response:
    """The length of the prompt that /v1/messages would make."""
    with await resolve_model(request, caller, body, runs=False) as model:
        settings, conversation = await model.run(translate, body)
        options = chat_options(request, settings)
        [prompt] = await model.tokenize_chats([conversation], options, tokenize_options(settings))
        return json_response(
            {"input_tokens": len(prompt.token_ids)}, format_identity(model.name, model.digest)
        )


class _MessageWriter(BlocksWriter):
    id_prefix = "msg"
    whole_object = chunk_object = "message"

    def __init__(
        self,
        request: Request,
        settings: ChatSettings,
        model: ModelHandle,
        chat: PreparedChat,
        omits_thinking: bool,
    ) -> None:
        super().__init__(request, settings, model, chat)
        self._omits_thinking = omits_thinking

    def chunks(self, outputs: list[RequestOutput]) -> Iterator[Object]:
        # This API has no stop_reason for it, and any other would make half an answer look whole.
        if any(each.finish_reason == "abort" for output in outputs for each in output.outputs):
            raise UnavailableError("The request was aborted on the server. Retry.")
        return super().chunks(outputs)

    def result(self) -> Object:
        whole = [
            block for block in self._blocks if block.kind != "call" or block.arguments() is not None
        ]
        return self._envelope() | self._stop() | {"content": list(map(self._content, whole))}

    def begin(self) -> Iterator[Object]:
        message = self._envelope()
        message["usage"]["output_tokens"] = 0
        yield {"type": "message_start", "message": message}

    def open(self, block: ReplyBlock) -> Iterator[Object]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": self._content(block),
        }

    def delta(self, block: ReplyBlock, text: str) -> Iterator[Object]:
        if not self._is_omitted(block):
            kind, field = _DELTAS[block.kind]
            yield _delta(block, {"type": kind, field: text})

    def close(self, block: ReplyBlock) -> Iterator[Object]:
        if self._is_omitted(block):
            yield _delta(block, {"type": "signature_delta", "signature": signature_of(block.text)})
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
        if self._reader.finish_reason != "stop":
            reason = "max_tokens"
        elif sequence:
            reason = "stop_sequence"
        else:
            called = any(
                block.kind == "call" and block.arguments() is not None for block in self._blocks
            )
            reason = "tool_use" if called else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _is_omitted(self, block: ReplyBlock) -> bool:
        return self._omits_thinking and block.kind == "reasoning"

    def _content(self, block: ReplyBlock) -> Object:
        if block.kind == "call":
            return {
                "type": "tool_use",
                "id": block.call_id,
                "name": block.name,
                "input": block.arguments() or {},
            }
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        if self._omits_thinking and block.text:
            return {"type": "thinking", "thinking": "", "signature": signature_of(block.text)}
        return {"type": "thinking", "thinking": block.text, "signature": ""}


def _delta(block: ReplyBlock, delta: Object) -> Object:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
