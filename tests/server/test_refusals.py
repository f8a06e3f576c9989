"""Bad input gets a 4xx that names the cause, and disturbs nothing."""

import json
import random
import subprocess
import sys

import httpx
import pytest

from manylora.chat.conversation import INVALID_JSON, read_arguments
from manylora.server.routes import schemas
from manylora.server.routes.blocks import ReplyBlock

HELLO = [{"role": "user", "content": "Hello"}]


def refusal(answer, status=400):
    assert answer.status_code == status, answer.text
    error = answer.json()["error"]
    is_overflow = "maximum context length" in error["message"]
    assert error["code"] == ("context_length_exceeded" if is_overflow else status)
    return f"{error['param']} {error['message']}"


@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_model_is_never_the_base(server, stream):
    assert "base" in refusal(
        server.post("/v1/completions", model="basse", prompt="x", stream=stream), 404
    )
    refusal(
        server.post("/v1/chat/completions", model="../stock/a", messages=HELLO, stream=stream), 404
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt", []),
        ("prompt", ""),
        ("prompt", [259]),
        ("prompt", [[1], [-1]]),
        ("prompt", [1.5]),
        ("prompt", [2**70]),
        ("prompt", "x" * 513),
        ("prompt", ["x"] * (schemas.MAX_PROMPTS + 1)),
        ("n", schemas.MAX_N + 1),
        ("n", 0),
        ("max_tokens", 0),
        ("temperature", -1),
        ("temperature", "NaN"),
        ("temperature", 1e300),
        ("logprobs", 21),
        ("prompt_logprobs", 21),
        ("stop", ["x"] * (schemas.MAX_STOPS + 1)),
        ("stop", "x" * (schemas.MAX_STOP_LENGTH + 1)),
        ("stop_token_ids", [259]),
        ("allowed_token_ids", [259]),
        ("logit_bias", {"259": 1}),
        ("logit_bias", {"5": "inf"}),
        ("truncate_prompt_tokens", -2),
        ("use_beam_search", True),
        ("best_of", 3),
        ("suffix", "end"),
        ("lora_path", "a"),
        ("response_format", {"type": "json_schema"}),
        ("structured_outputs", {"json_schema": {"type": "integer"}}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_named(server, field, value):
    assert field in refusal(
        server.post("/v1/completions", **{"model": "a", "prompt": "x", field: value})
    )


def test_harmless_fields_pass(server):
    extras = {
        "best_of": 1,
        "use_beam_search": False,
        "suffix": None,
        "user": "u",
        "stop": "",
        "n": None,
        "novel": 1,
    }
    assert server.post("/v1/completions", prompt="x", max_tokens=1, **extras).status_code == 200


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "x"}]}, "role"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
                ]
            },
            "text",
        ),
        ({"chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ({"top_logprobs": 2}, "logprobs=true"),
        ({"tool_choice": "required"}, "tools"),
        ({"guided_regex": "("}, "regex"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "exactly one"),
        ({"guided_json": {"enum": ["x" * 2**21]}}, "limit"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_chats(server, fields, named):
    assert named in refusal(server.post("/v1/chat/completions", **{"messages": HELLO} | fields))


def test_too_many_sequences(server):
    assert str(schemas.MAX_SEQUENCES) in refusal(
        server.post("/v1/completions", prompt=["x"] * 100, n=100)
    )


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "\xff"}',
        b'{"prompt": "x", "top_p": NaN}',
        b"[" * 9999,
    ],
    ids=lambda body: str(body[:24]),
)
def test_bodies_that_are_not_json_objects(server, body):
    refusal(
        server.http.post(
            "/v1/completions", content=body, headers={"content-type": "application/json"}
        )
    )


