"""POST /v1/chat/completions."""

import uuid
from dataclasses import dataclass, replace

from fastapi import Request, Response

from manylora.errors import RequestError
from manylora.frontend.outputs import CompletionOutput, Logprob, RequestOutput
from manylora.frontend.params import SamplingParams, StructuredOutputsParams
from manylora.frontend.target import Target
from manylora.server.generation import Answer, finite, prompt_logprobs, sampling_params
from manylora.server.inputs import tokenize_chat, tool_definitions
from manylora.server.schemas import ChatRequest, Object, Tool
from manylora.server.service import service_of
from manylora.text.tools import ToolParser, detect_format, forced_schema


async def chat(body: ChatRequest, request: Request) -> Response:
    """Answer a conversation, with the adapter named in `model` and its own chat template."""
    service = service_of(request)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs=true.", "top_logprobs")
    with await service.engine.resolve(body.model) as model:
        params = sampling_params(
            body,
            model,
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        variables = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
        prompts = await tokenize_chat(request, model, body, body.messages, replying=True, **variables)
        tool_format, params = _plan_tools(body, model, params, service.tool_format)
        return await _Chat(request, body, model, tool_format).respond(prompts, params)


def _plan_tools(
    body: ChatRequest, model: Target, params: SamplingParams, configured: str | None
) -> tuple[str | None, SamplingParams]:
    """The format in which calls will come, if any may, and the sampling that gets them."""
    choice = body.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not body.tools):
        return None, params
    if choice == "auto":
        if not (found := configured or detect_format(body.chat_template or model.tokenizer.chat_template)):
            raise RequestError(
                "This model's chat template shows no tool format that manylora reads (Hermes, Qwen or Llama 3). "
                'Set tool_choice to "required" or to one tool, or start the server with --tool-call-parser.',
                "tool_choice",
            )
        return found, replace(params, skip_special_tokens=False)  # The tags around a call may be special tokens.
    name = choice.function.name if isinstance(choice, Tool) else None
    if params.structured_outputs:
        raise RequestError("A forced tool call cannot also follow another constraint; keep one.", "tool_choice")
    schema = forced_schema(tool_definitions(body), name, parallel=body.parallel_tool_calls)
    return "forced", replace(params, structured_outputs=StructuredOutputsParams(json=schema))


@dataclass
class _Turn:
    parser: ToolParser | None
    calls: int = 0


class _Chat(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: Request, body: ChatRequest, model: Target, tool_format: str | None) -> None:
        super().__init__(request, body, model)
        self._body = body
        self._tool_format = tool_format
        self._turns: dict[int, _Turn] = {}
        last = body.messages[-1]
        continues = body.continue_final_message or body.add_generation_prompt is False
        self._role = last.get("role", "assistant") if continues else "assistant"
        self._echo = _text_of(last) if body.echo and last.get("role") == self._role else ""

    def about_prompt(self, output: RequestOutput) -> Object:
        fields: Object = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(output)
        return fields

    def choice(self, output: RequestOutput, completion: CompletionOutput) -> Object:
        content, calls, choice = self._read(self._begin(completion), completion)
        content = self._echo + content
        message = {"role": self._role, "content": None if calls and not content.strip() else content, "refusal": None}
        if calls:
            message["tool_calls"] = [{key: value for key, value in call.items() if key != "index"} for call in calls]
        return choice | {"message": message}

    def deltas(self, output: RequestOutput, completion: CompletionOutput) -> list[Object]:
        choices = []
        if (turn := self._turns.get(completion.index)) is None:
            turn = self._begin(completion)
            opening = {"role": self._role, "content": self._echo}
            choices.append({"index": completion.index, "delta": opening, "logprobs": None, "finish_reason": None})
        content, calls, choice = self._read(turn, completion)
        choice["delta"] = {"content": content or None, "tool_calls": calls} if calls else {"content": content}
        choices.append(choice)
        return choices

    def _begin(self, completion: CompletionOutput) -> _Turn:
        names = [tool.function.name for tool in self._body.tools or ()]
        turn = self._turns[completion.index] = _Turn(
            ToolParser(self._tool_format, names) if self._tool_format else None
        )
        return turn

    def _read(self, turn: _Turn, completion: CompletionOutput) -> tuple[str, list[Object], Object]:
        """New content, new tool calls, and the choice that goes around them."""
        body = self._body
        content, calls, reason = completion.text, [], completion.finish_reason
        if turn.parser:
            content, parsed = turn.parser.feed(content, final=reason is not None)
            for call in parsed:
                if body.parallel_tool_calls or not turn.calls:
                    function = {"name": call.name, "arguments": call.arguments}
                    call_id = f"call_{uuid.uuid4().hex[:24]}"
                    calls.append({"index": turn.calls, "id": call_id, "type": "function", "function": function})
                    turn.calls += 1
            if reason == "stop" and turn.calls and not isinstance(body.tool_choice, Tool):
                reason = "tool_calls"
        choice: Object = {
            "index": completion.index,
            "logprobs": self._logprobs(completion) if body.logprobs else None,
            "finish_reason": reason,
            "stop_reason": completion.stop_reason,
        }
        if body.return_token_ids:
            choice["token_ids"] = completion.token_ids
        return content, calls, choice

    def _logprobs(self, completion: CompletionOutput) -> Object:
        content = []
        for token, position in zip(completion.token_ids, completion.logprobs or (), strict=True):
            best = sorted(position.items(), key=lambda item: -item[1].logprob)[: self._body.top_logprobs]
            content.append(self._entry(token, position[token]) | {"top_logprobs": [self._entry(*top) for top in best]})
        return {"content": content}

    def _entry(self, token: int, logprob: Logprob) -> Object:
        raw = self._model.tokenizer.token_bytes(token)
        return {"token": self.token_name(token, logprob), "logprob": finite(logprob), "bytes": list(raw)}


def _text_of(message: Object) -> str:
    content = message.get("content") or ""
    return (
        content
        if isinstance(content, str)
        else "\n".join(part if isinstance(part, str) else part.get("text", "") for part in content)
    )
