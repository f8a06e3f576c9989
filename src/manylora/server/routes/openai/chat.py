"""POST /v1/chat/completions."""

from fastapi import Request, Response

from manylora.chat.conversation import Message
from manylora.frontend.chat import PreparedChat, ReplyReader
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.outputs import CompletionOutput, Logprob, RequestOutput
from manylora.server.routes.generation import ChoicesWriter, finite, prompt_logprobs
from manylora.server.routes.inputs import conversation_of, prepare
from manylora.server.routes.route import resolve_model
from manylora.server.routes.schemas import ChatRequest, Object, Tool
from manylora.server.service import CallerOf


async def chat(body: ChatRequest, request: Request, caller: CallerOf) -> Response:
    """Answer a conversation, with the adapter named in `model` and its own chat template."""
    with await resolve_model(request, caller, body) as model:
        conversation = await conversation_of(model, body, body.messages)
        prepared = await prepare(request, model, body, conversation)
        writer = _ChatWriter(request, body, model, prepared, conversation.messages[-1])
        return await writer.respond([prepared.prompt], prepared.params)


class _ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        request: Request,
        body: ChatRequest,
        model: ModelHandle,
        chat: PreparedChat,
        last: Message,
    ) -> None:
        super().__init__(request, body, model)
        self._body = body
        self._chat = chat
        self._readers: dict[int, ReplyReader] = {}
        continues = body.continue_final_message or body.add_generation_prompt is False
        self._role = last.role if continues else "assistant"
        self._echo = last.text if body.echo and last.role == self._role else ""

    def about_prompt(self, output: RequestOutput) -> Object:
        fields: Object = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(output)
        return fields

    def choice(self, output: RequestOutput, completion: CompletionOutput) -> Object:
        parts, choice = self._read(self._begin(completion), completion)
        content = self._echo + parts.get("content", "")
        calls = [
            {key: value for key, value in call.items() if key != "index"}
            for call in parts.get("tool_calls", ())
        ]
        message: Object = {"role": self._role, "content": content, "refusal": None}
        if (calls or "reasoning" in parts) and not content.strip():
            message["content"] = None
        if self._chat.format and self._chat.format.splits:
            message["reasoning"] = parts.get("reasoning")
        if calls:
            message["tool_calls"] = calls
        return choice | {"message": message}

    def deltas(self, output: RequestOutput, completion: CompletionOutput) -> list[Object]:
        choices = []
        reader = self._readers.get(completion.index)
        if reader is None:
            reader = self._begin(completion)
            opening = {"role": self._role, "content": self._echo}
            choices.append(
                {
                    "index": completion.index,
                    "delta": opening,
                    "logprobs": None,
                    "finish_reason": None,
                }
            )
        parts, choice = self._read(reader, completion)
        choice["delta"] = parts or {"content": ""}
        choices.append(choice)
        return choices

    def _begin(self, completion: CompletionOutput) -> ReplyReader:
        reader = self._chat.reader()
        self._readers[completion.index] = reader
        return reader

    def _read(self, reader: ReplyReader, completion: CompletionOutput) -> tuple[Object, Object]:
        """Return what is new, in the fields of a delta, and the choice that goes around it."""
        body = self._body
        index = reader.calls - 1
        parts: Object = {}
        calls: list[Object] = []
        for kind, text in reader.read(completion):
            if kind == "call":
                index += 1
                call_id = self._chat.new_call_id()
                function = {"name": text, "arguments": ""}
                calls.append(
                    {"index": index, "id": call_id, "type": "function", "function": function}
                )
            elif kind != "arguments":
                parts[kind] = parts.get(kind, "") + text
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:
                calls.append({"index": index, "function": {"arguments": text}})
        if calls:
            parts["tool_calls"] = calls
        reason = reader.finish_reason
        if reason == "stop" and reader.calls and not isinstance(body.tool_choice, Tool):
            reason = "tool_calls"
        choice: Object = {
            "index": completion.index,
            "logprobs": self._logprobs(completion) if body.logprobs else None,
            "finish_reason": reason,
            "stop_reason": completion.stop_reason,
        }
        if body.return_token_ids:
            choice["token_ids"] = completion.token_ids
        return parts, choice

    def _logprobs(self, completion: CompletionOutput) -> Object:
        content = []
        for token, position in zip(completion.token_ids, completion.logprobs or (), strict=True):
            best_first = sorted(position.items(), key=lambda item: -item[1].logprob)
            best = best_first[: self._body.top_logprobs]
            entry = self._entry(token, position[token])
            entry["top_logprobs"] = [self._entry(*top) for top in best]
            content.append(entry)
        return {"content": content}

    def _entry(self, token: int, logprob: Logprob) -> Object:
        raw = self._model.tokenizer.token_bytes(token)
        return {
            "token": self.token_name(token, logprob),
            "logprob": finite(logprob),
            "bytes": list(raw),
        }
