"""Feeds a pooling call to the engine in parts, so that the device works while the rest is prepared.

Inputs go adapter by adapter. The first step then waits for few folders to be checked, and the LoRA
kernels get full tiles.
"""

from collections.abc import Sequence
from typing import Any

from manylora.api.batch import CallArguments, CallModels
from manylora.frontend.frontend import Frontend
from manylora.frontend.request import PromptRequest

_CHUNK_SIZE = 128
"""How many inputs are tokenized together."""


async def pool(frontend: Frontend, call: CallArguments) -> list[Any]:
    feed = _Feed(frontend, call)
    try:
        async with CallModels(frontend, call.loras) as models:
            order = models.grouped()
            await feed.submit_all(order, models)
        while call.jobs:
            await feed.collect()
    finally:
        for job in call.jobs:  # an error in one part aborts the others
            job.abort()
    results: list[Any] = [None] * len(order)
    for index, result in zip(order, feed.results, strict=True):
        results[index] = result
    return results


class _Feed:
    def __init__(self, frontend: Frontend, call: CallArguments) -> None:
        self.results: list[Any] = []
        self._frontend = frontend
        self._call = call
        self._tokens_once_launched = 0
        """What the engine's count of tokens will be once it has launched the latest part."""

    async def submit_all(self, order: list[int], models: CallModels) -> None:
        waiting: list[PromptRequest] = []
        is_first_part = True
        for start in range(0, len(order), _CHUNK_SIZE):
            end = start + _CHUNK_SIZE
            waiting += await models.map(self._call.requests, order[start:end])
            more = end < len(order)
            count = self._count_in_full_steps(waiting) if more else len(waiting)
            if count == 0:
                continue
            await self._submit(waiting[:count], more)
            waiting = waiting[count:]
            if is_first_part and more:
                await self._wait_for_launch()
                models.open_all()
            is_first_part = False

    async def collect(self) -> None:
        """Wait for the oldest part, and keep its results."""
        results = await self._call.jobs[0].results()
        del self._call.jobs[0]
        self._call.collected += len(results)
        self.results += results

    async def _submit(self, part: list[PromptRequest], more: bool) -> None:
        frontend = self._frontend
        await self._wait_for_launch()
        num_tokens = sum(len(request.prompt.token_ids) for request in part)
        self._tokens_once_launched = frontend.stats.step_tokens + num_tokens
        job = await frontend.start(part, "", streams=False, more=more and frontend.shares_lock)
        self._call.jobs.append(job)

    async def _wait_for_launch(self) -> None:
        """Wait until the latest part is launched, and collect the parts that have ended.

        Beside a busy thread, each of the engine's PyTorch calls would queue for the GIL.
        """
        frontend = self._frontend
        jobs = self._call.jobs
        if jobs and frontend.shares_lock:
            latest = jobs[-1]

            def is_launched() -> bool:
                has_ended = latest.done or latest.error is not None
                return has_ended or frontend.stats.step_tokens >= self._tokens_once_launched

            await frontend.wait_until(is_launched)
        while jobs and (jobs[0].done or jobs[0].error):
            await self.collect()

    def _count_in_full_steps(self, requests: Sequence[PromptRequest]) -> int:
        """How many of the leading requests fill whole steps, as the scheduler will cut them."""
        info = self._frontend.info
        count = 0
        step_tokens = 0
        for index, request in enumerate(requests):
            length = len(request.prompt.token_ids)
            if step_tokens + length > info.step_tokens:  # this one starts the next step
                count = index
                step_tokens = 0
            step_tokens += length
            if index + 1 - count == info.step_inputs:  # this one ends a step
                count = index + 1
                step_tokens = 0
        return count
