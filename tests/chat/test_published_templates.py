"""Random conversations, through each API, under every template that TRL ships."""

import contextlib
import itertools
import json
import random
import re

import pytest

from manylora.chat.conversation import read_conversation
from manylora.chat.render import render, render_task
from manylora.errors import RequestError
from manylora.server.routes.anthropic import messages_input
from manylora.server.routes.openai import responses_input
from manylora.server.routes.schemas import ChatRequest
from manylora.text.chat import ChatOptions
from manylora.text.tokenizer import Tokenizer, Vocabulary
from tests.support.published_templates import published_templates
from tests.support.tiny import byte_tokenizer

TEMPLATES = published_templates()
SCHEMA = {"type": "object", "properties": {"item": {"type": "string", "description": "Which."}}}
WORD = re.compile(r"w\d{3}x")


class Writer:
    """Writes a conversation as transformers takes it. Each text is a word that occurs once."""

    def __init__(self, seed, api, has_tools):
        self.random = random.Random(seed)
        self.api = api
        self.numbers = itertools.count()
        self.has_tools = has_tools

    def chance(self, probability):
        return self.random.random() < probability

    def word(self):
        return f"w{next(self.numbers):03}x"

    def parts(self):
        return [{"type": "text", "text": self.word()} for _ in range(self.random.randint(1, 2))]

    def message(self, role):
        return {"role": role, "content": self.parts() if self.chance(0.25) else self.word()}

    def instruction(self):
        return self.message(
            "developer" if self.api != "messages" and self.chance(0.3) else "system"
        )

    def tools(self):
        if not self.has_tools:
            return None
        price = {
            "name": "price",
            "description": "A price.",
            "parameters": SCHEMA,
            "return": {"type": "integer"},
        }
        stock = {"name": "stock", "parameters": SCHEMA}
        if self.chance(0.7):
            stock["description"] = "A count."
        return [{"type": "function", "function": function} for function in (price, stock)]

    def messages(self):
        messages = []
        if self.chance(0.6):
            messages.append(self.instruction() if self.api == "chat" else self.message("system"))
        rounds = self.random.randint(1, 3)
        for remaining in reversed(range(rounds)):
            messages += [self.message("user") for _ in range(1 + self.chance(0.15))]
            if self.chance(0.15):
                messages.append(self.instruction())
            for _ in range(self.random.randint(0, 2) if self.has_tools else 0):
                messages += self.calls_and_results()
                if self.chance(0.15):
                    messages.append(self.message(self.random.choice(["user", "system"])))
            if remaining:
                messages.append(self.own_turn(self.message("assistant")))
                if self.chance(0.1):
                    messages.append(self.message("assistant"))
                if self.chance(0.1):
                    messages.append(self.instruction())
        return messages

    def calls_and_results(self):
        names = self.random.sample(["price", "stock"], 1 + self.chance(0.3))
        prefix = self.random.choice(["call00", "call_of_some_length_"])
        calls = [
            {
                "id": f"{prefix}{next(self.numbers):03}",
                "type": "function",
                "function": {"name": name, "arguments": {"item": self.word()}},
            }
            for name in names
        ]
        turn = self.message("assistant")
        if self.chance(0.7):
            turn["content"] = self.random.choice(["", None]) if self.api == "chat" else ""
        results = [self.message("tool") | {"tool_call_id": call["id"]} for call in calls]
        if self.chance(0.3):
            results.reverse()
        return [self.own_turn(turn | {"tool_calls": calls}), *results]

    def own_turn(self, turn):
        if self.chance(0.4):
            turn |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "A thought.")
        is_blocks = self.api == "messages" and turn.keys() & {"reasoning", "tool_calls"}
        if is_blocks and turn["content"]:
            turn["content"] = self.parts()
        return turn


def through_chat(messages, tools):
    sent = json.loads(json.dumps(messages))
    for message in sent:
        message.pop("reasoning_content", None)
        message.pop("thinking", None)
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    body = ChatRequest.model_validate({"messages": sent, "tools": tools})
    return read_conversation(body.messages, [tool.definition for tool in body.tools or ()])


def through_responses(messages, tools):
    items = []
    for message in messages:
        content = message["content"]
        if isinstance(content, list):
            content = [part | {"type": "input_text"} for part in content]
        if "reasoning" in message:
            items.append({"type": "reasoning", "content": [{"text": message["reasoning"]}]})
        if message["role"] == "tool":
            items.append(
                {
                    "type": "function_call_output",
                    "call_id": message["tool_call_id"],
                    "output": content,
                }
            )
        elif content:
            items.append({"role": message["role"], "content": content})
        for call in message.get("tool_calls", ()):
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
            items.append({"type": "function_call", "call_id": call["id"], **function})
    tools = [{"type": "function", **tool["function"]} for tool in tools or ()]
    body = responses_input.ResponsesRequest.model_validate({"input": items, "tools": tools})
    return responses_input.translate(body)[1]


