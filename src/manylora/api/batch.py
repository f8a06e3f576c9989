"""Runs a whole call together, whatever its mix of adapters."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from manylora.concurrency.tasks import gather_or_cancel
from manylora.frontend.frontend import Frontend
from manylora.frontend.job import Job
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.params import LoRARequest
from manylora.frontend.request import PromptRequest
from manylora.text.prompts import Prompt

T = TypeVar("T")
Work = Callable[[ModelHandle, list[int]], Awaitable[list[T]]]
"""Makes a result for each of the given positions of a call, all of which have this model."""


class CallModels:
    """The model of each position of a call, held to the end of the block.

    Distinct adapters load side by side.
    """

    def __init__(self, frontend: Frontend, loras: Sequence[LoRARequest | None]) -> None:
        self._frontend = frontend
        # Most calls repeat a few objects, so values are compared only among distinct objects.
        objects = dict(zip(map(id, loras), loras, strict=True))
        key_by_value: dict[object, int] = {}
        key_by_object = {}
        for object_id, lora in objects.items():
            key_by_object[object_id] = key_by_value.setdefault(_value_of(lora), object_id)
        self._keys = [key_by_object[id(lora)] for lora in loras]
        """For each position, a number that equal LoRARequests share."""
        self._loras = {key: objects[key] for key in key_by_value.values()}
        self._openings: dict[int, asyncio.Task[ModelHandle]] = {}
        self._error: BaseException | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for opening in self._openings.values():
            if not opening.done():
                opening.cancel()
            elif not opening.cancelled() and not opening.exception():
                opening.result().release()

    def grouped(self) -> list[int]:
        """Every position, with those of one adapter together."""
        groups = self._group(range(len(self._keys)))
        return [index for group in groups.values() for index in group]

    def open_all(self) -> None:
        """Start loading every adapter. The next `map` raises the error of any that has failed."""
        for key in self._loras:
            self._open(key)

    async def map(self, work: Work[T], positions: Sequence[int]) -> list[T]:
        """Run the work once for each model's positions, and put the results back in order."""
        if self._error:
            raise self._error
        groups = self._group(positions)
        openings = [self._open(key) for key in groups]
        pending = [opening for opening in openings if not opening.done()]
        if pending:
            await asyncio.gather(*pending)
        models = [opening.result() for opening in openings]
        group_results = await gather_or_cancel(list(map(work, models, groups.values())))
        results: dict[int, T] = {}
        for indices, values in zip(groups.values(), group_results, strict=True):
            results.update(zip(indices, values, strict=True))
        return [results[index] for index in positions]

    def _group(self, positions: Iterable[int]) -> dict[int, list[int]]:
        groups = defaultdict(list)
        for index in positions:
            groups[self._keys[index]].append(index)
        return groups

    def _open(self, key: int) -> asyncio.Task[ModelHandle]:
        if key not in self._openings:
            self._openings[key] = asyncio.create_task(self._frontend.open(self._loras[key]))
            self._openings[key].add_done_callback(self._note_error)
        return self._openings[key]

    def _note_error(self, opening: asyncio.Task[ModelHandle]) -> None:
        if not opening.cancelled():
            self._error = self._error or opening.exception()


def _value_of(request: LoRARequest | None) -> object:
    if isinstance(request, LoRARequest):
        return request.lora_name, request.lora_int_id, request.lora_path, request.load_inplace
    return id(request)


@dataclass
class CallArguments:
    """The arguments of a call, with an item for each prompt."""

    tokenize: Work[Prompt]
    loras: Sequence[LoRARequest | None]
    params: Sequence[Any]
    priorities: Sequence[int]
    salts: Sequence[str]
    """The cache salts, which `tokenize` may fill in."""
    jobs: list[Job] = field(default_factory=list)
    """The jobs that have started, and whose results have not been collected."""
    collected: int = 0
    """How many results have been collected."""

    @property
    def finished(self) -> int:
        """How many prompts have finished. A progress bar reads this from another thread."""
        return self.collected + sum(job.finished_prompts for job in self.jobs.copy())

    async def requests(self, model: ModelHandle, indices: list[int]) -> list[PromptRequest]:
        default = model.default_params()
        prompts = await self.tokenize(model, indices)
        requests = []
        for index, prompt in zip(indices, prompts, strict=True):
            params = self.params[index]
            if params is None:
                params = default
            requests.append(
                PromptRequest(model, prompt, params, self.priorities[index], self.salts[index])
            )
        return requests


async def generate(frontend: Frontend, call: CallArguments) -> list[Any]:
    async with CallModels(frontend, call.loras) as models:
        requests = await models.map(call.requests, range(len(call.loras)))
        job = await frontend.start(requests, "", streams=False)
        call.jobs.append(job)
    return await job.results()


async def for_each(
    frontend: Frontend, work: Work[T], loras: Sequence[LoRARequest | None]
) -> list[T]:
    async with CallModels(frontend, loras) as models:
        return await models.map(work, range(len(loras)))
