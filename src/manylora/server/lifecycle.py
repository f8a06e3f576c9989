"""The life of one served replica: start the engine, load adapters, answer, and stop."""

import asyncio
import gc
import logging
import sys
import time
from collections.abc import Mapping
from typing import Any

import uvloop

from manylora.api.async_llm import AsyncLLM
from manylora.config.args import AsyncEngineArgs
from manylora.engine.channel import ChannelFactory
from manylora.errors import ConfigError, EngineDeadError, ManyloraError
from manylora.http.listener import HttpListener
from manylora.server.app import create_app
from manylora.server.metrics.engine import Metrics
from manylora.server.service import Service
from manylora.sources.mix import MIX

logger = logging.getLogger(__name__)

_CUT_OFF = (
    "The server is stopping, and this request did not finish within --shutdown-timeout. Retry."
)
_STATS_SECONDS = 10
_YOUNG_OBJECTS = 10_000
"""More than a step's outputs, which are freed before the garbage collector need look at them."""
_SWITCH_SECONDS = 5e-4
"""After each system call, the event loop waits this long for a thread that writes a large answer.
"""
_LINGER_SECONDS = 2
"""How long a replica whose engine has died still answers 503, so that probes and callers can read
the cause.
"""


def run(
    args: AsyncEngineArgs,
    listener: HttpListener,
    modules: Mapping[str, tuple[str, bool]],
    channel: ChannelFactory | None = None,
    **options: Any,
) -> None:
    """Returns after a signal and the drain; raises if the start fails or the engine dies."""
    metrics = Metrics()
    engine = AsyncLLM.from_engine_args(args, observer=metrics, channel=channel)
    # Otherwise each full collection walks all that start-up imported, and every stream waits for
    # it.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        uvloop.run(serve(Service(engine=engine, metrics=metrics, **options), listener, modules))
    finally:
        engine.shutdown()


async def serve(
    service: Service, listener: HttpListener, modules: Mapping[str, tuple[str, bool]]
) -> None:
    engine = service.engine
    engine.catalog.on_load = service.metrics.adapters.on_load
    mixes = {name: module for name, module in modules.items() if module[0].startswith(MIX)}
    await asyncio.gather(
        *(_load(engine, name, *module) for name, module in modules.items() if name not in mixes)
    )
    for name, module in mixes.items():  # in order, since one may be a part of the next
        await _load(engine, name, *module)
    app = create_app(service)
    info = engine.info
    logger.info(
        "Serving %s (%s, %s on %s, up to %d tokens); adapters loaded: %d",
        service.base_names[0],
        info.task,
        info.dtype,
        info.device,
        engine.max_model_len,
        len(modules),
    )
    tasks = [asyncio.create_task(_stop_after_death(engine, listener))]
    if not engine.args.disable_log_stats:
        tasks.append(asyncio.create_task(_log_stats(engine)))
    try:
        await listener.serve(app, cut_off=lambda: _cut_off(engine))
    finally:
        for task in tasks:
            task.cancel()
    await engine.check_health()


def _cut_off(engine: AsyncLLM) -> None:
    error = EngineDeadError(_CUT_OFF)
    engine.fail_requests(error)
    engine.catalog.fail_downloads(error)


async def _load(engine: AsyncLLM, name: str, path: str, pinned: bool) -> None:
    try:
        await engine.catalog.load(name, path, pinned=pinned)
    except ManyloraError as error:
        raise ConfigError(f"cannot load {name}={path}: {error}") from None


async def _stop_after_death(engine: AsyncLLM, listener: HttpListener) -> None:
    death = await engine.wait_dead()
    engine.fail_requests(death)  # those that a pause holds, too
    engine.catalog.fail_downloads(death)
    logger.error("The engine has died; shutting down. %s", death)
    await asyncio.sleep(_LINGER_SECONDS)
    listener.stop()


async def _log_stats(engine: AsyncLLM) -> None:
    while True:
        start = time.monotonic()
        prompt_before = engine.prompt_tokens_total
        generated_before = engine.generation_tokens_total
        await asyncio.sleep(_STATS_SECONDS)
        prompt = engine.prompt_tokens_total - prompt_before
        generated = engine.generation_tokens_total - generated_before
        if not prompt and not generated:
            continue
        seconds = time.monotonic() - start
        stats = engine.stats
        logger.info(
            "%.0f prompt tokens/s, %.0f generated tokens/s, %d running, %d waiting, KV cache "
            "%.0f%% used",
            prompt / seconds,
            generated / seconds,
            stats.running,
            stats.waiting,
            100 * stats.kv_usage,
        )
