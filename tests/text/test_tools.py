import json
import random

import pytest

from manylora.errors import ConfigError
from manylora.text.tools import ToolParser, detect_format, tool_format

ARGUMENTS = {"text": "a } </tool_call> é " + "x" * 300}
ONE, TWO = json.dumps({"name": "say", "arguments": ARGUMENTS}), '{"name": "ping", "parameters": {}}'
SAY, PING = ("say", ARGUMENTS), ("ping", {})
UNKNOWN = '{"name": "other", "arguments": {}}'


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        ("hermes", f"Sure.\n<tool_call>\n{ONE}\n</tool_call>\n<tool_call>{TWO}</tool_call>\n", "Sure.", [SAY, PING]),
        ("hermes", f"<tool_call>{TWO}</tool_call>\nDone, so 1 < 2 \n", "Done, so 1 < 2 \n", [PING]),
        ("hermes", f"<tool_call>{TWO}", "", [PING]),
        (
            "hermes",
            f"<tool_call>{{oops</tool_call><tool_call>{TWO}</tool_call>",
            "<tool_call>{oops</tool_call>",
            [PING],
        ),
        ("hermes", f"See <tool_call>{UNKNOWN}</tool_call> now", None, []),
        ("hermes", 'Cut <tool_call>{"name": "say", "argu', None, []),
        ("hermes", "Plain <tool", None, []),
        ("llama3_json", f"<|python_tag|>{ONE}; {TWO}\n", "", [SAY, PING]),
        ("llama3_json", f" {TWO}", "", [PING]),
        ("llama3_json", f"Use {TWO}", None, []),
        ("llama3_json", UNKNOWN, None, []),
        ("llama3_json", "[1] is a list", None, []),
        ("forced", f"[ {ONE},\n{TWO} ]", "", [SAY, PING]),
        ("forced", '[{"name": "say", "arg', None, []),
    ],
    ids=range(14),
)
def test_calls_and_content_do_not_depend_on_how_the_text_arrives(format, text, content, calls):
    rng = random.Random(0)
    for most in (1, 3, 20, 10**6):
        parser, rest, shown, found = ToolParser(format, ["say", "ping"]), text, "", []
        while rest:
            size = rng.randint(1, most)
            new_content, new_calls = parser.feed(rest[:size], final=size >= len(rest))
            rest, shown, found = rest[size:], shown + new_content, found + new_calls
        assert shown == (text if content is None else content)
        assert [(call.name, json.loads(call.arguments)) for call in found] == calls
        assert [call.index for call in found] == list(range(len(calls)))


@pytest.mark.parametrize("format", ["hermes", "llama3_json"])
def test_prose_streams_at_once(format):
    parser = ToolParser(format, ["say"])
    assert [parser.feed(piece)[0] for piece in ("Hello", " there" * 100, "!")] == ["Hello", " there" * 100, "!"]


def test_formats_are_found_by_name_or_from_the_template():
    assert detect_format("... <tool_call> ...") == tool_format("hermes") == "hermes"
    assert detect_format("<|start_header_id|>{% if tools %}") == tool_format("llama3_json")
    assert detect_format("{{ messages }}") is detect_format(None) is None
    with pytest.raises(ConfigError, match="mistral"):
        tool_format("mistral")
