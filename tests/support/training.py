"""Fixtures for an engine and a server as trainers use them."""

import pytest

from manylora import LLM
from tests.support.server import lora_modules, serve
from tests.support.tiny import reference_model


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def llm(device, tiny_llama):
    """Has room for three of the largest tiny adapter, and keeps none on the host."""
    memory = {"adapter_memory": 200_000, "host_adapter_memory": 0, "kv_cache_memory_bytes": 2**24}
    settings = {
        "dtype": "float32",
        "max_num_seqs": 16,
        "max_num_batched_tokens": 256,
        "max_logprobs": -1,
    }
    with LLM(tiny_llama, device=device, **memory, **settings) as llm:
        yield llm


@pytest.fixture(scope="module")
def base(tiny_llama):
    return reference_model(tiny_llama)


@pytest.fixture(scope="module")
def policy(tiny_llama, tiny_adapters):
    return reference_model(tiny_llama, tiny_adapters["a"])


@pytest.fixture(scope="module")
def sampler(tiny_llama, tiny_adapters):
    """A server as a trainer starts it. Its mix comes before the parts on the command line."""
    flags = (
        "--logprobs-mode processed_logprobs --return-sampling-mask --allow-runtime-lora --device "
        "cpu"
    )
    limits = (
        "--max-adapter-bytes 3MiB --max-body-bytes 20000 --served-model-name base --hf-token "
        "hf_secret"
    )
    mix = "--lora-modules", '{"name": "ab", "mix": {"a": 1, "b": 0}}'
    with serve(
        tiny_llama, *flags.split(), *limits.split(), *mix, *lora_modules(tiny_adapters)
    ) as server:
        yield server
