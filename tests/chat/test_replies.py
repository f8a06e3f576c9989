"""Reading replies, and holding them to schemas, in every format."""

import json
import random

import numpy as np
import pytest

from manylora.chat.replies import formats
from manylora.chat.replies.constraints import ReplyGrammar
from manylora.chat.replies.parser import ReplyFormat, ReplyParser
from manylora.errors import ConfigError, RequestError
from manylora.text.grammar import compile_grammar
from manylora.text.matchers import Matchers, fill_masks
from manylora.text.profile import TextProfiles
from tests.support.chat_formats import TEMPLATES, marker_tokenizer, write_call, write_reply
from tests.support.tiny import byte_tokenizer

jsonschema = pytest.importorskip("jsonschema")  # absent where only the GPU tests run


def closed(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


SAY = closed(
    ["text"],
    text={"type": "string"},
    times={"type": "integer", "minimum": 0, "maximum": 99},
    loud={"type": "boolean"},
    code={"anyOf": [{"type": "string"}, {"type": "null"}]},
    to={"type": "array", "items": {"$ref": "#/$defs/person"}},
) | {"$defs": {"person": closed(["name"], name={"enum": ["Ann", "Bo"]}, age={"enum": [1, 2]})}}
TOOLS = {
    "say": SAY,
    "ping": None,
    "pin": closed(["code"], code={"type": "string", "pattern": "^[0-9]{4}$"}),
}
ARGUMENTS = {
    "text": '  12 } é "q" \\ <b>\n\tx\n',
    "times": 3,
    "loud": True,
    "code": "7",
    "to": [{"name": "Bo"}],
}
PING = '{"name": "ping", "arguments": {}}'


def reply_format(name, **settings):
    reasoning = formats.shown_reasoning(TEMPLATES.get(name, "")) or formats.THINK
    calls = formats.JSON_LIST if name == "list" else formats.named_tools(name)
    return ReplyFormat(
        **{"reasoning": reasoning, "splits": True, "calls": calls, "tools": TOOLS} | settings
    )


def read(format, pieces, cut=False):
    """The reasoning, the content, and each call's name and text."""
    parser, texts, calls = ReplyParser(format), {"reasoning": "", "content": ""}, []
    for index, piece in enumerate(pieces, 1):
        for kind, text in parser.feed(piece, final=index == len(pieces), cut=cut):
            if kind == "call":
                calls.append([text, ""])
            elif kind == "arguments":
                calls[-1][1] += text
            else:
                texts[kind] += text
    assert parser.has_unfinished_call == any(finished(text) is None for _, text in calls)
    return texts["reasoning"], texts["content"], calls


def finished(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def parse(format, text):
    reasoning, content, calls = whole = read(format, [text])
    assert read(format, [*text, ""]) == whole
    return reasoning, content, [(name, finished(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_is_read_as_it_was_written(name):
    assert formats.shown_tools(TEMPLATES[name]) is formats.named_tools(name)
    calls = [("say", ARGUMENTS), ("ping", {})][: 1 if name == "openai" else 2]
    content = "" if name == "llama3_json" else "Sure, 1 < 2."
    for reasoning in "", "Let me\n\nsee.":
        for parts in (
            (reasoning, content, calls),
            (reasoning, "", calls),
            (reasoning, "Just text. ", []),
        ):
            assert parse(reply_format(name), write_reply(name, *parts)) == parts


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"openai"}))
@pytest.mark.parametrize("splits", [True, False])
def test_a_call_within_reasoning_is_no_call(name, splits):
    thought = write_call(name, "say", {"text": "no"})
    text = write_reply(name, thought, "", [("ping", {})])
    format = reply_format(name, splits=splits)
    before = write_reply(name, thought, "", []).rstrip()
    assert parse(format, text) == (
        (thought, "", [("ping", {})]) if splits else ("", before, [("ping", {})])
    )
    opened = text.removeprefix(format.reasoning.open)
    assert parse(reply_format(name, splits=splits, opened=True), opened)[2] == [("ping", {})]
    assert parse(format, "Well. " + before) == ("", "Well. " + before, [])
    assert parse(format, before.removesuffix(format.reasoning.close) + "Or not.")[2] == []


@pytest.mark.parametrize("name", TEMPLATES)
def test_arguments_stream_and_a_cut_off_call_stays_out_of_the_content(name):
    format, text = reply_format(name), write_call(name, "say", {"text": "a long story"})
    pieces = ReplyParser(format).feed(text[: text.index(" story")])
    assert pieces[0] == ("call", "say") and pieces[1].text.endswith('"a long')
    for end in range(text.index("say"), len(text)):
        assert read(format, [text[:end]])[:2] == ("", "")
    [(_, arguments)] = read(format, [text[: text.index(" story")]])[2]
    with pytest.raises(ValueError, match="Unterminated"):
        json.loads(arguments)


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        (
            "hermes",
            write_call("hermes", "say", {"text": "</tool_call><think>"}),
            "",
            [{"text": "</tool_call><think>"}],
        ),
        ("hermes", f"A<tool_call>{PING}</tool_call>\nDone \n", "A\nDone \n", [{}]),
        ("hermes", f"<tool_call>{PING}", "", [{}]),
        (
            "hermes",
            f"<tool_call>{{oops</tool_call><tool_call>{PING}</tool_call>",
            "<tool_call>{oops</tool_call>",
            [{}],
        ),
        (
            "hermes",
            '<tool_call>{"arguments": {"text": "a\nb"}, "name": "say"}</tool_call>',
            "",
            [{"text": "a\nb"}],
        ),
        (
            "hermes",
            '<tool_call>{"name": "say", "arguments": "{\\"times\\": 1}"}</tool_call>',
            "",
            [{"times": 1}],
        ),
        ("hermes", 'See <tool_call>{"name": "other", "arguments": {}}</tool_call> now', None, []),
        ("hermes", "The <tool_call> tag, or <tool", None, []),
        (
            "qwen3_xml",
            write_call("qwen3_xml", "say", {"text": "1", "code": None}),
            "",
            [{"text": "1", "code": None}],
        ),
        (
            "qwen3_xml",
            write_call("qwen3_xml", "say", {"to": "[{'age': 1}]"}),
            "",
            [{"to": [{"age": 1}]}],
        ),
        ("qwen3_xml", write_call("qwen3_xml", "other", {"a": 1}), None, []),
        (
            "mistral",
            f'[TOOL_CALLS] [{PING}, {{"name": "say", "arguments": {{}}, "id": "a"}}]',
            "",
            [{}, {}],
        ),
        ("mistral", "[TOOL_CALLS]ping[CALL_ID]abcdefghi[ARGS]{}[TOOL_CALLS]ping{}", "", [{}, {}]),
        ("openai", " to=functions.ping<|channel|>commentary json<|message|>{}<|call|>", "", [{}]),
        (
            "openai",
            "<|channel|>final<|message|>a to=functions.ping {}",
            "a to=functions.ping {}",
            [],
        ),
        ("openai", "<|channel|>anal", "", []),
        ("llama3_json", f"<|python_tag|>{PING}; {PING}\n", "", [{}, {}]),
        ("llama3_json", f"Use {PING}", None, []),
        ("llama3_json", '{"name": "Bob", "age": 1}', None, []),
        ("llama3_json", '{"answer": "cut', None, []),
        (
            "glm45",
            "<tool_call>say\n<arg_key>text</arg_key>\n<arg_value> </tool_call>\n</arg_value>\n"
            "</tool_call>",
            "",
            [{"text": " </tool_call>\n"}],
        ),
        ("glm45", "<tool_call>say<arg_key>text</arg_key><arg_value>a</tool_call>", "", [None]),
        ("glm45", "<tool_call>ping is a tool</tool_call>", None, []),
        ("lfm2", "<|tool_call_start|>ping()<|tool_call_end|>Wait.", "Wait.", [{}]),
        (
            "lfm2",
            "<|tool_call_start|>[ say(text = \"(a)\", to=({'age': 1},), code=None,), ping(), ]",
            "",
            [{"text": "(a)", "to": [{"age": 1}], "code": None}, {}],
        ),
        ("lfm2", "<|tool_call_start|>[say(text='a'), times=2)]<|tool_call_end|>", "", [None]),
        ("lfm2", "<|tool_call_start|>[say('a')]<|tool_call_end|>", "", [None]),
        ("lfm2", "<|tool_call_start|>[say(text=a)]<|tool_call_end|>", "", [None]),
        ("lfm2", "<|tool_call_start|>[say(times=(1))]<|tool_call_end|>", "", [None]),
        ("lfm2", "<|tool_call_start|>[other()]<|tool_call_end|>", None, []),
        ("deepseek_v31", write_call("deepseek_v3", "ping", {}), "", [{}]),
        ("kimi_k2", write_call("kimi_k2", "ping", {}).replace("functions.", " "), "", [{}]),
        ("list", f"[ {PING},\n{PING} ]", "", [{}, {}]),
        ("list", '[{"name": "sa', "", []),
    ],
)
def test_other_spellings_and_near_misses(name, text, content, calls):
    _, found_content, found_calls = parse(reply_format(name), text)
    assert found_content == (text if content is None else content)
    assert [arguments for _, arguments in found_calls] == calls