def through_messages(messages, tools):
    sent = []
    for message in messages:
        content = message["content"]
        if message["role"] == "tool":
            result = {
                "type": "tool_result",
                "tool_use_id": message["tool_call_id"],
                "content": content,
            }
            sent.append({"role": "user", "content": [result]})
            continue
        if "reasoning" in message:
            content = [{"type": "thinking", "thinking": message["reasoning"]}, *content]
        for call in message.get("tool_calls", ()):
            function = call["function"]
            use = {
                "type": "tool_use",
                "id": call["id"],
                "name": function["name"],
                "input": function["arguments"],
            }
            content = [*content, use]
        sent.append({"role": message["role"], "content": content})
    system = sent.pop(0)["content"] if sent[0]["role"] == "system" else None
    tools = [
        {
            "input_schema" if key == "parameters" else key: value
            for key, value in tool["function"].items()
        }
        for tool in tools or ()
    ]
    body = messages_input.MessagesRequest.model_validate(
        {"messages": sent, "system": system, "tools": tools}
    )
    return messages_input.translate(body)[1]


APIS = {"chat": through_chat, "responses": through_responses, "messages": through_messages}


def is_whole(prompt, messages):
    """Every text, call and result is there as text, and each result can be told from the others."""
    if set(WORD.findall(prompt)) != set(WORD.findall(json.dumps(messages))):
        return False
    if re.search(r"""text\\?['"]: ?\\?['"]w\d{3}x|None|\[\]""", prompt.replace("None of", "")):
        return False
    results = {
        message["tool_call_id"]: message for message in messages if message["role"] == "tool"
    }
    for message in messages:
        calls = message.get("tool_calls", [])
        places = [prompt.index(WORD.search(json.dumps(results[call["id"]]))[0]) for call in calls]
        shows_ids = len(re.findall(r"call_?id\W+\w{9}", prompt, re.IGNORECASE)) >= len(results)
        if places != sorted(places) and not shows_ids:
            return False
    return True


@pytest.fixture(scope="module")
def tokenizer():
    hf = byte_tokenizer()
    return Tokenizer(hf, Vocabulary(hf.backend_tokenizer), {})


def shows_calls(tokenizer, source):
    """Only a template that has no place for a call or its result may refuse a conversation."""
    for content, arguments in itertools.product(
        ["", None], [{"item": "w001x"}, '{"item": "w001x"}']
    ):
        call = {
            "id": "call00001",
            "type": "function",
            "function": {"name": "price", "arguments": arguments},
        }
        messages = [
            {"role": "user", "content": "w000x"},
            {"role": "assistant", "content": content, "tool_calls": [call]},
            {"role": "tool", "content": "w002x", "tool_call_id": call["id"]},
        ]
        with contextlib.suppress(Exception):
            if is_whole(
                tokenizer.hf.apply_chat_template(messages, chat_template=source, tokenize=False),
                messages,
            ):
                return True
    return False


def check(tokenizer, name, seeds):
    source = TEMPLATES[name].read_text()
    outcomes = set()
    for seed, api in itertools.product(seeds, APIS):
        writer = Writer(f"{name} {seed} {api}", api, has_tools=seed % 3 > 0)
        messages = writer.messages()
        tools = writer.tools()
        try:
            theirs = tokenizer.hf.apply_chat_template(
                messages,
                tools=tools,
                chat_template=source,
                add_generation_prompt=True,
                tokenize=False,
            )
        except Exception:
            theirs = ""
        # A template that prints any role still gets `system` for `developer`, which its model never
        # saw.
        renames = "developer" not in source and any(
            each["role"] == "developer" for each in messages
        )
        try:
            ours = render(
                render_task(
                    tokenizer, APIS[api](messages, tools), ChatOptions(chat_template=source)
                )
            )
        except RequestError as error:
            assert not is_whole(theirs, messages), (api, messages, error)
            assert not shows_calls(tokenizer, source), (api, messages, error)
            assert any("tool_calls" in each for each in messages), (api, messages, error)
            assert re.search(r"(message|input item) \d+", str(error)), (api, messages, error)
            outcomes.add("refused")
            continue
        if is_whole(theirs, messages) and not renames:
            assert ours == theirs, (api, messages)
            outcomes.add("equal")
        else:
            assert is_whole(ours, messages), (api, messages, ours)
            outcomes.add("adapted")
    return outcomes


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_is_transformers_own_or_else_whole(tokenizer, name):
    assert check(tokenizer, name, range(3)) - {"refused"}


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_same_for_many_more_conversations(tokenizer, name):
    assert check(tokenizer, name, range(3, 40)) >= {"adapted"}
