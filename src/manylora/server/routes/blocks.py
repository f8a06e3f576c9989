"""What /v1/responses and /v1/messages share: a chat's reply as a list of blocks, streamed as named
events.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
from fastapi import Request
from pydantic import ValidationError, model_validator

from manylora.chat.replies.parser import Kind
from manylora.errors import RequestError
from manylora.frontend.chat import PreparedChat
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.outputs import CompletionOutput, RequestOutput
from manylora.server.routes.generation import ResponseWriter
from manylora.server.routes.schemas import (
    ChatSettings,
    Generation,
    Inference,
    Object,
    Sampled,
    describe_invalid,
)

_ONLY_IN_CHAT = ("chat_template", "documents", "continue_final_message", "logprobs", "echo")
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag")


class Translated(Inference, Sampled):
    """A request that becomes a chat. It takes vLLM's further fields for sampling as they are."""

    lacking = {
        **Generation.lacking,
        **dict.fromkeys(_ONLY_IN_CHAT, "use /v1/chat/completions"),
        **dict.fromkeys(_GUIDED, "use `structured_outputs`"),
    }
    neutral = Generation.neutral
    synonyms = Generation.synonyms

    do_sample: bool | None = None
    stream: bool = False
    chat_template_kwargs: Object = {}
    structured_outputs: Object | None = None

    @model_validator(mode="after")
    def _refuse_what_has_no_place_in_the_answer(self) -> Self:
        if self.n > 1:
            raise RequestError("n is not supported; send several requests.", "n")
        if self.prompt_logprobs:
            raise RequestError(
                "prompt_logprobs is not supported; use /v1/chat/completions.", "prompt_logprobs"
            )
        return self

    def settings(self, **fields: Any) -> ChatSettings:
        shared = {
            name: getattr(self, name)
            for name in self.model_fields_set & Translated.model_fields.keys()
        }
        given = {name: value for name, value in fields.items() if value is not None}
        try:
            return ChatSettings.model_validate(shared | given)
        except ValidationError as error:
            raise describe_invalid(
                [{**each, "loc": ("body", *each["loc"])} for each in error.errors()]
            ) from None


def member(holder: Any, key: str, kind: Any, param: str) -> Any:
    """A member that an object within a request must have."""
    value = holder.get(key) if isinstance(holder, dict) else None
    if not isinstance(value, kind):
        raise RequestError(f"An item of {param} lacks `{key}`, or has it in a wrong type.", param)
    return value


@dataclass
class ReplyBlock:
    kind: Kind
    index: int
    name: str = ""
    call_id: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The block's text, which for a call is its arguments."""
        return "".join(self.parts)

    def arguments(self) -> Object | None:
        """Return a call's parsed arguments, or None if they were cut off or cannot be sent."""
        try:
            return msgspec.json.decode(self.text)
        except (msgspec.DecodeError, RecursionError):
            return None


class BlocksWriter(ResponseWriter):
    """Writes a reply as blocks. A whole response is the last state of what a stream reports."""

    ending = b""

    def __init__(
        self, request: Request, body: ChatSettings, model: ModelHandle, chat: PreparedChat
    ) -> None:
        super().__init__(request, body, model)
        self._chat = chat
        self._reader = chat.reader()
        self._blocks: list[ReplyBlock] = []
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
        for kind, text in self._reader.read(completion):
            if kind == "call":
                yield from self._start(
                    ReplyBlock(kind, len(blocks), text, self._chat.new_call_id())
                )
                continue
            if kind != "arguments" and (not blocks or blocks[-1].kind != kind):
                yield from self._start(ReplyBlock(kind, len(blocks)))
            blocks[-1].parts.append(text)
            yield from self.delta(blocks[-1], text)

    def _start(self, block: ReplyBlock) -> Iterator[Object]:
        if self._blocks:
            yield from self.close(self._blocks[-1])
        self._blocks.append(block)
        yield from self.open(block)

    def last_chunks(self) -> list[Object]:
        chunks: list[Object] = []
        if self._blocks:
            chunks += self.close(self._blocks[-1])
        chunks += self.end()
        return chunks

    def encode(self, chunks: Iterable[Object]) -> bytes:
        events = []
        for chunk in chunks:
            name = chunk["type"].encode()
            events.append(b"event: %b\ndata: %b\n\n" % (name, self.json(chunk)))
        return b"".join(events)

    @abstractmethod
    def result(self) -> Object:
        """Return the response as it now stands."""

    @abstractmethod
    def begin(self) -> Iterable[Object]:
        """Return the events that come before the first block."""

    @abstractmethod
    def open(self, block: ReplyBlock) -> Iterable[Object]:
        """Return the events that start a block."""

    @abstractmethod
    def delta(self, block: ReplyBlock, text: str) -> Iterable[Object]:
        """Return the events that add text to a block."""

    @abstractmethod
    def close(self, block: ReplyBlock) -> Iterable[Object]:
        """Return the events that end a block."""

    @abstractmethod
    def end(self) -> Iterable[Object]:
        """Return the events that come after the last block."""
