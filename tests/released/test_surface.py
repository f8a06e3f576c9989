"""What the user docs and examples of a release show is still there."""

import pytest

from manylora import LLM, LoRARequest, SamplingParams
from tests.released import surface


def lost(name, lines):
    recorded = surface.recorded(name)
    assert recorded
    return sorted(recorded.difference(lines))


def test_python_names_and_parameters():
    assert lost("python", surface.python_names()) == []


def test_flags():
    assert lost("flags", surface.flags()) == []


def test_routes_fields_and_metrics_of_the_server_and_the_router(tiny_llama, tiny_adapters):
    assert lost("generation", surface.generation(tiny_llama, tiny_adapters["a"])) == []


@pytest.mark.slow
def test_fields_of_pooling_answers(tiny_llama, tmp_path):
    assert lost("pooling", surface.pooling(tiny_llama, tmp_path)) == []


def test_members_that_only_an_instance_has(tiny_llama, tiny_adapters):
    request = LoRARequest("a", 7, str(tiny_adapters["a"]))
    with LLM(str(tiny_llama), enable_lora=True, max_loras=2) as llm:
        engine = llm.llm_engine
        assert engine.add_lora(request)
        assert engine.pin_lora(7)
        assert engine.list_loras() == {7}
        params = SamplingParams(max_tokens=1)
        [output] = llm.generate(
            prompt_token_ids=[[5, 6]], sampling_params=params, lora_request=request
        )
        assert engine.remove_lora(7)
        assert engine.stats.steps > 0
    assert output.metrics.finished_time >= output.metrics.arrival_time
