"""Bad input gets a 4xx that names the cause, and disturbs nothing."""

import json
import subprocess
import sys

import httpx
import pytest

from manylora.server import schemas

HELLO = [{"role": "user", "content": "Hello"}]


def refusal(answer, status=400):
    assert answer.status_code == status, answer.text
    error = answer.json()["error"]
    assert error["code"] == status
    return f"{error['param']} {error['message']}"


@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_model_is_never_the_base(server, stream):
    assert "base" in refusal(server.post("/v1/completions", model="basse", prompt="x", stream=stream), 404)
    refusal(server.post("/v1/chat/completions", model="../stock/a", messages=HELLO, stream=stream), 404)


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
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_named(server, field, value):
    assert field in refusal(server.post("/v1/completions", **{"model": "a", "prompt": "x", field: value}))


def test_harmless_fields_pass(server):
    extras = {"best_of": 1, "use_beam_search": False, "suffix": None, "user": "u", "stop": "", "n": None, "novel": 1}
    assert server.post("/v1/completions", prompt="x", max_tokens=1, **extras).status_code == 200


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "x"}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "text"),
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
    assert str(schemas.MAX_SEQUENCES) in refusal(server.post("/v1/completions", prompt=["x"] * 100, n=100))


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
    refusal(server.http.post("/v1/completions", content=body, headers={"content-type": "application/json"}))


def test_wrong_type_route_method_task_and_key(server):
    assert "Content-Type" in refusal(server.http.post("/v1/completions", content=json.dumps({"prompt": "x"})))
    assert "/v1/responses" in refusal(server.post("/v1/responses"), 404)
    refusal(server.http.get("/v1/completions"), 405)
    assert "--runner" in refusal(server.post("/v1/embeddings", input="x"))
    assert "--runner" in refusal(server.post("/rerank", query="x", documents=["y"]))
    assert "tokens" in refusal(server.post("/detokenize", tokens=[259]))
    with httpx.Client(base_url=server.url, trust_env=False) as keyless:
        for path, methods in server.http.get("/openapi.json").json()["paths"].items():
            for method in methods:
                expected = 200 if path in ("/health", "/ping", "/metrics") else 401
                assert keyless.request(method, path).status_code == expected


def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--seed", "0"]
    command += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", "8"]
    command += ["--header", f"Authorization: Bearer {server.api_key}", "--request-timeout", "300"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in server.log()
