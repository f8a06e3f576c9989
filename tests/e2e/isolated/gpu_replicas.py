import psutil

from manylora import LLM, LoRARequest, SamplingParams
from tests.support.engine import random_prompt
from tests.support.tiny import SPREAD, largest_gap, mean_gap, reference_logprobs, reference_model


def test_each_replica_has_its_own_gpu(tiny_llama, tiny_adapters):
    prompts = [random_prompt(200, seed) for seed in range(16)]
    lora = LoRARequest("a", 1, tiny_adapters["a"])
    with LLM(
        tiny_llama,
        data_parallel_size=2,
        dtype="float16",
        kv_cache_memory_bytes=2**28,
        adapter_memory=2**28,
    ) as llm:
        outputs = llm.generate(prompts, SamplingParams(prompt_logprobs=0), lora_request=lora)
        engines = [
            each
            for each in psutil.Process().children(recursive=True)
            if "manylora.engine.process" in each.cmdline()
        ]
        assert len({engine.environ()["CUDA_VISIBLE_DEVICES"] for engine in engines}) == 2
    reference, base = reference_model(tiny_llama, lora.lora_path), reference_model(tiny_llama)
    for prompt, output in zip(prompts, outputs, strict=True):
        ours = [
            position[token].logprob
            for position, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)
        ]
        assert largest_gap(ours, reference_logprobs(reference, prompt)) < SPREAD * 0.01
        assert (
            mean_gap(ours, reference_logprobs(reference, prompt))
            < 0.01
            < mean_gap(ours, reference_logprobs(base, prompt))
        )
