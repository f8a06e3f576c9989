"""The life of one served replica: start the engine, load adapters, answer, and stop."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import sys
import time
from typing import Any

import uvloop

from manylora.api.async_llm import AsyncLLM
from manylora.catalog.modules import Modules
from manylora.concurrency.processes import keep_freed_memory
from manylora.config.args import AsyncEngineArgs, EngineArgs
from manylora.engine.channel import ChannelFactory
from manylora.errors import EngineDeadError
from manylora.http.listener import HttpListener
from manylora.registry.location import open_registry
from manylora.registry.registry import Registry
from manylora.registry.settings import RegistrySettings
from manylora.server.app import create_app
from manylora.server.metrics.engine import Metrics
from manylora.server.routes.usage import recording_usage
from manylora.server.service import Service
from manylora.sources.cache import DiskCache
from manylora.tenancy.caller import OPERATOR

logger = logging.getLogger(__name__)

_CUT_OFF = (
    "The server is stopping, and this request did not finish within --shutdown-timeout. Retry."
)
_STATS_SECONDS = 10
_YOUNG_OBJECTS = 10_000
"""More than a step's outputs, which are freed before the garbage collector need look at them."""
_YOUNG_COLLECTIONS = 1
"""The middle generation is collected early, while that takes 10 ms and not 35."""
_MIDDLE_COLLECTIONS = 40
"""That keeps full collections as rare as Python's own thresholds would."""
_SWITCH_SECONDS = 5e-4
"""After each system call, the event loop waits this long for a thread that writes a large answer.
"""
_TEXT_SHARE = 1 / 8
"""Uploads' text files may be this share of --host-adapter-memory. Parsed, they take far more."""
_LINGER_SECONDS = 2
"""How long a replica whose engine has died still answers 503, so that probes and callers can read
the cause.
"""


def run(
    args: AsyncEngineArgs,
    listener: HttpListener,
    modules: Modules,
    registry_settings: RegistrySettings,
    channel: ChannelFactory | None = None,
    **options: Any,
) -> None:
    """Returns after a signal and the drain; raises if the start fails or the engine dies."""
    _raise_file_limit()
    # First, so that a mistake shows before a model loads.
    registry = _open_registry(registry_settings, args, listener)
    metrics = Metrics()
    engine = AsyncLLM.from_engine_args(args, observer=metrics, channel=channel)
    # Otherwise each full collection walks all that start-up imported, and every stream waits for
    # it.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, _YOUNG_COLLECTIONS, _MIDDLE_COLLECTIONS)
    sys.setswitchinterval(_SWITCH_SECONDS)
    keep_freed_memory()
    service = Service(engine=engine, metrics=metrics, **options)
    try:
        uvloop.run(serve(service, listener, modules, registry))
    finally:
        engine.shutdown()


async def serve(
    service: Service, listener: HttpListener, modules: Modules, registry: Registry
) -> None:
    catalog = service.engine.catalog
    catalog.failures.on_load = service.metrics.adapters.on_load
    max_text_bytes = int(service.engine.info.host_adapter_memory * _TEXT_SHARE)
    try:
        await catalog.start(registry, modules, max_text_bytes)
        async with recording_usage(service, registry):
            await _answer(service, listener)
    finally:
        await catalog.stop()
        await registry.close()


async def _answer(service: Service, listener: HttpListener) -> None:
    engine = service.engine
    app = create_app(service)
    info = engine.info
    logger.info(
        "Serving %s (%s, %s on %s, up to %d tokens); adapters: %d",
        service.base_names[0],
        info.task,
        info.dtype,
        info.device,
        engine.max_model_len,
        len(engine.catalog.view(OPERATOR)),
    )
    tasks = [asyncio.create_task(_stop_after_death(engine, listener))]
    if not engine.args.disable_log_stats:
        tasks.append(asyncio.create_task(_log_stats(engine)))
    try:
        await listener.serve(app, cut_off=lambda: _cut_off(engine), tracer=engine.tracer)
    finally:
        for task in tasks:
            task.cancel()
    await engine.check_health()


def _cut_off(engine: AsyncLLM) -> None:
    error = EngineDeadError(_CUT_OFF)
    engine.fail_requests(error)
    engine.catalog.fail_downloads(error)


def _open_registry(
    settings: RegistrySettings, args: EngineArgs, listener: HttpListener
) -> Registry:
    args.check_model_is_given()
    base = args.model
    if os.path.isdir(os.path.expanduser(base)):
        base = os.path.abspath(os.path.expanduser(base))
    cache = DiskCache(args.download_dir, args.disk_cache_size)
    base_names = [base, *(args.served_model_name or ())]
    return open_registry(settings, listener.fixed_address, base, cache, base_names)


def _raise_file_limit() -> None:
    """Each adapter in memory may keep its files open."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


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
