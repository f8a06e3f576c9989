"""The FP8 KV cache, against transformers with its keys and values rounded alike."""

import pytest
import torch
import triton
import triton.language as tl
from transformers import AttentionInterface
from transformers.models.llama.modeling_llama import eager_attention_forward

from manylora import EngineArgs
from manylora.errors import ConfigError
from manylora.kernels.cuda import e4m3, workspace
from manylora.kernels.functional import to_cache
from tests.support.compiling import CARDS
from tests.support.engine import Driver, random_prompt
from tests.support.tiny import reference_model

SMALL = {
    "kv_cache_memory_bytes": 2**18,
    "adapter_memory": 2**20,
    "max_num_seqs": 4,
    "dtype": "float32",
}
ON_GPU = torch.cuda.is_available()


def rounded_attention(module, query, key, value, attention_mask, **settings):
    key, value = (half.to(torch.float8_e4m3fn).float() for half in (key, value))
    mask = torch.full((key.shape[2],) * 2, -torch.inf).triu(1)
    return eager_attention_forward(module, query, key, value, mask[None, None], **settings)


AttentionInterface.register("rounded", rounded_attention)


@pytest.mark.parametrize(
    "where",
    [
        "cpu",
        pytest.param(
            "interpreted",
            marks=[pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="runs on the GPU")],
        ),
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("sm_86", marks=pytest.mark.gpu),
    ],
)
def test_attends_to_rounded_keys_however_a_prompt_is_cut(
    where, tiny_llama, tiny_adapters, monkeypatch
):
    if where == "interpreted":
        monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    if where in CARDS:
        monkeypatch.setattr(workspace, "read_device_info", lambda _: CARDS[where])
    device = "cpu" if where in ("cpu", "interpreted") else "cuda"
    with Driver(
        tiny_llama, kv_cache_dtype="fp8", device=device, max_num_batched_tokens=16, **SMALL
    ) as driver:
        # A byte for each value.
        assert driver.engine.info.kv_pages * 16 == 2**18 // (2 * 2 * 2 * 16)
        work = [
            (random_prompt(length, length), driver.load(tiny_adapters["a"])) for length in (5, 20)
        ]
        answers = driver.generate(work, max_tokens=3, prompt_logprobs=0)
    exact, rounded = (reference_model(tiny_llama, tiny_adapters["a"]) for _ in range(2))
    rounded.config._attn_implementation = "rounded"
    for answer in answers:
        assert (
            answer.largest_gap(rounded) < (1e-4 if device == "cpu" else 1e-3)
            and answer.gap(exact) > 0.005
        )


@triton.jit
def convert(x, codes, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(codes + at, e4m3.to_cache(tl.load(x + at), codes))


@pytest.mark.parametrize(
    "dtype", [torch.uint8, pytest.param(torch.float8_e4m3fn, marks=pytest.mark.gpu)]
)
def test_every_bfloat16_rounds_as_in_pytorch_and_saturates(dtype):
    if dtype != torch.uint8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8 type")
    every = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).float().nan_to_num()
    x = every[(every.abs() > 2**-14) & (every.abs() <= 2**18)].to("cuda" if ON_GPU else "cpu")
    convert[1,](x, codes := torch.empty_like(x, dtype=dtype), len(x), num_warps=16)
    assert torch.equal(codes.view(torch.uint8), to_cache(x, codes.view(torch.uint8)))


def test_names_of_the_type():
    assert EngineArgs("m", kv_cache_dtype="fp8_e4m3").resolved().kv_cache_dtype == "fp8"
    with pytest.raises(ConfigError, match="kv_cache_dtype is 'fp8_e5m2'; use one of auto, fp8"):
        EngineArgs("m", kv_cache_dtype="fp8_e5m2").resolved()
