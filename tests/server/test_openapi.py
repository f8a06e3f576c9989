import json
import re

import pytest

from tests.support.openapi import check_answer
from tests.support.rollouts import archive

CHAT = {"model": "tools", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30}
DETAIL = {"return_token_ids": True, "prompt_logprobs": 1}
FUNCTION = {"name": "f", "parameters": {"const": {}}}
CALLING = {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"}
LOAD = {"lora_name": "described", "alias": {"a": 1}}
BODIES = {
    "/v1/chat/completions": [CHAT | DETAIL | {"logprobs": True, "top_logprobs": 1}, CHAT | CALLING],
    "/v1/completions": [{"prompt": "Hi", "echo": True, "logprobs": 1} | DETAIL],
    "/v1/responses": [{"input": "Hi", "max_output_tokens": 3}],
    "/v1/messages": [CHAT],
    "/inference/v1/generate": [
        {"token_ids": [5, 6], "sampling_params": {"max_tokens": 2, "logprobs": 1}}
    ],
    "/v1/messages/count_tokens": [CHAT],
    "/tokenize": [{"prompt": "Hi", "return_token_strs": True}],
    "/detokenize": [{"tokens": [5]}],
    "/v1/load_lora_adapter": [LOAD],
    "/load_lora_adapter": [LOAD],
    "/skyrl/v1/load_lora_adapter": [LOAD],
    "/v1/unload_lora_adapter": [{"lora_name": "described"}],
}
POOLING = ("embeddings", "classify", "score", "rerank")
"""This server refuses them. The tests of pooling check their answers."""


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json").json()


def test_every_route_answers_as_described(server, document, tiny_adapters):
    server.http.put("/v1/adapters/pushed", content=archive(tiny_adapters["a"]))
    for route, methods in document["paths"].items():
        for method in methods:
            for body in BODIES.get(route, [{}]):
                sent = {"json": body} if method == "post" else {}
                if method == "put":
                    sent = {"content": archive(tiny_adapters["b"])}
                answer = server.http.request(method, route.replace("{name}", "pushed"), **sent)
                assert answer.is_success != route.endswith(POOLING), (route, answer.text)
                check_answer(document, route, answer)
    check_answer(document, "/v1/messages", server.post("/v1/messages"))


@pytest.mark.parametrize("route", list(BODIES)[:5])
def test_so_do_the_events_of_streams(server, document, route):
    for body in BODIES[route]:
        answer = server.post(route, **body, stream=True, stream_options={"include_usage": True})
        events = re.findall(r"^data: ({.*)", answer.text, re.M)
        assert len(events) > 1
        for event in events:
            check_answer(document, route, answer, json.loads(event))


def test_the_routes_that_need_the_key_say_so(document):
    keyless = {
        route
        for route, methods in document["paths"].items()
        for operation in methods.values()
        if {"bearer": []} not in operation.get("security", ())
    }
    assert keyless == {"/health", "/ping", "/metrics"}
    assert document["components"]["securitySchemes"]["bearer"]["scheme"] == "bearer"
