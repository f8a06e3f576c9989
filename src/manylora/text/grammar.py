"""Structured output through llguidance: the front end compiles a grammar, and the engine follows it
token by token.
"""

import functools
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from manylora.errors import RequestError
from manylora.protocol import Grammar
from manylora.text.thinking import Thinking
from manylora.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2**18
MAX_PROPERTIES = 1000
"""Of one object in a schema."""
# llguidance's defaults stop in mid-answer at 2,000 alternatives. These fit any list within the
# limits above.
_PARSER_LIMITS: Any = {
    "max_items_in_row": 100_000,
    "step_max_items": 2_000_000,
    "step_lexer_fuel": 2_000_000,
}
_COMPILED_GRAMMARS = 16
_MASK_THREADS = 4
_SMALL_SCHEMA = 2000
"""In names, values and brackets."""
_QUICK_COPY_SECONDS = 1e-4
_PARAM = "structured_outputs"


class _Recent:
    """A function's recent results, which can be looked for without computing them."""

    def __init__(self, compute: Callable[..., Any], size: int = 64) -> None:
        self._compute = compute
        self._cell = functools.lru_cache(size)(lambda *_: [])
        """For each key, a list that holds its result, or nothing yet."""

    def __call__(self, *key: Any) -> Any:
        cell = self._cell(*key)
        if not cell:
            cell.append(self._compute(*key))
        return cell[0]

    def find(self, *key: Any) -> Any:
        return next(iter(self._cell(*key)), None)


def compile_grammar(
    tokenizer: Tokenizer,
    kind: str,
    value: Any,
    *,
    compact: bool = False,
    whitespace_pattern: str | None = None,
) -> Grammar:
    """Compile a constraint, whose `kind` names a field of StructuredOutputsParams."""
    return Grammar(
        compile_source(tokenizer, kind, value, compact, whitespace_pattern),
        tokenizer.vocabulary.folder(),
    )


def is_compiled(
    tokenizer: Tokenizer,
    kind: str,
    value: Any,
    *,
    compact: bool = False,
    whitespace_pattern: str | None = None,
) -> bool:
    """Whether `compile_grammar` would only look it up.

    That takes less than handing the work to a thread.
    """
    try:
        parts = [value] if isinstance(value, str) else json.JSONEncoder().iterencode(value)
        text = "".join(itertools.islice(parts, _SMALL_SCHEMA))
        fits = len(text) + len(whitespace_pattern or "") <= MAX_GRAMMAR_CHARACTERS
        return (
            fits
            and tokenizer.vocabulary.is_saved
            and bool(_source.find(kind, text, compact, whitespace_pattern))
        )
    except (ValueError, TypeError, RecursionError):
        return False


def compile_source(
    tokenizer: Tokenizer, kind: str, value: Any, compact: bool, whitespace_pattern: str | None
) -> str:
    try:
        if hasattr(value, "model_json_schema"):
            value = value.model_json_schema()
        if kind in ("regex", "grammar") and not isinstance(value, str):
            raise ValueError("it must be a string")
        if kind == "choice" and not (
            isinstance(value, list | tuple) and {type(item) for item in value} == {str}
        ):
            raise ValueError("it must be a list of one or more strings")
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        if len(text) + len(whitespace_pattern or "") > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(
                f"it is longer than the limit of {MAX_GRAMMAR_CHARACTERS:,} characters"
            )
        if kind == "structural_tag":
            source = _checked(
                _tagged(json.loads(text), set(tokenizer.vocabulary.added_tokens.values()))
            )
        else:
            source = _source(kind, text, compact, whitespace_pattern)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(
            f"The structured output's {kind} cannot be used: {_brief(error)}", _PARAM
        ) from None
    return source


def as_rule(source: str) -> str:
    """A compiled grammar as the body of a rule in another."""
    if source.startswith("{"):
        [grammar] = json.loads(source)["grammars"]
        schema = grammar.get("json_schema")
        if schema is not None:
            return f"%json {json.dumps(schema)}"
        source = grammar["lark_grammar"]
    return f"%lark {{\n{source}\n}}"


def schema_problem(schema: Any) -> str | None:
    """Why a JSON schema cannot be enforced, if it cannot."""
    try:
        _source("json", json.dumps(schema), True, None)
    except (ValueError, RecursionError) as error:
        return _brief(error)
    return None


def _check_size(schema: Any) -> None:
    """The work for each token grows with the square of an object's optional properties."""
    pending = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, dict):
            properties = part.get("properties")
            if isinstance(properties, dict) and len(properties) > MAX_PROPERTIES:
                raise ValueError(
                    f"an object has {len(properties):,} properties, and the limit is "
                    f"{MAX_PROPERTIES:,}"
                )
            pending += part.values()
        elif isinstance(part, list):
            pending += part