def test_only_the_first_call_is_kept_when_calls_may_not_be_parallel():
    text = write_reply("hermes", "", "", [("ping", {}), ("say", ARGUMENTS)])
    assert parse(reply_format("hermes", parallel=False), text) == ("", "", [("ping", {})])


@pytest.mark.parametrize("name", [*TEMPLATES, "list"])
def test_streamed_and_whole_parsing_agree_however_the_text_is_cut(name):
    rng = random.Random(name)
    written = "llama3_json" if name == "list" else name
    call = write_call(written, "say", ARGUMENTS)
    format = reply_format(name)
    scraps = [
        *formats.markers(format.reasoning, format.calls),
        *format.reasoning,
        format.calls.open,
        call,
    ]
    scraps = [*sorted(scraps), *' \n"{}[],\\', "text", "<", PING, "<|start|>assistant"]
    for _ in range(150):
        text = write_reply(
            written, rng.choice(["", "Hm."]), rng.choice(["", "Yes. "]), [("say", ARGUMENTS)]
        )
        text = rng.choice([text, f"[{call}, {call}]", ""])
        for _ in range(rng.randrange(6)):
            at = rng.choice([0, len(text), rng.randint(0, len(text))])
            text = text[:at] + rng.choice(scraps) + text[at + rng.choice([0, 0, 1, 5]) :]
        text = text[: rng.choice([None, rng.randint(0, len(text))])]
        splits = name == "openai" or rng.random() < 0.5
        format = reply_format(name, splits=splits, opened=rng.random() < 0.2)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, len(text)])))
        pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(format, pieces) == read(format, [text]), (format.splits, format.opened, pieces)


