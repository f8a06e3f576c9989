"""Reasoning and tools through real clients, with a model trained to think and call them."""

import json
import shutil

import pytest

from manylora import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from manylora.http.identity import ADAPTER_HEADER
from manylora.sources import identify
from tests.support.chat_formats import TEMPLATES, marker_tokenizer
from tests.support.server import healthy_router, lora_modules, serve
from tests.support.thinker import (
    ANSWERS,
    CITIES,
    DAYDREAM,
    MUSING,
    QUESTION,
    RESULT,
    THOUGHTS,
    save_thinker,
)

# Absent where only the GPU tests run.
anthropic, openai = pytest.importorskip("anthropic"), pytest.importorskip("openai")

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASKED = [{"role": "user", "content": QUESTION}]
OTHER_FORMATS = ("gemma4", "openai", "mistral", "llama3_json")
loops = pytest.mark.parametrize(
    ("name", "stream"), [(name, stream) for name in CITIES for stream in (False, True)]
)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    base, tuned = save_thinker(root := tmp_path_factory.mktemp("thinker"))
    for format in OTHER_FORMATS:
        (shutil.copytree(tuned, root / format) / "chat_template.jinja").write_text(
            TEMPLATES[format]
        )
    return base, {"tuned": tuned} | {format: root / format for format in OTHER_FORMATS}


def start(thinker, *flags):
    greedy = "--override-generation-config", '{"temperature": 0}'
    return serve(
        thinker[0], "--served-model-name", "base", *greedy, *lora_modules(thinker[1]), *flags
    )


@pytest.fixture(scope="module")
def server(thinker):
    """A router in front of a replica that reads reasoning as its templates show it."""
    with (
        start(thinker, "--tool-call-parser", "hermes") as replica,
        healthy_router("--replica", replica.url) as router,
    ):
        yield router


@pytest.fixture(scope="module")
def plain(thinker):
    with start(thinker, "--reasoning-parser", "none") as replica:
        yield replica


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def chat(server, stream=False, **asked):
    asked = {"model": "base", "messages": ASKED, "tools": TOOLS, "max_tokens": 150} | asked
    if not stream:
        return server.client.chat.completions.create(**asked).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**asked, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


@loops
def test_a_tool_loop_in_chat(server, name, stream):
    first = chat(server, stream, model=name)
    [call] = first.message.tool_calls
    assert (first.message.reasoning, first.finish_reason) == (THOUGHTS[0], "tool_calls")
    assert not first.message.content
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": CITIES[name]},
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = chat(server, stream, model=name, messages=[*ASKED, first.message, result])
    assert (second.message.reasoning, second.message.content) == (THOUGHTS[1], ANSWERS[name])
    assert second.finish_reason == "stop"


@loops
def test_a_tool_loop_in_responses(server, name, stream):
    def respond(items):
        asked = {"model": name, "input": items, "tools": [{"type": "function", **FUNCTION}]}
        if not stream:
            return server.client.responses.create(**asked)
        with server.client.responses.stream(**asked) as events:
            seen = list(events)
            response = events.get_final_response()
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        deltas = "".join(event.delta for event in seen if event.type.endswith(".delta"))
        last = response.output[1]
        assert deltas == response.output[0].content[0].text + (
            response.output_text or last.arguments
        )
        return response

    first = respond(QUESTION)
    thought, call = first.output
    assert (thought.content[0].text, first.status) == (THOUGHTS[0], "completed")
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": CITIES[name]})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert respond([*ASKED, *first.output, result]).output_text == ANSWERS[name]


@loops
def test_a_tool_loop_in_messages(claude, name, stream):
    def create(messages):
        asked = {
            "model": name,
            "messages": messages,
            "tools": [{"name": "weather", "input_schema": SCHEMA}],
        }
        if stream:
            with claude.messages.stream(**asked, max_tokens=150) as events:
                message = events.get_final_message()
        else:
            message = claude.messages.create(**asked, max_tokens=150)
        counted = claude.messages.count_tokens(**asked).input_tokens
        assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens
        return message

    first = create(ASKED)
    thought, call = first.content
    assert (thought.thinking, call.input, first.stop_reason) == (
        THOUGHTS[0],
        {"city": CITIES[name]},
        "tool_use",
    )
    result = {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}],
    }
    second = create([*ASKED, {"role": "assistant", "content": first.content}, result])
    assert (second.content[1].text, second.stop_reason) == (ANSWERS[name], "end_turn")