@_Recent
def _source(kind: str, text: str, compact: bool, whitespace_pattern: str | None) -> str:
    from llguidance import LLMatcher, grammar_from

    if kind == "choice":
        choices = " | ".join(json.dumps(item, ensure_ascii=False) for item in json.loads(text))
        return _checked(f"start: CHOICE\nCHOICE: {choices}")  # one lexeme, however many they are
    if kind in ("regex", "grammar"):
        return _checked(grammar_from(kind, text))  # type: ignore[arg-type]
    schema = {"type": "object"} if kind == "json_object" else json.loads(text)
    _check_size(schema)
    options: Any = {"whitespace_flexible": not compact}
    if whitespace_pattern:
        options["whitespace_pattern"] = whitespace_pattern
    return _checked(LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=options))


def _tagged(spec: Any, added_tokens: set[str]) -> str:
    from llguidance import StructTag

    try:
        tags = [
            StructTag(
                trigger=next(
                    trigger for trigger in spec["triggers"] if tag["begin"].startswith(trigger)
                ),
                begin=tag["begin"],
                grammar=dict(tag["schema"]),
                end=tag["end"],
            )
            for tag in spec["structures"]
        ]
        return StructTag.to_grammar(tags, assume_special=added_tokens.issuperset(spec["triggers"]))
    except (KeyError, StopIteration, AssertionError, AttributeError):
        raise ValueError(
            "it needs triggers, and structures with a begin (led by a trigger), schema and end"
        ) from None


def _checked(source: str) -> str:
    from llguidance import LLMatcher

    problem = LLMatcher.validate_grammar(source)
    if problem:
        raise ValueError(problem)
    return source


def _brief(problem: object) -> str:
    return str(problem).strip()[:500]


class _Ends:
    """Corrections to llguidance's masks, which know neither a request's stop tokens nor the model's
    vocabulary.
    """

    def __init__(self, end_token: int, vocab_size: int, stop_token_ids: frozenset[int]) -> None:
        size = max(vocab_size, end_token + 1)
        self.stop_token_ids = stop_token_ids
        self.valid = _bitmask(slice(vocab_size), size)
        stops = _bitmask([stop for stop in stop_token_ids if stop < vocab_size], size)
        text = _bitmask(slice(min(end_token, vocab_size)), size) & ~stops
        self._columns = np.flatnonzero(~text)  # a few words of thousands
        self._text = text[self._columns]
        self._stops = stops[self._columns]

    def correct(self, masks: np.ndarray, rows: list[int], may_end: list[bool]) -> None:
        places = np.array(rows)[:, None], self._columns
        masks[places] = masks[places] & self._text | np.outer(may_end, self._stops)


class Matcher:
    """One sequence's place in its grammar, in its thinking budget, or in both."""

    def __init__(self, parser: Any, thinking: Thinking | None, ends: _Ends, executor: Any) -> None:
        self._parser = parser
        """llguidance's matcher, or None without a grammar."""
        self._thinking = thinking
        self._ends = ends
        self._executor = executor
        self._stuck = False
        self.words = len(ends.valid)
        """The length of its mask, in int32."""

    @property
    def needs_mask(self) -> bool:
        return self._parser is not None or self._forced_token is not None

    @property
    def num_free_tokens(self) -> int:
        """How many of the next tokens are sure to need no mask."""
        if self._parser is None and self._thinking:
            return self._thinking.num_free_tokens
        return 0

    @property
    def _forced_token(self) -> int | None:
        return self._thinking.forced_token if self._thinking else None

    def accept(self, token: int) -> None:
        if self._thinking:
            self._thinking.accept(token)
        if self._parser is None:
            return
        if self._stuck:
            is_allowed = False
        elif token in self._ends.stop_token_ids:
            is_allowed = self._parser.is_accepting()
        else:
            is_allowed = self._parser.consume_token(token)
        if not is_allowed:
            cause = (
                _brief(self._parser.get_error()).partition("\n")[0]
                or "it allows none of the tokens left to it"
            )
            raise RequestError(f"The structured output cannot continue: {cause}", _PARAM)


def fill_masks(matchers: Sequence[Matcher], masks: np.ndarray) -> None:
    """Set the bit of each token that may come next, in a row for each.

    They must have the same number of words.
    Some bit of a row is always set; `accept` reports a dead end.
    """
    with_grammar = {row: each for row, each in enumerate(matchers) if each._parser is not None}
    if with_grammar:
        _fill_from_grammars(with_grammar, masks)
    for row, matcher in enumerate(matchers):
        if row not in with_grammar:
            masks[row] = matcher._ends.valid
        forced = matcher._forced_token
        if forced is not None:
            _keep_only(forced, masks[row].view(np.uint8))


