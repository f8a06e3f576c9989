"""A call has the arguments that were meant, or is not a finished call."""

import random
import re

import pytest

from manylora.chat.replies.cursor import Cursor
from manylora.chat.replies.parser import ReplyParser
from tests.chat.test_replies import finished, parse, read, reply_format
from tests.support.chat_formats import TEMPLATES, write_call, write_reply

OPEN = "<tool_call>\n<function=say>\n<parameter=text>\n"
END = "\n</parameter>"
CODE = "\n<parameter=code>\nx"
CLOSE = "\n</function>\n</tool_call>"
QUOTED = write_call("qwen3_xml", "say", {"code": "quoted"})
XML_FILE = '<function>\n<parameter name="a">\n1\n</parameter>\n</function>\n</api>'


def arguments_in(name, text, **settings):
    """Each call's arguments, or None where it is unfinished."""
    return [arguments for _, arguments in parse(reply_format(name, **settings), text)[2]]


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (f"{OPEN}a{CODE}{END}{CLOSE}", [{"text": "a", "code": "x"}]),
        (f"{OPEN}a{CODE}{CLOSE}", [{"text": "a", "code": "x"}]),
        (f"{OPEN}a{CLOSE}\n{OPEN}b{END}{CLOSE}", [{"text": "a"}, {"text": "b"}]),
        (f"{OPEN}a{END}\n</tool_call>", [{"text": "a"}]),
        (f"{OPEN}a\n</tool_call>", [{"text": "a"}]),
        (f"{OPEN}</html>{CLOSE}", [{"text": "</html>"}]),
        (f"{OPEN}{END}{CLOSE}", [{"text": ""}]),
        (f"{OPEN}</parameter>{CLOSE}", [{"text": ""}]),
        (
            "<tool_call><function=say><parameter=text>a<parameter=times>1</function>",
            [{"text": "a", "times": 1}],
        ),
        (f"{OPEN}a{END}\n</function>\n<function=ping>{CLOSE}", [{"text": "a"}, {}]),
        (f"{OPEN}a\n</text>{CODE}{END}{CLOSE}", [None]),
        (f"{OPEN}a\n</param>{CLOSE}", [None]),
        (f"{OPEN}a{END}\ncode>\nx{END}{CLOSE}", [None]),
        (f"{OPEN}a\n<parameter=other>\nx{END}{CLOSE}", [None]),
        (f"{OPEN}a{END}\n<parameter=text>\nb{END}{CLOSE}", [None]),
        (
            f"{OPEN}a{END}\n<parameter=times>\nmany{END}{CLOSE}\n{OPEN}b{END}{CLOSE}",
            [None, {"text": "b"}],
        ),
        (f"{OPEN}a{END}", [None]),
        (f"<tool_call>\n<function=say>\na{END}{CLOSE}", []),
    ],
)
def test_qwens_tags_when_some_are_missing(text, meant):
    assert arguments_in("qwen3_xml", text) == meant


@pytest.mark.parametrize(
    "value",
    [
        "grep '</parameter>' a.xml",
        "a </function> b",
        "grep '</parameter></function>' a.txt",
        "grep '</parameter><parameter=code>' a.txt",
        "Write <parameter=code> here.",
        XML_FILE,
        f"As in:\n{QUOTED}\nOK",
        "As in:\n" + '<tool_call>\n{"name": "a"}\n</tool_call>\n' * 2 + "OK",
    ],
)
def test_qwens_tags_within_a_value(value):
    meant = {"text": value, "times": 1}
    assert arguments_in("qwen3_xml", write_call("qwen3_xml", "say", meant)) == [meant]


def test_a_limit_that_falls_after_a_quoted_tag_leaves_the_call_unfinished():
    [(_, arguments)] = read(
        reply_format("qwen3_xml"), [f"{OPEN}<function>\n1\n</function>\n"], cut=True
    )[2]
    assert finished(arguments) is None


@pytest.mark.parametrize("prose", ["Done.", "\n\n**Done**", '\n1. I said "a".'])
@pytest.mark.parametrize("name", ["mistral", "llama3_json"])
def test_prose_may_follow_a_call_that_has_no_closing_tag(name, prose):
    format = reply_format(name)
    text = write_call(name, "say", {"text": "a"}) + prose
    assert parse(format, text) == ("", prose.strip(), [("say", {"text": "a"})])
    [(_, arguments)] = read(format, [text], cut=True)[2]
    assert finished(arguments) is None


