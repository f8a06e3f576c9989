"""One call's prompts in the engine: checked together, submitted together, and read as a stream or
at the end.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from manylora.errors import AdapterError, ManyloraError
from manylora.frontend.client import EngineClient
from manylora.frontend.output_state import Entry, OutputState, TextTracker
from manylora.frontend.outputs import (
    PoolingOutput,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
)
from manylora.frontend.params import RequestOutputKind, SamplingParams
from manylora.protocol import Abort, Pooling, Request, Sampling
from manylora.tenancy.caller import current_caller


class Job:
    """A slow reader costs no memory: outputs are made when they are read, from all that has come
    since.
    """

    def __init__(
        self,
        client: EngineClient,
        entries: list[Entry],
        checked: list[Sampling | Pooling],
        request_id: str,
        on_done: Callable[["Job"], None],
        *,
        streams: bool = True,
        more: bool = False,
    ) -> None:
        self.request_id = request_id
        self.finished_prompts = 0
        self.caller = current_caller()
        self._client, self._on_done = client, on_done
        self._groups: list[list[Any]] = []
        self._requests: list[Request] = []
        self._news: dict[int, None] = {}
        self.error: ManyloraError | None = None
        self._aborted = False
        self._waiter: asyncio.Future[None] | None = None
        self._wakes_for_news = False
        self._allowance: tuple[int, ManyloraError] | None = None
        self._updates = 0
        now = time.time()
        for index, (entry, params) in enumerate(zip(entries, checked, strict=True)):
            if isinstance(params, Pooling):
                self._add_pooling(index, entry, params, now)
            else:
                self._add_choices(index, entry, params, now, streams)
        self._unfinished = list(map(len, self._groups))
        client.submit(
            self._requests, [tracker for group in self._groups for tracker in group], more
        )
        self._versions = [
            target.version.retain()
            for target in {entry.target for entry in entries}
            if target.version
        ]
        self._pending_prompt_logprobs = {
            index
            for index, entry in enumerate(entries)
            if getattr(entry.params, "prompt_logprobs", None) is not None
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Any]:
        """An output for each prompt that has news."""
        await self._wait(for_news=True)
        if self._pending_prompt_logprobs:
            await self._name_prompt_logprobs()
        if not self._news:
            raise StopAsyncIteration
        news, self._news = self._news, {}
        return [self._output(index, whole=False) for index in news]

    @property
    def done(self) -> bool:
        return self.finished_prompts == len(self._groups)

    @property
    def has_news(self) -> bool:
        return bool(self._news)

    @property
    def unfinished(self) -> int:
        return sum(self._unfinished)

    async def results(self) -> list[Any]:
        """The whole output of each prompt, in order."""
        with self:
            await self._wait(for_news=False)
        await self._name_prompt_logprobs()
        return [self._output(index, whole=True) for index in range(len(self._groups))]

    def abort(self) -> None:
        """Unfinished sequences end with what they have, and the finish reason "abort"."""
        if not self.done and not self._aborted:
            self._aborted = True
            self._client.channel.send(
                Abort([each.id for each in self._requests if each.id in self._client.trackers])
            )

    def fail(self, error: ManyloraError) -> None:
        """Abort, and raise the error to the reader at once."""
        self.error = self.error or error
        self.abort()
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def allow_tokens(self, count: int, error: ManyloraError) -> None:
        """Fail with this error once the sequences have together generated more, a token at a time."""
        self._allowance = count, error

    def note(self, tracker: OutputState, error: ManyloraError | None) -> None:
        index = tracker.index
        if self._allowance:
            self._updates += 1
            error = error or (self._allowance[1] if self._updates > self._allowance[0] else None)
        if error:
            if isinstance(error, AdapterError) and (version := tracker.entry.target.version):
                version.last_error = str(error)
            self.fail(error)
        if tracker.metrics.finish_reason:
            self._unfinished[index] -= 1
        if not self._unfinished[index]:
            self.finished_prompts += 1
            self._news[index] = None
            if self.done:
                self._finish()
        elif self._is_readable(tracker):
            self._news[index] = None
        waiter = self._waiter
        if waiter and (self._news if self._wakes_for_news else self.done) and not waiter.done():
            waiter.set_result(None)

    def _add_pooling(self, index: int, entry: Entry, params: Pooling, now: float) -> None:
        token_ids, _, second_segment, prompt_length, _ = entry.prompt
        if second_segment is not None or prompt_length:
            parts: dict[str, Any] = {
                "second_segment": second_segment,
                "prompt_length": prompt_length,
            }
            params = Pooling(**vars(params) | parts)  # quicker than `replace`
        metrics = RequestMetrics(
            adapter_name=entry.target.name,
            tenant=self.caller.tenant,
            prompt_tokens=len(token_ids),
            arrival_time=now,
        )
        self._groups.append([OutputState(self, index, entry, metrics)])
        self._add_request(entry, params, False)

    def _add_choices(
        self, index: int, entry: Entry, first: Sampling, now: float, streams: bool
    ) -> None:
        asked = entry.params
        assert isinstance(asked, SamplingParams)
        length = len(entry.prompt.token_ids)
        if first.max_tokens > (room := entry.target.max_model_len - length):
            first = replace(first, max_tokens=room, min_tokens=min(first.min_tokens, room))
        is_read = streams and asked.output_kind is not RequestOutputKind.FINAL_ONLY
        streams = bool(is_read or asked.stop or self._client.observer)
        self._groups.append(group := [])
        for choice in range(asked.n):
            seed = None if first.seed is None else (first.seed + choice) % 2**63
            metrics = RequestMetrics(
                adapter_name=entry.target.name,
                tenant=self.caller.tenant,
                prompt_tokens=length,
                max_tokens=first.max_tokens,
                n=asked.n,
                choice=choice,
                arrival_time=now,
            )
            group.append(TextTracker(self, index, entry, metrics, streams))
            self._add_request(
                entry, replace(first, seed=seed, prompt_logprobs=None) if choice else first, streams
            )

    def _add_request(self, entry: Entry, params: Sampling | Pooling, streams: bool) -> None:
        caller = self.caller
        request = Request(
            id=str(next(self._client.numbers)),
            token_ids=entry.packed,
            params=params,
            adapter=entry.target.adapter,
            stream=streams,
            priority=entry.priority,
            tenant=caller.tenant,
            weight=caller.weight,
            fairness_id=caller.fairness_id,
            # A salt is printable, so no caller can write another tenant's.
            cache_salt=f"{caller.tenant}\n{entry.cache_salt}"
            if caller.tenant
            else entry.cache_salt,
        )
        self._requests.append(request)

    def _is_readable(self, tracker: OutputState) -> bool:
        """A prompt's logprobs come with its first choice, and belong in its first output."""
        if getattr(tracker.entry.params, "output_kind", None) is RequestOutputKind.FINAL_ONLY:
            return False
        return not tracker.metrics.choice or tracker.index not in self._pending_prompt_logprobs

    def _finish(self) -> None:
        while self._versions:
            self._versions.pop().release()
        self._on_done(self)

    async def _wait(self, for_news: bool) -> None:
        if not (self.error or self.done or (for_news and self._news)):
            self._waiter, self._wakes_for_news = self._client.enter().create_future(), for_news
            try:
                await self._waiter
            except asyncio.CancelledError:
                self.abort()
                raise
        if self.error:
            raise self.error

    async def _name_prompt_logprobs(self) -> None:
        firsts = [self._groups[index][0] for index in self._pending_prompt_logprobs]
        while unnamed := [tracker for tracker in firsts if tracker.unnamed is not None]:
            await unnamed[0].entry.target.run(_name_all, unnamed)

    def _output(self, index: int, whole: bool) -> RequestOutput | PoolingRequestOutput:
        group = self._groups[index]
        first = group[0]
        target, prompt, params = first.entry.target, first.entry.prompt, first.entry.params
        shared = {
            "request_id": self.request_id,
            "index": index,
            "prompt_token_ids": prompt.token_ids,
            "finished": not self._unfinished[index],
            "num_cached_tokens": first.metrics.cached_tokens,
            "adapter_name": target.name,
            "adapter_digest": target.digest,
            "lora_request": target.lora_request,
            "metrics": first.metrics,
        }
        if first.pooled is not None:
            return PoolingRequestOutput(
                outputs=PoolingOutput(first.pooled, target.labels), **shared
            )
        delta = not whole and params.output_kind is RequestOutputKind.DELTA
        has_prompt_logprobs = not delta or index in self._pending_prompt_logprobs
        self._pending_prompt_logprobs.discard(index)
        return RequestOutput(
            prompt=prompt.text,
            prompt_logprobs=first.prompt_logprobs if has_prompt_logprobs else None,
            outputs=[choice.read(delta) for choice in group if choice.has_news or not delta],
            **shared,
        )


def _name_all(trackers: list[TextTracker]) -> None:
    for tracker in trackers:
        tracker.name_prompt_logprobs()
