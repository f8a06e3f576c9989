"""A pause, a swap and a resume, at each moment of a request's way to the engine."""

import asyncio
import json

import pytest
from safetensors.torch import load_file

from manylora import AsyncEngineArgs, AsyncLLM, RequestError, SamplingParams
from manylora.engine.thread import ThreadChannel


@pytest.fixture(scope="module")
def engine(tiny_llama):
    args = AsyncEngineArgs(str(tiny_llama), device="cpu", kv_cache_memory_bytes="16MiB")
    with AsyncLLM.from_engine_args(args, channel=ThreadChannel) as engine:
        yield engine


async def push(engine, folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors = load_file(folder / "adapter_model.safetensors")
    return await engine.add_lora_from_tensors("policy", 1, tensors, config)


async def ask(engine, policy, prompt="word " * 120):
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    cut = {"truncate_prompt_tokens": 100}
    outputs = engine.generate(prompt, params, "request", policy, tokenization_kwargs=cut)
    return [output async for output in outputs][-1]


@pytest.mark.parametrize("mode", ["abort", "wait"])
async def test_no_token_comes_from_the_old_weights_after_a_pause(engine, tiny_adapters, mode):
    num_old = 0
    for turns in range(12):
        policy = await push(engine, tiny_adapters["a"])
        old = (await ask(engine, policy)).adapter_digest
        request = asyncio.create_task(ask(engine, policy))
        for _ in range(turns):
            await asyncio.sleep(0)
        await engine.pause_generation(mode=mode)
        await push(engine, tiny_adapters["b"])
        tokens_before = engine.generation_tokens_total
        await engine.resume_generation()
        output = await request
        if output.adapter_digest == old:
            num_old += 1
            assert engine.generation_tokens_total == tokens_before
        if mode == "wait":
            assert output.outputs[0].finish_reason == "length"
    assert 0 < num_old < 12


async def test_a_pause_does_not_wait_for_a_request_that_was_refused(engine, tiny_adapters):
    policy = await push(engine, tiny_adapters["a"])
    with pytest.raises(RequestError) as refusal:
        await ask(engine, policy, prompt={"prompt_token_ids": [10**6]})
    await asyncio.wait_for(engine.pause_generation(mode="wait"), 60)
    await engine.resume_generation()
    assert refusal.value.__traceback__  # which keeps the request's handle alive