def _fill_from_grammars(matchers: dict[int, Matcher], masks: np.ndarray) -> None:
    from llguidance.numpy import fill_next_token_bitmask_par

    executor = next(iter(matchers.values()))._executor
    parsers = [(matcher._parser, row) for row, matcher in matchers.items()]
    fill_next_token_bitmask_par(executor, parsers, masks)
    alike: dict[_Ends, list[int]] = {}
    for row, matcher in matchers.items():
        alike.setdefault(matcher._ends, []).append(row)
    for ends, rows in alike.items():
        ends.correct(masks, rows, [matchers[row]._parser.is_accepting() for row in rows])
    has_any = np.any(masks.view(bool), 1)  # among booleans, it stops at the first
    for row, matcher in matchers.items():
        if not has_any[row] or matcher._parser.is_error():
            matcher._stuck = True
            masks[row] = matcher._ends.valid


def _keep_only(token: int, mask: np.ndarray) -> None:
    """A token that the grammar rules out, as within a character, waits for a later step."""
    byte, bit = divmod(token, 8)
    if mask[byte] & (1 << bit):
        mask[:] = 0
        mask[byte] = 1 << bit


@dataclass
class _Compiled:
    parser: Any
    tokenizer: Any
    copying: threading.Lock = field(default_factory=threading.Lock)
    copy_seconds: float = float("inf")

    def copy_parser(self) -> Any:
        with self.copying:
            started = time.perf_counter()
            copy = None if self.parser is None else self.parser.deep_copy()
            self.copy_seconds = min(self.copy_seconds, time.perf_counter() - started)
        return copy


class Matchers:
    """Starts matchers, from any thread.

    It keeps recent grammars compiled, and recent tokenizers' tries.
    """

    def __init__(self) -> None:
        from llguidance import LLExecutor

        self._tokenizer = functools.lru_cache(8)(_open_tokenizer)
        self._compiled = _Recent(self._compile, _COMPILED_GRAMMARS)
        self._ends = functools.lru_cache(_COMPILED_GRAMMARS)(_Ends)
        self._opening = threading.Lock()
        self._executor = LLExecutor(min(_MASK_THREADS, os.cpu_count() or 1))

    def start(self, grammar: Grammar, vocab_size: int, stop_token_ids: frozenset[int]) -> Matcher:
        compiled = self._compiled(grammar.source, grammar.tokenizer, vocab_size)
        thinking = None
        if grammar.thinking:
            thinking = Thinking(grammar.thinking, compiled.tokenizer.decode_bytes)
        ends = self._ends(compiled.tokenizer.eos_token, vocab_size, stop_token_ids)
        return Matcher(compiled.copy_parser(), thinking, ends, self._executor)

    def starts_at_once(self, grammar: Grammar, vocab_size: int) -> bool:
        compiled = self._compiled.find(grammar.source, grammar.tokenizer, vocab_size)
        return compiled is not None and compiled.copy_seconds < _QUICK_COPY_SECONDS

    def _compile(self, source: str, folder: str, vocab_size: int) -> _Compiled:
        from llguidance import LLMatcher, LLParserLimits

        try:
            with self._opening:
                tokenizer = self._tokenizer(folder, vocab_size)
        except (OSError, ValueError) as error:
            raise RequestError(
                f"Structured output cannot use this tokenizer: {_brief(error)}", _PARAM
            ) from None
        if not source:
            return _Compiled(None, tokenizer)
        parser = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(**_PARSER_LIMITS))
        if parser.is_error():
            raise RequestError(
                f"The structured output cannot be used: {_brief(parser.get_error())}", _PARAM
            )
        parser.compute_bitmask()  # the costliest, which each copy then has ready
        return _Compiled(parser, tokenizer)


def _open_tokenizer(folder: str, vocab_size: int) -> Any:
    """llguidance gets an end token of its own, never sampled, because each request has its own stop
    tokens.
    """
    from llguidance import LLTokenizer

    spec = json.loads(Path(folder, "tokenizer.json").read_bytes())
    end = max([len(spec["model"]["vocab"]), *(token["id"] + 1 for token in spec["added_tokens"])])
    switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec["added_tokens"].append(
        {"id": end, "content": "<|end of grammar|>", "special": True, **switches}
    )
    return LLTokenizer(json.dumps(spec), n_vocab=max(vocab_size, end + 1), eos_token=end)


def _bitmask(token_ids: list[int] | slice, vocab_size: int) -> np.ndarray:
    bits = np.zeros(-(-vocab_size // 32) * 32, bool)
    bits[token_ids] = True
    return np.packbits(bits, bitorder="little").view(np.int32)