def test_formats_by_name_and_from_a_template():
    assert formats.named_tools("qwen3_coder") is formats.XML
    assert formats.shown_tools("{{ messages }}") is None
    assert (
        formats.named_reasoning("deepseek_r1")
        is formats.shown_reasoning("</think>")
        is formats.THINK
    )
    for named in formats.named_tools, formats.named_reasoning:
        with pytest.raises(ConfigError, match="'jamba' is not supported; use"):
            named("jamba")


@pytest.fixture(
    scope="module",
    params=[marker_tokenizer, pytest.param(byte_tokenizer, marks=pytest.mark.slow)],
    ids=["tokens", "text"],
)
def tokenizer(request, tmp_path_factory):
    request.param().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return TextProfiles(folder, folder).base.tokenizer


MATCHERS = Matchers()
END = 2


def start(tokenizer, format, **settings):
    settings = {
        "answer": None,
        "calls": True,
        "forced": False,
        "strict": TOOLS,
        "reasons": True,
    } | settings
    source = ReplyGrammar(tokenizer.vocabulary, format).write(**settings)
    return MATCHERS.start(
        compile_grammar(tokenizer, "grammar", source), len(tokenizer.hf), frozenset([END])
    )


def allowed(matcher):
    fill_masks([matcher], row := np.zeros((1, matcher.words), np.int32))
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()


def accepts(tokenizer, format, text, **settings):
    matcher = start(tokenizer, format, **settings)
    for token in [*tokenizer.encode([text])[0], END]:
        if token not in allowed(matcher):
            return False
        matcher.accept(token)
    return True


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_grammar_takes_the_formats_own_syntax_and_only_valid_calls(tokenizer, name):
    format, content = reply_format(name), "" if name == "llama3_json" else "Sure."
    good = [("say", ARGUMENTS), ("ping", {})][: 1 if name == "openai" else 2]
    assert accepts(tokenizer, format, write_reply(name, "Hm.", content, good))
    assert accepts(tokenizer, format, write_reply(name, "Hm.", "Only text.", []))
    assert accepts(tokenizer, format, write_reply(name, "", "", good), forced=True)
    # Nemotron.
    assert name != "qwen3_xml" or accepts(tokenizer, format, write_reply(name, "", "", good) + "\n")
    assert not accepts(tokenizer, format, write_reply(name, "Hm.", "Only text.", []), forced=True)
    for bad in (
        ("say", {"times": 1}),
        ("say", {"text": "", "times": 100}),
        ("pin", {"code": "x"}),
        ("other", {}),
    ):
        assert not accepts(tokenizer, format, write_reply(name, "", content, [bad]))
    opened = write_reply(name, "Hm.", "yes", []).removeprefix(format.reasoning.open)
    for answer, fits in ('"yes"', True), ('"no"', False):
        assert (
            accepts(tokenizer, reply_format(name, opened=True), opened, answer=answer, calls=False)
            == fits
        )


@pytest.mark.parametrize("name", [*TEMPLATES, "list"])
def test_whatever_a_forced_grammar_allows_is_read_as_valid_calls(tokenizer, name):
    rng, format = random.Random(name), reply_format(name)
    ends = tokenizer.encode(["\n</parameter>", '<|"|>', '"', "'", "</arg_value>"])
    for _ in range(6):
        matcher, tokens, plan = start(tokenizer, format, forced=True, reasons=False), [], []
        while END not in tokens:
            options = allowed(matcher)
            if not plan and len(options) > 100 and rng.random() < 0.3:  # within a string
                plan = list(rng.choice(ends))
            wish = plan.pop(0) if plan else END
            matcher.accept(token := wish if wish in options else rng.choice(options))
            tokens.append(token)
        _, content, calls = parse(format, tokenizer.decode(tokens[:-1]))
        assert calls and not content
        for tool, arguments in calls:
            jsonschema.validate(arguments, TOOLS[tool] or closed())


def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced(tokenizer):
    format = reply_format("hermes", tools={"f": closed(a={"type": "array", "uniqueItems": True})})
    assert accepts(tokenizer, format, write_call("hermes", "f", {"a": [1]}), strict=())
    with pytest.raises(RequestError, match=r"tool 'f' .*uniqueItems"):
        start(tokenizer, format, strict=["f"])
