"""The front end against a scripted engine, for what a real one does not do on demand."""

import asyncio
import shutil

import numpy as np
import pytest

from manylora import (
    AdapterError,
    AsyncEngineArgs,
    AsyncLLM,
    EngineDeadError,
    ManyloraError,
    RequestOutputKind,
    SamplingParams,
)
from manylora.errors import NumericalError
from manylora.protocol import (
    Abort,
    Adapter,
    DropAdapter,
    LoadAdapter,
    ModelInfo,
    Progress,
    Reply,
    Stats,
    Submit,
    Update,
)
from manylora.tenancy.caller import OPERATOR
from manylora.text.prompts import Prompt
from tests.support.catalogs import names

DELTAS = SamplingParams(max_tokens=50, output_kind=RequestOutputKind.DELTA)


class Scripted:
    def __init__(self):
        self.commands, self.requests, self.gaps, self.finished = [], [], [], []

    def __call__(self, config, deliver):
        self.deliver = deliver
        return self

    def wait_ready(self):
        sizes = {
            "max_model_len": 64,
            "vocab_size": 259,
            "kv_pages": 1,
            "adapter_memory": 1,
            "host_adapter_memory": 1,
        }
        return ModelInfo(
            architecture="",
            task="generate",
            device="cpu",
            dtype="float32",
            eos_token_ids=(2,),
            labels=(),
            **sizes,
        )

    def send(self, command):
        self.commands.append(command)
        if isinstance(command, Submit):
            self.requests += command.requests
        elif isinstance(command, LoadAdapter):
            self.deliver(
                Reply(
                    command.call,
                    Adapter(ref=command.ref, nbytes=1, rank=1, targets=(), vocab_size=259),
                )
            )

    def close(self):
        pass

    def on_step(self, token_gaps):
        self.gaps += token_gaps

    def on_finish(self, metrics):
        self.finished.append(metrics)

    async def emit(self, number, token_ids, reason=None, **extra):
        request = self.requests[number]
        fields = {"digest": request.adapter and request.adapter.ref.digest} | extra
        self.deliver(
            Progress(
                [Update(request.id, token_ids=token_ids, finish_reason=reason, **fields)], Stats()
            )
        )
        await asyncio.sleep(0)


@pytest.fixture
def script():
    return Scripted()


@pytest.fixture
def engine(tiny_llama, script):
    with AsyncLLM.from_engine_args(
        AsyncEngineArgs(tiny_llama), channel=script, observer=script
    ) as engine:
        yield engine


async def submit(engine, params=DELTAS, name=None, prompts=1):
    with await engine.resolve(name, OPERATOR) as model:
        return await engine.submit(model, [Prompt([5, 6])] * prompts, params)


async def test_a_slow_reader_gets_one_merged_delta_and_the_observer_every_step(engine, script):
    job = await submit(engine)
    for token in range(70, 75):
        await script.emit(0, [token])
    [output] = await anext(job)
    assert (output.outputs[0].token_ids, output.outputs[0].text) == ([70, 71, 72, 73, 74], "defgh")
    await script.emit(0, [2], "stop")
    assert [outputs[0].outputs[0].token_ids async for outputs in job] == [[2]]
    [metrics] = script.finished
    assert (len(script.gaps), metrics.output_tokens, metrics.finish_reason) == (5, 6, "stop")
    assert metrics.arrival_time <= metrics.first_token_time <= metrics.finished_time
    assert (engine.prompt_tokens_total, engine.generation_tokens_total, engine.unfinished) == (
        2,
        6,
        0,
    )


async def test_a_stop_string_aborts_the_engines_request_even_if_nobody_reads(engine, script):
    job = await submit(engine, SamplingParams(stop="ef"))
    await script.emit(0, [70, 71, 72, 73])
    assert script.commands[-1] == Abort([script.requests[0].id])
    await script.emit(0, [74], "abort")
    [choice] = (await job.results())[0].outputs
    assert (choice.text, choice.token_ids, choice.finish_reason) == ("d", [70, 71, 72], "stop")


async def test_an_answer_from_other_weights_is_withheld(engine, script, tiny_adapters):
    await names(engine.catalog).load("a", tiny_adapters["a"])
    job = await submit(engine, name="a")
    await script.emit(0, [70], digest=None)
    with pytest.raises(ManyloraError, match="withheld"):
        await anext(job)
    assert script.commands[-1] == Abort([script.requests[0].id])


async def test_a_job_holds_its_version_through_a_swap(engine, script, tiny_adapters):
    old = (await names(engine.catalog).load("a", tiny_adapters["a"])).adapter.ref.digest
    job = await submit(engine, name="a")
    await names(engine.catalog).load("a", tiny_adapters["b"], inplace=True)
    assert not any(isinstance(command, DropAdapter) for command in script.commands)
    await script.emit(0, [70], "length")
    assert (await job.results())[0].adapter_digest == old
    assert script.commands[-1] == DropAdapter(old)


async def test_one_failure_aborts_its_job_and_no_other(engine, script):
    failing, other = await submit(engine, prompts=2), await submit(engine)
    await script.emit(0, [], "error", error=NumericalError("overflow"))
    with pytest.raises(NumericalError):
        await failing.results()
    assert script.requests[1].id in script.commands[-1].request_ids
    assert script.requests[2].id not in script.commands[-1].request_ids
    await script.emit(2, [70], "length")
    assert (await other.results())[0].outputs[0].text == "d"


async def test_death_fails_streams_and_calls_with_the_cause(engine, script):
    job, reset = await submit(engine), asyncio.create_task(engine.reset_prefix_cache())
    await asyncio.sleep(0)
    script.deliver(MemoryError("no room"))
    for waiting in (anext(job), reset, submit(engine)):
        with pytest.raises(EngineDeadError, match="MemoryError: no room"):
            await waiting
    assert [metrics.finish_reason for metrics in script.finished] == ["error"]


async def test_extreme_values_reach_the_engine_within_its_range(engine, script):
    extremes = {
        "temperature": 1e-300,
        "top_p": 1e-300,
        "top_k": 2**62,
        "seed": -(2**63),
        "logit_bias": {7: 10**400},
    }
    await submit(engine, SamplingParams(n=2, max_tokens=np.int64(64), **extremes))
    first, second = (request.params for request in script.requests)
    assert (first.temperature, first.top_k, first.logit_bias, first.max_tokens) == (
        0,
        0,
        {7: 100},
        62,
    )
    assert np.float32(first.top_p) > 0 <= first.seed < second.seed
    await submit(engine, SamplingParams(max_tokens=2**62))
    assert script.requests[-1].params.max_tokens == 62


async def test_an_adapter_with_impossible_sampling_defaults_is_refused_at_load(
    engine, tiny_adapters, tmp_path
):
    folder = shutil.copytree(tiny_adapters["a"], tmp_path / "a")
    (folder / "generation_config.json").write_text('{"temperature": NaN}')
    with pytest.raises(AdapterError, match="temperature is nan"):
        await names(engine.catalog).load("a", folder)


async def test_an_engine_that_outruns_the_front_end_does_not_starve_the_loop(engine, script):
    job = await submit(engine)
    step = Progress([Update(script.requests[0].id, None, [70])], Stats())
    script.on_step = lambda _: engine.generation_tokens_total < 40 and script.deliver(step)
    script.deliver(step)
    [output] = await anext(job)
    assert len(output.outputs[0].token_ids) < 5
