"""Runs a whole call together, whatever its mix of adapters."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from manylora.frontend.frontend import Frontend
from manylora.frontend.job import Job
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.output_state import Entry
from manylora.frontend.params import LoRARequest, PoolingParams, SamplingParams
from manylora.text.prompts import Prompt

T = TypeVar("T")
Work = Callable[[ModelHandle, list[int]], Awaitable[list[T]]]
"""Makes a result for each of the given positions of a call, all of which have this target."""


class Targets:
    """A target for each position of a call, held to the end of the block.

    Distinct adapters load side by side.
    """

    def __init__(self, frontend: Frontend, requests: Sequence[LoRARequest | None]) -> None:
        self._frontend = frontend
        self._keys = list(map(id, requests))
        self._requests = dict(zip(self._keys, requests, strict=True))
        first: dict[Any, int] = {}
        same = {
            key: first.setdefault(_identity(request), key)
            for key, request in self._requests.items()
        }
        if len(first) < len(same):
            self._keys = [same[key] for key in self._keys]
            self._requests = {key: self._requests[key] for key in first.values()}
        self._openings: dict[int, asyncio.Task[ModelHandle]] = {}
        self._error: BaseException | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for opening in self._openings.values():
            if not opening.cancel() and not opening.cancelled() and not opening.exception():
                opening.result().release()

    def grouped(self) -> list[int]:
        """Every position, with those of one adapter together."""
        return [index for share in self._shares(range(len(self._keys))).values() for index in share]

    def open_all(self) -> None:
        """Without waiting. The next `map` raises the error of any that has failed."""
        for key in self._requests:
            self._open(key)

    async def map(self, work: Work[T], positions: Sequence[int]) -> list[T]:
        """Do each target's share of these positions in one go, and put the results back in order."""
        if self._error:
            raise self._error
        shares = self._shares(positions)
        if pending := [opening for key in shares if not (opening := self._open(key)).done()]:
            await asyncio.gather(*pending)
        targets = [self._openings[key].result() for key in shares]
        done = await gather_or_cancel(list(map(work, targets, shares.values())))
        results: dict[int, T] = {}
        for indices, share in zip(shares.values(), done, strict=True):
            results.update(zip(indices, share, strict=True))
        return [results[index] for index in positions]

    def _shares(self, positions: Iterable[int]) -> dict[int, list[int]]:
        shares = defaultdict(list)
        for index in positions:
            shares[self._keys[index]].append(index)
        return shares

    def _open(self, key: int) -> asyncio.Task[ModelHandle]:
        if key not in self._openings:
            self._openings[key] = asyncio.create_task(self._frontend.open(self._requests[key]))
            self._openings[key].add_done_callback(self._note_error)
        return self._openings[key]

    def _note_error(self, opening: asyncio.Task[ModelHandle]) -> None:
        if not opening.cancelled():
            self._error = self._error or opening.exception()


def _identity(request: LoRARequest | None) -> object:
    if isinstance(request, LoRARequest):
        return request.lora_name, request.lora_int_id, request.lora_path, request.load_inplace
    return id(request)


@dataclass
class Call:
    """The arguments of a call, with an item for each prompt."""

    tokenize: Work[Prompt]
    loras: Sequence[LoRARequest | None]
    params: Sequence[Any]
    priorities: Sequence[int]
    salts: Sequence[str]
    """`tokenize` may fill them in."""
    jobs: list[Job] = field(default_factory=list)
    """Those that have started, and whose results have not been collected."""
    collected: int = 0

    @property
    def finished(self) -> int:
        """For a progress bar, which reads it from another thread."""
        return self.collected + sum(job.finished_prompts for job in self.jobs.copy())

    async def entries(self, target: ModelHandle, indices: list[int]) -> list[Entry]:
        default = (
            SamplingParams(**target.sampling_defaults) if target.generates else PoolingParams()
        )
        params, priorities, salts = self.params, self.priorities, self.salts
        return [
            Entry(
                target,
                prompt,
                default if params[at] is None else params[at],
                priorities[at],
                salts[at],
            )
            for at, prompt in zip(indices, await self.tokenize(target, indices), strict=True)
        ]


async def generate(frontend: Frontend, call: Call) -> list[Any]:
    async with Targets(frontend, call.loras) as targets:
        entries = await targets.map(call.entries, range(len(call.loras)))
        call.jobs.append(job := await frontend.start(entries, "", streams=False))
    return await job.results()


async def for_each(
    frontend: Frontend, work: Work[T], loras: Sequence[LoRARequest | None]
) -> list[T]:
    async with Targets(frontend, loras) as targets:
        return await targets.map(work, range(len(loras)))


async def gather_or_cancel(coroutines: Sequence[Any]) -> list[Any]:
    """Like `asyncio.gather`, but the first error cancels the others."""
    if len(coroutines) == 1:
        return [await coroutines[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first
