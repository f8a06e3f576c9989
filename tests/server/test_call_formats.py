"""A call and its result through each API, under the published templates."""

import json

import pytest

from manylora.chat.conversation import Conversation, Message, ToolCall
from manylora.chat.replies import formats
from manylora.chat.replies.parser import ReplyFormat
from manylora.chat.template import Template
from manylora.frontend.chat import PreparedChat
from manylora.frontend.outputs import CompletionOutput
from manylora.text.profile import TextProfiles
from tests.chat.test_replies import TOOLS, parse, reply_format
from tests.server.test_agent_requests import SCHEMA, anthropic, openai, script  # noqa: F401
from tests.support.chat_formats import TEMPLATES, marker_tokenizer, write_call, write_reply
from tests.support.published_templates import published_templates
from tests.support.server import serve
from tests.support.tiny import save_llama

PUBLISHED = {
    "glm4moe": "glm45",
    "glm4_7": "glm45",
    "lfm2": "lfm2",
    "lfm2_v3": "lfm2",
    "lfm2_2_5_v4": "lfm2",
    "deepseekv3_v2": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v31",
}
SOURCES = {name: published_templates()[name].read_text() for name in PUBLISHED}
BOLT = {"item": "it's a bolt"}


@pytest.mark.parametrize("name", PUBLISHED)
def test_what_a_published_template_prints_is_read_back(name):
    arguments = {"text": "a'b\"c\\d\ne é", "times": 3, "loud": True, "to": [{"name": "Bo"}]}
    meant = [("say", arguments), ("ping", {})]
    template = Template(SOURCES[name])
    spell = json.dumps if template.needs_arguments_as_text else dict
    calls = [ToolCall(tool, spell(own)) for tool, own in meant]
    turns = [Message("user", "Go."), Message("assistant", "Yes.", calls=calls)]
    text = template.render(Conversation(turns), {"bos_token": ""})
    format = formats.shown_tools(SOURCES[name])
    assert format.name == PUBLISHED[name]
    assert parse(reply_format(format.name), text[text.index("Yes.") :])[2] == meant


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tokenizer = marker_tokenizer()
    folder = tmp_path_factory.mktemp("base")
    tokenizer.chat_template = {"default": TEMPLATES["kimi_k2"], **SOURCES}
    save_llama(folder, vocab_size=len(tokenizer), max_position_embeddings=8192)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(base, script):
    flags = ["--served-model-name", "base", "--trust-request-chat-template"]
    with serve(base, *flags, **script.server_options) as running:
        yield running


@pytest.fixture
def client(server):
    return server.client


def chat(client, name, messages):
    return client.chat.completions.stream(
        model="base",
        messages=messages,
        tools=[{"type": "function", "function": {"name": "price", "parameters": SCHEMA}}],
        extra_body={"chat_template": name},
    )


@pytest.mark.parametrize("name", ["glm4_7", "lfm2", "deepseekv3_v5"])
def test_a_streamed_call_comes_back_as_it_was_written(client, script, name):
    format = PUBLISHED[name]
    lead = "Hm.</think>" if name == "glm4_7" else ""
    script.write(("", lead + write_call(format, "price", BOLT)))
    messages = [{"role": "system", "content": "Use price."}, {"role": "user", "content": "Bolt?"}]
    with chat(client, name, messages) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    assert json.loads(call.function.arguments) == BOLT

    function = {"name": "price", "arguments": call.function.arguments}
    messages.append({"role": "assistant", "tool_calls": [{"id": call.id, "function": function}]})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "90"})
    with chat(client, name, messages) as stream:
        stream.until_done()
    assert write_call(format, "price", BOLT) in script.prompts()[-1]


def test_tools_that_the_prompt_would_not_show_are_refused(client):
    with (
        pytest.raises(openai.BadRequestError, match=r"would not know of .*price"),
        chat(client, "deepseekv3_v5", [{"role": "user", "content": "Bolt?"}]),
    ):
        pass


def test_kimis_ids_name_their_tools_whatever_the_api_calls_them(server, client, script):
    script.write(("", write_reply("kimi_k2", "Hm.", "", [("price", BOLT), ("price", {})])))
    tools = [{"type": "function", "name": "price", "parameters": SCHEMA}]
    asked = [{"role": "user", "content": "Bolt?"}]
    output = client.responses.create(model="base", input=asked, tools=tools).output
    assert [json.loads(item.arguments) for item in output[1:]] == [BOLT, {}]

    claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    fields = {"model": "base", "max_tokens": 999}
    fields["tools"] = [{"name": "price", "input_schema": SCHEMA}]
    calls = claude.messages.create(messages=asked, **fields).content[-2:]
    assert [call.input for call in calls] == [BOLT, {}]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "90"} for call in calls]
    turns = [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    claude.messages.create(messages=asked + turns, **fields)
    assert "functions.price:0" in script.prompts()[-1]
    assert "functions.price:1" in script.prompts()[-1]


@pytest.mark.parametrize("lag", [0, 3, 999])
def test_where_only_the_control_token_opens_a_call(base, lag):
    tokenizer = TextProfiles(base, base).base.tokenizer
    quoted = write_call("qwen3_xml", "ping", {})
    text = f"{quoted} So:{write_call('qwen3_xml', 'say', {'text': 'a'})}"
    tokens = [token for part in tokenizer.encode([text[:3], text[3:]]) for token in part]
    reader = PreparedChat(
        prompt=None,
        params=None,
        tokenizer=tokenizer,
        format=ReplyFormat(calls=formats.XML, tools=TOOLS, needs_call_tag=True),
        call_token=tokenizer.encode(["<tool_call>"])[0][0],
    ).reader()
    texts = [""] * lag + [tokenizer.token_text(token) for token in tokens]
    steps = [(own, [token], None) for own, token in zip(texts, tokens, strict=False)]
    found = {"content": "", "call": "", "arguments": ""}
    for own, ids, reason in [*steps, ("".join(texts[len(tokens) :]), [], "stop")]:
        output = CompletionOutput(0, own, ids, None, None, finish_reason=reason)
        for kind, piece in reader.read(output):
            found[kind] += piece
    assert found == {"content": f"{quoted} So:", "call": "say", "arguments": '{"text": "a"}'}