@loops
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
async def test_a_tool_loop_in_the_agents_sdk(server, name, stream, api, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_trace_processors([])  # the default one sends to OpenAI
    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        cities.append(city)
        return RESULT

    async with openai.AsyncOpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0
    ) as client:
        agent = agents.Agent(
            name="agent", model=getattr(agents, api)(name, client), tools=[weather]
        )
        options = {"run_config": agents.RunConfig(tracing_disabled=True), "max_turns": 2}
        if stream:
            result = agents.Runner.run_streamed(agent, QUESTION, **options)
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, QUESTION, **options)
    assert (cities, result.final_output) == ([CITIES[name]], ANSWERS[name])


@pytest.mark.parametrize("stream", [False, True])
def test_each_route_names_the_adapters_digest(server, thinker, stream):
    identity = f"tuned@{identify('tuned', thinker[1]['tuned']).digest}"
    for path, body in ("/v1/responses", {"input": QUESTION}), ("/v1/messages", {"messages": ASKED}):
        response = server.post(
            path, model="tuned", stream=stream, max_tokens=3, max_output_tokens=3, **body
        )
        assert response.headers[ADAPTER_HEADER] == identity
        assert f'"system_fingerprint":"{identity}"' in response.text
        assert "[DONE]" not in response.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_within_reasoning_is_not_returned(server, stream):
    message = chat(server, stream, messages=[{"role": "user", "content": MUSING}]).message
    assert (message.reasoning, message.content, message.tool_calls) == (DAYDREAM, "No.", None)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_with_no_parser_reasoning_stays_in_the_content(plain, stream):
    message = chat(plain, stream, messages=[{"role": "user", "content": MUSING}]).message
    assert (message.content, message.tool_calls) == (f"<think>\n{DAYDREAM}\n</think>\n\nNo.", None)
    message = chat(plain, stream, model="tuned").message
    assert (message.content, len(message.tool_calls)) == (f"{THOUGHTS[0]}\n</think>", 1)
    message = chat(plain, stream, model="tuned", extra_body={"include_reasoning": False}).message
    assert not message.content and len(message.tool_calls) == 1
    for name in CITIES:
        assert (
            chat(plain, stream, model=name, extra_body={"guided_choice": ["yes"]}).message.content
            == "yes"
        )
        assert len(chat(plain, stream, model=name, tool_choice=TOOLS[0]).message.tool_calls) == 1


def test_reasoning_can_be_hidden_or_turned_off(server):
    message = chat(server, model="tuned", extra_body={"include_reasoning": False}).message
    assert (message.reasoning, message.content, len(message.tool_calls)) == (None, None, 1)
    asked = {
        "messages": ASKED,
        "reasoning_effort": "none",
        "max_tokens": 1,
        "return_token_ids": True,
    }
    prompt = server.post("/v1/chat/completions", model="tuned", **asked).json()["prompt_token_ids"]
    assert marker_tokenizer().decode(prompt).endswith("<think>\n\n</think>\n\n")
    refusal = server.post("/v1/chat/completions", model="openai", **asked)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "reasoning_effort")


