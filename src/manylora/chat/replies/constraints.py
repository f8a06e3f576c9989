"""The Lark grammar of a whole reply: free reasoning, and then an answer or calls that are held to
their schemas.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from manylora.chat.replies import formats, key_values
from manylora.chat.replies.parser import ReplyFormat
from manylora.chat.replies.schemas import rebased, resolved, types_of
from manylora.chat.replies.values import GEMMA_QUOTE
from manylora.errors import RequestError
from manylora.text.grammar import MAX_GRAMMAR_CHARACTERS, schema_problem
from manylora.text.tokenizer import Vocabulary

_TEXT = "/(?s:.*)/"
_GAP = r"/\n{0,2}/"
_PYTHON_STRING = r"""/'([^'\\\n]|\\['"\\nrt])*'/"""
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_REMARKS = frozenset(
    {"title", "description", "default", "examples", "nullable", "$schema", "$defs", "definitions"}
)
_MAX_RULES_FOR_A_TOOL = 2000
_MAX_DEPTH = 12


class _Inexpressible(Exception):
    """The format's own syntax cannot be held to this schema, so the arguments are in JSON."""


class ReplyGrammar:
    def __init__(self, vocabulary: Vocabulary, format: ReplyFormat) -> None:
        self._format = format
        # llguidance matches these by id alone, and never as text.
        self._tokens = {
            text: index
            for index, text in vocabulary.added_tokens.items()
            if text.startswith("<") or index in vocabulary.special_ids
        }
        self._rules: list[str] = []
        self._lazy: dict[str, str] = {}
        self._root: Mapping[str, Any] = {}
        self._most_rules = 0

    def write(
        self,
        *,
        answer: str | None,
        calls: bool,
        forced: bool,
        strict: Collection[str],
        reasons: bool,
    ) -> str:
        """`answer` is the body of a rule for the text of an answer, or None if that is free."""
        reasoning = self._format.reasoning
        tools = self._format.calls
        options = []
        if not forced:
            free = r"/\s*([^{\s](?s:.*))?/" if tools is formats.LLAMA else _TEXT
            options.append(f"{self._literal(reasoning.answer_opens)} {self._rule(answer or free)}")
        if calls:
            options.append(self._calls(forced, strict, after_text=not forced and answer is None))
        lead = ""
        if reasons:
            after = self._literal(reasoning.next_part_opens) or _GAP
            rest = f"{self._until(reasoning.close)} {after}"
            lead = rest if self._format.opened else f"({self._literal(reasoning.open)} {rest})?"
        return "\n".join([f"start: {lead} ({' | '.join(options)})", *self._rules])

    def _calls(self, forced: bool, strict: Collection[str], after_text: bool) -> str:
        format = self._format.calls
        literal = self._literal
        assert format
        if len(json.dumps(list(self._format.tools.values()))) > MAX_GRAMMAR_CHARACTERS:
            message = (
                f"The tools' schemas are over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters; "
                "send fewer."
            )
            raise RequestError(message, "tools")
        forms = []
        for name, schema in self._format.tools.items():
            self._root = {"type": "object", **(schema or _NO_ARGUMENTS)}
            problem = schema_problem(self._root)
            if problem:
                if forced or name in strict:
                    raise RequestError(
                        f"The tool {name[:100]!r} cannot be held to its schema: {problem}", "tools"
                    )
                self._root = {"type": "object"}
            self._most_rules = len(self._rules) + _MAX_RULES_FOR_A_TOOL
            forms.append(self._forms(format, name))
        call, *others = (
            self._rule(" | ".join(alternatives)) for alternatives in zip(*forms, strict=True)
        )
        if format is formats.GPT_OSS:
            preamble = f"{literal('<|channel|>commentary<|message|>')} {self._until('<|end|>')}"
            return f"({preamble} {literal('<|start|>assistant')})? {call}" if after_text else call
        if format is formats.LLAMA:
            return f"({literal('<|python_tag|>')})? {self._repeated(call, '/; ?/')}"
        if format is formats.JSON_LIST:
            return (
                f'{literal(self._format.reasoning.answer_opens)} "[" '
                f'{self._repeated(call, "/, ?/")} "]"'
            )
        first = self._until(format.open) if after_text else literal(format.open)
        if format is formats.MISTRAL:
            listed = self._repeated(others[0], "/, ?/")
            return rf'{first} ({self._repeated(call, literal(format.open))} | / ?\[/ {listed} "]")'
        if format is formats.LFM:
            return f'{first} "[" {self._repeated(call, "/, ?/")} "]" {literal(format.close)}'
        if format in formats.SECTIONED:
            return f"{first} {self._repeated(call, _GAP)} {literal(format.close)}"
        return (
            f"{first} "
            f"{self._repeated(f'{call} {literal(format.close)} {_GAP}', literal(format.open))}"
        )

    def _forms(self, format: formats.ToolFormat, name: str) -> list[str]:
        """One call within its markers. Mistral has two ways to write it."""
        literal = self._literal
        if format is formats.XML:
            opening = literal(f"\n<function={name}>\n")
            closing = literal("</function>\n")
            try:
                return [f"{opening} {self._xml_arguments()} {closing}"]
            except _Inexpressible:
                return [rf'{opening} {self._json(self._root)} "\n" {closing}']
        if format is formats.GEMMA:
            try:
                return [f"{literal(f'call:{name}')} {self._gemma_value(self._root, 0)}"]
            except _Inexpressible:
                return [f"{literal(f'call:{name}')} {self._json(self._root)}"]
        if format is formats.GLM:
            try:
                return [rf'{literal(name)} "\n"? {self._glm_arguments()}']
            except _Inexpressible:
                return [f"{literal(name)} {self._json(self._root)}"]
        if format is formats.LFM:
            try:
                return [f'{literal(f"{name}(")} {self._python_arguments()} ")"']
            except _Inexpressible:
                return [f'{literal(f"{name}(**")} {self._json(self._root)} ")"']
        arguments = self._json(self._root)
        if format in formats.SECTIONED:
            return [self._sectioned_call(format, name, arguments)]
        if format is formats.GPT_OSS:
            channel = literal("<|channel|>commentary")
            recipient = literal(f" to=functions.{name}")
            kind = f'(" "? {literal("<|constrain|>json")} | " json")?'
            return [
                f"({channel} {recipient} | {recipient} {channel}) {kind} {literal('<|message|>')} "
                f"{arguments}"
            ]
        key = "parameters" if format is formats.LLAMA else "arguments"
        head = json.dumps(
            f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": ', ensure_ascii=False
        )
        whole = f'{head} {arguments} "}}"'
        if format is formats.MISTRAL:
            return [f"{literal(name)} ({literal('[ARGS]')})? {arguments}", whole]
        return [rf'"\n"? {whole} "\n"?' if format is formats.HERMES else whole]

    def _sectioned_call(self, format: formats.ToolFormat, name: str, arguments: str) -> str:
        literal = self._literal
        call_open, separator, call_close = format.other_markers
        head = literal(f"{call_open}{name}{separator}")
        tail = literal(call_close)
        if format is formats.KIMI:
            head = f"{literal(f'{call_open}functions.{name}:')} /[0-9]{{1,6}}/ {literal(separator)}"
        elif format is formats.DEEPSEEK_V3:
            head = literal(f"{call_open}function{separator}{name}\n```json\n")
            tail = literal(f"\n```{call_close}")
        return f"{head} {arguments} {tail}"

    def _glm_arguments(self) -> str:
        """GLM-4.5 breaks the line after each tag, and later models do not."""
        parts = []
        for key, schema, required in self._properties(self._root):
            tags = self._literal(f"{key_values.KEY_OPEN}{key}{key_values.KEY_CLOSE}")
            value = self._unquoted_value(schema, key_values.VALUE_CLOSE)
            part = rf'{tags} "\n"? {self._literal(key_values.VALUE_OPEN)} {value} "\n"?'
            parts.append(part if required else f"({part})?")
        return " ".join(parts)

    def _python_arguments(self) -> str:
        members = []
        for key, schema, required in self._properties(self._root):
            if not key.replace("-", "_").isidentifier():
                raise _Inexpressible
            members.append((f"{self._literal(f'{key}=')} {self._python_value(schema)}", required))
        return self._members(members, "/, ?/")

    def _python_value(self, schema: Any) -> str:
        """JSON, which is how LFM's templates print lists and objects, or a scalar in Python."""
        branches = self._branches(schema)
        options = [self._json(schema)]
        for branch in branches:
            kind = branch.get("type") if _has_only(branch, "type") else None
            if kind == "string":
                options.append(_PYTHON_STRING)
            elif kind == "boolean":
                options += ['"True"', '"False"']
            elif kind == "null":
                options.append('"None"')
            for value in _values(branch):
                if repr(value).isprintable() and "\\" not in repr(value):
                    options.append(json.dumps(repr(value), ensure_ascii=False))
        return f"({' | '.join(options)})"

    def _members(self, members: list[tuple[str, bool]], separator: str) -> str:
        """A rule for these members in order, of which those that are not required may be absent."""
        # From the last one back: the members when one came before, and when none did.
        later = first = self._rule('""')
        for member, required in reversed(members):
            rest = f"{member} {later}"
            first = self._rule(rest if required else f"{rest} | {first}")
            later = self._rule(f"{separator} {rest}" + ("" if required else f" | {later}"))
        return first

    def _xml_arguments(self) -> str:
        parts = []
        for key, schema, required in self._properties(self._root):
            value = self._unquoted_value(schema, "\n</parameter>")
            part = f'{self._literal(f"<parameter={key}>")} "\\n" {value} "\\n"'
            parts.append(part if required else f"({part})?")
        return " ".join(parts)

    def _unquoted_value(self, schema: Any, closing: str) -> str:
        """A value between tags, and the text that closes it."""
        types = types_of(schema, self._root)
        end = self._literal(closing)
        if types == {"boolean"} and _has_only(resolved(schema, self._root), "type"):
            return f"/[Tt]rue|[Ff]alse/ {end}"
        if types and "string" not in types:
            return f"{self._json(schema)} {end}"
        options = []
        for branch in self._branches(schema):
            values = _values(branch)
            if values:
                options += [
                    self._literal(v if isinstance(v, str) else json.dumps(v)) + f" {end}"
                    for v in values
                ]
            elif _has_only(branch, "type") and branch.get("type", "string") == "string":
                options.append(self._until(closing.lstrip()))
            elif branch.get("type") in (None, "string"):
                raise _Inexpressible
            else:
                options.append(f"{self._json(branch)} {end}")
        return f"({' | '.join(options)})"

    def _gemma_value(self, schema: Any, depth: int) -> str:
        if depth > _MAX_DEPTH or len(self._rules) > self._most_rules:
            raise _Inexpressible
        return self._rule(
            " | ".join(self._gemma_branch(branch, depth + 1) for branch in self._branches(schema))
        )

    def _gemma_branch(self, schema: Mapping[str, Any], depth: int) -> str:
        quote = self._literal(GEMMA_QUOTE)
        kind = schema.get("type")
        values = _values(schema)
        if values:
            spelt = (
                GEMMA_QUOTE + v + GEMMA_QUOTE if isinstance(v, str) else json.dumps(v)
                for v in values
            )
            return " | ".join(map(self._literal, spelt))
        if kind in ("integer", "number", "boolean", "null"):
            return self._json(schema)
        if kind == "string" and _has_only(schema, "type"):
            return f"{quote} {self._until(GEMMA_QUOTE)}"
        if kind == "array" and _has_only(schema, "type", "items"):
            item = self._gemma_value(schema.get("items"), depth)
            return f'"[" ({item} ("," {item})*)? "]"'
        if kind != "object":
            raise _Inexpressible
        members = []
        # Gemma sorts its keys.
        for key, member, required in sorted(
            self._properties(schema), key=lambda each: each[0].lower()
        ):
            if not key.replace("-", "_").isidentifier():
                raise _Inexpressible
            value = self._gemma_value(member, depth)
            members.append((f"{self._literal(key + ':')} {value}", required))
        listed = self._members(members, '","')
        return f'"{{" {listed} "}}"'

    def _properties(self, schema: Mapping[str, Any]) -> list[tuple[str, Any, bool]]:
        """Each key with its schema, and whether it is required."""
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        if not (
            _has_only(schema, "type", "properties", "required", "additionalProperties")
            and isinstance(properties, Mapping)
            and isinstance(required, list)
            and all(isinstance(key, str) and key in properties for key in required)
            and (properties or schema.get("additionalProperties") is False)
        ):
            raise _Inexpressible
        return [(key, member, key in required) for key, member in properties.items()]

    def _branches(self, schema: Any) -> list[Mapping[str, Any]]:
        """The alternatives that a schema allows, each of one type."""
        if not isinstance(schema, Mapping) or ("$ref" in schema and not _has_only(schema, "$ref")):
            raise _Inexpressible
        schema = resolved(schema, self._root)
        branches = schema.get("anyOf")
        if isinstance(branches, list) and branches and _has_only(schema, "anyOf"):
            return [resolved(branch, self._root) for branch in branches]
        kinds = schema.get("type")
        if isinstance(kinds, list) and kinds and not _values(schema):
            return [{**schema, "type": kind} for kind in kinds]
        return [schema]

    def _json(self, schema: Mapping[str, Any]) -> str:
        if schema is not self._root and '"$ref"' in json.dumps(schema):
            schema = {**rebased(schema, "tool"), "$defs": {"tool": rebased(self._root, "tool")}}
        return self._rule("%json " + json.dumps({**schema, "x-guidance": _SPACING}))

    def _repeated(self, item: str, separator: str) -> str:
        return f"{item} ({separator} {item})*" if self._format.parallel else item

    def _literal(self, text: str) -> str:
        parts = [""]
        for piece in formats.MARKER.split(text):
            if piece in self._tokens:
                parts += [f"<[{self._tokens[piece]}]>", ""]
            else:
                parts[-1] += piece
        return " ".join(
            part if index % 2 else json.dumps(part, ensure_ascii=False)
            for index, part in enumerate(parts)
            if part
        )

    def _until(self, marker: str) -> str:
        """Any text, and then the marker."""
        if marker in self._tokens:
            return f"{_TEXT} {self._literal(marker)}"
        if marker not in self._lazy:
            self._lazy[marker] = self._rule(f"{_TEXT} {self._literal(marker)}", "[lazy]")
        return self._lazy[marker]

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name


def _has_only(schema: Mapping[str, Any], *keywords: str) -> bool:
    return schema.keys() <= _REMARKS.union(keywords)


def _values(schema: Mapping[str, Any]) -> list[Any]:
    """The few scalars that a schema allows, if that is all that it says."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list) or not _has_only(schema, "type", "const", "enum"):
        return []
    return [] if any(isinstance(value, list | dict) for value in values) else values
