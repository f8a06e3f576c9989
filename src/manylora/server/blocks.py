"""What /v1/responses and /v1/messages share: a chat's reply as a list of blocks, streamed as named events."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from fastapi import Request
from pydantic import ValidationError

from manylora.chat.replies.parser import Kind
from manylora.errors import RequestError
from manylora.frontend.outputs import CompletionOutput, RequestOutput
from manylora.frontend.target import Target
from manylora.server.generation import Envelope
from manylora.server.replies import ReplyReader, Turn
from manylora.server.schemas import ChatRequest, Generation, Inference, Object, Sampled, describe_invalid
from manylora.text.chat import new_call_id


class Translated(Inference, Sampled):
    """A request that becomes a chat request. It takes vLLM's further fields for sampling as they are."""

    lacking = Generation.lacking | {"n": "send several requests", "prompt_logprobs": "use /v1/chat/completions"}
    neutral = Generation.neutral | {"n": 1}

    stream: bool = False
    chat_template_kwargs: Object = {}
    structured_outputs: Object | None = None

    def as_chat(self, **fields: Any) -> ChatRequest:
        shared = {name: getattr(self, name) for name in self.model_fields_set & Translated.model_fields.keys()}
        try:
            return ChatRequest.model_validate(shared | {key: v for key, v in fields.items() if v is not None})
        except ValidationError as error:
            raise describe_invalid([{**each, "loc": ("body", *each["loc"])} for each in error.errors()]) from None


def member(holder: Any, key: str, kind: Any, param: str) -> Any:
    """A member that an object within a request must have."""
    if not isinstance(holder, dict) or not isinstance(value := holder.get(key), kind):
        raise RequestError(f"An item of {param} lacks `{key}`, or has it in a wrong type.", param)
    return value


def tool_call(call_id: str, name: str, arguments: Any) -> Object:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""
    call_id: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """A call's is its arguments."""
        return "".join(self.parts)

    def arguments(self) -> Object | None:
        """None if the call was cut off."""
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            return None


class BlockAnswer(Envelope):
    """A whole answer is the last state of the same reading that a stream reports step by step."""

    ending = b""

    def __init__(self, request: Request, body: ChatRequest, model: Target, turn: Turn) -> None:
        super().__init__(request, body, model)
        self._template = turn.template
        self._reader = ReplyReader(model, turn, body.include_reasoning)
        self._blocks: list[Block] = []
        self._last: CompletionOutput | None = None

    def whole(self, outputs: list[RequestOutput]) -> Object:
        for _ in self.chunks(outputs):
            pass
        return self.result()

    def chunks(self, outputs: list[RequestOutput]) -> Iterator[Object]:
        for output in outputs:
            self._count(output)
            if self._last is None:
                yield from self.begin()
            for completion in output.outputs:
                self._last = completion
                yield from self._read(completion)

    def _read(self, completion: CompletionOutput) -> Iterator[Object]:
        blocks = self._blocks
        for kind, text in self._reader.read(completion.text, completion.token_ids, completion.finished()):
            if kind == "call" or (kind != "arguments" and not (blocks and blocks[-1].kind == kind)):
                if blocks:
                    yield from self.close(blocks[-1])
                call = (text, new_call_id(self._template)) if kind == "call" else ("", "")
                blocks.append(Block(kind, len(blocks), *call))
                yield from self.open(blocks[-1])
            if kind != "call":
                blocks[-1].parts.append(text)
                yield self.delta(blocks[-1], text)

    def last_chunks(self) -> list[Object]:
        return [*(self.close(self._blocks[-1]) if self._blocks else ()), *self.end()]

    def encode(self, chunks: Iterable[Object]) -> bytes:
        return b"".join([b"event: %b\ndata: %b\n\n" % (c["type"].encode(), msgspec.json.encode(c)) for c in chunks])

    @abstractmethod
    def result(self) -> Object: ...

    @abstractmethod
    def begin(self) -> Iterable[Object]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterable[Object]: ...

    @abstractmethod
    def delta(self, block: Block, text: str) -> Object: ...

    @abstractmethod
    def close(self, block: Block) -> Iterable[Object]: ...

    @abstractmethod
    def end(self) -> Iterable[Object]: ...
