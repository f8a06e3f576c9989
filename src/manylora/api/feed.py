"""Feeds a pooling call to the engine a step at a time, so that the device works while the rest is
prepared.

Inputs go adapter by adapter: the first step then waits for few folders to be checked, and its tiles
are full.
"""

from collections.abc import Sequence
from typing import Any

from manylora.api.batch import Call, Targets
from manylora.frontend.frontend import Frontend
from manylora.frontend.output_state import Entry

_CHUNK = 128
"""Inputs that are tokenized together."""


async def pool(frontend: Frontend, call: Call) -> list[Any]:
    feed = _Feed(frontend, call)
    try:
        async with Targets(frontend, call.loras) as targets:
            await feed.submit_all(order := targets.grouped(), targets)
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
    def __init__(self, frontend: Frontend, call: Call) -> None:
        self._frontend, self._call = frontend, call
        self.results: list[Any] = []
        self._launched_at = 0  # the engine's count of tokens, once it has launched the latest part

    async def submit_all(self, order: list[int], targets: Targets) -> None:
        frontend, jobs = self._frontend, self._call.jobs
        entries: list[Entry] = []
        is_first = True
        for start in range(0, len(order), _CHUNK):
            entries += await targets.map(self._call.entries, order[start : start + _CHUNK])
            more = start + _CHUNK < len(order)
            if not (count := self._whole_steps(entries) if more else len(entries)):
                continue
            part, entries = entries[:count], entries[count:]
            await self._give_way()
            self._launched_at = frontend.stats.step_tokens + sum(
                len(each.prompt.token_ids) for each in part
            )
            jobs.append(
                await frontend.start(part, "", streams=False, more=more and frontend.shares_lock)
            )
            if is_first and more:
                await self._give_way()
                targets.open_all()
            is_first = False

    async def collect(self) -> None:
        """The results of the oldest part."""
        results = await self._call.jobs[0].results()
        del self._call.jobs[0]
        self._call.collected += len(results)
        self.results += results

    async def _give_way(self) -> None:
        """Wait until the latest part is launched: beside a busy thread, each PyTorch call queues
        for the GIL.
        """
        frontend, jobs = self._frontend, self._call.jobs
        if jobs and frontend.shares_lock:
            job = jobs[-1]
            await frontend.wait_until(
                lambda: frontend.stats.step_tokens >= self._launched_at or job.done or job.error
            )
        while jobs and (jobs[0].done or jobs[0].error):
            await self.collect()

    def _whole_steps(self, entries: Sequence[Entry]) -> int:
        """How many of the entries fill steps, as the scheduler will cut them."""
        info, whole, tokens = self._frontend.info, 0, 0
        for index, entry in enumerate(entries):
            length = len(entry.prompt.token_ids)
            if tokens + length > info.step_tokens:
                whole, tokens = index, 0
            tokens += length
            if index + 1 - whole == info.step_inputs:
                whole, tokens = index + 1, 0
        return whole
