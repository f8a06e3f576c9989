"""`AsyncLLM` with the real engine in its own process."""

import argparse
import asyncio
import os
import pickle
import signal
import subprocess
import sys
import time

import psutil
import pytest

from manylora import (
    AsyncEngineArgs,
    AsyncLLMEngine,
    ConfigError,
    EngineDeadError,
    LoRARequest,
    ModelRegistry,
    RequestOutputKind,
    SamplingParams,
)
from manylora.models import Llama
from tests.support.tiny import (
    byte_tokenizer,
    largest_gap,
    mean_gap,
    reference_logprobs,
    reference_model,
)

IDS = byte_tokenizer().encode("Once upon a time")
ENDLESS = SamplingParams(n=8, max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny_llama):
    """Built outside any event loop, and then used by a new loop in each test."""
    parser = AsyncEngineArgs.add_cli_args(argparse.ArgumentParser())
    flags = [
        "--model",
        str(tiny_llama),
        "--enable-lora",
        "--max_lora_rank",
        "128",
        "--device=cpu",
        "--max-num-seqs=2",
    ]
    args = AsyncEngineArgs.from_cli_args(parser.parse_args(flags))
    args.max_model_len = 500
    args.max_loras = 4
    with AsyncLLMEngine.from_engine_args(args) as engine:
        yield engine


async def collect(outputs):
    return [output async for output in outputs]


async def test_the_from_cli_args_pattern_serves_adapters(engine, tiny_llama, tiny_adapters):
    params = SamplingParams(max_tokens=2, prompt_logprobs=0)
    requests = [
        LoRARequest("a", 1, tiny_adapters["a"]),
        LoRARequest("b", 2, tiny_adapters["b"]),
        None,
    ]
    streams = [
        engine.generate(
            prompt=None,
            sampling_params=params,
            request_id="r",
            prompt_token_ids=IDS,
            lora_request=request,
        )
        for request in requests
    ]
    base = reference_logprobs(reference_model(tiny_llama), IDS)
    for request, (*_, last) in zip(
        requests, await asyncio.gather(*map(collect, streams)), strict=True
    ):
        ours = [
            found[token].logprob
            for token, found in zip(IDS[1:], last.prompt_logprobs[1:], strict=True)
        ]
        assert (
            largest_gap(
                ours, reference_logprobs(reference_model(tiny_llama, request and request.path), IDS)
            )
            < 1e-4
        )
        assert request is None or mean_gap(ours, base) > 0.05
        assert (last.request_id, last.finished, last.adapter_name) == (
            "r",
            True,
            request and request.name,
        )
    assert await engine.list_loras() == {1, 2}
    assert (
        await engine.pin_lora(1)
        and await engine.remove_lora(1)
        and await engine.add_lora(requests[1])
    )
    assert await engine.list_loras() == {2}


async def test_the_model_config_and_tokenizer(engine):
    config = await engine.get_model_config()
    assert (config.max_model_len, config.get_vocab_size(), config.hf_config.hidden_size) == (
        500,
        259,
        64,
    )
    assert await engine.get_tokenizer() is engine.get_tokenizer()
    assert pickle.loads(pickle.dumps(engine.get_tokenizer())).encode("Once upon a time") == IDS


