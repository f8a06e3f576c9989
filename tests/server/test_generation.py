"""Completions and chat, through the `openai` client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import torch

from manylora.http.identity import ADAPTER_HEADER
from manylora.sources import identify
from tests.support.tiny import byte_tokenizer, largest_gap, mean_gap, reference_logprobs

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 12}
IDS = {"return_token_ids": True, "ignore_eos": True}


def tool(name, **properties):
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [tool("weather", city={"enum": ["Oslo", "Lima"]}), tool("clock", utc={"type": "boolean"})]


@pytest.mark.parametrize("name", ["a", "b", "base"])
def test_chat_gives_pefts_tokens_and_says_who_answered(server, references, tiny_adapters, name):
    raw = server.client.chat.completions.with_raw_response.create(
        model=name, messages=HELLO, logprobs=True, top_logprobs=2, extra_body=IDS, **GREEDY
    )
    answer = raw.parse()
    prompt = byte_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    choice = answer.choices[0]
    ours = [entry.logprob for entry in choice.logprobs.content]
    for other, model in references.items():
        expected = reference_logprobs(model, prompt + choice.token_ids)[-12:]
        assert (
            largest_gap(ours, expected) < 1e-4 if other == name else mean_gap(ours, expected) > 0.05
        )
    identity = "none" if name == "base" else f"{name}@{identify(name, tiny_adapters[name]).digest}"
    assert (answer.model, answer.system_fingerprint, raw.headers[ADAPTER_HEADER]) == (
        name,
        identity,
        identity,
    )
    assert (answer.prompt_token_ids, choice.finish_reason) == (prompt, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 12)
    for entry in choice.logprobs.content:
        assert [top.logprob == entry.logprob for top in entry.top_logprobs] == [True, False]
        assert entry.bytes == entry.top_logprobs[0].bytes


def test_a_chat_stream_adds_up_to_the_whole_answer(server):
    asked = {
        "model": "a",
        "messages": HELLO,
        "n": 2,
        "seed": 5,
        "max_tokens": 20,
        "extra_body": IDS,
    }
    whole = server.client.chat.completions.create(**asked)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = server.client.chat.completions.create(
        **asked, stream=True, stream_options=options
    )
    assert whole.choices[0].token_ids != whole.choices[1].token_ids
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert "".join(part.delta.content for part in parts) == choice.message.content
    assert {chunk.system_fingerprint for chunk in chunks} == {whole.system_fingerprint}
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens == 40


def test_a_stream_of_several_echoed_prompts_adds_up_too(server):
    asked = {
        "model": "b",
        "prompt": ["one", "another"],
        "n": 2,
        "echo": True,
        "logprobs": 1,
        **GREEDY,
    }
    whole = server.client.completions.create(**asked, extra_body=IDS)
    parts = [
        chunk.choices[0]
        for chunk in server.client.completions.create(**asked, extra_body=IDS, stream=True)
    ]
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (10, 48)
    for choice in whole.choices:
        mine = [part for part in parts if part.index == choice.index]
        assert choice.text.startswith(asked["prompt"][choice.index // 2])
        assert "".join(part.text for part in mine) == choice.text
        assert [token for part in mine for token in part.logprobs.tokens] == choice.logprobs.tokens
        assert [
            offset for part in mine for offset in part.logprobs.text_offset
        ] == choice.logprobs.text_offset


def test_loglikelihood_as_lm_eval_asks_for_it(server, references):
    prompts = [list(range(150, 190)), [200, 7, 201]]
    # The second time the prefix is cached, and the one new token is EOS.
    for bias in ({}, {"2": 100}):
        answer = server.post(
            "/v1/completions",
            model="a",
            prompt=prompts,
            echo=True,
            logprobs=1,
            max_tokens=1,
            temperature=0,
            logit_bias=bias,
        ).json()
        for prompt, choice in zip(prompts, answer["choices"], strict=True):
            values, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
            assert (len(values), values[0], tops[0]) == (len(prompt) + 1, None, None)
            assert largest_gap(values[1:-1], reference_logprobs(references["a"], prompt)) < 1e-4
            # Most of these bytes decode to the same replacement character, which must not hide the
            # best token.
            best = (
                references["a"](input_ids=torch.tensor([prompt]))
                .logits[0]
                .log_softmax(-1)
                .max(-1)
                .values
            )
            assert largest_gap([max(top.values()) for top in tops[1:]], best) < 1e-4
            assert bias or values[-1] == max(tops[-1].values())


def test_echo_alone_generates_nothing(server):
    answer = server.client.completions.create(
        model="a", prompt="Hello", echo=True, max_tokens=0, logprobs=0
    )
    assert (answer.choices[0].text, answer.choices[0].logprobs.tokens) == ("Hello", list("Hello"))
    assert answer.usage.completion_tokens == 0


def test_prompt_logprobs_and_tokens_as_ids(server):
    answer = server.post(
        "/v1/completions",
        prompt=[5, 6],
        prompt_logprobs=1,
        logprobs=0,
        return_tokens_as_token_ids=True,
        **IDS,
    )
    choice = answer.json()["choices"][0]
    assert choice["prompt_logprobs"][0] is None
    assert min(entry["rank"] for entry in choice["prompt_logprobs"][1].values()) == 1
    assert "6" in choice["prompt_logprobs"][1]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    assert len(choice["token_ids"]) == 16


def test_stop_strings_and_the_older_guided_fields(server):
    asked = {"model": "a", "prompt": "x", "max_tokens": 40}
    stopped = server.post(
        "/v1/completions", **asked, guided_choice=["left|right"], stop="|"
    ).json()["choices"][0]
    assert (stopped["text"], stopped["finish_reason"], stopped["stop_reason"]) == (
        "left",
        "stop",
        "|",
    )
    for field in ({"guided_regex": "[0-9]{5}"}, {"structured_outputs": {"regex": "[0-9]{5}"}}):
        text = server.post("/v1/completions", **asked, **field).json()["choices"][0]["text"]
        assert (len(text), text.isdigit()) == (5, True)


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool


def test_parse(server):
    answer = server.client.chat.completions.parse(
        model="b", messages=HELLO, response_format=Verdict, seed=1
    )
    assert isinstance(answer.choices[0].message.parsed, Verdict)
    assert answer.system_fingerprint.startswith("b@")


def test_forced_tools(server):
    asked = {"model": "a", "messages": HELLO, "tools": TOOLS, "seed": 1}
    named = {"type": "function", "function": {"name": "weather"}}
    [call] = (
        server.client.chat.completions.create(**asked, tool_choice=named)
        .choices[0]
        .message.tool_calls
    )
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    choice = server.client.chat.completions.create(
        **asked, tool_choice="required", parallel_tool_calls=False
    ).choices[0]
    assert (choice.finish_reason, choice.message.content, len(choice.message.tool_calls)) == (
        "tool_calls",
        None,
        1,
    )


def test_tool_calls_are_read_in_the_format_of_the_adapters_template(server):
    calls = [
        {"name": "weather", "arguments": {"city": "Oslo"}},
        {"name": "clock", "arguments": {"utc": True}},
    ]
    # A random model says nothing by itself, so a constraint of one choice puts the words in its
    # mouth.
    reply = "Sure." + "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)
    asked = {
        "model": "tools",
        "messages": HELLO,
        "tools": TOOLS,
        "extra_body": {"guided_choice": [reply]},
    }
    whole = server.client.chat.completions.create(**asked)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**asked, stream=True):
        state.handle_chunk(chunk)
    for choice in (whole.choices[0], state.get_final_completion().choices[0]):
        functions = [call.function for call in choice.message.tool_calls]
        assert [{"name": f.name, "arguments": json.loads(f.arguments)} for f in functions] == calls
        assert (choice.message.content, choice.finish_reason) == ("Sure.", "tool_calls")

    message = whole.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Snow"}
    followed = server.client.chat.completions.create(
        model="tools", messages=[*HELLO, message, result], max_tokens=1
    )
    assert followed.usage.completion_tokens == 1
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        server.client.chat.completions.create(model="a", messages=HELLO, tools=TOOLS)


def test_continuing_a_reply_with_echo(server):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    answer = server.post(
        "/v1/chat/completions",
        messages=messages,
        continue_final_message=True,
        echo=True,
        **GREEDY,
        **IDS,
    )
    assert byte_tokenizer().decode(answer.json()["prompt_token_ids"]).endswith("assistant\nWell")
    assert answer.json()["choices"][0]["message"]["content"].startswith("Well")


def test_tokenizer_routes(server):
    tokens = server.post("/tokenize", prompt="Hi é", return_token_strs=True).json()
    assert (tokens["tokens"], tokens["count"], tokens["max_model_len"]) == (
        byte_tokenizer().encode("Hi é"),
        5,
        512,
    )
    assert tokens["token_strs"][:2] == ["H", "i"]
    assert server.post("/detokenize", tokens=tokens["tokens"]).json() == {"prompt": "Hi é"}
    chat = server.post("/tokenize", model="tools", messages=HELLO, tools=TOOLS).json()["tokens"]
    assert byte_tokenizer().decode(chat).startswith("Call weather or clock")
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "</s>"
    assert "<tool_call>" in server.http.get("/tokenizer_info?model=tools").json()["chat_template"]


def test_request_ids_are_honoured_and_prompts_are_not_logged(server):
    answer = server.http.post(
        "/v1/completions",
        json={"model": "alias", "prompt": "private"},
        headers={"x-request-id": "7"},
    )
    assert (answer.json()["id"], answer.json()["model"], answer.headers["x-request-id"]) == (
        "cmpl-7",
        "base",
        "7",
    )
    assert "private" not in server.log()
