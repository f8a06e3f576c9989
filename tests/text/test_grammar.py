import json

import llguidance
import numpy as np
import psutil
import pytest

from manylora.concurrency.processes import start_module
from manylora.errors import RequestError
from manylora.text.grammar import (
    MAX_GRAMMAR_CHARACTERS,
    MAX_PROPERTIES,
    compile_grammar,
    is_compiled,
)
from manylora.text.matchers import Matchers, fill_masks
from manylora.text.parser_process import ParserError, ParserProcess

pydantic = pytest.importorskip("pydantic")  # absent where only the GPU tests run

SIZE, STOPS = 49200, frozenset({0, 2})  # padded past the tokenizer's 49,152


class Address(pydantic.BaseModel):
    city: str


class Person(pydantic.BaseModel):
    home: Address


def allowed(matchers):
    fill_masks(matchers, masks := np.full((len(matchers), matchers[0].words), -1, np.int32))
    return [
        set(np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist())
        for row in masks
    ]


@pytest.fixture(scope="module")
def matchers():
    return Matchers()


@pytest.fixture(scope="module")
def allowed_after(real, matchers):
    """The tokens that may follow a text, or None if the grammar does not allow that text."""
    tokenizer = real("byte-level")[1].tokenizer

    def allowed_after(text, kind, value, **options):
        matcher = matchers.start(compile_grammar(tokenizer, kind, value, **options), SIZE, STOPS)
        for token in tokenizer.encode([text])[0]:
            if token not in allowed([matcher])[0]:
                return None
            matcher.accept(token)
        return allowed([matcher])[0]

    return allowed_after


def test_stop_tokens_are_allowed_exactly_when_the_grammar_may_end(allowed_after):
    assert allowed_after("", "regex", "[0-9]{1,2}").isdisjoint(STOPS)
    assert allowed_after("1", "regex", "[0-9]{1,2}") > STOPS
    assert allowed_after("12", "regex", "[0-9]{1,2}") == STOPS
    assert allowed_after("x", "regex", "[0-9]{1,2}") is None
    assert max(allowed_after("", "regex", "(?s:.*)")) < 49152


def test_schemas_and_whitespace(allowed_after):
    assert allowed_after('{\n "home": {"city": "Oslo"}}', "json", Person) == STOPS
    assert allowed_after('{\n "home"', "json", Person, compact=True) is None
    assert allowed_after('{"home": 3', "json", Person) is None
    assert allowed_after('{"any": [1]}', "json_object", True) == STOPS
    assert allowed_after("[1]", "json_object", True) is None


def test_a_structural_tag_constrains_only_its_inside(allowed_after):
    tag = {
        "triggers": ["<f="],
        "structures": [{"begin": "<f=add>", "schema": {"type": "integer"}, "end": "</f>"}],
    }
    assert allowed_after("Sure. <f=add>12</f> Done", "structural_tag", json.dumps(tag)) > STOPS
    assert allowed_after("Sure. <f=add>twelve", "structural_tag", tag) is None


def test_long_lists_of_choices_and_properties_are_followed_to_the_end(allowed_after):
    assert (
        allowed_after("item 4321", "choice", [f"item {number}" for number in range(5000)]) == STOPS
    )
    schema = {
        "type": "object",
        "properties": {f"p{number}": {"type": "string"} for number in range(MAX_PROPERTIES)},
    }
    for text in "{", '{"p0": "a", ', '{"p0": "a", "p', '{"p0": "a", "p999": "b"}':
        assert 0 < len(allowed_after(text, "json", schema)) < 49152
    schema["properties"]["more"] = {}
    with pytest.raises(RequestError, match="1,001 properties"):
        allowed_after("", "json", {"items": schema})


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("json", "{"),
        ("json", {"type": "nonsense"}),
        ("json", {"$ref": "#/missing"}),
        ("json", {"description": "x" * MAX_GRAMMAR_CHARACTERS}),
        ("json", "[" * 5000),
        ("regex", 3),
        ("choice", []),
        ("grammar", "root ::= missing"),
        ("structural_tag", "{}"),
    ],
    ids=range(9),
)
def test_a_bad_grammar_is_refused_in_the_front_end(real, kind, value):
    with pytest.raises(RequestError, match=f"{kind} cannot be used"):
        compile_grammar(real("byte-level")[1].tokenizer, kind, value)


def test_only_a_small_grammar_that_is_compiled_needs_no_thread(real, matchers, monkeypatch):
    monkeypatch.setattr("manylora.text.matchers._QUICK_COPY_SECONDS", 1e9)
    tokenizer = real("byte-level")[1].tokenizer
    small, large = ({"enum": [f"known {n}" for n in range(count)]} for count in (3, 3000))
    assert not is_compiled(tokenizer, "json", small)
    grammar, _ = (compile_grammar(tokenizer, "json", schema) for schema in (small, large))
    assert is_compiled(tokenizer, "json", small) and not is_compiled(
        tokenizer, "json", small, compact=True
    )
    assert not is_compiled(tokenizer, "json", large) and not is_compiled(tokenizer, "json", Person)
    assert not matchers.starts_at_once(grammar, SIZE)
    matchers.start(grammar, SIZE, STOPS)
    assert matchers.starts_at_once(grammar, SIZE)
    monkeypatch.setattr("manylora.text.matchers._QUICK_COPY_SECONDS", 0)
    assert not matchers.starts_at_once(grammar, SIZE)