def test_a_budget_closes_the_reasoning_in_each_api(server, claude):
    cut = THOUGHTS[0][:2]
    budget = {"thinking_token_budget": len(cut)}
    assert chat(server, model="tuned", extra_body=budget).message.reasoning == cut
    asked = {
        "model": "tuned",
        "input": QUESTION,
        "tools": [{"type": "function", **FUNCTION}],
        "max_output_tokens": 20,
    }
    assert (
        server.client.responses.create(**asked, extra_body=budget).output[0].content[0].text == cut
    )
    thinking = {"type": "enabled", "budget_tokens": len(cut)}
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    message = claude.messages.create(
        model="tuned", messages=ASKED, tools=tools, thinking=thinking, max_tokens=20
    )
    assert message.content[0].thinking == cut
    prompt = f"weather<s>u{QUESTION}</s><s>a<think>\n"
    completion = server.client.completions.create(model="tuned", prompt=prompt, extra_body=budget)
    assert completion.choices[0].text.startswith(f"{cut}</think>")


def test_thinking_that_cannot_be_turned_off_is_closed_at_once(server):
    opening = marker_tokenizer().convert_tokens_to_ids("<|channel|>")
    asked = {
        "messages": ASKED,
        "max_tokens": 30,
        "thinking": {"type": "disabled"},
        "logit_bias": {opening: 5},
    }
    answer = server.post("/v1/messages", model="openai", **asked)
    assert answer.status_code == 200 and "thinking" not in [
        block["type"] for block in answer.json()["content"]
    ]


def test_do_sample_overrules_a_greedy_default_and_a_temperature(server):
    def texts(**fields):
        evened = dict.fromkeys(marker_tokenizer().encode("abcdefgh"), 100)
        answer = server.post(
            "/v1/completions", prompt="zq", n=8, seed=1, logit_bias=evened, **fields
        )
        return {choice["text"] for choice in answer.json()["choices"]}

    assert len(texts()) == 1 < len(texts(do_sample=True))
    assert texts(do_sample=False, temperature=1) == texts()


def test_a_constraint_on_plain_text_starts_at_once(server):
    asked = {"prompt": f"weather<s>u{QUESTION}</s><s>a", "guided_choice": ["yes"]}
    assert server.post("/v1/completions", **asked).json()["choices"][0]["text"] == "yes"


@pytest.mark.parametrize("name", CITIES)
def test_constraints_start_after_the_reasoning(server, name):
    chosen = {"model": name, "extra_body": {"guided_choice": ["yes", "no"]}}
    message = chat(server, **chosen).message
    assert message.reasoning == THOUGHTS[0] and message.content in ("yes", "no")
    message = chat(server, model=name, tool_choice="required").message
    assert message.reasoning == THOUGHTS[0]
    assert json.loads(message.tool_calls[0].function.arguments) == {"city": CITIES[name]}


@pytest.mark.slow
def test_constraints_start_after_the_reasoning_in_python_too(thinker):
    params = SamplingParams(
        temperature=0, max_tokens=60, structured_outputs=StructuredOutputsParams(choice=["yes"])
    )
    loras = [None, LoRARequest("tuned", 1, str(thinker[1]["tuned"]))]
    with LLM(thinker[0]) as llm:
        outputs = llm.chat([ASKED, ASKED], params, tools=TOOLS, lora_request=loras)
    thought = f"{THOUGHTS[0]}\n</think>\n\nyes"
    assert [output.outputs[0].text for output in outputs] == [f"<think>\n{thought}", thought]