async def test_deltas_add_up_to_the_final_output(engine):
    async def outputs(kind):
        params = SamplingParams(
            n=3, seed=1, max_tokens=30, logprobs=1, prompt_logprobs=0, stop="e", output_kind=kind
        )
        return await collect(engine.generate(IDS, params))

    cumulative, deltas, [final] = [await outputs(kind) for kind in RequestOutputKind]
    assert [output.finished for output in deltas] == [False] * (len(deltas) - 1) + [True]
    assert [output.prompt_logprobs is not None for output in deltas] == [True] + [False] * (
        len(deltas) - 1
    )
    for whole, last in zip(final.outputs, cumulative[-1].outputs, strict=True):
        parts = [part for output in deltas for part in output.outputs if part.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text == last.text
        assert (
            [token for part in parts for token in part.token_ids]
            == whole.token_ids
            == last.token_ids
        )
        assert sum(len(part.logprobs) for part in parts) == len(whole.token_ids)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [
            whole.finish_reason
        ]


async def test_abort_ends_the_stream_with_what_there_is(engine):
    stream = engine.generate("a", ENDLESS, "doomed")
    await anext(stream)
    await engine.abort("doomed")
    *_, output = await collect(stream)
    assert output.finished and output.outputs[0].token_ids
    assert output.outputs[-1].finish_reason == "abort"


async def test_abort_reaches_a_request_whose_adapter_is_still_loading(engine, tiny_adapters):
    request = LoRARequest("cold", 9, tiny_adapters["c"])
    early = asyncio.create_task(collect(engine.generate("a", ENDLESS, "early", request)))
    await asyncio.sleep(0)
    assert not engine.unfinished
    await engine.abort("early")
    assert (await early)[-1].outputs[-1].finish_reason == "abort"
    *_, again = await collect(
        engine.generate("a", SamplingParams(max_tokens=20, ignore_eos=True), "early", request)
    )
    assert again.outputs[0].finish_reason == "length"
    await engine.remove_lora(9)


async def test_a_cancelled_or_closed_stream_frees_the_engine_and_the_adapter(engine, tiny_adapters):
    request = LoRARequest("c", 3, tiny_adapters["c"])
    before = engine.generation_tokens_total
    closed, cancelled = (engine.generate("a", ENDLESS, lora_request=request) for _ in range(2))
    await anext(closed)
    await closed.aclose()
    await anext(cancelled)
    task = asyncio.create_task(collect(cancelled))
    await asyncio.sleep(0)
    task.cancel()
    await engine.drain()
    assert engine.generation_tokens_total - before < 8 * 499
    assert engine.catalog.paths.find("c", request.path).requests == 0


async def test_the_child_outlives_the_terminals_signals_and_its_death_is_explained(engine):
    child = engine._client.channel.process
    child.send_signal(signal.SIGINT)
    child.send_signal(signal.SIGTERM)
    assert (await collect(engine.generate("a")))[-1].finished
    with pytest.raises(EngineDeadError, match="SIGKILL"):
        async for _ in engine.generate("a", ENDLESS):
            child.kill()
    assert engine.errored and not engine.unfinished
    assert "out of memory" in str(await engine.wait_dead())
    for call in (engine.check_health(), collect(engine.generate("a"))):
        with pytest.raises(EngineDeadError, match="SIGKILL"):
            await call


def test_a_start_that_fails_raises_the_engines_own_error(tiny_llama):
    before = psutil.Process().children()
    with pytest.raises(ConfigError, match="Unheard"):
        AsyncLLMEngine.from_engine_args(
            AsyncEngineArgs(tiny_llama, hf_overrides={"architectures": ["Unheard"]})
        )
    assert psutil.Process().children() == before


async def test_a_local_class_reaches_the_child_and_its_exception_comes_back(
    tiny_llama, tmp_path, monkeypatch
):
    class Fragile(Llama):
        def forward(self, *arguments):
            if (tmp_path / "break").exists():
                raise KeyError("the real cause")
            return super().forward(*arguments)

    monkeypatch.setattr(ModelRegistry, "_models", {})
    ModelRegistry.register_model("LlamaForCausalLM", Fragile)
    with AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tiny_llama, device="cpu")) as engine:
        (tmp_path / "break").touch()
        with pytest.raises(EngineDeadError, match="KeyError: 'the real cause'") as caught:
            await collect(engine.generate("a"))
    assert "in forward" in caught.value.__cause__.__notes__[0]


UNGUARDED_SCRIPT = """
import asyncio, os, sys, time
from manylora import AsyncEngineArgs, AsyncLLM

engine = AsyncLLM.from_engine_args(AsyncEngineArgs(sys.argv[1], device="cpu"))

async def main():
    model = await engine.open(None)
    await model.tokenize_chats([[{"role": "user", "content": "hi"}]])
    async for output in engine.generate("a"):
        pass
    print(output.finished, "torch" in sys.modules, flush=True)

asyncio.run(main())
time.sleep(600)
"""


def test_a_script_needs_no_main_guard_or_torch_and_leaves_no_orphan(tiny_llama, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, tmp_path / "script.py", tiny_llama]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as script:
        try:
            assert script.stdout.readline() == b"True False\n"
            [child] = psutil.Process(script.pid).children()
        finally:
            script.kill()
    deadline = time.monotonic() + 60
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if child.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(child.pid)
            time.sleep(0.05)
