"""Checks a request's constraint, and turns it into the source of an llguidance grammar."""

import functools
import itertools
import json
from collections.abc import Callable
from typing import Any

from manylora.errors import RequestError
from manylora.protocol import Grammar
from manylora.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2**18
MAX_PROPERTIES = 1000
"""Of one object in a schema."""
_SMALL_SCHEMA = 2000
"""In names, values and brackets."""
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
            f"The structured output's {kind} cannot be used: {brief(error)}", _PARAM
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
        return brief(error)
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


def brief(problem: object) -> str:
    """Shorten a message of llguidance's, which may quote the whole grammar."""
    return str(problem).strip()[:500]
