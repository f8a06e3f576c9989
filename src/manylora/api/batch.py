"""Runs a whole call together, whatever its mix of adapters."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from manylora.frontend.checks import check_task
from manylora.frontend.frontend import Frontend
from manylora.frontend.job import Job
from manylora.frontend.params import LoRARequest, PoolingParams, SamplingParams
from manylora.frontend.target import Target
from manylora.frontend.tracker import Entry
from manylora.text.prompts import Prompt

T = TypeVar("T")
Work = Callable[[Target, list[int]], Awaitable[list[T]]]
"""Makes a result for each of the given positions of a call, all of which have this target."""

_FIRST_PART = 256
_LAUNCH_SECONDS = 0.01
"""After each part of a call, the engine's thread has the GIL to itself for this long, to launch steps."""


async def run(
    frontend: Frontend,
    tokenize: Work[Prompt],
    task: str | None,
    loras: Sequence[LoRARequest | None],
    params: Sequence[Any],
    priorities: Sequence[int],
    salts: Sequence[str],
    jobs: list[Job],
) -> list[Any]:
    """`jobs` is filled as they start, for a progress bar to read."""
    check_task(await frontend.resolve(None), task)
    parts = [range(len(loras))] if task == "generate" else _growing_parts(len(loras))
    with contextlib.ExitStack() as running:  # an error in one part aborts the others
        async with _open_all(frontend, loras) as targets:
            defaults = {
                target: SamplingParams(**target.sampling_defaults) if target.generates else PoolingParams()
                for target in set(targets)
            }
            params = [defaults[target] if own is None else own for target, own in zip(targets, params, strict=True)]
            for part in parts:
                if jobs:
                    await asyncio.sleep(_LAUNCH_SECONDS)
                prompts = await _by_target(targets, tokenize, part)
                entries = [
                    Entry(targets[at], prompt, params[at], priorities[at], salts[at])
                    for at, prompt in zip(part, prompts, strict=True)
                ]
                jobs.append(running.enter_context(await frontend.start(entries, "", streams=False)))
        return [result for job in jobs for result in await job.results()]


async def for_each(frontend: Frontend, work: Work[T], loras: Sequence[LoRARequest | None]) -> list[T]:
    async with _open_all(frontend, loras) as targets:
        return await _by_target(targets, work, range(len(targets)))


async def gather_or_cancel(coroutines: Sequence[Any]) -> list[Any]:
    """Like `asyncio.gather`, but the first error cancels the others."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first


@contextlib.asynccontextmanager
async def _open_all(frontend: Frontend, requests: Sequence[LoRARequest | None]) -> AsyncIterator[list[Target]]:
    """A target for each request. Distinct adapters load side by side."""
    keys = [
        (each.lora_name, each.lora_int_id, each.lora_path, each.load_inplace)
        if isinstance(each, LoRARequest)
        else id(each)
        for each in requests
    ]
    targets: dict[Any, Target] = {}

    async def open_one(key: Any, request: LoRARequest | None) -> None:
        targets[key] = await frontend.open(request)

    try:
        await gather_or_cancel([open_one(*item) for item in dict(zip(keys, requests, strict=True)).items()])
        yield [targets[key] for key in keys]
    finally:
        for target in targets.values():
            target.release()


async def _by_target(targets: Sequence[Target], work: Work[T], positions: range) -> list[T]:
    """Do each target's share of these positions in one go, and put the results back in order."""
    shares: dict[Target, list[int]] = {}
    for index in positions:
        shares.setdefault(targets[index], []).append(index)
    results: dict[int, T] = {}
    done = await gather_or_cancel([work(target, indices) for target, indices in shares.items()])
    for indices, share in zip(shares.values(), done, strict=True):
        results.update(zip(indices, share, strict=True))
    return [results[index] for index in positions]


def _growing_parts(count: int) -> Iterator[range]:
    """The device works on a pooling call's first inputs while the later ones are tokenized and checked."""
    stop = 0
    while (start := stop) < count:
        stop = min(count, start + max(_FIRST_PART, start // 4))
        yield range(start, stop)