def test_a_dead_end_is_an_error_and_never_an_empty_mask(real, matchers):
    tokenizer = real("byte-level")[1].tokenizer
    [[only]] = tokenizer.encode(["7"])
    grammar = compile_grammar(tokenizer, "regex", "7")
    fresh, matcher, done, other = (
        matchers.start(grammar, SIZE, frozenset({stop})) for stop in (31, only, 31, 63)
    )
    done.accept(only)
    other.accept(only)
    assert allowed([fresh, matcher, done, other]) == [{only}, set(range(SIZE)), {31}, {63}]
    fresh.accept(only)
    with pytest.raises(RequestError, match="cannot continue"):
        matcher.accept(only)


def parser_processes():
    children = psutil.Process().children()
    commands = {each: each.as_dict(["cmdline"], ad_value=[])["cmdline"] for each in children}
    return {each for each in children if "manylora.text.parser_process" in commands[each]}


def test_a_vocabulary_is_indexed_in_another_process_whose_death_ends_only_its_requests(
    real, monkeypatch
):
    monkeypatch.delattr(llguidance, "LLTokenizer")
    tokenizer = real("byte-level")[1].tokenizer
    [[seven]] = tokenizer.encode(["7"])
    grammar = compile_grammar(tokenizer, "regex", "7")
    before = parser_processes()
    matchers = Matchers()
    lost = matchers.start(grammar, SIZE, STOPS)
    [process] = parser_processes() - before
    other = matchers.start(grammar, SIZE + 1, STOPS)
    process.kill()

    assert allowed([lost, other]) == [set(range(SIZE)), {seven}]
    with pytest.raises(RequestError, match=r"process has ended.*Retry"):
        lost.accept(seven)
    assert allowed([matchers.start(grammar, SIZE, STOPS)]) == [{seven}]
    matchers.close()
    assert parser_processes() <= before


def test_a_mapping_that_is_refused_names_the_limits(monkeypatch):
    monkeypatch.setattr("manylora.text.parser_process._MASK_BYTES", 2**62)
    with pytest.raises(ParserError, match="ulimit -v"):
        ParserProcess("unread", SIZE)


def test_a_process_that_dies_while_compiling_is_gone_before_the_retry(real):
    parsers = ParserProcess(str(real("byte-level")[0]), SIZE)
    parsers.token_table()
    parsers._process.kill()
    with pytest.raises(ParserError, match="process has ended"):
        parsers.prepare(0, "", 1, [])
    assert parsers._process.returncode is not None
    parsers.close()


def test_the_process_keeps_no_parser_of_a_finished_sequence(real):
    tokenizer = real("byte-level")[1].tokenizer
    grammar = compile_grammar(tokenizer, "choice", [f"item {number}" for number in range(5000)])
    before = parser_processes()
    matchers = Matchers()

    def memory_after(count):
        for _ in range(count):
            allowed([matchers.start(grammar, SIZE, STOPS)])
        [process] = parser_processes() - before
        return process.memory_info().rss

    first = memory_after(50)
    assert memory_after(500) - first < 20 * 2**20
    matchers.close()


def test_a_process_that_dies_at_its_start_is_reported(real, monkeypatch):
    def start_dead(module):
        process, connection = start_module(module)
        process.kill()
        process.wait()
        return process, connection

    monkeypatch.setattr("manylora.text.parser_process.start_module", start_dead)
    with pytest.raises(ParserError, match="process has ended"):
        ParserProcess(str(real("byte-level")[0]), SIZE).token_table()


@pytest.mark.parametrize("has_memfd", [True, False])
def test_masks_stay_right_as_the_batch_grows_and_shrinks(real, has_memfd, monkeypatch):
    if not has_memfd:
        monkeypatch.delattr("os.memfd_create", raising=False)
    matchers = Matchers()
    tokenizer = real("byte-level")[1].tokenizer
    for size in 1, 7, 2, 40, 3:
        digits = [str((size + row) % 10) for row in range(size)]
        grammars = [compile_grammar(tokenizer, "regex", digit) for digit in digits]
        batch = [matchers.start(grammar, SIZE, STOPS) for grammar in grammars]
        assert allowed(batch) == [set(tokens) for tokens in tokenizer.encode(digits)]
    matchers.close()


def test_a_resumed_answer_is_followed_and_checked_before_its_first_mask(real, matchers):
    tokenizer = real("byte-level")[1].tokenizer
    [[one], [two], [three]] = tokenizer.encode(["1", "2", "3"])
    grammar = compile_grammar(tokenizer, "regex", "123")
    for _ in range(3):  # the first compiles, and later ones only copy
        assert allowed([matchers.start(grammar, SIZE, STOPS, [one, two])]) == [{three}]
        with pytest.raises(RequestError):
            matchers.start(grammar, SIZE, STOPS, [one, three])
