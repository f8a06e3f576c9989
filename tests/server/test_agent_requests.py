"""What coding agents send and expect, against a model that follows a script."""

import json

import pytest

from tests.support.chat_formats import marker_tokenizer, write_reply
from tests.support.published_templates import published_templates
from tests.support.scripted import Script
from tests.support.server import serve
from tests.support.tiny import save_llama

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")

SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}
ASKED = [{"role": "user", "content": "A bolt?"}]


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, script):
    tokenizer = marker_tokenizer()
    tokenizer.chat_template = published_templates()["qwen3_5_think"].read_text()
    base = save_llama(
        tmp_path_factory.mktemp("base"), vocab_size=len(tokenizer), max_position_embeddings=8192
    )
    tokenizer.save_pretrained(base)
    flags = ["--served-model-name", "base", "--allow-runtime-lora"]
    with serve(base, *flags, **script.server_options) as running:
        yield running


@pytest.fixture
def claude(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=300)

    def create(stream=False, **asked):
        asked = {"model": "base", "max_tokens": 128_000, "messages": ASKED} | asked
        if not stream:
            return client.messages.create(**asked)
        with client.messages.stream(**asked) as events:
            return events.get_final_message()

    return create


def says(script, *calls):
    script.write(("", write_reply("qwen3_xml", "Bolts first.", "" if calls else "Yes.", calls)))


def test_the_billing_block_does_not_defeat_the_prefix_cache(claude, script):
    says(script)
    for nonce in "11111", "22222":
        texts = f"x-anthropic-billing-header: cch={nonce};", "Work with care. " * 80
        usage = claude(system=[{"type": "text", "text": text} for text in texts]).usage
    assert usage.cache_read_input_tokens > 9 * usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_omitted_thinking_is_not_shown_but_reaches_the_next_turn(claude, script, stream):
    says(script, ("price", {"item": "bolt"}))
    asked = {
        "tools": [{"name": "price", "input_schema": SCHEMA}],
        "thinking": {"type": "adaptive", "display": "omitted"},
    }
    thought, call = claude(stream, **asked).content
    assert thought.thinking == ""
    turn = {
        "role": "assistant",
        "content": [{"type": "redacted_thinking", "data": "sealed"}, thought, call],
    }
    result = {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "90"}],
    }
    claude(messages=[*ASKED, turn, result], **asked)
    assert (
        "<think>\nBolts first.\n</think>" in script.prompts()[-1]
        and "sealed" not in script.prompts()[-1]
    )


def test_a_deferred_tool_enters_the_prompt_where_it_is_referred_to(claude, script):
    says(script, ("price", {"item": "bolt"}))
    tools = [
        {"name": "find", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}},
        {
            "name": "price",
            "description": "In cents.",
            "input_schema": SCHEMA,
            "defer_loading": True,
        },
        {"name": "web_search", "type": "web_search_20250305"},
    ]
    turn = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "a", "name": "find", "input": {}}],
    }
    found = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "price"}],
    }
    message = claude(tools=tools, messages=[*ASKED, turn, {"role": "user", "content": [found]}])
    assert message.content[-1].name == "price"
    [prompt] = script.prompts()
    assert prompt.index("In cents.") > prompt.index("<tool_response>")
    assert "cache_control" not in prompt and "web_search" not in prompt


@pytest.mark.parametrize("stream", [False, True])
def test_namespaces_and_custom_tools_go_there_and_back(server, script, stream):
    def respond(items):
        asked = {"model": "base", "input": items, "tools": tools}
        if not stream:
            return server.client.responses.create(**asked)
        with server.client.responses.stream(**asked) as events:
            return events.get_final_response()

    price = {"type": "function", "name": "price", "parameters": SCHEMA}
    tools = [
        {"type": "namespace", "name": "shop", "description": "Hardware.", "tools": [price]},
        {
            "type": "custom",
            "name": "note",
            "format": {"type": "grammar", "syntax": "regex", "definition": "b.+"},
        },
        {"type": "web_search"},
    ]
    says(script, ("shop__price", {"item": "bolt"}), ("note", {"input": 'b "1"\n2'}))
    response = respond(ASKED)
    _, function, custom = response.output
    assert (function.namespace, function.name, json.loads(function.arguments)) == (
        "shop",
        "price",
        {"item": "bolt"},
    )
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "note", 'b "1"\n2')
    assert response.usage.input_tokens_details.cache_write_tokens == 0
    results = [
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "noted"},
        {"type": "function_call_output", "call_id": function.call_id, "output": "90 cents"},
    ]
    respond([*ASKED, *response.output, *results])
    prompt = script.prompts()[-1]
    places = [
        prompt.index(text)
        for text in ("Hardware.", "b.+", "=shop__price>", 'b "1"\n2', "90 cents", "noted")
    ]
    assert places == sorted(places) and "web_search" not in prompt
    assert server.log().count("hosted tool web_search") == 1


def test_a_small_request_cannot_repeat_a_large_part_of_itself(server):
    tools = [
        {"name": "price", "description": "In cents. " * 100, "defer_loading": True},
        {"name": "find"},
    ]
    messages = [
        {"role": "user", "content": [{"type": "tool_reference", "tool_name": "price"}] * 50}
    ]
    counted = server.post("/v1/messages/count_tokens", tools=tools, messages=messages)
    assert 1000 < counted.json()["input_tokens"] < 5000
    namespace = {
        "type": "namespace",
        "name": "n" * 1000,
        "tools": [{"type": "function", "name": "f"}] * 50,
    }
    refused = server.post("/v1/responses", input="Hello", tools=[namespace])
    assert refused.status_code == 400 and "namespace's name" in refused.text


def test_a_cut_off_call_can_be_sent_back(server, script):
    says(script)
    call = {"type": "function_call", "call_id": "a", "name": "price", "arguments": '{"item": "bo'}
    result = {"type": "function_call_output", "call_id": "a", "output": "That was no JSON."}
    assert (
        server.client.responses.create(model="base", input=[*ASKED, call, result]).output_text
        == "Yes."
    )
    assert '{"item": "bo' in script.prompts()[-1]


def test_a_cut_off_call_can_be_sent_back_in_a_chat(server, script):
    says(script)
    call = {
        "id": "a",
        "type": "function",
        "function": {"name": "price", "arguments": '{"item": "nu'},
    }
    result = {"role": "tool", "tool_call_id": "a", "content": "That was no JSON."}
    messages = [*ASKED, {"role": "assistant", "tool_calls": [call]}, result]
    answer = server.client.chat.completions.create(model="base", messages=messages)
    assert answer.choices[0].message.content == "Yes."
    assert '{"item": "nu' in script.prompts()[-1]


def test_a_tool_keeps_all_its_members_in_their_order(server):
    tool = {
        "function": {"return": {"type": "integer"}, "parameters": SCHEMA, "name": "price"},
        "type": "function",
    }
    tokens = server.post("/tokenize", messages=ASKED, tools=[tool]).json()["tokens"]
    assert json.dumps(tool) in marker_tokenizer().decode(tokens)


def test_an_aborted_message_ends_in_an_error(server, script):
    script.write(("", "Hm. " * 1000))
    asked = {"messages": ASKED, "stream": True, "max_tokens": 8000}
    with server.http.stream("POST", "/v1/messages", json=asked) as stream:
        server.post("/pause").raise_for_status()
        server.post("/resume").raise_for_status()
        events = stream.read().decode()
    assert "event: error" in events and 'stop_reason":"' not in events
