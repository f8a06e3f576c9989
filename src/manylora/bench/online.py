"""A sweep of request rates against a server, with Poisson arrivals."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from manylora.bench import report
from manylora.bench.client import Client, Timing, allow_many_sockets
from manylora.bench.record import Recorder
from manylora.bench.summary import summarize_stage
from manylora.bench.workloads import BASE, MIXED, zipf
from manylora.errors import ConfigError

_BURST = 512
_WARMUP_CONCURRENCY = 16


@dataclass(frozen=True, kw_only=True)
class OnlineOptions:
    url: str
    rates: Sequence[float]
    seconds: float
    prompt_tokens: int
    output_tokens: int
    timeout: float
    requests: int | None = None
    base: str | None = None
    adapters: Mapping[str, int | None] = field(default_factory=dict)
    """Names, each with its rank if that was given. Empty: all that the server lists."""
    zipf_exponent: float = 0.0
    baseline: bool = True
    chat: bool = False
    label: str | None = None
    api_key: str | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0


def arrivals(rng: np.random.Generator, rate: float, count: int) -> list[float]:
    """Seconds from the start.

    Given their number, the arrivals of a Poisson process are uniform over its span.
    """
    return np.sort(rng.uniform(0, count / rate, count)).tolist()


async def sweep(options: OnlineOptions, recorder: Recorder) -> None:
    allow_many_sockets()
    async with aiohttp.ClientSession(
        # Fresh connections: one that the server closed while it was idle would count as the
        # server's failure.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=options.timeout),
        headers={"authorization": f"Bearer {options.api_key}"} if options.api_key else None,
    ) as http:
        client = Client(http, options.url, options.chat, options.extra_body)
        listed = await client.models()
        cases = _choose_cases(options, listed)
        await _warm_up(client, options, [name for names in cases.values() for name in names])
        ranks = await client.ranks() | {
            name: rank for name, rank in options.adapters.items() if rank
        }
        owner = listed[0].get("owned_by") if listed else None
        recorder.update(
            label=options.label or owner or "server",
            server_version=await client.version(),
            prompt_tokens=options.prompt_tokens,
            output_tokens=options.output_tokens,
            models=cases,
            results=[],
        )
        for rate in options.rates:
            for case, names in cases.items():
                timings = await _run_stage(client, options, rate, case, names)
                result = {"case": case, "rate": rate if rate < math.inf else None}
                result |= summarize_stage(timings, ranks if case == MIXED else None)
                recorder.add(result, *report.stage_lines(result))


def _choose_cases(
    options: OnlineOptions, listed: Sequence[Mapping[str, Any]]
) -> dict[str, list[str]]:
    adapters = list(options.adapters) or sorted(
        entry["id"] for entry in listed if entry.get("parent")
    )
    bases = [
        entry["id"] for entry in listed if not entry.get("parent") and entry["id"] not in adapters
    ]
    cases = {}
    if options.baseline and (options.base or bases):
        cases[BASE] = [options.base or bases[0]]
    if adapters:
        cases[MIXED] = adapters
    if not cases:
        raise ConfigError(
            "The server lists no model to measure. Name some with --adapters or --base."
        )
    return cases


async def _warm_up(client: Client, options: OnlineOptions, names: Sequence[str]) -> None:
    """A request for each model, which also loads it.

    A wrong name or length is found here, before any timing.
    """
    with _progress("warming up", len(names)) as advance:
        for first in range(0, len(names), _WARMUP_CONCURRENCY):
            group = names[first : first + _WARMUP_CONCURRENCY]
            tokens = options.output_tokens if first == 0 else 2
            calls = [
                client.stream(name, client.body(name, options.prompt_tokens, tokens), 0)
                for name in group
            ]
            for timing in await asyncio.gather(*calls):
                if timing.error:
                    raise ConfigError(
                        f"The first request for {timing.model!r} failed: {timing.error}"
                    )
                advance()


async def _run_stage(
    client: Client, options: OnlineOptions, rate: float, case: str, names: Sequence[str]
) -> list[Timing]:
    count = options.requests or (math.ceil(rate * options.seconds) if rate < math.inf else _BURST)
    rng = np.random.default_rng(options.seed)  # every case and every server gets the same arrivals
    offsets = arrivals(rng, rate, count)
    models = [names[index] for index in zipf(rng, len(names), count, options.zipf_exponent)]
    bodies = [client.body(model, options.prompt_tokens, options.output_tokens) for model in models]
    tasks = []
    with _progress(f"{report.rate_name(rate)}, {case}", count) as advance:
        start = time.perf_counter() - offsets[0]
        async with asyncio.TaskGroup() as group:
            for offset, model, body in zip(offsets, models, bodies, strict=True):
                while (wait := start + offset - time.perf_counter()) > 0:
                    await asyncio.sleep(wait)
                tasks.append(group.create_task(client.stream(model, body, start + offset)))
                tasks[-1].add_done_callback(lambda _: advance())
    return [task.result() for task in tasks]


@contextlib.contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.advance(task)