def test_a_function_without_its_opening_tag():
    format = reply_format("qwen3_xml")
    call = write_call("qwen3_xml", "say", {"text": "a"}).removeprefix("<tool_call>\n")
    for text in call, call.removesuffix("</tool_call>"):
        assert parse(format, f"I will.\n\n{text}") == ("", "I will.", [("say", {"text": "a"})])
    for text in (
        "Use <function=say> for that.",
        call.replace("say", "other"),
        "It ends in <function=",
    ):
        assert parse(format, text) == ("", text, [])
    assert parse(reply_format("qwen3_xml", needs_call_tag=True), call) == ("", call, [])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("{text:'a, b: \"c\"',times:2}", {"text": 'a, b: "c"', "times": 2}),
        ('{text=<|"|>a=b<|"|>,times=2}', {"text": "a=b", "times": 2}),
        (
            "{'text': 'it\\'s\\n', 'loud': True, 'code': None,}",
            {"text": "it's\n", "loud": True, "code": None},
        ),
        ("{text:New York,to:[{name:Bo}]}", {"text": "New York", "to": [{"name": "Bo"}]}),
        (r'{"text": "\d+\.txt"}', {"text": r"\d+\.txt"}),
        (r'{"text": "\u00e9\ud83d\ude00"}', {"text": "é😀"}),
        (r'{"text": "C:\new\docs"}', None),
        ("{text:'it's'}", None),
        ('{"text": "say "hi" now"}', None),
        ('{"text": "a"}b"}', None),
        ('{"text": "a"}, "times": 2}', None),
        ('{"text": "a", "text": "b"}', None),
        ('{"text": "a" "times": 2}', None),
        ("{text:hello, world}", None),
        ('{"text": undefined}', None),
        ('{"text": a + b}', None),
        ('{"text": "a", /* twice */ times: 2}', None),
        ('{"text": "a", times: 2}', {"text": "a", "times": 2}),
        ("{times:2*3}", None),
        ("{times:1e999}", None),
        ('{text:<|"|>a,code:<|"|>}<|"|>}', None),
        ('{"to": ' + "[" * 2000, None),
    ],
)
@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"qwen3_xml", "glm45", "lfm2"}))
def test_other_dialects_of_json(name, written, meant):
    assert arguments_in(name, write_call(name, "say", {}).replace("{}", written)) == [meant]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"name": "say", "arguments": {"text": "a"}', [{"text": "a"}]),
        ('{"name": "say", "arguments": {"text": "a"}}}', [{"text": "a"}]),
        ('{"name": "say", "arguments": {"text": "a"}}\n{"name": "ping"}', [{"text": "a"}, {}]),
        ('{"name": "say", "arguments": {"a": {"b": 1, "text": "a"}}', [None]),
        ('{"name": "say", "text": "a"}', []),
        ('{"name": "say" "arguments": {"text": "a"}}', []),
    ],
)
def test_the_object_around_the_arguments(written, meant):
    assert arguments_in("hermes", f"<tool_call>\n{written}\n</tool_call>") == meant


@pytest.mark.parametrize(
    "name", ["hermes", "qwen3_xml", "gemma4", "mistral", "glm45", "lfm2", "kimi_k2"]
)
def test_calls_count_when_the_reply_ends_with_them_in_unclosed_reasoning(name):
    format = reply_format(name, opened=True)
    quoted = f"Not {write_call(name, 'say', {'text': 'no'})}\nBut:"
    meant = [("say", {"text": "yes"}), ("ping", {})]
    calls = write_reply(name, "", "", meant)
    assert parse(format, f"{quoted}\n{calls}\n") == (quoted, "", meant)
    assert parse(format, f"{format.reasoning.close}{calls}") == ("", "", meant)
    assert parse(reply_format(name, splits=False), f"{format.reasoning.open}Hm.{calls}")[2] == meant
    for text in f"{calls}\nOr not.", calls[: calls.index("yes") + 1]:
        assert parse(format, text) == (text, "", [])
    assert parse(format, calls + format.reasoning.close) == (calls, "", [])
    assert read(format, [calls], cut=True) == (calls, "", [])
    assert ReplyParser(format).feed(f"{quoted} more")[0].text == f"{quoted} more"


def test_reasoning_that_opens_calls_without_end_is_read_in_linear_time(monkeypatch):
    take = Cursor.take
    steps = []

    def counted(*args, **kwargs):
        steps[-1] += 1
        return take(*args, **kwargs)

    monkeypatch.setattr(Cursor, "take", counted)
    for repeats in 50, 200:
        steps.append(0)
        text = OPEN * repeats
        assert parse(reply_format("qwen3_xml", opened=True), text) == (text.strip(), "", [])
    assert steps[1] < 5 * steps[0]


MARKUP = re.compile(r"""<\|"\|>|<[^<>\n]*>\n?|\[[A-Z_]+\]|[{}\[\]":]|,(?! y)""")
TEXTS = ["", "plain", "x, y", "two\nlines\n", "é 1 < 2", "  indented"]


def random_arguments(rng):
    members = {
        "text": rng.choice(TEXTS),
        "times": rng.randrange(100),
        "loud": rng.random() < 0.5,
        "code": rng.choice(TEXTS[1:]),
        "to": [{"name": "Bo", "age": 1}, {"name": "Ann"}][: rng.randrange(3)],
    }
    return dict(rng.sample(sorted(members.items()), rng.randint(1, len(members))))


def damaged(rng, call):
    """One piece of markup is left out, cut short or doubled, or the text ends there."""
    mark = rng.choice(list(MARKUP.finditer(call)))
    before, after = call[: mark.start()], call[mark.end() :]
    ending = "\n" if mark[0].endswith("\n") else ""
    short = mark[0][: len(mark[0]) // 2] + ending
    return rng.choice(
        [before + after, before + short + after, before + mark[0] * 2 + after, before]
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_damaged_call_is_never_finished_with_other_arguments(name):
    rng = random.Random(name)
    format = reply_format(name)
    outcomes = set()
    for _ in range(400):
        meant = random_arguments(rng)
        text = damaged(rng, write_call(name, "say", meant))
        whole = read(format, [text])
        cuts = sorted(rng.choices(range(len(text) + 1), k=12))
        pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(format, pieces) == whole, pieces
        found = [finished(arguments) for _, arguments in whole[2]]
        assert found in ([], [None], [meant]), text
        outcomes.add(found == [meant])
    assert outcomes == {True, False}