@pytest.mark.parametrize("name", CITIES)
@pytest.mark.slow
def test_strict_and_allowed_tools_overrule_the_model(server, name):
    rome = FUNCTION | {"parameters": SCHEMA | {"properties": {"city": {"const": "Rome"}}}}
    for strict, city in (False, CITIES[name]), (True, "Rome"):
        tools = [{"type": "function", "function": rome | {"strict": strict}}]
        [call] = chat(server, model=name, tools=tools, parallel_tool_calls=False).message.tool_calls
        assert json.loads(call.function.arguments) == {"city": city}
    clock = {"type": "function", "function": {"name": "clock"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    asked = {
        "tools": [*TOOLS, clock],
        "tool_choice": choice,
        "reasoning_effort": "none",
        "parallel_tool_calls": False,
    }
    assert [
        call.function.name for call in chat(server, model=name, **asked).message.tool_calls
    ] == ["clock"]


def test_a_schema_for_the_answer_leaves_room_for_a_call(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    assert chat(server, response_format=wanted).finish_reason == "tool_calls"


@pytest.mark.parametrize("format", OTHER_FORMATS)
@pytest.mark.slow
def test_the_format_follows_the_adapters_template_and_its_ids_fit(server, format):
    openers = marker_tokenizer().convert_tokens_to_ids(["<|channel>", "[THINK]"])
    asked = {
        "model": format,
        "logit_bias": dict.fromkeys(openers, -100),
        "extra_body": {"bad_words": ["<|channel|>a"]},
    }
    for stream in False, True:
        message = chat(server, stream, tool_choice=TOOLS[0], **asked).message
        [call] = message.tool_calls
        assert (
            json.loads(call.function.arguments)["city"] in CITIES.values() and not message.content
        )
    assert len(call.id) == 9 or format != "mistral"
    for call.id in call.id, "toolu_from_elsewhere":  # noqa: B020
        result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
        assert chat(server, model=format, messages=[*ASKED, message, result], max_tokens=1)


def test_a_cut_off_call_is_never_content_nor_whole(server, claude):
    whole = server.client.chat.completions.create(
        model="base", messages=ASKED, tools=TOOLS
    ).usage.completion_tokens
    choice = chat(server, max_tokens=whole - 8)
    assert (choice.finish_reason, choice.message.content) == ("length", None)
    assert choice.message.tool_calls[0].function.arguments == '{"city": "Os'
    tools = [{"type": "function", **FUNCTION}]
    response = server.client.responses.create(
        model="base", input=QUESTION, tools=tools, max_output_tokens=whole - 8
    )
    assert [response.status, response.output[1].status] == ["incomplete"] * 2
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    message = claude.messages.create(
        model="base", messages=ASKED, tools=tools, max_tokens=whole - 8
    )
    assert (message.stop_reason, [block.type for block in message.content]) == (
        "max_tokens",
        ["thinking"],
    )


@pytest.mark.parametrize("name", CITIES)
def test_a_developer_is_heard_and_a_dropped_message_is_refused(server, name):
    def tokenize(*roles):
        return server.post(
            "/tokenize", model=name, messages=[{"role": role, "content": "s"} for role in roles]
        )

    assert tokenize("developer", "user").json() == tokenize("system", "user").json()
    refusal = tokenize("user", "sytem")
    assert refusal.status_code == 400 and "message 1, whose role is 'sytem'" in refusal.text


SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"role": "user", "content": [{"type": "image", "source": {}}]}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        ("responses", {"conversation": "conv_1"}, "conversation is not supported"),
        ("responses", {"store": True}, "stores no conversation"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (
            "responses",
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "hosted tool",
        ),
        (
            "responses",
            {"tools": [{"type": "web_search"}], "tool_choice": "required"},
            "hosted tool",
        ),
        ("responses", {"tools": [{"type": "local_shell"}]}, "'local_shell' is not supported"),
        (
            "messages",
            {"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            "hosted tool",
        ),
        ("messages", {"tools": [SEARCH], "tool_choice": {"type": "any"}}, "hosted tool"),
        ("responses", {"tools": [{"type": "function"}]}, "name"),
        ("responses", {"input": [{"type": "function_call"}]}, "call_id"),
        (
            "responses",
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "served as text only",
        ),
        (
            "messages",
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            "'bash_20250124' is not supported",
        ),
        ("messages", {"tool_choice": {"type": "tool", "name": "f"}}, "not among the tools"),
        ("messages", {"messages": [IMAGE]}, "served as text only"),
        ("messages", {"messages": [{"role": "user"}]}, "content"),
        ("chat/completions", {"messages": [IMAGE]}, "served as text only"),
    ],
)
def test_refusals_name_their_cause(server, path, body, cause):
    response = server.post(
        f"/v1/{path}", **{"model": "base", "input": QUESTION, "messages": ASKED} | body
    )
    assert response.status_code == 400 and cause in response.json()["error"]["message"]
    assert path != "messages" or response.json()["error"]["type"] == "invalid_request_error"
