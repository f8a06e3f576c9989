import pytest

from manylora import LLM
from tests.support.tiny import reference_model


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def llm(request, tiny_llama):
    """Has room for three of the largest tiny adapter, and keeps none on the host."""
    memory = {"adapter_memory": 200_000, "host_adapter_memory": 0, "kv_cache_memory_bytes": 2**24}
    settings = {"dtype": "float32", "max_num_seqs": 16, "max_num_batched_tokens": 256, "max_logprobs": -1}
    with LLM(tiny_llama, device=request.param, enforce_eager=False, **memory, **settings) as llm:
        yield llm


@pytest.fixture(scope="session")
def base(tiny_llama):
    return reference_model(tiny_llama)
