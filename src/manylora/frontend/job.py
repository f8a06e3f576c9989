"""One call's prompts in the engine: submitted together, and read as a stream or at the end."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from manylora.concurrency.lockstep import Lockstep
from manylora.errors import AdapterError, ManyloraError
from manylora.frontend.client import EngineClient
from manylora.frontend.output_state import GenerationState, OutputState
from manylora.frontend.outputs import (
    PoolingOutput,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
    TokenCounts,
)
from manylora.frontend.params import RequestOutputKind, SamplingParams
from manylora.frontend.request import PromptRequest
from manylora.protocol import Abort, Pooling, Request, Sampling
from manylora.tenancy.caller import OPERATOR


class _TokenLimit(NamedTuple):
    max_tokens: int
    error: ManyloraError


class Job:
    """Submits its prompts when it is made, and aborts them at the end of a `with` block.

    A slow reader costs no memory: an output is made when it is read, from all that has come since.
    """

    def __init__(
        self,
        client: EngineClient,
        requests: list[PromptRequest],
        engine_params: list[Sampling | Pooling],
        request_id: str,
        on_done: Callable[["Job"], None],
        *,
        streams: bool = True,
        more: bool = False,
    ) -> None:
        """`more` tells the engine that the caller is about to submit further prompts."""
        self.request_id = request_id
        self.caller = requests[0].model.caller if requests else OPERATOR
        self.finished_prompts = 0
        self.error: ManyloraError | None = None
        self.has_answered = False
        """Whether its reader has had any output."""
        self.counts_output = True
        """False if the generated tokens are no part of the answer."""
        self.uses: Sequence[int] = [1] * len(requests)
        """How often the answer counts each prompt, which is computed once."""
        self._client = client
        self._on_done = on_done
        self._states: list[list[Any]] = []
        """For each prompt, the OutputState of each of its choices."""
        self._engine_requests: list[Request] = []
        self._unread: dict[int, None] = {}
        """The prompts that have output to read, in the order in which they got it."""
        self._pending_prompt_logprobs: set[int] = set()
        """The prompts whose logprobs were asked for, and have not been in an output yet."""
        self._is_aborted = False
        self._waiter: asyncio.Future[None] | None = None
        self._waits_for_any_output = False
        self._token_limit: _TokenLimit | None = None
        self._num_updates = 0

        now = time.time()
        for index, (request, params) in enumerate(zip(requests, engine_params, strict=True)):
            if isinstance(params, Pooling):
                self._add_pooling(index, request, params, now)
            else:
                self._add_generation(index, request, params, now, streams)
        self._num_unfinished = [len(choices) for choices in self._states]
        states = [state for choices in self._states for state in choices]
        client.submit(self._engine_requests, states, more)
        self._ids = [request.id for request in self._engine_requests]
        # A job outlives its answer until the garbage collector runs, so it keeps no pixels.
        self._engine_requests = []
        for request in requests:
            if request.prompt.images:
                request.prompt = request.prompt._replace(images=())
        models = {request.model for request in requests}
        self._held = [model.share_with_job() for model in models]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Any]:
        """Wait for new output, and return an output for each prompt that has any."""
        await self._wait(for_any_output=True)
        if self._pending_prompt_logprobs:
            await self._decode_prompt_logprobs()
        if not self._unread:
            raise StopAsyncIteration
        unread = self._unread
        self._unread = {}
        self.has_answered = True
        return [self._output(index, whole=False) for index in unread]

    @property
    def done(self) -> bool:
        return self.finished_prompts == len(self._states)

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    @property
    def unfinished(self) -> int:
        """How many of the job's sequences are waiting or running."""
        return sum(self._num_unfinished)

    @property
    def first_metrics(self) -> RequestMetrics:
        return self._states[0][0].metrics

    def sequences(self) -> Iterator[tuple[PromptRequest, RequestMetrics]]:
        for choices in self._states:
            for state in choices:
                yield state.request, state.metrics

    def token_counts(self) -> TokenCounts:
        """A prompt's choices share it. One that was aborted before it was computed is free."""
        prompt_tokens = cached_tokens = completion_tokens = 0
        for choices, uses in zip(self._states, self.uses, strict=True):
            first = choices[0].metrics
            generated = sum([choice.metrics.output_tokens for choice in choices])
            if generated or first.last_token_time or first.finish_reason in ("stop", "length"):
                prompt_tokens += uses * first.prompt_tokens
                cached_tokens += first.cached_tokens
            if self.counts_output:
                completion_tokens += generated
        return TokenCounts(prompt_tokens, cached_tokens, completion_tokens)

    async def results(self) -> list[Any]:
        """Wait for the end, and return the whole output of each prompt, in order."""
        with self:
            await self._wait(for_any_output=False)
        await self._decode_prompt_logprobs()
        return [self._output(index, whole=True) for index in range(len(self._states))]

    def abort(self) -> None:
        """End unfinished sequences with what they have, and the finish reason "abort"."""
        if self.done or self._is_aborted:
            return
        self._is_aborted = True
        running = self._client.states
        ids = [request_id for request_id in self._ids if request_id in running]
        self._client.channel.send(Abort(ids))

    def fail(self, error: ManyloraError) -> None:
        """Abort, and raise the error to the reader at once."""
        self.error = self.error or error
        self.abort()
        self._wake_reader()

    def allow_tokens(self, count: int, error: ManyloraError) -> None:
        """Fail with this error once the sequences have together streamed more tokens than this."""
        self._token_limit = _TokenLimit(count, error)

    def on_update(self, state: OutputState, error: ManyloraError | None) -> None:
        if self._token_limit:
            self._num_updates += 1
            if not error and self._num_updates > self._token_limit.max_tokens:
                error = self._token_limit.error
        if error:
            version = state.request.model.version
            if version and isinstance(error, AdapterError):
                version.last_error = error.message
            self.fail(error)

        index = state.index
        if state.metrics.finish_reason:
            self._num_unfinished[index] -= 1
        if self._num_unfinished[index] == 0:
            self.finished_prompts += 1
            self._unread[index] = None
            if self.done:
                self._finish()
        elif self._is_readable(state):
            self._unread[index] = None

        is_awaited = self._unread if self._waits_for_any_output else self.done
        if is_awaited:
            self._wake_reader()

    def _add_pooling(self, index: int, request: PromptRequest, params: Pooling, now: float) -> None:
        prompt = request.prompt
        if prompt.second_segment is not None or prompt.prompt_length:
            values = dict(vars(params))  # quicker than `replace`
            values["second_segment"] = prompt.second_segment
            values["prompt_length"] = prompt.prompt_length
            params = Pooling(**values)
        metrics = RequestMetrics(
            adapter_name=request.model.name,
            adapter_digest=request.model.digest,
            tenant=self.caller.tenant,
            prompt_tokens=len(prompt.token_ids),
            arrival_time=now,
        )
        self._states.append([OutputState(self, index, request, metrics)])
        self._add_engine_request(request, params, streams=False)

    def _add_generation(
        self, index: int, request: PromptRequest, sampling: Sampling, now: float, streams: bool
    ) -> None:
        params = request.params
        assert isinstance(params, SamplingParams)
        num_prompt_tokens = len(request.prompt.token_ids)
        room = request.model.max_model_len - num_prompt_tokens
        if sampling.max_tokens > room:
            sampling = replace(sampling, max_tokens=room, min_tokens=min(sampling.min_tokens, room))
        if params.prompt_logprobs is not None:
            self._pending_prompt_logprobs.add(index)
        # The engine sends each step's tokens only if a reader, a stop string or metrics need them.
        has_reader = streams and params.output_kind is not RequestOutputKind.FINAL_ONLY
        streams = bool(has_reader or params.stop or self._client.times_tokens)

        choices = []
        for choice in range(params.n):
            metrics = RequestMetrics(
                adapter_name=request.model.name,
                adapter_digest=request.model.digest,
                tenant=self.caller.tenant,
                prompt_tokens=num_prompt_tokens,
                max_tokens=sampling.max_tokens,
                n=params.n,
                choice=choice,
                arrival_time=now,
            )
            choices.append(GenerationState(self, index, request, metrics, streams))
            self._add_engine_request(request, _for_choice(sampling, choice), streams)
        self._states.append(choices)

    def _add_engine_request(
        self, request: PromptRequest, params: Sampling | Pooling, streams: bool
    ) -> None:
        caller = self.caller
        cache_salt = request.cache_salt
        if caller.tenant:  # a salt is printable, so no caller can write another tenant's
            cache_salt = f"{caller.tenant}\n{cache_salt}"
        engine_request = Request(
            id=str(next(self._client.numbers)),
            token_ids=request.packed_ids,
            params=params,
            adapter=request.model.adapter,
            stream=streams,
            priority=request.priority,
            tenant=caller.tenant,
            weight=caller.weight,
            fairness_id=caller.fairness_id,
            cache_salt=cache_salt,
            images=request.prompt.images,
        )
        self._engine_requests.append(engine_request)

    def _is_readable(self, state: OutputState) -> bool:
        """Whether an unfinished prompt's new output may be read now."""
        if getattr(state.request.params, "output_kind", None) is RequestOutputKind.FINAL_ONLY:
            return False
        # A prompt's logprobs come with its first choice, and belong in its first output.
        return state.metrics.choice == 0 or state.index not in self._pending_prompt_logprobs

    def _finish(self) -> None:
        for held in self._held:
            held.close()
        self._on_done(self)

    def _wake_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def _wait(self, for_any_output: bool) -> None:
        is_ready = self.error or self.done or (for_any_output and self._unread)
        if not is_ready:
            self._waiter = self._client.attach().create_future()
            self._waits_for_any_output = for_any_output
            try:
                await self._waiter
            except asyncio.CancelledError:
                self.abort()
                raise
        if self.error:
            raise self.error

    async def _decode_prompt_logprobs(self) -> None:
        first_choices = [self._states[index][0] for index in self._pending_prompt_logprobs]
        while True:  # more may arrive while a thread decodes these
            raw = [state for state in first_choices if state.raw_prompt_logprobs is not None]
            if not raw:
                return
            await raw[0].request.model.run(_decode_all, raw, Lockstep())

    def _output(self, index: int, whole: bool) -> RequestOutput | PoolingRequestOutput:
        choices = self._states[index]
        first = choices[0]
        request = first.request
        model = request.model
        common = {
            "request_id": self.request_id,
            "index": index,
            "prompt_token_ids": request.prompt.token_ids,
            "finished": self._num_unfinished[index] == 0,
            "num_cached_tokens": first.metrics.cached_tokens,
            "adapter_name": model.name,
            "adapter_digest": model.digest,
            "lora_request": model.lora_request,
            "metrics": first.metrics,
        }
        if first.pooled is not None:
            return PoolingRequestOutput(outputs=PoolingOutput(first.pooled, model.labels), **common)

        delta = not whole and request.params.output_kind is RequestOutputKind.DELTA
        prompt_logprobs = None
        if not delta or index in self._pending_prompt_logprobs:
            prompt_logprobs = first.prompt_logprobs
        self._pending_prompt_logprobs.discard(index)
        return RequestOutput(
            prompt=request.prompt.text,
            prompt_logprobs=prompt_logprobs,
            outputs=[choice.read(delta) for choice in choices if choice.has_unread or not delta],
            **common,
        )


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    """Each later choice has a seed of its own, and leaves the prompt's logprobs to the first."""
    if choice == 0 or (sampling.seed is None and sampling.prompt_logprobs is None):
        return sampling
    seed = None if sampling.seed is None else (sampling.seed + choice) % 2**63
    return replace(sampling, seed=seed, prompt_logprobs=None)


def _decode_all(states: list[GenerationState], lockstep: Lockstep) -> None:
    for state in states:
        state.decode_prompt_logprobs(lockstep)
