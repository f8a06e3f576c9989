"""The systems that take traffic: manylora's server, and vLLM's AsyncLLM in this process."""

import contextlib
import json
import os
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import aiohttp

from manylora.bench.client import Client, Timing, allow_many_sockets
from manylora.bench.plan import OURS, VLLM, VLLM_DUAL
from manylora.bench.served_files import Files
from manylora.bench.suites.traffic import ADAPTERS
from manylora.bench.systems import environment
from manylora.bench.systems.server import start_server
from manylora.bench.workloads import MAX_RUNNING

BASE_NAME = "base"
_GIB = 2**30
_CACHE_BYTES = 24 * _GIB
_REQUEST_SECONDS = 600
_IDLE_SECONDS = 3
"""Less than the server keeps an idle connection, so that it never closes one that is being reused.
"""

Send = Callable[[str, list[int], Mapping[str, Any], float], Awaitable[Timing]]
"""Streams one request, given the model's name, the prompt, the other fields and when it was due."""


def start(
    system: str,
    files: Files,
    max_length: int,
    scratch: Path,
    changes: Mapping[str, Any],
    tenants: bool,
) -> contextlib.AbstractAsyncContextManager[Send]:
    settings: dict[str, Any] = {
        "model": files.model,
        "load_format": "dummy" if files.random_weights else "auto",
        "dtype": files.dtype,
        "max_model_len": max_length,
        "max_num_seqs": MAX_RUNNING,
    }
    if files.device != "cpu":
        settings["kv_cache_memory_bytes"] = _CACHE_BYTES
    if system == OURS:
        settings |= {"device": files.device, "adapter_source": files.adapter_root}
        if files.device != "cpu":
            settings["adapter_memory"] = (files.adapter_bytes // _GIB + 2) * _GIB
        if tenants:
            settings["tenants"] = _write_tenants(scratch)
        return _server(settings | dict(changes), scratch)
    # With a KV cache of a fixed size, the share only has to pass vLLM's check for free memory.
    settings |= {
        "gpu_memory_utilization": 0.1,
        "disable_log_stats": True,
        "max_num_batched_tokens": 8192,
    }
    if system == VLLM:
        settings |= {
            "enable_lora": True,
            "max_lora_rank": max(ADAPTERS).rank,
            "max_loras": len(ADAPTERS),
        }
    os.environ.update(environment(VLLM_DUAL if system == VLLM else VLLM))
    return _vllm(settings | dict(changes), files.adapter_root)


def _write_tenants(scratch: Path) -> str:
    """Give each model a tenant of its own, whose key is the model's name."""
    tenants = {each.name: {"keys": each.name, "adapters": each.name} for each in ADAPTERS}
    tenants[BASE_NAME] = {"keys": BASE_NAME}
    path = scratch / f"tenants-{os.getpid()}.yaml"
    path.write_text(json.dumps(tenants))
    return str(path)


@contextlib.asynccontextmanager
async def _server(settings: Mapping[str, Any], scratch: Path) -> AsyncIterator[Send]:
    config = scratch / f"server-{os.getpid()}.yaml"
    config.write_text(json.dumps({**settings, "served_model_name": BASE_NAME}))
    with start_server(["serve", "--config", str(config)], scratch) as server:
        allow_many_sockets()
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS),
            headers={"authorization": f"Bearer {BASE_NAME}"},
        ) as http:
            client = Client(http, server.url, chat=False, extra_body={})
            await client.models()

            async def send(
                model: str, prompt: list[int], fields: Mapping[str, Any], due: float
            ) -> Timing:
                body = {
                    "model": model,
                    "prompt": prompt,
                    "stream": True,
                    "return_token_ids": True,
                    **fields,
                }
                timing = await client.stream(model, json.dumps(body).encode(), due, key=model)
                if timing.error:
                    server.check_alive()
                return timing

            yield send


@contextlib.asynccontextmanager
async def _vllm(settings: Mapping[str, Any], adapter_root: str) -> AsyncIterator[Send]:
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
    from vllm.v1.engine.async_llm import AsyncLLM

    arguments = AsyncEngineArgs(**settings)
    arguments.structured_outputs_config.backend = "guidance"
    engine = AsyncLLM.from_engine_args(arguments)
    numbers = {adapter.name: number for number, adapter in enumerate(ADAPTERS, 1)}

    async def send(model: str, prompt: list[int], fields: Mapping[str, Any], due: float) -> Timing:
        timing = Timing(model, due, time.perf_counter())
        structure = fields.get("structured_outputs")
        if structure:
            fields = {**fields, "structured_outputs": StructuredOutputsParams(**structure)}
        lora = None
        if model != BASE_NAME:
            lora = LoRARequest(model, numbers[model], str(Path(adapter_root, model)))
        try:
            params = SamplingParams(output_kind=RequestOutputKind.DELTA, **fields)
            outputs = engine.generate(
                {"prompt_token_ids": prompt}, params, uuid.uuid4().hex, lora_request=lora
            )
            async for output in outputs:
                timing.note([token for choice in output.outputs for token in choice.token_ids])
        except Exception as error:
            timing.error = repr(error)[:300]
        return timing

    try:
        yield send
    finally:
        engine.shutdown()
