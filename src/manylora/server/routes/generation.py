"""What the routes that generate share: reading a request's sampling, and writing its response."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import msgspec
from fastapi import Request, Response

from manylora.concurrency.lockstep import Lockstep
from manylora.errors import ManyloraError, RequestError
from manylora.frontend.engine_params import check_task
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.outputs import CompletionOutput, Logprob, RequestOutput
from manylora.frontend.params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from manylora.http.errors import body_for
from manylora.server.routes.large import LargeJsonResponse, encode_in_parts
from manylora.server.routes.route import identity_of, json_response
from manylora.server.routes.schemas import (
    MAX_ALLOWED_TOKENS,
    MAX_ANSWER_LOGPROBS,
    MAX_SEQUENCES,
    Generation,
    Object,
    Sampled,
)
from manylora.server.routes.streaming import EventStream
from manylora.server.service import answer_id, service_of
from manylora.text.prompts import Prompt

_INLINE_LOGPROBS = 8192
"""An answer or event with more is written off the event loop."""
_TOKENS_PER_LOGPROB = 8
"""Plain tokens that cost as much to write as one logprob."""
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
_GUIDED = ("json", "regex", "choice", "grammar")


def sampling_params(
    body: Generation, model: ModelHandle, *, defaults: Object | None = None, **settled: Any
) -> SamplingParams:
    """Combine the defaults, the request's own values, and those that its route has `settled`.

    The later win. The defaults are the model's unless they are given.
    """
    check_task(model, "generate")
    given = {
        name: getattr(body, name) for name in body.model_fields_set & Sampled.model_fields.keys()
    }
    if body.stop == "":
        del given["stop"]
    kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
    if defaults is None:
        defaults = model.sampling_defaults
    values = {"max_tokens": None, **defaults, **given, "structured_outputs": _constraint(body)}
    values |= {name: value for name, value in settled.items() if value is not None}
    if body.do_sample is False:
        values["temperature"] = 0.0
    elif body.do_sample and body.temperature is None and not values.get("temperature"):
        values["temperature"] = 1.0  # the model's default is greedy
    limit = model.text.max_tokens_limit
    if limit and (values["max_tokens"] is None or values["max_tokens"] > limit):
        values["max_tokens"] = limit
    return SamplingParams(**values, output_kind=kind, skip_sampling_mask=True)


def _constraint(body: Generation) -> StructuredOutputsParams | None:
    """Gather every way to ask for structured output, and refuse two that conflict."""
    asked = [(kind, getattr(body, f"guided_{kind}")) for kind in (*_GUIDED, "whitespace_pattern")]
    asked.append(("structural_tag", body.structural_tag))
    if body.structured_outputs:
        asked += body.structured_outputs.model_dump(by_alias=True, exclude_defaults=True).items()
    wanted = body.response_format
    if wanted and wanted.type != "text":
        if wanted.type == "json_object":
            asked.append(("json_object", True))
        elif wanted.type == "structural_tag":
            asked.append(("structural_tag", wanted.model_dump(exclude_none=True)))
        elif wanted.json_schema:
            asked.append(("json", wanted.json_schema.schema_))
        else:
            raise RequestError(
                'response_format needs "json_schema": {"schema": {...}}.', "response_format"
            )
    settings: Object = {}
    for name, value in asked:
        if value is not None and settings.setdefault(name, value) != value:
            raise RequestError(
                f"The request has two different {name} constraints; keep one.", "structured_outputs"
            )
    return StructuredOutputsParams(**settings) if settings else None


def finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _LOWEST_LOGPROB)


def prompt_logprobs(output: RequestOutput) -> list[dict[int, Object] | None]:
    positions: list[dict[int, Object] | None] = []
    for position in output.prompt_logprobs or ():
        if position is None:
            positions.append(None)
            continue
        entries = {}
        for token, logprob in position.items():
            entries[token] = logprob._asdict() | {"logprob": finite(logprob)}
        positions.append(entries)
    return positions


class ResponseWriter(ABC):
    """Submits a request, counts its tokens, and sends its answer whole or as events."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    ending = b"data: [DONE]\n\n"
    repeats_prompt = False
    """Whether each choice has a copy of its prompt, or of its logprobs."""
    only_echoes = False
    """Whether the answer leaves out what was generated."""

    def __init__(self, request: Request, body: Generation, model: ModelHandle) -> None:
        self._service = service_of(request)
        self._caller = model.caller
        self._generation = body
        self._model = model
        self._tokens_as_ids = (
            body.return_tokens_as_token_ids or self._service.return_tokens_as_token_ids
        )
        self._head = {
            "id": answer_id(self.id_prefix, request, body.request_id),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.name or self._service.base_names[0],
        }
        # What a token costs to write, counted in logprobs.
        self._token_cost = 0.0
        self._prompt_token_cost = 0.0
        self._started: set[int] = set()
        """The prompts that have had an output."""
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._completion_tokens = 0
        self._lockstep: Lockstep | None = None
        """It is set while a thread writes something large."""

    async def respond(self, prompts: list[Prompt], params: SamplingParams) -> Response:
        body = self._generation
        if len(prompts) * body.n > MAX_SEQUENCES:
            raise RequestError(
                f"{len(prompts)} prompts times n={body.n} is over {MAX_SEQUENCES}; send fewer.", "n"
            )
        self._set_costs(params)
        self._check_size(prompts, params)
        self._service.check_room(self._caller, len(prompts) * body.n)
        job = await self._service.engine.submit(
            self._model,
            prompts,
            params,
            request_id=str(self._head["id"]),
            priority=body.priority,
            cache_salt=body.cache_salt,
        )
        job.counts_output = not self.only_echoes
        if params.logprobs is not None:
            cure = "Ask for fewer logprobs, tokens or choices in one request."
            too_many = RequestError(
                f"The answer has passed {MAX_ANSWER_LOGPROBS:,} logprobs. {cure}", "logprobs"
            )
            job.allow_tokens(MAX_ANSWER_LOGPROBS // (params.logprobs + 1), too_many)
        if body.stream:
            return EventStream(job, self)
        with job:
            outputs: list[Any] = await job.results()
        identity = identity_of(outputs[0])
        if not self._is_large(outputs):
            return json_response(self.whole(outputs), identity)
        lockstep = Lockstep()
        self._lockstep = lockstep
        return await self._model.run(
            lambda: LargeJsonResponse(self.whole(outputs), identity, lockstep)
        )

    async def events(self, outputs: list[RequestOutput]) -> bytes:
        chunks = self.chunks(outputs)
        if not self._is_large(outputs):
            self._lockstep = None
            return self.encode(chunks)
        self._lockstep = Lockstep()
        return await self._model.run(self.encode, chunks)

    @abstractmethod
    def whole(self, outputs: list[RequestOutput]) -> Object:
        """Return the body of a response that is not streamed."""

    @abstractmethod
    def chunks(self, outputs: list[RequestOutput]) -> Iterator[Object]:
        """Yield a stream's chunks for these new outputs."""

    @abstractmethod
    def last_chunks(self) -> list[Object]:
        """Return the chunks that end a stream which has finished."""

    def failure(self, error: ManyloraError) -> Object:
        """Return the last chunk of a stream that breaks off."""
        return body_for(error, self._caller)

    def encode(self, chunks: Iterable[Object]) -> bytes:
        return b"".join([b"data: %b\n\n" % self.json(chunk) for chunk in chunks])

    def json(self, content: Object) -> bytes:
        if self._lockstep:
            return encode_in_parts(content, self._lockstep)
        return msgspec.json.encode(content)

    def about_prompt(self, output: RequestOutput) -> Object:
        """Return fields for the top level of the answer, or of its first chunk."""
        return {}

    def generated_count(self, output: RequestOutput) -> int:
        if self.only_echoes:
            return 0
        return sum([len(completion.token_ids) for completion in output.outputs])

    def _set_costs(self, params: SamplingParams) -> None:
        if params.logprobs is None:
            self._token_cost = 1 / _TOKENS_PER_LOGPROB
        else:
            self._token_cost = params.logprobs + 1
        copies = params.n if self.repeats_prompt else 1
        if params.prompt_logprobs is None:
            self._prompt_token_cost = copies / _TOKENS_PER_LOGPROB
        else:
            self._prompt_token_cost = copies * (params.prompt_logprobs + 1)

    def _check_size(self, prompts: list[Prompt], params: SamplingParams) -> None:
        prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        if self._prompt_token_cost * prompt_tokens > MAX_ANSWER_LOGPROBS:
            raise RequestError(
                f"The answer would hold over {MAX_ANSWER_LOGPROBS:,} logprobs of its prompts, or "
                f"{_TOKENS_PER_LOGPROB} times as many of their tokens. Ask for fewer logprobs, "
                "prompts or choices."
            )
        if len(params.allowed_token_ids or ()) * len(prompts) * params.n > MAX_ALLOWED_TOKENS:
            message = (
                f"allowed_token_ids times the number of sequences is over {MAX_ALLOWED_TOKENS:,}; "
                "send fewer."
            )
            raise RequestError(message, "allowed_token_ids")

    def _is_large(self, outputs: list[RequestOutput]) -> bool:
        size = 0.0
        for output in outputs:
            for completion in output.outputs:
                size += len(completion.token_ids) * self._token_cost
            if self.repeats_prompt or output.index not in self._started:
                size += len(output.prompt_token_ids) * self._prompt_token_cost
        return size > _INLINE_LOGPROBS

    def _count(self, output: RequestOutput) -> Object:
        """Add an output to the usage. If it is its prompt's first, return `about_prompt`."""
        self._completion_tokens += self.generated_count(output)
        if output.index in self._started:
            return {}
        self._started.add(output.index)
        self._head["system_fingerprint"] = identity_of(output)
        self._prompt_tokens += len(output.prompt_token_ids)
        self._cached_tokens += output.num_cached_tokens
        return self.about_prompt(output)


class ChoicesWriter(ResponseWriter):
    """Writes a response that is a list of choices. Subclasses word each choice."""

    def whole(self, outputs: list[RequestOutput]) -> Object:
        extras: Object = {}
        choices = []
        for output in outputs:
            extras = self._count(output)
            for each in output.outputs:  # encoded at once, since that takes far less memory
                choices.append(msgspec.Raw(self.json(self.choice(output, each))))
        return self._head | {"choices": choices, "usage": self._usage()} | extras

    def chunks(self, outputs: list[RequestOutput]) -> Iterator[Object]:
        for output in outputs:
            extras = self._count(output)
            if self._generation.stream_options.continuous_usage_stats:
                extras["usage"] = self._usage()
            for completion in output.outputs:
                for choice in self.deltas(output, completion):
                    yield {**self._head, "choices": [choice], **extras}

    def last_chunks(self) -> list[Object]:
        if not self._generation.stream_options.include_usage:
            return []
        return [self._head | {"choices": [], "usage": self._usage()}]

    @abstractmethod
    def choice(self, output: RequestOutput, completion: CompletionOutput) -> Object:
        """Return one choice of a whole answer."""

    @abstractmethod
    def deltas(self, output: RequestOutput, completion: CompletionOutput) -> list[Object]:
        """Return what is new in one choice of a stream, as one choice for each chunk."""

    def token_name(self, token: int, logprob: Logprob | None = None) -> str:
        if self._lockstep:
            self._lockstep.give_way()
        if self._tokens_as_ids or self._service.engine.args.skip_tokenizer_init:
            return f"token_id:{token}"
        if logprob is not None and logprob.decoded_token is not None:
            return logprob.decoded_token
        return self._model.tokenizer.token_text(token)

    def _usage(self) -> Object:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
