"""vLLM's add_request and step loop."""

import shutil

import pytest
from manylora.lora.request import LoRARequest

from manylora import (
    AdapterError,
    EngineArgs,
    LLMEngine,
    RequestError,
    RequestOutputKind,
    SamplingParams,
)
from tests.support.rollouts import SCORED, output_gap
from tests.support.tiny import reference_model
from tests.support.training import device, llm  # noqa: F401


def test_requests_are_added_between_steps(tiny_llama, tiny_adapters):
    engine = LLMEngine.from_engine_args(
        EngineArgs(model=tiny_llama, enable_lora=True, max_loras=1, device="cpu")
    )
    pending = [
        None,
        *(LoRARequest(name, n, path) for n, (name, path) in enumerate(tiny_adapters.items(), 1)),
    ]
    finished = []
    while pending or engine.has_unfinished_requests():
        if pending:
            engine.add_request(str(len(pending)), "Hello", SCORED, lora_request=pending.pop())
        finished += [output for output in engine.step() if output.finished]
    assert sorted(output.request_id for output in finished) == list("1234") and engine.step() == []
    for output in finished:
        assert (
            output_gap(output, reference_model(tiny_llama, tiny_adapters.get(output.adapter_name)))
            < 1e-4
        )
    engine.shutdown()


def test_deltas_aborts_and_a_taken_id(llm):
    engine, settings = llm.llm_engine, {"temperature": 0, "max_tokens": 30, "ignore_eos": True}
    for request_id in "kept", "dropped":
        engine.add_request(
            request_id, "Hello", SamplingParams(**settings, output_kind=RequestOutputKind.DELTA)
        )
    with pytest.raises(RequestError, match="request_id"):
        engine.add_request("kept", "Hello", SCORED)
    engine.abort_request(["dropped", "unknown"])
    tokens = []
    while engine.get_num_unfinished_requests():
        tokens += [token for output in engine.step() for token in output.outputs[0].token_ids]
    assert (
        tokens
        == llm.generate("Hello", SamplingParams(**settings), use_tqdm=False)[0].outputs[0].token_ids
    )


def test_one_requests_error_loses_no_other_output(llm, tiny_adapters, tmp_path):
    engine, broken = llm.llm_engine, shutil.copytree(tiny_adapters["b"], tmp_path / "broken")
    (broken / "adapter_model.safetensors").write_bytes(b"cut")
    engine.add_request("good", "Hello", SCORED)
    with pytest.raises(AdapterError):
        engine.add_request(
            "unloadable", "Hello", SCORED, lora_request=LoRARequest("broken", 50, broken)
        )
    engine.add_request("failing", "Hello", SCORED)
    llm._loop.call(_fail(engine._jobs["failing"]))
    finished, errors = [], []
    while engine.has_unfinished_requests():
        try:
            finished += [output.request_id for output in engine.step() if output.finished]
        except RequestError as error:
            errors.append(str(error))
    assert (finished, errors) == (["good"], ["It failed."])


async def _fail(job):
    job.fail(RequestError("It failed."))
