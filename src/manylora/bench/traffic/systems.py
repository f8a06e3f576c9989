"""Starting the system that traffic is sent to: manylora's server, or vLLM's AsyncLLM in this
process.
"""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import aiohttp

from manylora.bench.client import Client, Timing, allow_many_sockets
from manylora.bench.plan import OURS, VLLM, VLLM_DUAL
from manylora.bench.systems import environment
from manylora.bench.traffic.files import Files
from manylora.bench.traffic.workloads import ADAPTERS
from manylora.bench.worker import WorkerError, end_family, log_tail, process_family
from manylora.bench.workloads import MAX_RUNNING

VLLM_BASE = "vllm-base"
SYSTEMS = OURS, VLLM, VLLM_BASE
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
    system: str, files: Files, max_length: int, logs: Path, changes: Mapping[str, Any]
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
        return _server(settings | dict(changes), logs)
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


@contextlib.asynccontextmanager
async def _server(settings: Mapping[str, Any], logs: Path) -> AsyncIterator[Send]:
    logs.mkdir(exist_ok=True)
    log, config = (logs / f"server-{os.getpid()}.{suffix}" for suffix in ("log", "yaml"))
    config.write_text(
        json.dumps({**settings, "served_model_name": BASE_NAME, "host": "127.0.0.1", "port": 0})
    )
    env = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with log.open("w") as output:
        command = [sys.executable, "-P", "-u", "-m", "manylora", "serve", "--config", str(config)]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env
        )
    try:
        while not (found := re.search(r"Listening on (\S+)\n", log.read_text(errors="replace"))):
            if process.poll() is not None:
                raise WorkerError(
                    f"The server ended with status {process.returncode}.{log_tail(log)}"
                )
            await asyncio.sleep(0.05)
        allow_many_sockets()
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS),
        ) as http:
            client = Client(http, found[1], chat=False, extra_body={})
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
                timing = await client.stream(model, json.dumps(body).encode(), due)
                if timing.error and process.poll() is not None:
                    raise WorkerError(
                        f"The server ended with status {process.returncode}.{log_tail(log)}"
                    )
                return timing

            yield send
    finally:
        family = process_family(process)
        process.terminate()
        end_family(process, family, patient=True)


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
        if structure := fields.get("structured_outputs"):
            fields = {**fields, "structured_outputs": StructuredOutputsParams(**structure)}
        lora = (
            None
            if model == BASE_NAME
            else LoRARequest(model, numbers[model], str(Path(adapter_root, model)))
        )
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
