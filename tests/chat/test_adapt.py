"""Each rule that fits a conversation to a published template, by the prompt that it gives."""

import json

import pytest

from manylora.chat import template as templates
from manylora.chat.conversation import read_conversation
from manylora.chat.render import render, render_task
from manylora.errors import RequestError
from manylora.text.chat import ChatOptions
from manylora.text.tokenizer import Tokenizer, Vocabulary
from tests.support.published_templates import published_templates
from tests.support.tiny import byte_tokenizer

TEMPLATES = published_templates()
pytestmark = pytest.mark.skipif(not TEMPLATES, reason="TRL is not installed")


@pytest.fixture(scope="module")
def prompt():
    hf = byte_tokenizer()
    tokenizer = Tokenizer(hf, Vocabulary(hf.backend_tokenizer), {})

    def prompt(name, *messages, tools=None, **options):
        source = TEMPLATES[name].read_text() if name in TEMPLATES else name
        options = ChatOptions(chat_template=source, **options)
        return render(render_task(tokenizer, read_conversation(messages, tools), options))

    return prompt


def said(role, content, **members):
    return {"role": role, "content": content, **members}


def called(*names, content="", **members):
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}
        for name in names
    ]
    return said("assistant", content, tool_calls=calls, **members)


def result(name, text):
    return said("tool", text, tool_call_id=name)


ASK = said("user", "Ask.")
PRICE = result("price", "90 cents")
STOCK = result("stock", "70 left")


@pytest.mark.parametrize("name", ["qwen3", "gemma4_v10", "gptoss"])
def test_results_stand_in_the_order_of_their_calls(prompt, name):
    ordered = prompt(name, ASK, called("price", "stock"), PRICE, STOCK)
    assert prompt(name, ASK, called("price", "stock"), STOCK, PRICE) == ordered
    assert ordered.index("90 cents") < ordered.index("70 left")


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["price", "stock"], [None, "stock"]),
        (["price", "stock"], ["other", "stock"]),
        (["price", "stock", "price"], ["price", "stock", "price"]),
    ],
)
def test_a_result_whose_id_does_not_tell_its_call_keeps_its_position(prompt, name, names, ids):
    results = [result(call_id, f"Result {number}.") for number, call_id in enumerate(ids)]
    text = prompt(name, ASK, called(*names), *results)
    places = [text.index(each["content"]) for each in results]
    assert places == sorted(places)


def test_gpt_oss_gets_each_call_with_its_own_result(prompt):
    apart = prompt("gptoss", ASK, called("price"), PRICE, called("stock"), STOCK)
    assert prompt("gptoss", ASK, called("price", "stock"), PRICE, STOCK) == apart
    assert prompt("gptoss", ASK, called("price"), called("stock"), PRICE, STOCK) == apart


def test_gpt_oss_takes_its_own_turn_back(prompt):
    text = prompt("gptoss", ASK, called("price", content="I will look.", reasoning="Hm."), PRICE)
    assert (
        "analysis<|message|>Hm.\n\nI will look.<|end|><|start|>assistant to=functions.price" in text
    )


def test_gpt_oss_takes_tools_as_mcp_servers_write_them(prompt):
    schema = {
        "type": "object",
        "properties": {"size": {"type": "integer", "enum": [1, 2], "default": 2}},
    }
    tools = [
        {"type": "function", "function": {"name": "cut", "description": None, "parameters": schema}}
    ]
    assert "type cut = (_: {\nsize?: number, // default: 2" in prompt("gptoss", ASK, tools=tools)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "gemma4_v10", "mistral_medium_3_5"])
@pytest.mark.parametrize("role", ["system", "developer"])
def test_late_instructions_leave_the_earlier_prompt_as_it_was(prompt, name, role):
    earlier = [said("system", "Be brief."), ASK, called("price"), PRICE]
    before = prompt(name, *earlier)
    after = prompt(name, *earlier, said(role, "Stay inside."))
    shared = before[: before.index("90 cents") + len("90 cents")]
    assert after.startswith(shared) and "Stay inside." in after[len(shared) :]


def test_a_late_instruction_does_not_cost_the_reasoning_so_far(prompt):
    turns = [ASK, called("price", reasoning="Bolts first."), PRICE, said("system", "Stay inside.")]
    assert "Bolts first." in prompt("qwen3_5_think", *turns)


