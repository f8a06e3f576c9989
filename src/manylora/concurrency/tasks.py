"""Runs coroutines side by side."""

import asyncio
from collections.abc import Sequence
from typing import Any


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
