"""`manylora serve` over HTTP on each kind of device, against PEFT. It needs no network or SDK."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import lora_modules, serve
from tests.support.tiny import SPREAD, byte_tokenizer, largest_gap, mean_gap, reference_logprobs

TOKENS = 24
ASK = {"max_tokens": TOKENS, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
SIZES = ["--max-num-seqs", 16, "--max-num-batched-tokens", 64, "--kv-cache-memory-bytes", 2**24]


def chat(server, name, messages, **options):
    """The answer's identity, text, tokens and logprobs."""
    response = server.post("/v1/chat/completions", model=name, messages=messages, **ASK, **options)
    assert response.status_code == 200, response.text
    if options["stream"]:
        *events, done = [
            line.removeprefix("data: ")
            for line in response.text.split("\n")
            if line.startswith("data")
        ]
        assert done == "[DONE]"
        bodies = [json.loads(event) for event in events]
    else:
        bodies = [response.json()]
    choices = [choice for body in bodies for choice in body["choices"]]
    assert choices[-1]["finish_reason"] == "length"
    return (
        bodies[-1]["system_fingerprint"].partition("@")[0],
        "".join(
            (choice.get("delta") or choice.get("message") or {}).get("content") or ""
            for choice in choices
        ),
        [token for choice in choices for token in choice.get("token_ids") or ()],
        [
            entry["logprob"]
            for choice in choices
            if choice["logprobs"]
            for entry in choice["logprobs"]["content"]
        ],
    )


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        pytest.param("cuda", "bfloat16", 0.05, marks=pytest.mark.gpu),
        pytest.param("cpu", "bfloat16", 0.05, marks=pytest.mark.slow),
        pytest.param("cpu", "float32", 1e-4 / SPREAD, marks=pytest.mark.slow),
    ],
)
def test_a_mixed_batch_over_http_matches_peft(
    tiny_llama, tiny_adapters, references, device, dtype, tolerance
):
    tokenizer = byte_tokenizer()
    cases = [
        (
            name,
            [{"role": "user", "content": "Count to ten. " * (1 + 3 * stream) + name}],
            stream,
            temperature,
        )
        for name in references
        for stream in (False, True)
        for temperature in (0, 1)
    ]
    flags = [
        "--device",
        device,
        "--dtype",
        dtype,
        "--served-model-name",
        "base",
        "--adapter-memory",
        2**24,
        *SIZES,
    ]
    with (
        serve(tiny_llama, *flags, *lora_modules(tiny_adapters)) as server,
        ThreadPoolExecutor(len(cases)) as pool,
    ):
        assert f"{dtype} on {device}" in server.log()
        asked = [
            pool.submit(
                chat, server, name, messages, stream=stream, temperature=temperature, seed=1
            )
            for name, messages, stream, temperature in cases
        ]
        answers = [answer.result() for answer in asked]
    for (name, messages, *_), (identity, text, tokens, logprobs) in zip(
        cases, answers, strict=True
    ):
        assert identity == ("none" if name == "base" else name)
        assert text == tokenizer.decode(tokens, skip_special_tokens=True)
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        own, base = (
            reference_logprobs(references[key], prompt + tokens)[-TOKENS:] for key in (name, "base")
        )
        assert mean_gap(logprobs, own) < tolerance
        assert largest_gap(logprobs, own) < SPREAD * tolerance
        assert name == "base" or mean_gap(logprobs, base) > 0.15