@pytest.mark.parametrize(
    ("name", "sent", "same_as"),
    [
        ("gemma", [said("system", "Be brief."), ASK], [said("user", "Be brief.\n\nAsk.")]),
        ("mistral_nemo", [ASK, said("user", "Now.")], [said("user", "Ask.\n\nNow.")]),
        (
            "gemma3",
            [said("assistant", "Hi."), ASK],
            [said("user", ""), said("assistant", "Hi."), ASK],
        ),
        ("mistral_v2", [ASK, said("assistant", None), ASK], [said("user", "Ask.\n\nAsk.")]),
        ("smollm2", [said("developer", "Be brief."), ASK], [said("system", "Be brief."), ASK]),
    ],
)
def test_turns_are_joined_and_placed(prompt, name, sent, same_as):
    assert prompt(name, *sent) == prompt(name, *same_as)


@pytest.mark.parametrize("name", ["mistral_v2", "mistral_medium_3_5", "smolvlm", "llava_next"])
def test_an_empty_reply_is_continued_and_not_the_message_before_it(prompt, name):
    options = {"continue_final_message": True, "add_generation_prompt": False}
    begun = prompt(name, ASK, ASK, said("assistant", "Well"), **options)
    empty = prompt(name, ASK, ASK, said("assistant", ""), **options)
    assert empty.rstrip() == begun.removesuffix("Well").rstrip()


def test_a_string_stays_one_where_only_other_roles_have_their_parts_walked(prompt):
    parts = [{"type": "text", "text": "90"}, {"type": "text", "text": "cents"}]
    for content, shown in ("90 cents", "90 cents"), (parts, "90\ncents"):
        assert f"\n{shown}\n" in prompt("glm4moe", ASK, called("price"), result("price", content))
    assert "90cents" in prompt("qwen3_5_think", said("user", parts))


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_8", "max", "xhigh"),
        ("qwen3_8", "minimal", "low"),
        ("qwen3_8", "medium", "medium"),
        ("mistral_medium_3_5", "low", "high"),
        ("gptoss", "high", "high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(prompt, name, asked, given):
    expected = prompt(name, ASK, chat_template_kwargs={"reasoning_effort": given})
    assert prompt(name, ASK, reasoning_effort=asked) == expected


@pytest.mark.parametrize(
    ("name", "messages", "cause"),
    [
        ("smollm2", [ASK, called("price"), PRICE], "the tool calls of message 1"),
        ("qwen3", [ASK, said("sytem", "Hm.")], "message 1, whose role is 'sytem'"),
        (
            "qwen3_5_think",
            [ASK, ASK, said("sytem", "Hm."), ASK],
            "message 2, whose role is 'sytem'",
        ),
        ("gemma4_v10", [ASK, PRICE], "message 1, whose role is 'tool'"),
    ],
)
def test_what_cannot_be_kept_is_named(prompt, name, messages, cause):
    with pytest.raises(RequestError, match=cause):
        prompt(name, *messages)


def test_a_template_is_probed_once_and_a_chat_costs_a_few_renderings(prompt, monkeypatch):
    rendered = []
    original = templates.Template.render
    monkeypatch.setattr(
        templates.Template,
        "render",
        lambda self, chat, variables: (
            rendered.append(len(chat.messages)) or original(self, chat, variables)
        ),
    )
    messages = json.loads(json.dumps([ASK, called("price"), PRICE, said("system", "Hm.")] * 50))
    source = TEMPLATES["qwen3_5_think"].read_text() + "{# not probed yet #}"
    first = prompt(source, *messages)
    assert min(rendered) < 10
    rendered.clear()
    assert prompt(source, *messages) == first
    assert rendered == [200, 150, 150]


@pytest.mark.parametrize(
    ("asked", "given"),
    [("none", "off False"), ("off", "off False"), ("medium", "high True"), ("max", "xhigh True")],
)
def test_qwen4s_efforts(prompt, asked, given):
    source = (
        "{% if reasoning_effort not in ('off', 'low', 'high', 'xhigh') %}"
        "{{ raise_exception('unknown') }}{% endif %}"
        "{{ reasoning_effort }} {{ thinking }} {{ messages[0].content }}"
    )
    assert prompt(source, said("user", "Hi"), reasoning_effort=asked) == f"{given} Hi"