def test_wrong_type_route_method_task_and_key(server):
    assert "Content-Type" in refusal(
        server.http.post("/v1/completions", content=json.dumps({"prompt": "x"}))
    )
    assert "/v1/assistants" in refusal(server.post("/v1/assistants"), 404)
    refusal(server.http.get("/v1/completions"), 405)
    assert "--runner" in refusal(server.post("/v1/embeddings", input="x"))
    assert "--runner" in refusal(server.post("/rerank", query="x", documents=["y"]))
    assert "tokens" in refusal(server.post("/detokenize", tokens=[259]))
    with httpx.Client(base_url=server.url, trust_env=False) as keyless:
        for path, methods in server.http.get("/openapi.json").json()["paths"].items():
            for method in methods:
                expected = 200 if path in ("/health", "/ping", "/metrics") else 401
                assert keyless.request(method, path).status_code == expected


OPTIONS = {
    "n": [2],
    "stream": [True],
    "echo": [True],
    "stream_options": [{"include_usage": True, "continuous_usage_stats": True}],
    "max_tokens": [0, 1],
    "min_tokens": [2],
    "temperature": [0, 1e-30, 1e30],
    "top_k": [1, 2**62],
    "top_p": [1e-300],
    "min_p": [1],
    "seed": [-1, -(2**63), 2**63 - 1],
    "repetition_penalty": [1e-6, 1e6],
    "stop": ["\N{REPLACEMENT CHARACTER}", list("abcdefgh")],
    "logit_bias": [{"2": 100}],
    "allowed_token_ids": [[2], [5, 6]],
    "bad_words": [["a", " "]],
    "prompt_logprobs": [0, 20],
    "truncate_prompt_tokens": [-1, 1],
    "truncation_side": ["left", "right"],
    "return_token_ids": [True],
    "return_tokens_as_token_ids": [True],
    "guided_regex": ["", "a{2}"],
    "response_format": [{"type": "json_object"}, {"type": "structural_tag"}],
    "cache_salt": ["s"],
    "priority": [-5],
}
ROUTES = {
    "/v1/completions": {
        "prompt": ["x", [5], ["ab", "c"], [[5, 6], [7]]],
        "logprobs": [None, 0, 20],
    },
    "/v1/chat/completions": {
        "messages": [
            HELLO,
            [*HELLO, {"role": "assistant", "content": ["a", {"type": "text", "text": "b"}]}],
        ],
        "logprobs": [False, True],
        "continue_final_message": [None, None, True],
        "tools": [None, [{"function": {"name": "f"}}]],
        "tool_choice": [None, None, None, "none", "required"],
    },
}


def test_odd_mixes_of_valid_fields_get_an_answer_or_a_refusal(server):
    """schemathesis seldom guesses a model's name, so it seldom gets this far."""
    rng, statuses = random.Random(0), []
    for _ in range(200):
        path = rng.choice(list(ROUTES))
        fields = (
            ROUTES[path] | {"model": ["a", "base"]} | dict(rng.sample(list(OPTIONS.items()), 5))
        )
        body = {"max_tokens": 3} | {name: rng.choice(values) for name, values in fields.items()}
        answer = server.post(path, **body)
        assert answer.status_code in (200, 400), (body, server.log()[-2000:])
        statuses.append(answer.status_code)
    assert statuses.count(200) > 100


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server, tmp_path):
    script = """import schemathesis.cli
schemathesis.serializer.alias("application/x-tar", "application/octet-stream")
schemathesis.cli.schemathesis()"""
    command = [sys.executable, "-c", script, "run", f"{server.url}/openapi.json", "--seed", "0"]
    command += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", "8"]
    command += ["--header", f"Authorization: Bearer {server.api_key}", "--request-timeout", "300"]
    command += ["--exclude-path", "/pause"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in server.log()


def test_a_lone_surrogate_in_the_arguments_of_an_earlier_call_stays_an_escape():
    text = r'{"text": "\ud800"}'
    assert read_arguments(text) == {INVALID_JSON: text}
    assert read_arguments(r'{"text": "\ud83d\ude00"}') == {"text": "\N{GRINNING FACE}"}
    assert ReplyBlock("call", 0, parts=[text]).arguments() is None
