"""POST /v1/completions."""

from collections.abc import Sequence

from fastapi import Request, Response

from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.outputs import CompletionOutput, PositionLogprobs, RequestOutput
from manylora.server.routes.generation import (
    ChoicesWriter,
    finite,
    prompt_logprobs,
    sampling_params,
)
from manylora.server.routes.inputs import as_prompt_list, tokenize_options
from manylora.server.routes.route import resolve_model
from manylora.server.routes.schemas import CompletionRequest, Object
from manylora.server.service import CallerOf


async def complete(body: CompletionRequest, request: Request, caller: CallerOf) -> Response:
    """Continue one prompt or several, with the adapter named in `model`."""
    with await resolve_model(request, caller, body) as model:
        writer = _CompletionWriter(request, body, model)
        prompt_top = body.prompt_logprobs
        if body.echo and body.logprobs is not None:
            prompt_top = body.logprobs if prompt_top is None else max(prompt_top, body.logprobs)
        params = sampling_params(
            body,
            model,
            max_tokens=1 if writer.only_echoes else body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=prompt_top,
        )
        prompts = await model.tokenize(as_prompt_list(body.prompt), tokenize_options(body))
        return await writer.respond(prompts, params)


class _CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: Request, body: CompletionRequest, model: ModelHandle) -> None:
        super().__init__(request, body, model)
        self._body = body
        self.repeats_prompt = body.echo or body.return_token_ids or body.prompt_logprobs is not None
        self.only_echoes = body.echo and body.max_tokens == 0
        self._offsets: dict[int, int] = {}
        """How much text each choice has had."""
        self._prompts: dict[int, RequestOutput] = {}
        """Each prompt's first output, which alone has its logprobs."""
        self._echoes: dict[int, Object] = {}
        """The table of each prompt's logprobs, which its choices share."""

    def deltas(self, output: RequestOutput, completion: CompletionOutput) -> list[Object]:
        return [self.choice(output, completion)]

    def choice(self, output: RequestOutput, completion: CompletionOutput) -> Object:
        body = self._body
        index = output.index * body.n + completion.index
        if self.only_echoes:
            completion = CompletionOutput(completion.index, "", [], finish_reason="length")
        choice = {
            "index": index,
            "text": completion.text,
            "logprobs": None,
            "finish_reason": completion.finish_reason,
            "stop_reason": completion.stop_reason,
        }
        echo: Object = {}
        if index not in self._offsets:
            self._offsets[index] = 0
            first = self._prompts.setdefault(output.index, output)
            if body.echo:
                choice["text"] = self._prompt_text(first) + completion.text
            if body.echo and body.logprobs is not None:
                echo = self._echo(first)
                self._offsets[index] = sum(map(len, echo["tokens"]))
            if body.prompt_logprobs is not None:
                choice["prompt_logprobs"] = prompt_logprobs(first)
            if body.return_token_ids:
                choice["prompt_token_ids"] = first.prompt_token_ids
        if body.logprobs is not None:
            table = self._logprobs(
                self._offsets[index], completion.token_ids, completion.logprobs or []
            )
            self._offsets[index] += sum(map(len, table["tokens"]))
            if echo:
                table = {name: echo[name] + column for name, column in table.items()}
            choice["logprobs"] = table
        if body.return_token_ids:
            choice["token_ids"] = completion.token_ids
        return choice

    def _prompt_text(self, output: RequestOutput) -> str:
        if output.prompt is not None or self._service.engine.args.skip_tokenizer_init:
            return output.prompt or ""
        return self._model.tokenizer.decode(output.prompt_token_ids)

    def _echo(self, output: RequestOutput) -> Object:
        if output.index not in self._echoes:
            self._echoes[output.index] = self._logprobs(
                0, output.prompt_token_ids, output.prompt_logprobs or []
            )
        return self._echoes[output.index]

    def _logprobs(
        self, offset: int, tokens: list[int], positions: Sequence[PositionLogprobs | None]
    ) -> Object:
        table: Object = {"text_offset": [], "token_logprobs": [], "tokens": [], "top_logprobs": []}
        for token, position in zip(tokens, positions, strict=True):
            name, logprob, top = self._describe(token, position)
            table["text_offset"].append(offset)
            table["tokens"].append(name)
            table["token_logprobs"].append(logprob)
            table["top_logprobs"].append(top)
            offset += len(name)
        return table

    def _describe(
        self, token: int, position: PositionLogprobs | None
    ) -> tuple[str, float | None, dict[str, float] | None]:
        """Return a token's text, its logprob, and the likeliest tokens in its place."""
        if not position:  # a prompt's first token
            return self.token_name(token), None, None
        name = self.token_name(token, position[token])
        logprob = finite(position[token])
        if len(position) == 1:
            return name, logprob, {name: logprob}
        return name, logprob, self._top(position)

    def _top(self, position: PositionLogprobs) -> dict[str, float]:
        """Where two tokens have the same text, the likelier one keeps it."""
        top: dict[str, float] = {}
        for token, logprob in sorted(position.items(), key=lambda item: -item[1].logprob):
            top.setdefault(self.token_name(token, logprob), finite(logprob))
        return top
